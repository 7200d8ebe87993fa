"""A job's stdin in the holder: the pipe from its writer, and what is on its way to the command."""

import os
from contextlib import suppress

import trio

from streamsrv.common.tasks import Notifier
from streamsrv.server.exec.buffers import CommandBuffers
from streamsrv.server.unix.pipes import GROWN_CAPACITY, PipeReader, PipeWriter
from streamsrv.server.unix.syscalls import tee
from .calls import Claim
from .ownership import Ownership

_TEE_SIZE = GROWN_CAPACITY // 2


class JobInput:
    """Carries out what `Ownership` decides about the input. The job owns it, and calls `close`.

    A byte counts as taken once it is read from the writer's pipe: from then on it reaches the
    command, whatever happens to the writer. What is still in the pipe at a takeover is dropped.
    """

    def __init__(self, ownership: Ownership, buffers: CommandBuffers) -> None:
        self._ownership = ownership
        self._buffers = buffers
        self._changed = Notifier()
        self._source: PipeReader | None = None
        self._flushed = b""  # taken, and not yet given to the pump

    def take_over(self, claim: Claim) -> PipeWriter | None:
        """If the client may be the writer, return its end of a new pipe, which the caller owns."""
        read_end, write_end = os.pipe()  # first, so that a lack of descriptors disturbs nobody
        source, pipe = PipeReader(read_end), PipeWriter(write_end)
        if not self._ownership.take_over(claim):
            source.close()
            pipe.close()
            return None
        self._set_source(source)
        return pipe

    async def flush(self, turn: int, *, end: bool) -> None:
        """Take all that the writer's pipe holds, without waiting for the command to read it."""
        while self._flushed and self._ownership.is_writing(turn):  # which bounds what is held
            await self._changed.wait()
        if not self._ownership.is_writing(turn):
            return
        if self._source:
            self._flushed = self._read_all(self._source)
            self._buffers.add(len(self._flushed))
            self._ownership.take(self._flushed)
            self._source.wake()
        if end:
            self._ownership.stop_input("ended")
            self._set_source(None)
        self._changed.notify()

    async def wait_for_change(self, turn: int, taken: int | None) -> None:
        while self._ownership.is_writing(turn) and taken in (None, self._ownership.input.taken):
            await self._changed.wait()

    async def receive(self, stdin: object, nursery: trio.Nursery) -> bytes:
        """The next bytes for the command. Empty once the input has ended.

        Meanwhile, bulk input goes straight to `stdin` if that has room, which saves a copy.
        """
        while not self._flushed and self._ownership.input.phase != "ended":
            if not (source := self._source):
                await self._changed.wait()
                continue
            self._buffers.adopt_pipe(source, nursery)
            with suppress(trio.ClosedResourceError):  # by a takeover or a flush
                await trio.lowlevel.wait_readable(source.fileno())
                if self._flushed or self._tee(source, stdin):
                    continue
                data = source.receive_nowait(GROWN_CAPACITY)
                if data:
                    self._take(data)
                    return data
                if data is not None:  # the writer has gone, which is not the input's end
                    self._set_source(None)
        data, self._flushed = self._flushed, b""
        self._buffers.add(-len(data))
        self._changed.notify()
        return data

    def close(self) -> None:
        """The command reads no more."""
        self._ownership.stop_input("closed")
        self._set_source(None)

    def _read_all(self, source: PipeReader) -> bytes:
        with suppress(BlockingIOError):
            return os.read(source.fileno(), GROWN_CAPACITY)
        return b""

    def _tee(self, source: PipeReader, stdin: object) -> bool:
        if (
            not isinstance(stdin, PipeWriter)
            or min(source.capacity, stdin.capacity) < GROWN_CAPACITY
        ):
            return False
        if size := tee(source.fileno(), stdin.fileno(), _TEE_SIZE):
            self._take(os.read(source.fileno(), size))
        return bool(size)

    def _take(self, data: bytes) -> None:
        self._ownership.take(data)
        self._changed.notify()

    def _set_source(self, source: PipeReader | None) -> None:
        if self._source:
            self._source.close()
        self._source = source
        self._changed.notify()
