"""One named job: its process, its result, and the record of both."""

import logging
import signal
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from datetime import UTC, datetime
from typing import Literal

import trio
from msgspec.structs import replace

from streamsrv.common.errors import StreamError, Unsupported
from streamsrv.common.process import Process
from streamsrv.common.tasks import STREAM_GONE, background
from streamsrv.protocols.remotecommand import Stream, TerminalSize
from streamsrv.server.observe.recording import Recording
from streamsrv.server.session.buffers import JobBuffers
from streamsrv.server.statemachine import StateMachine, Table
from streamsrv.server.unix.drain import OutputDrain
from streamsrv.server.unix.pipes import DEFAULT_CAPACITY, GROWN_CAPACITY, PipeReader

from .calls import JobStatus
from .input import JobInput
from .output import JobOutput
from .spool import Spool
from .store import JobFolder, on_job_disk

logger = logging.getLogger(__name__)

_REDRAW_PAUSE = 0.05  # for a program to see the first of two sizes

NamedJobState = Literal["starting", "running", "draining", "stopping", "closing", "ended"]
NamedJobEvent = Literal["start", "exit", "fail", "finish", "record"]
NAMED_JOB: Table[NamedJobState, NamedJobEvent] = {
    "starting": {"start": "running", "record": "ended"},
    "running": {"exit": "draining", "fail": "stopping", "finish": "closing"},
    # The command has exited, and the rest of its output goes to the spool.
    "draining": {"finish": "closing", "fail": "closing"},
    # The command has been hung up. It is killed unless it finishes within `--drain-timeout`.
    "stopping": {"finish": "closing"},
    "closing": {"record": "ended"},  # its streams are released, and its result is stored
    "ended": {},
}


class NamedJob:
    """A command that runs whether or not a client is attached. `NAMED_JOB` is its lifetime.

    The job table owns it. The table calls `run` once, unless the job is one that it has restored,
    and then `end`. The other methods may be called at any time.
    """

    def __init__(self, status: JobStatus, folder: JobFolder, spool: Spool) -> None:
        self.lifetime = StateMachine(NAMED_JOB)
        self.folder = folder
        self.input = JobInput(is_open=status.stdin)
        self.output = JobOutput(spool, folder, is_terminal=status.tty)
        self.has_result = trio.Event()
        self._status = status
        self._code: int | None = None
        self._failure = ""
        self._process: Process | None = None
        self._recording: Recording | None = None
        self._size: TerminalSize | None = None

    @property
    def status(self) -> JobStatus:
        streams = self.output.spool.streams
        return replace(
            self._status,
            blocked=self.output.is_blocked,
            stdin_bytes=self.input.total or self._status.stdin_bytes,
            stdout_bytes=streams[Stream.STDOUT].end,
            stderr_bytes=streams[Stream.STDERR].end,
            kept_bytes=self.output.spool.held,
        )

    @property
    def finished(self) -> datetime | None:
        return self._status.finished

    async def run(
        self,
        open_process: Callable[[], AbstractAsyncContextManager[Process]],
        size: TerminalSize | None,
        recording: Recording | None,
        buffers: JobBuffers,
        drain_timeout: float,
    ) -> None:
        """Takes ownership of `recording`. Returns when the command's streams are released."""
        async with AsyncExitStack() as stack:
            if recording:
                stack.push_async_callback(recording.aclose)
                await recording.start(size)
            process = await stack.enter_async_context(open_process())
            nursery = await stack.enter_async_context(background())
            # This comes before stdin is closed, so that the command cannot take that for its end.
            stack.callback(self._send_signal_if_possible, signal.SIGKILL)
            self._process, self._recording, self._size = process, recording, size
            buffers.adopt(process, nursery)
            self.lifetime.handle("start")
            nursery.start_soon(self._collect_result, process, buffers, drain_timeout)
            if process.stdin:
                nursery.start_soon(self._copy_input, process.stdin, buffers, nursery)
            if self._failure:  # while it was starting
                self.fail(self._failure)
            await self.lifetime.wait_while("running", "draining")
            with trio.move_on_after(drain_timeout):
                await self.lifetime.wait_while("stopping")

    def fail(self, why: str) -> None:
        """Hang the command up, and make `why` its result. The first reason counts."""
        if self.lifetime.state not in ("closing", "ended"):
            self._failure = self._failure or why
        if self.lifetime.handle("fail") == "stopping":
            self._send_signal_if_possible(signal.SIGHUP)
            self._send_signal_if_possible(signal.SIGCONT)  # or a stopped one would miss SIGHUP

    async def end(self) -> None:
        """Store the result, unless it is stored already, and only then make it known."""
        self.lifetime.handle("finish")
        self._process = self._recording = None
        self.output.complete()
        if self._status.state == "running" or self._code is not None:
            result = self._result()
            try:
                await on_job_disk(self.folder.append_record, result)
            except OSError as error:
                logger.error("cannot store the result of job %s: %s", result.id, error.strerror)
            self._status = result
        self.lifetime.handle("record")
        self.has_result.set()
        self.input.close()

    def send_signal(self, number: int) -> None:
        if process := self._process:
            if not process.can_signal or type(process).send_signal is Process.send_signal:
                raise Unsupported("this runtime cannot signal commands")
            process.send_signal(number)

    async def resize(self, size: TerminalSize, *, redraw: bool) -> None:
        if redraw and size == self._size:  # the kernel signals only a change of the size
            await self._set_size(size._replace(height=size.height - 1 or 2))
            await trio.sleep(_REDRAW_PAUSE)
        await self._set_size(size)

    async def _set_size(self, size: TerminalSize) -> None:
        self._size = size
        with suppress(*STREAM_GONE):
            if self._process:
                await self._process.resize(size)
            if self._recording:
                await self._recording.resize(size)

    def _send_signal_if_possible(self, number: int) -> None:
        if self._code is None:
            with suppress(StreamError):
                self.send_signal(number)

    def _result(self) -> JobStatus:
        status = replace(self.status, finished=datetime.now(UTC), blocked=False)
        if self._failure or self._code is None:
            why = self._failure or "the server stopped while the job was running"
            return replace(status, state="failed", exit_code=None, message=why)
        return replace(status, state="exited", exit_code=self._code)

    async def _collect_result(self, process: Process, buffers: JobBuffers, timeout: float) -> None:
        streams = {Stream.STDOUT: process.stdout, Stream.STDERR: process.stderr}
        outputs = {kind: OutputDrain(stream) for kind, stream in streams.items() if stream}
        async with background() as watching, trio.open_nursery() as copying:
            for kind, output in outputs.items():
                copying.start_soon(self._copy_output, kind, output, streams[kind], buffers)
            try:
                self._code = await process.wait()
                watching.start_soon(self._give_result_if_blocked)
            except StreamError as error:
                self.fail(str(error))
            self.lifetime.handle("exit")
            for output in outputs.values():
                output.limit(timeout)
        self.lifetime.handle("finish")

    async def _give_result_if_blocked(self) -> None:
        """The last output may wait long for room in the spool, and `wait` need not wait for it."""
        while not self.output.is_blocked:
            await self.output.changed.wait()
        self._status = self._result()
        self.has_result.set()

    async def _copy_output(
        self, kind: Stream, output: OutputDrain, stream: object, buffers: JobBuffers
    ) -> None:
        pipe = stream.fileno() if isinstance(stream, PipeReader) and not self._status.tty else None
        size = GROWN_CAPACITY if pipe is None else DEFAULT_CAPACITY  # `append` splices the rest
        try:
            while data := await output.receive_some(size):
                buffers.add(len(data))
                if self._recording:
                    await self._recording.output(data)
                await self.output.append(kind, data, pipe if self._code is None else None)
                buffers.add(-len(data))
                del data  # so that an idle job holds no buffer
        except STREAM_GONE:
            pass  # `Process.wait` says what happened
        except StreamError as error:
            self.fail(str(error))

    async def _copy_input(
        self, stdin: trio.abc.SendStream, buffers: JobBuffers, nursery: trio.Nursery
    ) -> None:
        try:
            await self.input.copy_to(stdin, self._recording, buffers, nursery)
        except StreamError as error:
            self.fail(str(error))
