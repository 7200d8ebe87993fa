"""Terminal sessions as asciicast v2 files."""

import codecs
import json
import os
import shlex
import time
from contextlib import suppress
from pathlib import Path

from ..errors import StreamError
from ..protocols.remotecommand import TerminalSize
from .audit import Entry

_USUAL_SIZE = TerminalSize(80, 24)
_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Recording:
    """Each event is one unbuffered write, so a crash leaves whole lines.

    A session that should be recorded and cannot be must not go on: methods raise `StreamError`.
    """

    def __init__(
        self, folder: Path, entry: Entry, size: TerminalSize | None, *, with_input: bool
    ) -> None:
        self._began = time.monotonic()
        self._length = 0
        # A character may be split between two reads.
        self._decoders = {kind: _Utf8Decoder("replace") for kind in ("oi" if with_input else "o")}
        try:
            self._fd = os.open(
                folder / f"{entry.id}.cast", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600
            )
        except OSError as error:
            raise _failure(error) from None
        width, height = size if size and all(size) else _USUAL_SIZE
        header = {"version": 2, "width": width, "height": height, "timestamp": int(time.time())}
        title = f"{entry.user}: {entry.verb} {entry.namespace}/{entry.pod}/{entry.container}"
        try:
            self._write({**header, "title": title, "command": shlex.join(entry.command)})
        except StreamError:
            os.close(self._fd)
            raise

    def output(self, data: bytes | bytearray) -> None:
        self._event("o", self._decoders["o"].decode(data))

    def input(self, data: bytes | bytearray) -> None:
        if decoder := self._decoders.get("i"):
            self._event("i", decoder.decode(data))

    def resize(self, size: TerminalSize) -> None:
        self._event("r", f"{size.width}x{size.height}")

    def close(self) -> None:
        with suppress(StreamError):
            for kind, decoder in self._decoders.items():
                self._event(kind, decoder.decode(b"", final=True))
        os.close(self._fd)

    def _event(self, kind: str, text: str) -> None:
        if text:
            self._write([round(time.monotonic() - self._began, 6), kind, text])

    def _write(self, value: object) -> None:
        line = json.dumps(value).encode() + b"\n"
        written = 0
        try:
            while written < len(line):
                written += os.pwrite(self._fd, line[written:], self._length + written)
        except OSError as error:
            with suppress(OSError):
                os.ftruncate(self._fd, self._length)
            raise _failure(error) from None
        self._length += written


def _failure(error: OSError) -> StreamError:
    return StreamError(f"the session cannot be recorded: {error.strerror}")
