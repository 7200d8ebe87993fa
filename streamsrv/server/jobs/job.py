"""A job: a command with a name, whose far end is its stored output and its shared input."""

import logging
import signal
from contextlib import AbstractAsyncContextManager, suppress
from datetime import UTC, datetime

import trio
from msgspec.structs import replace

from streamsrv.common.errors import StreamError, Unsupported, describe
from streamsrv.common.process import Process
from streamsrv.common.tasks import STREAM_GONE, background
from streamsrv.protocols.remotecommand import Stream, TerminalSize
from streamsrv.server.exec.buffers import CommandBuffers
from streamsrv.server.exec.command import HANGUP_TIMEOUT, Command, Rules, WriteNowait, pumping
from streamsrv.server.observe.followers import Followers
from streamsrv.server.observe.recording import Recording
from streamsrv.server.unix.disk import on_job_disk
from streamsrv.server.unix.pipes import DEFAULT_CAPACITY, GROWN_CAPACITY, PipeReader
from streamsrv.server.unix.sink import OutputSink
from streamsrv.wire.transport.budget import Budget
from .calls import JobStatus
from .input import JobInput
from .output import JobOutput
from .ownership import Ownership
from .spool import Spool
from .store import JobFolder

logger = logging.getLogger(__name__)

_REDRAW_PAUSE = 0.05  # for a program to see the first of two sizes
_OUTPUT_AFTER_KILL_TIMEOUT = 3
# A command that has exited can have left this much in its two pipes and in the pump.
_LAST_OUTPUT = 2 * (GROWN_CAPACITY + DEFAULT_CAPACITY)


class Job:
    """A command that runs whether or not a client is attached, and the record of its result.

    The job table owns it. The table calls `run` once, unless the job is one that it has restored,
    and then `end`. The other methods may be called at any time.
    """

    def __init__(self, status: JobStatus, folder: JobFolder, spool: Spool, budget: Budget) -> None:
        self.record = status  # as it is on disk
        self.folder = folder
        self.ownership = Ownership(spool, status.input_state)
        self._buffers = CommandBuffers(budget)
        self.input = JobInput(self.ownership, self._buffers)
        self.output = JobOutput(spool, folder, self.ownership, is_terminal=status.tty)
        self.start_is_over = trio.Event()
        self.has_result = trio.Event()
        self.uses_toolbox = False
        self.followers = Followers()
        self._code: int | None = None
        self._failure = ""
        self._running = trio.CancelScope()
        self._killed = trio.Event()
        self._process: Process | None = None
        self._recording: Recording | None = None
        self._size: TerminalSize | None = None

    @property
    def status(self) -> JobStatus:
        stdout, stderr = self.output.spool.streams.values()
        return replace(
            self.record,
            blocked=self.output.is_blocked,
            input=self.ownership.input,
            stdin_bytes=self.ownership.input.taken,
            stdout_bytes=stdout.end,
            stderr_bytes=stderr.end,
            stdout_start=stdout.start,
            stderr_start=stderr.start,
            kept_bytes=self.output.spool.held,
        )

    async def run(
        self,
        opening: AbstractAsyncContextManager[Process],
        rules: Rules,
        size: TerminalSize | None,
        recording: Recording | None,
        sink: OutputSink,
    ) -> None:
        """Returns when the command's streams are released."""
        async with opening as process, background() as self._tasks:
            self._process, self._recording, self._size = process, recording, size
            self.uses_toolbox = process.uses_toolbox
            async with pumping(process, self, rules, self._buffers, sink) as self._command:
                self.start_is_over.set()
                self._tasks.start_soon(self._watch_exit, self._command)
                try:
                    await self._wait_for_result(self._command)
                finally:
                    if self._code is None:  # it is reported as failed, so it must not go on
                        with suppress(StreamError):
                            self.send_signal(signal.SIGKILL)

    def fail(self, why: str) -> None:
        """Hang the command up, and make `why` its result. The first reason counts."""
        if self._code is None:
            self._failure = self._failure or why
            self._running.cancel()

    async def end(self) -> None:
        """Store the result, unless it is stored already, and only then make it known."""
        self._process = self._recording = None
        self.input.close()
        self.followers.close()
        self._buffers.close()
        if self.record.state == "running":
            self.record = await self._store_result()
        self.output.complete()
        self.start_is_over.set()
        self.has_result.set()

    async def note_pod_gone(self, when: datetime | None) -> None:
        self.record = replace(self.record, pod_gone=when)
        with suppress(OSError):  # the name is then only kept for longer
            await on_job_disk(self.folder.append_record, self.status)

    def send_signal(self, number: int) -> None:
        if process := self._process:
            if not _takes_signals(process):
                raise Unsupported("this runtime cannot signal commands")
            process.send_signal(number)

    def kill(self, number: int | None) -> None:
        """With no signal named, send those that end an ordinary program."""
        is_to_end = number in (None, signal.SIGTERM, signal.SIGKILL)
        if is_to_end and self._process and not _takes_signals(self._process):
            self.fail("it takes no signals here, so its streams were closed; it may still run")
            return
        self.send_signal(number or signal.SIGTERM)
        if number is None:
            if self.record.tty:  # an interactive shell ignores SIGTERM
                self.send_signal(signal.SIGHUP)
            self.send_signal(signal.SIGCONT)
        if is_to_end:
            self._killed.set()

    async def resize(self, size: TerminalSize, *, redraw: bool) -> None:
        if redraw and size == self._size:  # the kernel signals only a change of the size
            await self._set_size(size._replace(height=size.height - 1 or 2))
            await trio.sleep(_REDRAW_PAUSE)
        await self._set_size(size)

    async def send_output(self, stream: Stream, data: bytes | bytearray) -> int:
        assert self._process
        if self._recording:
            await self._recording.add(stream, data)
        self.followers.send(data)
        source = self._process.stdout if stream is Stream.STDOUT else self._process.stderr
        pipe = None
        if isinstance(source, PipeReader) and not (self.record.tty or self._is_observed(stream)):
            pipe = source.fileno()
        await self.output.append(stream, data, pipe)
        return DEFAULT_CAPACITY  # `append` takes the rest straight from the pipe

    async def receive_input(self, write_nowait: WriteNowait | None) -> bytes | None:
        assert self._process
        if not self._command.reads_input:
            self.input.close()
            return None
        stdin = None if self._is_observed(Stream.STDIN) else self._process.stdin
        data = await self.input.receive(stdin, self._tasks)
        if self._recording:
            await self._recording.add(Stream.STDIN, data)
        return data

    def _is_observed(self, stream: Stream) -> bool:
        is_followed = stream is not Stream.STDIN and bool(self.followers)
        return is_followed or bool(self._recording and self._recording.takes(stream))

    async def _wait_for_result(self, command: Command) -> None:
        with self._running:
            try:
                self._code = await command.result()
                return
            except (StreamError, OSError) as error:
                self.fail(describe(error))
        with trio.move_on_after(HANGUP_TIMEOUT):
            await command.hang_up()

    async def _watch_exit(self, command: Command) -> None:
        await command.exited.wait()
        self.output.make_room(_LAST_OUTPUT)  # so that its result need not wait for a reader
        await self._killed.wait()
        await trio.sleep(_OUTPUT_AFTER_KILL_TIMEOUT)
        self.fail("it was killed, and its output was cut: a child still held it, or it was unread")

    async def _set_size(self, size: TerminalSize) -> None:
        self._size = size
        with suppress(*STREAM_GONE):
            if self._process:
                await self._process.resize(size)
            if self._recording:
                await self._recording.resize(size)

    async def _store_result(self) -> JobStatus:
        status = replace(self.status, finished=datetime.now(UTC), blocked=False)
        why = self._failure or "the server stopped while the job was running"
        if self._code is not None:
            try:
                result = replace(status, state="exited", exit_code=self._code)
                await on_job_disk(self.folder.append_record, result)
                return result
            except OSError as error:
                why = f"it exited with code {self._code}, which cannot be stored: {error.strerror}"
        result = replace(status, state="failed", message=why)
        try:
            await on_job_disk(self.folder.append_record, result)
        except OSError as error:  # the record says that it runs, so it will be restored as failed
            logger.error("cannot store the result of job %s: %s", result.id, error.strerror)
        return result


def _takes_signals(process: Process) -> bool:
    return process.can_signal and type(process).send_signal is not Process.send_signal
