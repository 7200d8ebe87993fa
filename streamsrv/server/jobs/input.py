"""A named job's stdin, which one client after another writes to."""

import os
import zlib
from contextlib import suppress

import trio

from streamsrv.common.tasks import STREAM_GONE, Notifier
from streamsrv.server.observe.recording import Recording
from streamsrv.server.session.buffers import JobBuffers
from streamsrv.server.unix.pipes import GROWN_CAPACITY, PipeReader, PipeWriter
from streamsrv.server.unix.syscalls import tee

from .calls import InputState

_HEAD = 256
_TEE_SIZE = GROWN_CAPACITY // 2


class JobInput:
    """Counts what the command is given, so that a client can go on after a cut at the exact byte.

    The job owns it, runs `copy_to` while the command runs, and then calls `close`. A byte counts as
    taken once it is read from the writer's pipe: from then on it reaches the command, whatever
    happens to the writer. What is still in the pipe at a takeover is dropped, and not counted.
    """

    def __init__(self, *, is_open: bool) -> None:
        self.total = 0
        self.ended = not is_open
        self.changed = Notifier()
        self._writer = ""
        self._turn = 0
        self._ending_turn = -1
        self._source: PipeReader | None = None
        self._writer_start = 0
        self._checksum = 0
        self._head = b""

    @property
    def state(self) -> InputState:
        taken = self.total - self._writer_start
        return InputState(self._writer, self._turn, taken, self.ended, self._checksum, self._head)

    def take_over(self, writer: str, *, append: bool) -> int:
        """Return the write end of a new pipe, which the caller owns."""
        read_end, write_end = os.pipe()
        self._close_source()
        self._source = PipeReader(read_end)
        self._turn += 1
        if writer != self._writer:
            self._writer, self._writer_start = writer, self.total if append else 0
        if self.ended:
            self._close_source()
        self.changed.notify()
        return write_end

    def end_after(self, turn: int) -> None:
        if turn == self._turn:
            self._ending_turn = turn

    async def wait_for_change(self, turn: int, taken: int | None) -> None:
        while self._turn == turn and not self.ended and taken in (None, self.state.taken):
            await self.changed.wait()

    async def copy_to(
        self,
        stdin: trio.abc.SendStream,
        recording: Recording | None,
        buffers: JobBuffers,
        nursery: trio.Nursery,
    ) -> None:
        with suppress(*STREAM_GONE):  # the command has closed its stdin
            shortcut = stdin if isinstance(stdin, PipeWriter) and not recording else None
            while data := await self._take(buffers, nursery, shortcut):
                buffers.add(len(data))
                try:
                    if recording:
                        await recording.input(data)
                    await stdin.send_all(data)
                finally:
                    buffers.add(-len(data))
                del data  # so that an idle job holds no buffer
            await stdin.aclose()
        self.close()

    def close(self) -> None:
        self.ended = True
        self._close_source()
        self.changed.notify()

    async def _take(
        self, buffers: JobBuffers, nursery: trio.Nursery, shortcut: PipeWriter | None
    ) -> bytes:
        """The next bytes of whichever writer has its turn. Empty only after `end_after`.

        Meanwhile, bulk input that `shortcut` has room for goes straight there, which saves a copy.
        """
        while True:
            while not (source := self._source):
                await self.changed.wait()
            buffers.adopt_pipe(source, nursery)
            with suppress(trio.ClosedResourceError):  # another writer has taken over
                if shortcut and source.capacity == shortcut.capacity == GROWN_CAPACITY:
                    await trio.lowlevel.wait_readable(source.fileno())
                    if size := tee(source.fileno(), shortcut.fileno(), _TEE_SIZE):
                        self._count(os.read(source.fileno(), size))
                        continue
                data = await source.receive_some(GROWN_CAPACITY)
                if data or self._ending_turn == self._turn:
                    self._count(data)
                    return data
                self._close_source()

    def _count(self, data: bytes) -> None:
        self.total += len(data)
        self._checksum = zlib.crc32(data, self._checksum)
        self._head += data[: _HEAD - len(self._head)]
        self.changed.notify()

    def _close_source(self) -> None:
        if source := self._source:
            self._source = None
            source.close()
