"""Cutting a stream of bytes into lines and text, wherever its frames were cut. No I/O."""

import codecs

from streamsrv.common import limits
from streamsrv.common.errors import StreamError

MAX_LINE = 16 * limits.MiB


class Unread:
    """What one reader has received and not yet taken.

    A `take` method returns None if it needs more, and an empty result at the end of the stream.
    Text is UTF-8, with U+FFFD for what is not.
    """

    def __init__(self) -> None:
        self._data: bytes = b""
        self._start = 0
        self._pieces: list[bytes] = []  # the start of a line, which goes on in `_data`
        self._held = 0
        self._has_ended = False
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, data: bytes) -> None:
        """Call it only after a `take` has returned None. Empty `data` is the end of the stream."""
        self._data, self._start, self._has_ended = data, 0, not data

    def take(self, max_bytes: int | None = None) -> bytes | None:
        if self._pieces:
            self._data, self._start = self._take_to(len(self._data)), 0
        end = min(len(self._data), self._start + (max_bytes or len(self._data)))
        return self._take_to(end) or (b"" if self._has_ended else None)

    def take_text(self) -> str | None:
        if (data := self.take()) is None:
            return None
        return self._decoder.decode(data, final=not data) or (None if data else "")

    def take_line(self) -> bytes | None:
        """One line with its newline, which only the stream's last line can lack."""
        return self._take_lines_to(self._data.find(b"\n", self._start) + 1)

    def take_lines(self) -> bytes | None:
        """Like `take_line`, but all the lines that there are."""
        return self._take_lines_to(self._data.rfind(b"\n", self._start) + 1)

    def _take_lines_to(self, end: int) -> bytes | None:
        if end or self._has_ended:
            return self._take_to(end or len(self._data))
        if rest := self._data[self._start :]:
            self._pieces.append(rest)
            self._held += len(rest)
        self._data, self._start = b"", 0
        if self._held > MAX_LINE:
            raise StreamError(f"a line is longer than {MAX_LINE // limits.MiB} MiB")
        return None

    def _take_to(self, end: int) -> bytes:
        data, self._start = self._data[self._start : end], end
        if self._pieces:
            data, self._pieces, self._held = b"".join([*self._pieces, data]), [], 0
        return data


def as_bytes(text: bytes | str | None) -> bytes:
    return text.encode() if isinstance(text, str) else text or b""


def as_text(line: bytes) -> str:
    """A line without its LF or CRLF."""
    return line.decode(errors="replace").removesuffix("\n").removesuffix("\r")


def split_lines(lines: bytes) -> list[bytes]:
    """Split at LF alone, and drop it. `splitlines` would also split at CR."""
    return lines.removesuffix(b"\n").split(b"\n") if lines else []
