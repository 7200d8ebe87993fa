"""Reading and writing a trio stream from the thread that works on local files."""

import io
from collections.abc import Callable
from typing import Any

from streamsrv.common.threads import in_loop

BLOCK = 256 * 1024


class BlockingFile(io.RawIOBase):
    """A trio stream as a file, for a thread of `in_thread`. The caller still owns the stream."""

    def __init__(self, stream: Any, on_progress: Callable[[int], None]) -> None:
        self._stream = stream
        self._on_progress = on_progress

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = in_loop(self._stream.receive_some, len(buffer))
        buffer[: len(data)] = data
        self._on_progress(len(data))
        return len(data)

    def write(self, data: Any) -> int:
        in_loop(self._stream.send_all, data)
        self._on_progress(len(data))
        return len(data)
