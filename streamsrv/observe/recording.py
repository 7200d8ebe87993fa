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
from ..request import Request

_DEFAULT_SIZE = TerminalSize(80, 24)
_PAGE = 4096
_MIN_EVENT_SIZE = 64  # enough for any resize, or any one character
_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Recording:
    """The file of one terminal session. Its attachment owns it, and calls nothing after `close`.

    Writes are unbuffered, and no line crosses a page boundary. A crash cuts a write at such a
    boundary, so the file keeps whole lines and still plays. If a write fails, the method raises
    `StreamError`, since a session that must be recorded may not go on without it.
    """

    def __init__(
        self, folder: Path, request: Request, size: TerminalSize | None, *, with_input: bool
    ) -> None:
        self._began = time.monotonic()
        self._length = 0
        # A character may be split between two reads.
        self._decoders = {kind: _Utf8Decoder("replace") for kind in ("oi" if with_input else "o")}
        path = folder / f"{request.id}.cast"
        try:
            self._fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        except OSError as error:
            raise _failure(error) from None
        width, height = size if size and all(size) else _DEFAULT_SIZE
        header = {"version": 2, "width": width, "height": height, "timestamp": int(time.time())}
        target = f"{request.namespace}/{request.pod}/{request.container}"
        title = f"{request.user}: {request.verb} {target}"
        line = json.dumps({**header, "title": title, "command": shlex.join(request.command)})
        try:
            self._write(_padded(line, 0).encode())
        except StreamError:
            os.close(self._fd)
            path.unlink()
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
        """Write `text` as one event, or as several where it would cross a page boundary."""
        opening = f'[{time.monotonic() - self._began:.6f}, "{kind}", '
        lines, start = "", 0
        while start < len(text):
            offset = self._length + len(lines)
            size = room = _PAGE - offset % _PAGE - len(opening) - len("]\n")
            while len(quoted := json.dumps(piece := text[start : start + size])) > room:
                size = len(piece) * room // len(quoted)
            lines += _padded(f"{opening}{quoted}]", offset)
            start += len(piece)
        self._write(lines.encode())

    def _write(self, lines: bytes) -> None:
        written = 0
        try:
            while written < len(lines):
                written += os.pwrite(self._fd, lines[written:], self._length + written)
        except OSError as error:
            with suppress(OSError):
                os.ftruncate(self._fd, self._length)
            raise _failure(error) from None
        self._length += written


def _padded(line: str, offset: int) -> str:
    """End the line, filling its page with spaces if too little would be left for the next."""
    left = -(offset + len(line) + 1) % _PAGE
    return line + " " * (left if left < _MIN_EVENT_SIZE else 0) + "\n"


def _failure(error: OSError) -> StreamError:
    return StreamError(f"the session cannot be recorded: {error.strerror}")
