"""Carrying one command's streams, and deciding its fate when the session ends first."""

import signal
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial

import trio

from .. import limits
from ..errors import StreamError
from ..observe.recording import Recording
from ..pods import Container
from ..process import Process
from ..protocols.errors import ProtocolError
from ..protocols.remotecommand import ResizeDecoder, Stdio, TerminalSize
from ..protocols.status import Exited, Failed
from ..tasks import STREAM_GONE, background
from ..transport.channel import Channel
from ..transport.link import Buffer
from ..unix.drain import OutputDrain
from ..unix.pipes import PipeWriter
from .registry import Completed, Disconnected, Result, Session

Sink = Callable[[Buffer], Awaitable[None]]

_POLL_INTERVAL = 0.02
_FIRST_SIZE_TIMEOUT = 0.25 - _POLL_INTERVAL
_OUTPUT_AFTER_FAILURE_TIMEOUT = 1
# How long a command may leave untouched the input of a client that said goodbye after sending it
_LAST_INPUT_TIMEOUT = 10


@dataclass(frozen=True)
class Command:
    """What a client asked for."""

    stdio: Stdio
    start: Callable[[Stdio], AbstractAsyncContextManager[Process]]
    attached_to: Container | None = None


@dataclass(frozen=True)
class Client:
    """The client's ends of the streams."""

    stdout: Sink | None
    stderr: Sink | None
    stdin: Channel | None = None
    resize: Channel | None = None
    said_goodbye: Callable[[], bool] = bool


class Bridge:
    def __init__(self, session: Session, command: Command, client: Client) -> None:
        self._session = session
        self._settings = session.settings
        self._command = command
        self._client = client
        self._recording: Recording | None = None
        self._resize_decoder = ResizeDecoder()
        self._exit_wait = trio.CancelScope()
        self._exited = trio.Event()
        self._fed = trio.Event()
        doing = "attaching to" if command.attached_to else "executing command in"
        self._context = f"error {doing} container"

    async def run(self) -> None:
        """Ends the session, and may go on after it: run it apart from the connection."""
        with self._session.failing_on_error(self._context), ExitStack() as stack:
            busy = stack.enter_context(ExitStack())
            busy.enter_context(self._session.sessions.busy())
            if self._client.stdin:
                stack.callback(self._client.stdin.discard_input)
            stdio = replace(self._command.stdio, size=await self._first_size())
            if stdio.tty and (folder := self._settings.record_dir):
                entry, with_input = self._session.entry, self._settings.record_input
                self._recording = Recording(folder, entry, stdio.size, with_input=with_input)
                stack.callback(self._recording.close)
            async with self._command.start(stdio) as process, background() as nursery:
                latency = self._session.sessions.metrics.start_latency
                latency.labels(self._session.entry.verb).observe(
                    trio.current_time() - self._session.began
                )
                nursery.start_soon(self._carry_output, process)
                if self._client.stdin:
                    nursery.start_soon(self._carry_input, self._client.stdin, process.stdin)
                if stdio.tty and self._client.resize:
                    nursery.start_soon(self._carry_sizes, process)
                await self._see_off(process)
                busy.close()  # a command that is kept does not hold up shutdown
                if self._settings.on_disconnect == "keep" and not self._command.attached_to:
                    await self._exited.wait()

    async def _see_off(self, process: Process) -> None:
        """Wait for the session to end; then, if the command has not, apply the policy."""
        policy = "keep" if self._command.attached_to else self._settings.on_disconnect
        try:
            result = await self._session.wait()
            if isinstance(result, Disconnected) and self._client.stdin:
                await self._deliver_last_input()
        finally:
            if not self._exited.is_set() and policy != "keep":
                process.send_signal(signal.SIGKILL if policy == "kill" else signal.SIGHUP)
                process.send_signal(signal.SIGCONT)
        if self._exited.is_set() or self._command.attached_to:
            return
        if self._client.stdin:
            self._client.stdin.discard_input()  # the command gets EOF after what it has been given
        if policy != "keep":
            # Its handlers may still write, and closed pipes would kill them.
            with trio.move_on_after(self._settings.drain_timeout):
                await self._exited.wait()

    async def _deliver_last_input(self) -> None:
        """What the client sent before it left reaches the command, then EOF, before any signal."""
        taken, moved_at = self._session.bytes_in, trio.current_time()
        while not (self._fed.is_set() or self._exited.is_set()):
            if taken != self._session.bytes_in:
                taken, moved_at = self._session.bytes_in, trio.current_time()
            patience = _LAST_INPUT_TIMEOUT if self._client.said_goodbye() else 0
            if trio.current_time() - moved_at > max(patience, self._settings.drain_timeout):
                return
            await trio.sleep(_POLL_INTERVAL)
        if self._session.bytes_in and not (self._command.stdio.tty or self._command.attached_to):
            with trio.move_on_after(self._settings.drain_timeout):
                await self._exited.wait()

    async def _carry_output(self, process: Process) -> None:
        """All output, and only then the result."""
        result: Result = Completed()
        outputs = []
        async with trio.open_nursery() as nursery:
            for stream, sink in (
                (process.stdout, self._client.stdout),
                (process.stderr, self._client.stderr),
            ):
                if stream:
                    outputs.append(output := OutputDrain(stream))
                    nursery.start_soon(self._copy, output, sink)
            try:
                with self._exit_wait:
                    result = self._result_of(await process.wait())
            except StreamError as error:
                result = Failed(f"{self._context}: {error}")
                nursery.cancel_scope.relative_deadline = _OUTPUT_AFTER_FAILURE_TIMEOUT
            self._exited.set()
            for output in outputs:
                output.limit(self._settings.drain_timeout)
        self._session.end(result)

    def _result_of(self, code: int) -> Result:
        if not self._command.attached_to:
            return Exited(code)
        # `kubectl run -i` replays the log after any error, so an ordinary exit is none. That
        # includes 130, which a shell returns on `exit` after ctrl-C.
        if 128 < code < 128 + signal.NSIG and code != 128 + signal.SIGINT:
            return Failed(f"{self._context}: the container was killed (exit code {code})")
        return Completed()

    async def _copy(self, output: OutputDrain, sink: Sink | None) -> None:
        session = self._session
        if sink and self._command.attached_to:
            sink = self._dropping_when_stalled(sink)
        with session.failing_on_error(self._context), suppress(*STREAM_GONE):
            # Once nobody listens, output is still read: the command must not block on it.
            while data := await output.receive_some(None):
                if self._recording and not session.result:
                    self._recording.output(data)
                rest = memoryview(data)
                while sink and rest and not session.result:
                    frame, rest = rest[: limits.FRAME], rest[limits.FRAME :]
                    session.bytes_out += len(frame)
                    try:
                        await sink(frame)
                    except STREAM_GONE:
                        sink = None
                    del frame
                del data, rest  # an idle session holds no buffer

    def _dropping_when_stalled(self, sink: Sink) -> Sink:
        """The container and its other clients are waiting too."""

        async def send(data: Buffer) -> None:
            with trio.move_on_after(limits.ATTACH_STALL_TIMEOUT) as sending:
                await sink(data)
            if sending.cancelled_caught:
                raise StreamError(f"the client read nothing for {limits.ATTACH_STALL_TIMEOUT}s")

        return send

    async def _carry_input(self, channel: Channel, stdin: trio.abc.SendStream | None) -> None:
        shortcut = None
        if isinstance(stdin, PipeWriter) and not (self._recording and self._settings.record_input):
            shortcut = partial(self._write_at_once, stdin)
        with self._session.failing_on_error(self._context), suppress(*STREAM_GONE):
            while data := await channel.receive_remainder(shortcut):
                self._session.bytes_in += len(data)
                if self._recording:
                    self._recording.input(data)
                try:
                    if stdin:
                        await stdin.send_all(data)
                except STREAM_GONE:
                    stdin = None  # the command wants no more, which is its right
                del data
        container = self._command.attached_to
        if container and (container.tty or not container.stdin_once):
            # The container's stdin stays open for others, so this client's EOF means "detach".
            self._exit_wait.cancel()
        elif stdin:
            # Closing at once would hide whether the command has taken what a client left it.
            while self._session.result and isinstance(stdin, PipeWriter) and self._unread(stdin):
                await trio.sleep(_POLL_INTERVAL)
            with suppress(*STREAM_GONE):
                await stdin.aclose()
        self._fed.set()

    def _write_at_once(self, stdin: PipeWriter, pieces: Sequence[Buffer]) -> int:
        try:
            size = stdin.send_nowait(pieces)
        except STREAM_GONE:
            return 0
        self._session.bytes_in += size
        return size

    def _unread(self, stdin: PipeWriter) -> bool:
        return not self._command.stdio.tty and stdin.unread() > 0

    async def _first_size(self) -> TerminalSize | None:
        """A command that asks for the size at once must not find a terminal without one."""
        if self._command.stdio.tty and self._client.resize and not self._command.attached_to:
            # On a busy node the size may be waiting, unread, when the time runs out.
            for patience in _FIRST_SIZE_TIMEOUT, _POLL_INTERVAL:
                with trio.move_on_after(patience):
                    return await self._next_size()
        return None

    async def _carry_sizes(self, process: Process) -> None:
        with self._session.failing_on_error(self._context), suppress(*STREAM_GONE):
            while size := await self._next_size():
                if self._recording:
                    self._recording.resize(size)
                await process.resize(size)

    async def _next_size(self) -> TerminalSize | None:
        """The newest size that has arrived, or None when there will be no more."""
        channel = self._client.resize
        assert channel
        size = None
        try:
            while not size and (data := await channel.receive_some(4096)):
                for size in self._resize_decoder.receive(bytes(data)):  # noqa: B007
                    pass
        except (ProtocolError, trio.BrokenResourceError):
            channel.discard_input()  # bad JSON ends resizing, not the command
        return size
