"""Reading a command's output to its end, when its children may hold the stream open."""

import math

import trio

from streamsrv.common import limits
from .pipes import PipeReader

# More than a pipe holds, so that nothing which the command itself wrote is cut off
_MAX_AFTER_TIMEOUT = 2 * limits.MiB
# A child that writes faster than the client reads never uses up the wait, so bytes are capped too.
_MAX_AFTER_EXIT = 16 * limits.MiB


class OutputDrain:
    """Reads one output stream of a command, and can end it before its EOF.

    A background child can hold the stream open for ever. If the owner calls `limit`, then
    `receive_some` reports EOF once it has waited that long in total, and sets `was_cut`. One task
    reads, and any task may call `limit`. The drain does not close the stream.
    """

    def __init__(self, stream: trio.abc.ReceiveStream) -> None:
        self.was_cut = False
        self._stream = stream
        self._pipe = stream if isinstance(stream, PipeReader) else None
        self._waiting: trio.CancelScope | None = None
        self._wait_budget = math.inf
        self._limited_at = math.inf
        self._overdue_at = math.inf
        self._bytes_since_limit = 0
        self._bytes_since_timeout = 0

    def limit(self, seconds: float) -> None:
        """Allow `seconds` more of waiting for data. Time spent outside a read does not count."""
        self._wait_budget, self._limited_at = seconds, trio.current_time()
        self._overdue_at = self._limited_at + seconds
        if self._waiting:
            self._waiting.deadline = self._overdue_at
        elif self._pipe:
            self._pipe.wake()

    async def receive_some(self, max_bytes: int | None = None) -> bytes | bytearray:
        while self._pipe and self._wait_budget == math.inf:  # no cancel scope: it slows each echo
            if (piece := await self._pipe.receive_once(max_bytes)) is not None:
                return piece
        began = trio.current_time()
        if began > self._overdue_at and self._bytes_since_limit > _MAX_AFTER_EXIT:
            self._wait_budget = 0
        data: bytes | bytearray = b""
        with trio.move_on_at(began + self._wait_budget) as self._waiting:
            data = await self._stream.receive_some(max_bytes)
        timed_out, self._waiting = self._waiting.cancelled_caught, None
        if self._wait_budget < math.inf:
            waited = trio.current_time() - max(began, self._limited_at)
            self._wait_budget = max(0, self._wait_budget - waited)
            self._bytes_since_limit += len(data)
        return self._receive_buffered(max_bytes) if timed_out else data

    def _receive_buffered(self, max_bytes: int | None) -> bytes:
        """Read without waiting. A busy event loop can time out although the pipe holds data."""
        data = None
        if self._pipe and self._bytes_since_timeout <= _MAX_AFTER_TIMEOUT:
            data = self._pipe.receive_nowait(max_bytes)
        if data is None:
            self.was_cut = True
            return b""
        self._bytes_since_timeout += len(data)
        return data
