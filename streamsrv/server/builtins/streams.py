"""A worker's ends of a named job's streams: reading its spool, and writing to its input."""

import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from pathlib import Path

import trio

from streamsrv.common import limits
from streamsrv.common.errors import StreamError
from streamsrv.common.tasks import STREAM_GONE, background
from streamsrv.protocols.remotecommand import Stream
from streamsrv.server.jobs import calls
from streamsrv.server.jobs.calls import Extent, InputState, Jobs, JobStatus, Reader
from streamsrv.server.jobs.store import JobFolder
from streamsrv.server.session.buffers import JobBuffers
from streamsrv.server.unix.pipes import PipeWriter
from streamsrv.wire.transport.budget import Account, Budget

_FIRST_READ = 64 * limits.KiB
_RECENT = 256 * limits.KiB

# Sends the output at an offset. It may return how much to read next.
SendOutput = Callable[[Stream, int, bytes | bytearray], Awaitable[int | None]]
ReportGap = Callable[[Stream, int], Awaitable[None]]


@dataclass(frozen=True)
class JobHandle:
    """One job, as a session sees it. It holds nothing that must be released."""

    jobs: Jobs
    status: JobStatus  # as it was when the job was found
    session_id: str
    state_dir: Path
    budget: Budget

    @property
    def recent_offset(self) -> int:
        """Where the replay begins for a terminal that joins a terminal job."""
        return max(0, self.status.stdout_bytes - _RECENT) if self.status.tty else 0

    @property
    def is_rejoined(self) -> bool:
        """Whether the job was there before this session asked for it."""
        return self.status.started_by != self.session_id

    async def exit_code(self) -> int:
        """Wait for the job's result. Raises `StreamError` if it has failed."""
        return _code_of(await self._wait_for_end())

    async def _wait_for_end(self) -> JobStatus:
        while (status := await self.jobs.call(calls.WaitForEnd(self.status.id))).state == "running":
            pass
        return status

    async def copy_outputs(
        self, offsets: Mapping[Stream, int], reader: Reader, send: SendOutput, report_gap: ReportGap
    ) -> int:
        """Send these streams to their ends, and then do as `exit_code`.

        The worker reads the spool's files itself.
        """
        async with trio.open_nursery() as nursery:
            for stream, offset in offsets.items():
                copy = _SpoolSender(self, stream, offset, reader, send)
                nursery.start_soon(copy.run, report_gap)
            status = await self._wait_for_end()
        return _code_of(status)

    @asynccontextmanager
    async def writing(
        self, writer: str, offset: int, *, append: bool
    ) -> AsyncIterator["InputWriter"]:
        """Take over the job's input, for a client whose own input goes on at `offset`."""
        call = calls.OpenInput(self.status.id, writer, append)
        state, pipe = await self.jobs.open_input(call)
        with closing(pipe), JobBuffers(self.budget) as buffers:
            async with background() as nursery:
                buffers.adopt_pipe(pipe, nursery)
                yield InputWriter(self, state, pipe, offset, append=append)


class _SpoolSender:
    """Sends one stream of a job from its spool to a client. `JobHandle.copy_outputs` owns it."""

    def __init__(
        self, job: JobHandle, stream: Stream, offset: int, reader: Reader, send: SendOutput
    ) -> None:
        self._job = job
        self._folder = JobFolder(job.state_dir, job.status.id)
        self._stream = stream
        self._offset = offset
        self._reader = reader
        self._send = send
        self._room = _FIRST_READ
        self._missing_at: int | None = None  # where a segment's file was found to be gone

    async def run(self, report_gap: ReportGap) -> None:
        next_end = 0
        while True:
            was_missing = self._offset == self._missing_at
            extent = await self._ask(0 if was_missing else next_end)
            if extent.start > self._offset:
                await report_gap(self._stream, extent.start - self._offset)
                self._offset = extent.start
            elif was_missing:  # so the segment was not dropped, but lost
                raise StreamError(f"the stored output of job {self._job.status.name} is damaged")
            await self._send_up_to(extent.end, extent.segment)
            if extent.is_last and self._offset == extent.end:
                return
            next_end = extent.next_end

    async def _ask(self, next_end: int) -> Extent:
        """What is known of the next segment is sent meanwhile, so that the link does not idle."""
        call = calls.WaitForOutput(self._job.status.id, self._stream, self._offset, self._reader)
        if not next_end:
            return await self._job.jobs.call(call)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._send_up_to, next_end, self._offset)
            extent = await self._job.jobs.call(call)
        return extent

    async def _send_up_to(self, end: int, segment: int) -> None:
        budget = self._job.budget
        while (offset := self._offset) < end and offset != self._missing_at:
            size = budget.read_size(min(self._room, end - offset))
            with Account(budget, size):
                if data := await self._folder.read(self._stream, segment, offset, size):
                    self._room = await self._send(self._stream, offset, data) or self._room
                else:
                    self._missing_at = offset
            self._offset += len(data)
            del data  # so that an idle session holds no buffer


class InputWriter:
    """One turn at a job's input. It is valid within the block of `JobHandle.writing`.

    The client may send bytes that the job already has, and those are skipped. If it begins again
    from the first byte, as a retry does, they are checked too: another input must not be spliced
    onto the half that the job has. After the turn is over, input is dropped.
    """

    def __init__(
        self, job: JobHandle, state: InputState, pipe: PipeWriter, offset: int, *, append: bool
    ) -> None:
        if offset > state.taken and not state.ended:
            raise taken_over(job.status)
        self.state = state
        self.has_ended = False
        self._job = job
        self._opened = state
        self._pipe = pipe
        self._offset = offset
        self._checksum = None if offset or append or state.ended else 0

    @property
    def is_over(self) -> bool:
        """As of the last call of `wait_for_change`."""
        return self.state.ended or self.state.turn != self._opened.turn

    async def send(self, data: bytes | bytearray | memoryview) -> None:
        view = memoryview(data)
        if (skip := self._opened.taken - self._offset) > 0:
            self._check_repeat(view[:skip])
        self._offset += len(view)
        try:
            await self._pipe.send_all(view[max(0, skip) :])
        except STREAM_GONE:
            self._pipe.close()

    def send_nowait(self, pieces: Sequence[bytes | bytearray | memoryview]) -> int:
        """Return how much was taken. Input that the job already has is left to `send`."""
        if self._offset < self._opened.taken:
            return 0
        self._offset += (size := self._pipe.send_nowait(pieces))
        return size

    async def end(self) -> None:
        """Give the command the end of its input, after all that has been sent."""
        if self._offset < self._opened.taken and not self._opened.ended:
            raise self._differs()
        self.has_ended = True
        await self._job.jobs.call(calls.EndInput(self._job.status.id, self._opened.turn))
        self._pipe.close()

    async def wait_for_change(self, *, in_taken: bool) -> None:
        """Update `state` once the turn is over or, with `in_taken`, the job has taken more."""
        taken = self.state.taken if in_taken else None
        call = calls.WaitForInput(self._job.status.id, self._opened.turn, taken)
        self.state = await self._job.jobs.call(call)

    def _check_repeat(self, repeat: memoryview) -> None:
        if self._checksum is None:
            return
        self._checksum = zlib.crc32(repeat, self._checksum)
        head = self._opened.head[self._offset :][: len(repeat)]
        is_last = self._offset + len(repeat) == self._opened.taken
        if repeat[: len(head)] != head or (is_last and self._checksum != self._opened.checksum):
            raise self._differs()

    def _differs(self) -> StreamError:
        return StreamError(
            f"job {self._job.status.name} has already read {self._opened.taken} bytes of another "
            "input; send the same input again, or add to it with --append-stdin"
        )


def taken_over(status: JobStatus) -> StreamError:
    return StreamError(f"another client has taken over the input of job {status.name}")


def _code_of(status: JobStatus) -> int:
    if status.exit_code is None:
        raise StreamError(f"job {status.name} has failed: {status.message}")
    return status.exit_code
