"""Reading a command's output to its end, when its children may hold the stream open."""

import math

import trio

from .. import limits
from .pipes import PipeReader

# More than a pipe holds, so it covers all that the command itself wrote
_LEFT_BY_COMMAND = 2 * limits.MiB
# A child that floods a slow client hardly ever makes us wait, so it would never run out of time.
_LEFT_TO_CHILDREN = 16 * limits.MiB


class OutputDrain:
    """Reads `stream` until EOF or, after `limit`, until it has waited that long in all."""

    def __init__(self, stream: trio.abc.ReceiveStream) -> None:
        self._stream = stream
        self._pipe = stream if isinstance(stream, PipeReader) else None
        self._waiting: trio.CancelScope | None = None
        self._patience = math.inf
        self._limited_at = math.inf
        self._overdue_at = math.inf
        self._since_limit = 0
        self._since_timeout = 0

    def limit(self, seconds: float) -> None:
        """The command has exited. Time between calls of `receive_some` does not count."""
        self._patience, self._limited_at = seconds, trio.current_time()
        self._overdue_at = self._limited_at + seconds
        if self._waiting:
            self._waiting.deadline = self._overdue_at
        elif self._pipe:
            self._pipe.wake()

    async def receive_some(self, max_bytes: int | None = None) -> bytes | bytearray:
        while self._pipe and self._patience == math.inf:  # a cancel scope would slow every echo
            if (piece := await self._pipe.receive_once(max_bytes)) is not None:
                return piece
        began = trio.current_time()
        if began > self._overdue_at and self._since_limit > _LEFT_TO_CHILDREN:
            self._patience = 0
        data: bytes | bytearray = b""
        with trio.move_on_at(began + self._patience) as self._waiting:
            data = await self._stream.receive_some(max_bytes)
        timed_out, self._waiting = self._waiting.cancelled_caught, None
        if self._patience < math.inf:
            waited = trio.current_time() - max(began, self._limited_at)
            self._patience = max(0, self._patience - waited)
            self._since_limit += len(data)
        return self._what_is_left(max_bytes) if timed_out else data

    def _what_is_left(self, max_bytes: int | None) -> bytes:
        """The time may have gone on other sessions' work, with data waiting all along."""
        if not self._pipe or self._since_timeout > _LEFT_BY_COMMAND:
            return b""
        data = self._pipe.receive_nowait(max_bytes) or b""
        self._since_timeout += len(data)
        return data
