"""A command from its start until its streams are released. Nothing here knows of connections."""

import signal
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, suppress
from dataclasses import replace
from typing import Protocol

import trio

from streamsrv.common.errors import StreamError
from streamsrv.common.options import ExecOptions
from streamsrv.common.pods import Container, Pod
from streamsrv.common.process import Process
from streamsrv.common.tasks import STREAM_GONE, background
from streamsrv.protocols.remotecommand import Stdio, Stream, TerminalSize
from streamsrv.protocols.status import Exited, Failed
from streamsrv.server.request import Request
from streamsrv.server.runtime.base import Runtime
from streamsrv.server.settings import Settings
from streamsrv.server.statemachine import StateMachine
from streamsrv.server.unix.drain import OutputDrain
from streamsrv.server.unix.pipes import PipeWriter

from .buffers import JobBuffers
from .outcomes import Completed, Outcome, reporting_errors
from .starting import start_command
from .states import JOB, JobEvent

_OUTPUT_AFTER_FAILURE_TIMEOUT = 1
_KILL_TIMEOUT = 8  # after `--drain-timeout`, for a hung-up command whose input was cut

# Writes what it can of these pieces to stdin without waiting, and returns that number of bytes
WriteNowait = Callable[[Sequence[bytes | bytearray | memoryview]], int]


class JobClient(Protocol):
    """What a job needs of its attachment. The job may go on calling it after `Job.detach`."""

    def open_buffers(self) -> JobBuffers:
        """An account on the buffer budget, which the job closes."""

    async def start_recording(self, size: TerminalSize | None) -> None:
        """The output is a terminal's, so record it if the server records those."""

    async def send_output(self, stream: Stream, data: bytes | bytearray) -> int | None:
        """The job reads no more of `stream` until this returns, and then at most the result."""

    async def end_output(self) -> None:
        """All output has been sent, and the result comes next."""

    async def receive_input(self, write_nowait: WriteNowait | None) -> bytes | bytearray | None:
        """The next input that was not given to `write_nowait`.

        Empty at the end of the input, and None if it was cut before its end.
        """

    def has_sent_input(self) -> bool:
        """Whether any input has been passed on."""

    async def receive_size(self) -> TerminalSize | None:
        """The terminal's next size, or None when there will be no more."""

    def end(self, outcome: Outcome) -> None:
        """Take the result, after all output, or a failure, at once. The first call counts."""


class Job:
    """A command that is run in a container. `states.JOB` is its lifetime.

    It owns the runtime's `Process`, and copies that process's streams in tasks of its own.
    Those run in `nursery`, which belongs to the worker and so outlives any connection.
    Call `start` once, and `detach` when the client has no more use for the command.

    Only the end of the client's input closes the command's stdin. If the input is cut, stdin stays
    open while the command is signalled, so that it cannot take a part for the whole.
    """

    error_context = "error executing command in container"
    is_shared = False  # whether other clients, and the container itself, use the same streams

    def __init__(
        self,
        request: Request,
        runtime: Runtime,
        pod: Pod,
        container: Container,
        settings: Settings,
        nursery: trio.Nursery,
        options: ExecOptions,
    ) -> None:
        self.uses_toolbox = False
        self.input_ended = trio.Event()  # the input has ended or was cut, or the command exited
        self._request = request
        self._runtime = runtime
        self._pod = pod
        self._container = container
        self._settings = settings
        self._options = options
        self._nursery = nursery
        self._lifetime = StateMachine(JOB)
        self._stdin: trio.abc.SendStream | None = None
        self._stdin_is_closed = False
        self._is_input_partial = False  # the client left a running command a part of its input
        self._starting = trio.CancelScope()
        self._awaiting_exit = trio.CancelScope()

    @property
    def has_terminal(self) -> bool:
        return self._request.stdio.tty

    async def start(self, client: JobClient, size: TerminalSize | None) -> bool:
        """Return whether the command has started. If it has not, `client` has been told why."""
        self._client = client
        self._nursery.start_soon(self._run, replace(self._request.stdio, size=size))
        await self._lifetime.wait_while("starting")
        return self._lifetime.state != "released"

    def cancel_start(self) -> None:
        """Give up on a command that has not started yet, so that it never runs."""
        if self._lifetime.state == "starting":
            self._starting.cancel()

    async def wait_exited(self) -> None:
        """Only for use between `start` and `detach`."""
        await self._lifetime.wait_while("running")

    async def wait_input_read(self) -> None:
        """Wait until the command has read all that was written to it, where a pipe shows that."""
        if isinstance(self._stdin, PipeWriter) and not self.has_terminal:
            await self._stdin.wait_until_empty()

    async def detach(self) -> None:
        """Apply `--on-disconnect`. Returns once the job is released, or is kept running."""
        self._apply_policy()
        await self._lifetime.wait_while("hung up")

    def _open_process(self, stdio: Stdio) -> AbstractAsyncContextManager[Process]:
        target = self._runtime, self._settings, self._pod, self._container
        return start_command(*target, self._request.command, stdio, self._options)

    def _result_of(self, code: int) -> Outcome:
        return Exited(code)

    def _detach_event(self) -> JobEvent:
        return "keep" if self._settings.on_disconnect == "keep" else "hang up"

    def _apply_policy(self) -> None:
        state = self._lifetime.handle(self._detach_event())
        if state == "hung up":
            kill = self._settings.on_disconnect == "kill"
            self._signal(signal.SIGKILL if kill else signal.SIGHUP)
            self._signal(signal.SIGCONT)  # or a stopped one would miss SIGHUP
        if state in ("hung up", "kept") and self._must_withhold_eof():
            self._is_input_partial = True
            if isinstance(self._stdin, PipeWriter):
                self._stdin.kill_on_close()

    def _must_withhold_eof(self) -> bool:
        """Withholding it is of no use for a command that cannot be killed in the end."""
        is_open = self._stdin and not (self._stdin_is_closed or self.has_terminal)
        return bool(is_open and self._process.can_signal and self._client.has_sent_input())

    def _signal(self, number: int) -> None:
        if self._process.can_signal:
            with self._reporting_errors():
                self._process.send_signal(number)

    async def _run(self, stdio: Stdio) -> None:
        with self._starting, self._reporting_errors(), self._client.open_buffers() as self._buffers:
            async with self._open_process(stdio) as self._process, background() as nursery:
                self._buffers.adopt(self._process, nursery)
                self._stdin, self.uses_toolbox = self._process.stdin, self._process.uses_toolbox
                self._lifetime.handle("start")
                nursery.start_soon(self._collect_result)
                if stdio.stdin:
                    nursery.start_soon(self._copy_input)
                if stdio.tty:
                    nursery.start_soon(self._copy_sizes)
                await self._hold_streams()
        self._lifetime.handle("release")

    async def _hold_streams(self) -> None:
        """Return when the command's streams are to be closed."""
        try:
            await self._lifetime.wait_while("running", "exited")
            if self._lifetime.state == "kept":
                if not self._is_input_partial:
                    await self._end_kept_input()
                await self._lifetime.wait_while("kept")
            # The command's signal handlers may still write, and closed pipes would kill them.
            with trio.move_on_after(self._settings.drain_timeout):
                await self._lifetime.wait_while("hung up")
            if self._is_input_partial:
                with trio.move_on_after(_KILL_TIMEOUT):
                    await self._wait_until_no_reader()
            elif self._options.timeout:  # one that ignores SIGHUP has the rest of its time
                await self._lifetime.wait_while("hung up")
        finally:
            self._apply_policy()  # for a job that is cancelled or fails before `detach`
            if self._is_input_partial and self._has_reader():
                self._signal(signal.SIGKILL)

    async def _end_kept_input(self) -> None:
        await self.input_ended.wait()
        await self._end_input()

    def _has_reader(self) -> bool:
        """Whether a process could still read EOF. Only a pipe shows the command's children too."""
        if not self._stdin or self._stdin_is_closed:
            return False
        if isinstance(self._stdin, PipeWriter):
            return self._stdin.has_reader()
        return self._lifetime.state != "released"

    async def _wait_until_no_reader(self) -> None:
        if not isinstance(self._stdin, PipeWriter):
            await self._lifetime.wait_while("hung up")
        elif self._has_reader():
            with suppress(*STREAM_GONE):
                await self._stdin.wait_until_no_reader()

    async def _collect_result(self) -> None:
        """Give the client all of the output, and only then the result."""
        process = self._process
        streams = {Stream.STDOUT: process.stdout, Stream.STDERR: process.stderr}
        outputs = {kind: OutputDrain(stream) for kind, stream in streams.items() if stream}
        result: Outcome = Completed()
        async with trio.open_nursery() as nursery:
            for kind, output in outputs.items():
                nursery.start_soon(self._copy_output, kind, output)
            try:
                with self._awaiting_exit:
                    result = self._result_of(await process.wait())
            except StreamError as error:
                result = Failed(f"{self.error_context}: {error}")
                nursery.cancel_scope.relative_deadline = _OUTPUT_AFTER_FAILURE_TIMEOUT
            self._lifetime.handle("exit")
            self.input_ended.set()
            for output in outputs.values():
                output.limit(self._settings.drain_timeout)
        with self._reporting_errors():
            await self._client.end_output()
        self._client.end(result)

    async def _copy_output(self, kind: Stream, output: OutputDrain) -> None:
        size = None
        with self._reporting_errors(), suppress(*STREAM_GONE):
            while data := await output.receive_some(size):
                self._buffers.add(len(data))
                size = await self._client.send_output(kind, data) or size
                self._buffers.add(-len(data))
                del data  # so that an idle job holds no buffer

    async def _copy_input(self) -> None:
        write_nowait = self._stdin.send_nowait if isinstance(self._stdin, PipeWriter) else None
        with self._reporting_errors():
            while data := await self._client.receive_input(write_nowait):
                self._buffers.add(len(data))
                try:
                    if self._stdin:
                        await self._stdin.send_all(data)
                except STREAM_GONE:
                    self._stdin = None  # the command has closed its stdin; drop further input
                self._buffers.add(-len(data))
                del data
            # A container has no signal to wait for, and `stdinOnce` means until the client leaves.
            if data is not None or self.is_shared:
                await self._end_input()
        self.input_ended.set()

    async def _end_input(self) -> None:
        if self._stdin and not self._stdin_is_closed:
            self._stdin_is_closed = True
            if isinstance(self._stdin, PipeWriter):
                self._stdin.unguard()
            with suppress(*STREAM_GONE):
                await self._stdin.aclose()

    async def _copy_sizes(self) -> None:
        with self._reporting_errors(), suppress(*STREAM_GONE):
            while size := await self._client.receive_size():
                await self._process.resize(size)

    def _reporting_errors(self) -> AbstractContextManager[None]:
        return reporting_errors(self.error_context, self._request.id, self._client.end)


class ContainerJob(Job):
    """A container's own process, as `kubectl attach` joins it. It is never signalled."""

    error_context = "error attaching to container"
    is_shared = True

    @property
    def has_terminal(self) -> bool:
        """That depends on the container, not on what the client asked for."""
        return self._container.tty

    def _open_process(self, stdio: Stdio) -> AbstractAsyncContextManager[Process]:
        tty = self.has_terminal
        stdio = replace(stdio, tty=tty, stderr=stdio.stderr and not tty)
        return self._runtime.attach(self._pod, self._container, stdio)

    def _result_of(self, code: int) -> Outcome:
        """Report only a kill as a failure, because `kubectl run -i` replays the log after one.

        130 counts as an ordinary exit: a shell returns it on `exit` after Ctrl-C.
        """
        if 128 < code < 128 + signal.NSIG and code != 128 + signal.SIGINT:
            return Failed(f"{self.error_context}: the container was killed (exit code {code})")
        return Completed()

    def _detach_event(self) -> JobEvent:
        return "release"

    async def _end_input(self) -> None:
        """Unless the container has `stdinOnce`, its stdin stays open and EOF ends the attach."""
        if self._container.tty or not self._container.stdin_once:
            self._awaiting_exit.cancel()
        else:
            await super()._end_input()
