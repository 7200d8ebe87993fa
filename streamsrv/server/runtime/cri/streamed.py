"""Exec and attach through the runtime's own streaming server, for a container we cannot enter."""

import logging
import re
import signal
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from urllib.parse import urlsplit

import trio

from streamsrv.certs.contexts import client_context
from streamsrv.common.errors import NoExitCode, Refused, StreamError, Unavailable
from streamsrv.common.options import ExecOptions
from streamsrv.common.process import Process
from streamsrv.common.signals import signalling
from streamsrv.protocols import remotecommand, status
from streamsrv.protocols.remotecommand import Stdio, TerminalSize
from streamsrv.server.runtime.oci.container import check_text
from streamsrv.wire.remote.command import RemoteProcess, open_command
from streamsrv.wire.remote.conversation import OutputHead, converse
from streamsrv.wire.remote.http import Endpoint
from streamsrv.wire.remote.wrapper import WrappedProcess, open_wrapped
from . import api_pb2 as api
from .inventory import Inventory
from .rpc import RpcError, call

logger = logging.getLogger(__name__)

_EXIT_CODE_TIMEOUT = 1
_HELPER_TIMEOUT = 30  # for an exec of our own, and for the shell to start a command
_SIGNAL_TIMEOUT = 10
_FAILED_START_TIMEOUT = 2
# Our server puts the same words before a failure as the runtime's does.
_PREFIXES = re.compile(
    r"^(Internal error occurred: |error (executing command in|attaching to) container: )+"
)


class StreamedContainer:
    """One container, as the runtime at `path` gives access to it. It holds no resources."""

    def __init__(self, path: str, container_id: str) -> None:
        self._path = path
        self._id = container_id
        self._has_shell = False

    async def has_shell(self) -> bool:
        """It is asked in an exec of its own, since a failed one may have run a user's command."""
        if not self._has_shell:
            ignored = OutputHead()
            with trio.move_on_after(_HELPER_TIMEOUT), suppress(NoExitCode):
                async with self.exec(["sh", "-c", "exit 7"], Stdio()) as shell:
                    self._has_shell = await converse(shell, None, ignored.add, ignored.add) == 7
        return self._has_shell

    def exec(self, command: Sequence[str], stdio: Stdio) -> AbstractAsyncContextManager[Process]:
        """Exactly the exec that the kubelet would ask for."""
        check_text(command)
        return self._open("Exec", api.ExecRequest(container_id=self._id, cmd=command), stdio)

    @asynccontextmanager
    async def exec_wrapped(
        self, command: Sequence[str], stdio: Stdio, options: ExecOptions
    ) -> AsyncIterator[Process]:
        """An exec through the image's shell, which gives it options and signals."""
        with trio.move_on_after(_HELPER_TIMEOUT) as starting:
            async with open_wrapped(self.exec, command, stdio, options) as wrapped:
                starting.deadline = float("inf")
                process = _SignalledProcess(wrapped)
                async with signalling(process.deliver) as process.queue_signal:
                    yield process
        if starting.cancelled_caught:
            raise Unavailable(f"the command did not start within {_HELPER_TIMEOUT} s")

    @asynccontextmanager
    async def exec_for_job(self, command: Sequence[str], stdio: Stdio) -> AsyncIterator[Process]:
        """A job must be told apart from a failure to start one, which frees its name."""
        if await self.has_shell():
            async with self.exec_wrapped(command, stdio, ExecOptions()) as process:
                yield process
            return
        async with self.exec(command, stdio) as process:
            try:
                with trio.move_on_after(_FAILED_START_TIMEOUT):
                    await process.wait()
            except NoExitCode as error:
                if status.shell_code(str(error)) in (126, 127):
                    raise
            yield process

    @asynccontextmanager
    async def attach(self, stdio: Stdio, inventory: Inventory) -> AsyncIterator[Process]:
        async with self._open("Attach", api.AttachRequest(container_id=self._id), stdio) as streams:
            yield _AttachedProcess(streams, inventory, self._id)

    @asynccontextmanager
    async def _open(
        self, method: str, request: api.ExecRequest | api.AttachRequest, stdio: Stdio
    ) -> AsyncIterator[Process]:
        request.stdin, request.stdout, request.stderr = stdio.stdin, stdio.stdout, stdio.stderr
        request.tty = stdio.tty
        url = (await call(self._path, method, request, api.UrlResponse)).url
        with trio.CancelScope() as connection:
            async with AsyncExitStack() as stack:
                try:
                    process = await _connect(stack, url, stdio)
                except Refused:
                    raise
                except StreamError as error:  # the runtime may have started the command
                    raise Unavailable(str(error)) from None
                yield _StreamedProcess(process, is_exec=method == "Exec")
                # A close frame would end input that was cut. Without one, containerd 2 kills a
                # command that still runs, as it does when the kubelet loses its client.
                if method == "Exec":
                    connection.cancel()
                    await trio.lowlevel.checkpoint()


async def _connect(stack: AsyncExitStack, url: str, stdio: Stdio) -> RemoteProcess:
    """With `stream_websockets`, CRI-O's URL leads to conmon-rs, which speaks only WebSocket."""
    parts = urlsplit(url)
    tls = client_context() if parts.scheme == "https" else None
    endpoint = Endpoint(f"{parts.scheme}://{parts.netloc}", tls)
    # A ping that arrives after the runtime closes causes a TCP reset, losing unread output.
    opening = partial(open_command, endpoint, parts.path, stdio, ping=False)
    try:
        return await stack.enter_async_context(opening("spdy", [remotecommand.V4]))
    except Refused:
        with suppress(Refused):
            return await stack.enter_async_context(opening("websocket", [remotecommand.V5]))
        raise


class _Proxy(Process):
    """Has the streams and the terminal of another process, whose owner owns this one too."""

    can_signal = False

    def __init__(self, process: Process) -> None:
        self.stdin, self.stdout, self.stderr = process.stdin, process.stdout, process.stderr
        self._process = process

    async def resize(self, size: TerminalSize) -> None:
        await self._process.resize(size)


class _StreamedProcess(_Proxy):
    """A command behind the runtime's streaming URL."""

    _process: RemoteProcess

    def __init__(self, process: RemoteProcess, *, is_exec: bool) -> None:
        super().__init__(process)
        self._is_exec = is_exec

    async def wait(self) -> int:
        process = self._process
        try:
            return await process.wait()
        except NoExitCode as error:
            if not (process.protocol == remotecommand.V5 and process.closed_without_status):
                raise NoExitCode(_PREFIXES.sub("", str(error))) from None
        # conmon-rs sends no status for the exit code 0, and none when it drops a session.
        if self._is_exec and process.stdin and process.stdin.sent_eof:
            raise NoExitCode("conmon-rs gives no exit code once a command's input has ended")
        return 0


class _SignalledProcess(_Proxy):
    """A command that the shell has started, and that further execs signal."""

    can_signal = True
    queue_signal: Callable[[int], None]
    _process: WrappedProcess

    def __init__(self, process: WrappedProcess) -> None:
        super().__init__(process)
        self._waiting = trio.CancelScope()
        self._failure = ""

    def send_signal(self, signal: int) -> None:
        self.queue_signal(signal)

    async def deliver(self, signals: Sequence[int]) -> None:
        why = f"no answer within {_SIGNAL_TIMEOUT} s"
        try:
            with trio.move_on_after(_SIGNAL_TIMEOUT):
                await self._process.signal(signals)
                return
        except StreamError as error:
            why = str(error)
        logger.warning("cannot signal a command through the runtime: %s", why)
        if signal.SIGKILL in signals:
            self._failure = f"it cannot be killed, and may still run: {why}"
            self._waiting.cancel()

    async def wait(self) -> int:
        if not self._failure:
            with trio.CancelScope() as self._waiting:
                return await self._process.wait()
        raise StreamError(self._failure)


class _AttachedProcess(_Proxy):
    """A container's main process.

    The runtime reports success for an attach however the container ended, so `wait` asks it for
    the real exit code.
    """

    def __init__(self, streams: Process, inventory: Inventory, container_id: str) -> None:
        super().__init__(streams)
        self._inventory = inventory
        self._id = container_id

    async def wait(self) -> int:
        await self._process.wait()
        with trio.move_on_after(_EXIT_CODE_TIMEOUT):
            with suppress(RpcError):
                while True:
                    status = (await self._inventory.container_status(self._id)).status
                    if status.state == api.CONTAINER_EXITED:
                        return status.exit_code
                    await trio.sleep(0.05)  # poll: not every runtime serves CRI's container events
            raise StreamError("the container was removed")
        return 0  # the container closed its output, but is still running
