"""Sessions as asciicast v2 files."""

import codecs
import json
import math
import os
import shlex
import threading
import time
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial
from io import FileIO
from pathlib import Path

import trio

from streamsrv.common import limits
from streamsrv.common.errors import StreamError
from streamsrv.protocols.remotecommand import Stream, TerminalSize
from streamsrv.server.builtinflags import as_shown
from streamsrv.server.request import Request
from streamsrv.server.settings import Settings
from streamsrv.server.unix.disk import on_recording_disk
from .casts import recording_path

_DEFAULT_SIZE = TerminalSize(80, 24)
_PAGE = 4096
_MIN_EVENT_SIZE = 64  # enough for any resize, or any one character
_PIECE = 16 * limits.KiB  # the most that is encoded in one turn of the event loop
_CANCELLED_CLOSE_TIMEOUT = 1
_Utf8Decoder = codecs.getincrementaldecoder("utf-8")
_KINDS = {Stream.STDIN: "i", Stream.STDOUT: "o", Stream.STDERR: "o"}


class _CastFile:
    """A recording's file. Its methods block and raise `OSError`, and are called in threads.

    A thread that was given up on may still be at work, so the methods exclude each other.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: FileIO | None = None
        self._closed = False
        self._lock = threading.Lock()

    def append(self, lines: bytes, offset: int) -> None:
        """Add all of `lines` or nothing. At offset 0, this creates the file."""
        with self._lock:
            if self._closed:
                return
            if not self._file:
                self._file = FileIO(self._path, "x", opener=partial(os.open, mode=0o600))
            written = 0
            try:
                while written < len(lines):
                    written += os.pwrite(self._file.fileno(), lines[written:], offset + written)
            except OSError:
                with suppress(OSError):
                    if offset:
                        self._file.truncate(offset)
                    else:
                        self._path.unlink()
                raise

    def close(self) -> None:
        with self._lock, suppress(OSError):
            self._closed = True
            if self._file:
                self._file.close()


class Recording:
    """The recording of one session or job. `open_recording` owns it.

    With a `limit` there is no terminal, and only so many bytes of each stream are recorded.

    Each method returns once its event is in the file. So whatever is passed on afterwards has been
    recorded, and a slow disk slows this session and nothing else. Several tasks may call at once.
    After a failed write they raise `StreamError`, since a session that must be recorded may not go
    on without it.

    Writes are unbuffered, and no line crosses a page boundary. A crash cuts a write at such a
    boundary, so the file keeps whole lines and still plays.
    """

    def __init__(
        self, folder: Path, request: Request, *, with_input: bool, limit: int | None = None
    ) -> None:
        self._request = request
        self._limit = limit
        self._file = _CastFile(recording_path(folder, request.id))
        self._began = time.monotonic()
        self._length = 0
        self._failure = ""
        self._writing = trio.Lock()
        streams = [Stream.STDOUT, Stream.STDERR, *[Stream.STDIN] * with_input]
        self._room = dict.fromkeys(streams, math.inf if limit is None else limit)
        # A character may be split between two reads.
        self._decoders = {stream: _Utf8Decoder("replace") for stream in streams}

    def takes(self, stream: Stream) -> bool:
        """While it does, the stream's bytes must take no shortcut past `add`."""
        return stream in self._room

    async def start(self, size: TerminalSize | None) -> None:
        request = self._request
        width, height = size if size and all(size) else _DEFAULT_SIZE
        header = {"version": 2, "width": width, "height": height, "timestamp": int(time.time())}
        target = f"{request.namespace}/{request.pod}/{request.container}"
        title = f"{request.user}: {request.verb} {target}"
        command = shlex.join(as_shown(request.command))
        kind = {} if self._limit is None else {"terminal": False}
        who = {
            name: getattr(request, name) for name in ("user", "groups", "identity", "candidates")
        }
        line = json.dumps({**header, "title": title, "command": command, **kind, **who})
        await self._write(_padded(line, 0))

    async def add(self, stream: Stream, data: bytes | bytearray) -> None:
        if not self.takes(stream):
            return
        kept, decoder = (
            memoryview(data)[: int(min(self._room[stream], len(data)))],
            self._decoders[stream],
        )
        self._room[stream] -= len(kept)
        for start in range(0, len(kept), _PIECE):
            await self._event(_KINDS[stream], decoder.decode(kept[start : start + _PIECE]))
        if len(kept) < len(data):
            del self._room[stream]
            await self._event(_KINDS[stream], decoder.decode(b"", final=True))
            await self._event("m", f"{stream.name.lower()} was cut after {self._limit} bytes")

    async def resize(self, size: TerminalSize) -> None:
        await self._event("r", f"{size.width}x{size.height}")

    async def flush(self) -> None:
        """Record the start of any character whose end never came."""
        for stream, decoder in self._decoders.items():
            await self._event(_KINDS[stream], decoder.decode(b"", final=True))

    async def aclose(self) -> None:
        try:
            with suppress(StreamError):
                await self.flush()
            async with self._writing:  # after the events that other tasks are still writing
                await on_recording_disk(self._file.close)
        except trio.Cancelled:
            with trio.move_on_after(_CANCELLED_CLOSE_TIMEOUT, shield=True):
                await on_recording_disk(self._file.close)
            raise

    async def _event(self, kind: str, text: str) -> None:
        if text:
            async with self._writing:
                opening = f'[{time.monotonic() - self._began:.6f}, "{kind}", '
                await self._write(_event_lines(opening, text, self._length))

    async def _write(self, lines: str) -> None:
        if not self._failure:
            # This stands if the wait is cancelled, since the file's length is then unknown.
            self._failure = "a write was interrupted"
            try:
                with trio.fail_after(limits.RECORDING_TIMEOUT):
                    await on_recording_disk(self._file.append, lines.encode(), self._length)
                self._failure = ""
            except OSError as error:
                self._failure = error.strerror or str(error)
            except trio.TooSlowError:
                self._failure = f"the disk did not answer within {limits.RECORDING_TIMEOUT}s"
        if self._failure:
            raise StreamError(f"the session cannot be recorded: {self._failure}")
        self._length += len(lines)


@asynccontextmanager
async def open_recording(
    settings: Settings, request: Request, size: TerminalSize | None, *, has_terminal: bool
) -> AsyncIterator[Recording | None]:
    """Record within the block. None if this server records nothing."""
    if not (folder := settings.record_dir):
        yield None
        return
    limit = None if has_terminal else settings.record_stream_size
    recording = Recording(folder, request, with_input=settings.record_input, limit=limit)
    async with aclosing(recording):
        await recording.start(size)
        yield recording


def _event_lines(opening: str, text: str, offset: int) -> str:
    """`text` as one event at `offset`, or as several where it would cross a page boundary."""
    lines, start = "", 0
    while start < len(text):
        at = offset + len(lines)
        size = room = _PAGE - at % _PAGE - len(opening) - len("]\n")
        while len(quoted := json.dumps(piece := text[start : start + size])) > room:
            size = len(piece) * room // len(quoted)
        lines += _padded(f"{opening}{quoted}]", at)
        start += len(piece)
    return lines


def _padded(line: str, offset: int) -> str:
    """End the line, filling its page with spaces if too little would be left for the next."""
    left = -(offset + len(line) + 1) % _PAGE
    return line + " " * (left if left < _MIN_EVENT_SIZE else 0) + "\n"
