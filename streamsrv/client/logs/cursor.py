"""Finding our place in a log again. No I/O.

A server can only start a log at a whole second, and many lines can share even a nanosecond. So the
log is read again from a little earlier, and skipped up to the last line that was passed on.
"""

from collections import Counter
from functools import lru_cache

from streamsrv.client.lines import split_lines
from streamsrv.protocols import crilog
from streamsrv.wire.remote.http import HttpError

_SECOND = 10**9


class LogComplaint(HttpError):
    """A kubelet has written an error into the body of a log, as when the container is removed."""


class LogCursor:
    """The place after the last line that was passed on. One reader of one container owns it.

    Call `rewind` before each request, which must ask for timestamps, and give `filter` its lines.
    """

    def __init__(self, *, keep_timestamps: bool) -> None:
        self.has_gap = False  # the lines up to our place are no longer in the log
        self._keep_timestamps = keep_timestamps
        self._time: int | None = None  # the timestamp of the last line
        self._newest = 0  # stdout and stderr are stamped apart, so times can step back a little
        self._last: bytes | None = None  # if None, the place is after every line up to `_newest`
        self._alike: Counter[int] = Counter()  # the hashes of the lines that have `_time`
        self._repeats = 0  # how often `_last` is still to come
        self._is_skipping = self._expects_overlap = self._has_reached_newest = False

    @property
    def has_caught_up(self) -> bool:
        return not self._is_skipping or self._has_reached_newest

    def rewind(self, *, same_run: bool) -> str | None:
        """Returns the request's `sinceTime`, or None if nothing has been read yet."""
        if self._time is None:
            return None
        self._is_skipping = True
        self._expects_overlap = same_run
        self._has_reached_newest = False
        self._repeats = self._alike[hash(self._last)]
        return crilog.format_time(self._time - _SECOND).decode().partition(".")[0] + "Z"

    def settle(self, unfinished: bytes) -> None:
        """Call it at the end of a `tailLines` request, which may have begun among equal lines."""
        if self._time is None and (time := time_of(unfinished)):
            self._time = self._newest = time - 1
        self._last = None

    def is_ahead(self, line: bytes) -> bool:
        return line.endswith(b"\n") and (time_of(line) or 0) > self._newest

    def filter(self, lines: bytes) -> bytes:
        """The lines that are new. Raises `LogComplaint` for one with no timestamp."""
        new = []
        for line in split_lines(lines):
            if (time := time_of(line)) is None:
                if self._is_skipping and lines.endswith(b"\n"):
                    continue  # the rest of a long line that began before `sinceTime`
                raise LogComplaint(f"the server says: {line[:200].decode(errors='replace')}")
            if self._is_skipping and self._is_old(line, time):
                continue
            if time != self._time:
                self._time, self._newest = time, max(time, self._newest)
                self._alike.clear()
            self._last = line
            self._alike[hash(line)] += 1
            new.append(line if self._keep_timestamps else line.partition(b" ")[2])
        ending = b"\n" if new and lines.endswith(b"\n") else b""
        return b"\n".join(new) + ending

    def _is_old(self, line: bytes, time: int) -> bool:
        if self._expects_overlap and time > self._newest + 1:
            self.has_gap = True
        self._expects_overlap = False
        if time > self._newest:
            self._is_skipping = False
            return False
        if self._last is None and time == self._newest:
            self._has_reached_newest = True
        if line == self._last:
            self._repeats -= 1
            self._is_skipping = self._repeats > 0
        return True


def time_of(line: bytes) -> int | None:
    stamp = line[:36].partition(b" ")[0]
    if len(stamp) == 30 and stamp[20:29].isdigit() and (second := _second(stamp[:19] + stamp[29:])):
        return second + int(stamp[20:29])  # the usual form, whose seconds repeat
    return crilog.parse_time(stamp)


_second = lru_cache(16)(crilog.parse_time)
