"""Telling whether a log that has ended normally is whole. No I/O.

An API server ends a log normally even when it has lost the node. So the client first asks for the
last few lines, and then reads the log with timestamps, which must get at least that far.
"""

import math
import re

from streamsrv.wire.remote.http import HttpError
from .cursor import time_of

WITNESS_LINES = 32
_STAMP = re.compile(rb"\n\d{4}-\d\d-\d\dT[0-9:.]{8,18}(?:Z|[-+]\d\d:\d\d) ")
_LONGEST_STAMP = 36
_ENDING = 256  # how many of the last bytes are looked for


class WholeLog:
    """Checks one response, which has timestamps, against `witness`, the log's end before it."""

    def __init__(self, witness: bytes, *, keep_timestamps: bool) -> None:
        *earlier, last = witness.removesuffix(b"\n").rsplit(b"\n", 1)
        # A server counts the pieces of a long line as lines. So the witness may begin within one,
        # with a timestamp that the whole log does not show.
        self._awaited = [witness.partition(b" ")[2][-_ENDING:]]
        if earlier and len(last) > _ENDING + _LONGEST_STAMP:
            self._awaited.insert(0, last[:_LONGEST_STAMP])
        self._time = time_of(last) or math.inf
        self._searched = b"\n"  # the end of what has come; no match may use its first byte
        self._keep_timestamps = keep_timestamps
        self._held = b"\n"  # a newline that has been passed on, and what may be a timestamp's start

    def filter(self, data: bytes) -> bytes:
        """What of `data` is for the user. It is empty at the end, which raises if that is a cut."""
        self._search(data)
        if not data and self._awaited:
            raise HttpError("the log was cut short: it ends before lines that it had earlier")
        return data if self._keep_timestamps else self._without_timestamps(data)

    def _search(self, data: bytes) -> None:
        if not self._awaited:
            return
        text = self._searched + data
        # With a tail, or after a rotation, the log may begin after the witness.
        for newline in text.find(b"\n"), text.rfind(b"\n", 0, -1):
            if newline >= 0 and (time_of(text[newline + 1 :]) or 0) > self._time:
                self._awaited.clear()
        while self._awaited and (found := text.find(self._awaited[0], 1)) >= 0:
            text = text[found + len(self._awaited.pop(0)) - 1 :]
        self._searched = text[-_ENDING - 1 :]

    def _without_timestamps(self, data: bytes) -> bytes:
        text, skipped = self._held + data, len(self._held[:1])
        start = text.rfind(b"\n", -_LONGEST_STAMP)
        self._held = b""
        if data and start >= 0 and b" " not in text[start:]:
            text, self._held = text[: start + 1], text[start:]
        return _STAMP.sub(b"\n", text)[skipped:]
