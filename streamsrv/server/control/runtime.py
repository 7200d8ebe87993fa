"""A worker's view of the local pods, which run under the supervisor so that they outlive it."""

import math
import os
import socket
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager, suppress
from itertools import count
from pathlib import Path
from signal import SIGKILL

import trio

from streamsrv.common.errors import Unavailable
from streamsrv.common.options import ExecOptions
from streamsrv.common.pods import Container, Pod
from streamsrv.common.process import Process
from streamsrv.protocols.remotecommand import Stdio, Stream, TerminalSize
from streamsrv.server.runtime.base import RuntimeWithOptions
from streamsrv.server.runtime.network import KernelNetwork, Network
from streamsrv.server.unix.children import process_stat
from streamsrv.server.unix.pipes import PipeReader, PipeWriter
from streamsrv.wire.transport.sockets import SocketLink
from . import messages
from .socket import CALL_TIMEOUT, ControlSocket

_DIAL_TIMEOUT = 30  # longer than the supervisor's own
_START_TIMEOUT = CALL_TIMEOUT - 2  # so that no command starts after its call has timed out


class RemoteRuntime(RuntimeWithOptions):
    """The supervisor's runtime, through the control socket. `RuntimeHost` is the other end.

    The worker gets the very pipes of an exec and the very socket of a forwarded connection, so
    their data never passes the supervisor. A container's own streams are shared, and do.
    """

    def __init__(self, control: ControlSocket) -> None:
        self._control = control
        self._handles = count(1)
        self._changed = trio.Event()

    def note_change(self) -> None:
        self._changed.set()

    async def wait_for_change(self) -> None:
        await self._changed.wait()
        self._changed = trio.Event()

    async def pods(self) -> Sequence[Pod]:
        pods: list[Pod] = await self._control.call(messages.ListPods(), list[Pod])
        return pods

    async def log_file(self, pod: Pod, container: Container, previous: bool) -> Path | None:
        path = await self._control.call(messages.FindLog(pod, container, previous), str | None)
        return Path(path) if path else None

    @asynccontextmanager
    async def dial(self, pod: Pod, port: int) -> AsyncIterator[trio.abc.HalfCloseableStream]:
        call = messages.Dial(pod, port)
        _, [descriptor] = await self._control.call_for_descriptors(call, timeout=_DIAL_TIMEOUT)
        with socket.socket(fileno=descriptor) as connected:
            async with SocketLink(connected) as link:
                yield link

    @asynccontextmanager
    async def _network(self, pod: Pod, container: Container) -> AsyncIterator[Network]:
        call = messages.FindNetworkRights(pod, container)
        yield KernelNetwork.of_server(
            *await self._control.call(call, tuple[tuple[int, int] | None, bool])
        )

    def exec_with(
        self,
        pod: Pod,
        container: Container,
        command: Sequence[str],
        stdio: Stdio,
        options: ExecOptions,
    ) -> AbstractAsyncContextManager[Process]:
        handle, deadline = next(self._handles), time.monotonic() + _START_TIMEOUT
        return self._open(
            messages.OpenProcess(handle, pod, container, command, stdio, deadline, options)
        )

    def attach(
        self, pod: Pod, container: Container, stdio: Stdio
    ) -> AbstractAsyncContextManager[Process]:
        return self._open(messages.OpenProcess(next(self._handles), pod, container, None, stdio))

    @asynccontextmanager
    async def _open(self, call: messages.OpenProcess) -> AsyncIterator[Process]:
        control, handle = self._control, call.handle
        with ExitStack() as stack:
            stack.callback(control.notify, messages.CloseProcess(handle))
            try:
                opened, fds = await control.call_for_descriptors(call, messages.OpenedProcess)
            except BaseException:  # the command may have started, and must not run unseen
                control.notify(messages.SignalProcess(handle, SIGKILL))
                raise
            process = _BorrowedProcess(control, handle, opened)
            for kind in opened.streams:
                stream: trio.abc.AsyncResource
                if fds:
                    stream = pipe = (PipeWriter if kind is Stream.STDIN else PipeReader)(fds.pop(0))
                    stack.callback(pipe.close)
                elif kind is Stream.STDIN:
                    stream = _RemoteInput(control, handle)
                else:
                    stream = _RemoteOutput(control, handle, kind)
                setattr(process, kind.name.lower(), stream)
            if isinstance(process.stdin, PipeWriter) and opened.pid and not call.stdio.tty:
                process.stdin.guard(opened.pid)
            yield process


class _BorrowedProcess(Process):
    """A child of the supervisor. It is valid within the block of `RemoteRuntime._open`."""

    def __init__(self, control: ControlSocket, handle: int, opened: messages.OpenedProcess) -> None:
        self._control = control
        self._handle = handle
        self._opened = opened
        self.uses_toolbox = opened.uses_toolbox

    async def wait(self) -> int:
        try:
            code: int = await self._control.call(messages.WaitForExit(self._handle), int, math.inf)
        except Unavailable:
            self._kill_orphan()
            raise
        for output in self.stdout, self.stderr:
            if isinstance(output, _RemoteOutput):  # or the pump could cut its last pieces
                await output.ended.wait()
        return code

    async def resize(self, size: TerminalSize) -> None:
        await self._control.call(messages.ResizeTerminal(self._handle, size))

    def send_signal(self, signal: int) -> None:
        self._control.notify(messages.SignalProcess(self._handle, signal))

    def _kill_orphan(self) -> None:
        """The supervisor is dead. The next one finds its containers, but not their commands."""
        with suppress(OSError):
            stat = process_stat(self._opened.pid) if self._opened.pid else None
            if stat and stat.start_time == self._opened.start_time:
                os.killpg(stat.pid, SIGKILL)


class _RemoteOutput(trio.abc.ReceiveStream):
    """An attached client's copy of a container's output, fetched a piece at a time."""

    def __init__(self, control: ControlSocket, handle: int, kind: Stream) -> None:
        self.ended = trio.Event()
        self._control = control
        self._handle = handle
        self._kind = kind

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        call = messages.ReadOutput(self._handle, self._kind, max_bytes)
        data: bytes = await self._control.call(call, bytes, math.inf)
        if not data:
            self.ended.set()
        return data

    async def aclose(self) -> None:
        await trio.lowlevel.checkpoint()


class _RemoteInput(trio.abc.SendStream):
    """A container's stdin. A write returns once the container's own pipe has taken the data."""

    def __init__(self, control: ControlSocket, handle: int) -> None:
        self._control = control
        self._handle = handle

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        call = messages.WriteInput(self._handle, bytes(data))
        if not await self._control.call(call, bool, math.inf):
            raise trio.BrokenResourceError("the container has closed its stdin")

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.checkpoint()

    async def aclose(self) -> None:
        await self._control.call(messages.WriteInput(self._handle, None), bool)
