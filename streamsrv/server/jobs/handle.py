"""A job as one client has it: a `Process`, which a worker makes from the spool and the holder."""

import re
import signal
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import trio

from streamsrv.common import limits
from streamsrv.common.detachkeys import DEFAULT_DETACH_KEYS, DetachKeys
from streamsrv.common.errors import StreamError
from streamsrv.common.process import Process
from streamsrv.common.tasks import STREAM_GONE, Notifier, background
from streamsrv.protocols.remotecommand import Stream, TerminalSize
from streamsrv.server.exec.attachment import ClientLeaves
from streamsrv.server.exec.buffers import CommandBuffers
from streamsrv.server.exec.framing import ClientFraming, StockFraming
from streamsrv.server.unix.pipes import NowaitStream, PipeWriter
from streamsrv.wire.transport.budget import Account
from . import calls
from .calls import Extent, Jobs, JobStatus
from .ownership import Seat, Wish, failure
from .store import JobFolder

_FIRST_READ = 64 * limits.KiB
# An owner says this often that it is there, and is then counted on for that long.
_RENEW_INTERVAL, _ATTENDANCE = 2, 8
_CTRL_C = b"\x03"
# A terminal would answer these again in a replay, and the answers would be typed into the job.
_TERMINAL_QUERIES = re.compile(rb"\x1b\[[0-9>?=]*[cn]|\x1b\][0-9;]+\?(?:\x07|\x1b\\)")


@dataclass(frozen=True, kw_only=True)
class Visit:
    """One session's visit to a job. It holds nothing that must be released."""

    jobs: Jobs
    state_dir: Path
    framing: ClientFraming
    status: JobStatus  # as it was when the job was found
    wish: Wish
    is_detached: bool = False  # it ends once the job has all input, with exit code 0
    is_glance: bool = False  # it ends after the output that `status` counts, with exit code 0
    size: TerminalSize | None = None

    @property
    def is_rejoining(self) -> bool:
        """Whether the job was there before this client asked for it."""
        is_own = self.status.started_by == self.framing.session.request.id
        return not (is_own or self.wish.is_resuming)


@asynccontextmanager
async def open_handle(visit: Visit) -> AsyncIterator["JobHandle"]:
    """Raises `StreamError` at once if the client cannot have what it asks for."""
    seat = Seat(visit.wish, visit.status)
    with CommandBuffers(visit.framing.session.budget) as buffers:
        async with background() as nursery:
            handle = JobHandle(visit, seat, buffers, nursery)
            try:
                if seat.takes_over_at_once:
                    await handle.stdin.take_over()
                if visit.size and visit.is_rejoining:
                    await handle.resize(visit.size)
                if visit.wish.is_owner and visit.wish.offsets and handle.confirms_by_reading:
                    nursery.start_soon(handle.keep_renewing)
                yield handle
            finally:
                handle.stdin.close_pipe()


class JobHandle(Process):
    """The streams and the result of a job, as far as its `Seat` allows. `open_handle` owns it.

    The job goes on when it is closed. `changed` is notified whenever the seat has changed.
    """

    can_signal = False  # so a client that leaves hangs nothing up
    stdin: "_HandleStdin"

    def __init__(
        self, visit: Visit, seat: Seat, buffers: CommandBuffers, nursery: trio.Nursery
    ) -> None:
        self.visit = visit
        self.seat = seat
        self.changed = Notifier()
        # Kubernetes' protocols have no acknowledgement, so there what was sent counts as read.
        self.confirms_by_reading = isinstance(visit.framing, StockFraming)
        self.stdin = _HandleStdin(self, buffers, nursery)
        readers = {stream: _SpoolReader(self, stream) for stream in seat.offsets}
        self.stdout, self.stderr = readers.get(Stream.STDOUT), readers.get(Stream.STDERR)
        self._id = visit.status.id
        self._call = visit.jobs.call
        self._must_redraw = visit.is_rejoining

    async def wait(self) -> int:
        if self.visit.is_detached:
            return await self._wait_detached()
        if self.visit.is_glance:
            ends = self.visit.status.output_bytes
            while any(offset < ends(stream) for stream, offset in self.seat.offsets.items()):
                await self.changed.wait()
            return 0
        status, call = self.visit.status, calls.WaitForEnd(self._id, not self.seat.offsets)
        while status.state == "running":
            status = await self._call(call)
        while (code := self.seat.exit_code(status)) is None:
            await self.changed.wait()
        if self.visit.status.state == "exited" and self.visit.wish.input == "type":
            await self.visit.framing.notify(
                f"job {status.name} has ended; to start it anew, remove it with "
                f"streamsrv:rm {status.name}"
            )
        return code

    async def resize(self, size: TerminalSize) -> None:
        if self.visit.wish.is_owner and self.visit.status.tty:
            redraw, self._must_redraw = self._must_redraw, False
            with suppress(StreamError):  # `wait` reports what has become of the job
                await self._call(calls.ResizeJob(self._id, size, redraw))

    async def renew(self, stdout: int, stderr: int, seconds: float) -> None:
        """The client has this much of the output, and can be counted on for `seconds`."""
        await self._call(calls.Renew(self._id, self.seat.claim, stdout, stderr, seconds))

    async def keep_renewing(self) -> None:
        offsets = self.seat.offsets
        while True:
            await trio.sleep(_RENEW_INTERVAL)
            await self.renew(offsets[Stream.STDOUT], offsets[Stream.STDERR], _ATTENDANCE)

    async def _wait_detached(self) -> int:
        if self.visit.status.state == "failed":
            raise failure(self.visit.status)
        while not self.seat.is_input_delivered:
            await self.changed.wait()
        if self.visit.wish.input and self.seat.known.phase == "closed":
            status = await self._call(
                calls.FindJob(self.visit.status.scope, self.visit.status.name)
            )
            if status.state == "failed":
                raise failure(status)
        return 0


class _SpoolReader(trio.abc.ReceiveStream):
    """One output of a job. The worker reads the spool's files itself, where the holder says."""

    def __init__(self, handle: JobHandle, stream: Stream) -> None:
        visit, offset = handle.visit, handle.seat.offsets[stream]
        self._handle = handle
        self._visit = visit
        self._seat = handle.seat
        self._stream = stream
        self._folder = JobFolder(visit.state_dir, visit.status.id)
        self._extent = Extent(offset, offset, offset, is_last=False)
        self._unsent = 0  # the size of the last piece, which is on its way until the next call
        is_replay = visit.is_rejoining and visit.status.tty and visit.framing.has_terminal
        self._replay_end = visit.status.stdout_bytes if is_replay else 0

    async def receive_some(self, max_bytes: int | None = None) -> bytes | bytearray:
        while True:
            self._seat.offsets[self._stream] += self._unsent
            data = await self._read(max_bytes or _FIRST_READ)
            self._unsent = len(data)
            if not data:
                self._handle.changed.notify()
                return data
            replayed = self._replay_end - self._seat.offsets[self._stream]
            if replayed > 0 and self._handle.confirms_by_reading:  # else offsets must stay exact
                data = _TERMINAL_QUERIES.sub(b"", data[:replayed]) + data[replayed:]
            if data:
                return data

    async def _read(self, most: int) -> bytes | bytearray:
        budget, missing_at = self._visit.framing.session.budget, None
        while True:
            extent, offset = self._extent, self._seat.offsets[self._stream]
            if self._visit.is_glance and offset >= self._visit.status.output_bytes(self._stream):
                return b""
            if offset < extent.end:
                if offset == missing_at:  # so the segment was not dropped, but lost
                    name = self._visit.status.name
                    raise StreamError(f"the stored output of job {name} is damaged")
                size = budget.read_size(min(most, extent.end - offset))
                with Account(budget, size):
                    if data := await self._folder.read(self._stream, extent.segment, offset, size):
                        return data
                missing_at = offset
            elif extent.is_last:
                return b""
            await self._ask(offset)

    async def _ask(self, offset: int) -> None:
        visit, stream = self._visit, self._stream
        claim = self._seat.claim if self._handle.confirms_by_reading else None
        call = calls.WaitForOutput(visit.status.id, stream, offset, claim)
        self._extent = await visit.jobs.call(call)
        if gap := self._seat.skip_to(stream, self._extent.start):
            await visit.framing.report_gap(stream, gap)

    async def aclose(self) -> None:
        await trio.lowlevel.checkpoint()


class _HandleStdin(NowaitStream):
    """A client's way into a job's input. Its handle owns it, and calls `close_pipe`."""

    def __init__(self, handle: JobHandle, buffers: CommandBuffers, nursery: trio.Nursery) -> None:
        self._handle = handle
        self._visit = handle.visit
        self._seat = handle.seat
        self._id = handle.visit.status.id
        self._buffers = buffers
        self._nursery = nursery
        self._pipe: PipeWriter | None = None
        # Nobody could return to a temporary job, so there the keys are ordinary input.
        self._keys = DetachKeys(b"" if handle.visit.status.lease else DEFAULT_DETACH_KEYS)

    async def take_over(self) -> None:
        """Become the writer, or else learn why not."""
        seat = self._seat
        state, self._pipe = await self._visit.jobs.open_input(calls.OpenInput(self._id, seat.claim))
        if self._pipe:
            seat.begin_turn(state)
            self._buffers.adopt_pipe(self._pipe, self._nursery)
            self._nursery.start_soon(self._follow_turn)
        else:
            seat.learn(state)

    def close_pipe(self) -> None:
        if self._pipe:
            self._pipe.close()

    def send_nowait(self, pieces: Sequence[bytes | bytearray | memoryview]) -> int:
        if not self._pipe or self._visit.framing.has_terminal:
            return 0
        size = self._pipe.send_nowait(pieces)
        self._seat.offset += size
        return size

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        visit = self._visit
        if visit.framing.has_terminal:
            data = self._keys.filter(bytes(data))
            # A raw terminal makes no signal of Ctrl-C, and its user would have no way to leave.
            is_heard = visit.wish.input and self._seat.known.phase == "open"
            if _CTRL_C in data and not is_heard:
                raise ClientLeaves(128 + signal.SIGINT)
        if visit.wish.input:
            await self._write(memoryview(data))
        if self._keys.pressed:
            await self._flush(end=False)
            raise ClientLeaves(0, f"detached from job {visit.status.name}, which goes on")

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.checkpoint()

    async def aclose(self) -> None:
        seat = self._seat
        if self._visit.wish.input:
            seat.reach_end()
            while seat.known.phase == "open" and not self._pipe:
                await self.take_over()
            await self._flush(end=seat.ends_input)
        self._handle.changed.notify()

    async def _write(self, rest: memoryview) -> None:
        seat = self._seat
        while rest := rest[seat.skip_known(rest) :]:
            self._handle.changed.notify()
            if not self._pipe:
                await self.take_over()
                continue
            seat.offset += len(rest)
            try:
                await self._pipe.send_all(rest)
            except STREAM_GONE:  # the turn is over
                await self._learn_change(None)
            break
        self._handle.changed.notify()

    async def _flush(self, *, end: bool) -> None:
        """Return once the job has taken all that is in the pipe, or the turn is over."""
        seat = self._seat
        while seat.turn is not None and seat.known.phase == "open":
            seat.learn(await self._visit.jobs.call(calls.FlushInput(self._id, seat.turn, end)))
            if not end and seat.confirmed[0] == seat.offset:
                return

    async def _follow_turn(self) -> None:
        """Fail as soon as another client takes over. A resumable one also hears of progress."""
        while self._seat.known.phase == "open":
            taken = None if self._handle.confirms_by_reading else self._seat.known.taken
            await self._learn_change(taken)

    async def _learn_change(self, taken: int | None) -> None:
        assert self._seat.turn is not None
        call = calls.WaitForInput(self._id, self._seat.turn, taken)
        self._seat.learn(await self._visit.jobs.call(call))
        self._handle.changed.notify()
