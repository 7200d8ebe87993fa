"""The supervisor's side of a worker's use of the local pods."""

import time
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from signal import SIGCONT, SIGKILL

import trio

from streamsrv.common.errors import StreamError, Unavailable
from streamsrv.common.process import Process
from streamsrv.common.tasks import STREAM_GONE
from streamsrv.protocols.remotecommand import Stream
from streamsrv.server.runtime.base import Runtime
from streamsrv.server.runtime.network import KernelNetwork
from streamsrv.server.unix.children import ChildProcess, process_stat
from streamsrv.server.unix.groups import ProcessGroup, terminate_after
from streamsrv.wire.transport.sockets import SocketLink
from . import messages
from .socket import WithDescriptors


@dataclass
class _LentProcess:
    """A process that a worker has open. Closing `stack` releases it, and ends its `calls`."""

    process: Process
    stack: AsyncExitStack
    due: float | None  # when its timeout expires
    calls: set[trio.CancelScope] = field(default_factory=set)


class RuntimeHost:
    """Lends the process runtime to one worker, and owns the processes that this worker has open.

    It relies on that runtime's habits: a process opens and closes without waiting, in any task,
    and a dialled port is a plain socket.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._lent: dict[int, _LentProcess] = {}

    async def handle(self, message: messages.RuntimeMessage) -> object:
        match message:
            case messages.ListPods():
                return await self._runtime.pods()
            case messages.FindLog(pod, container, previous):
                return await self._runtime.log_file(pod, container, previous)
            case messages.Dial(pod, port):
                async with self._runtime.dial(pod, port) as link:
                    assert isinstance(link, SocketLink)
                    return WithDescriptors(None, [link.socket.detach()])
            case messages.FindNetworkRights(pod, container):
                async with self._runtime._network(pod, container) as network:
                    assert isinstance(network, KernelNetwork)
                    return network.user, network.may_bind_low_ports
            case messages.OpenProcess():
                return await self._open(message)
            case messages.ProcessMessage(handle) if lent := self._lent.get(handle):
                with trio.CancelScope() as call, suppress(*STREAM_GONE):
                    lent.calls.add(call)
                    try:
                        return await self._act_on(lent.process, message)
                    finally:
                        lent.calls.remove(call)
        raise StreamError("the process is no longer open")

    async def close_all(self, signal: int | None, timers: trio.Nursery) -> None:
        """For when the worker has ended. Its commands get `signal`, unless that is None.

        They always get SIGCONT, since `PipeWriter.guard` may have stopped them. A task in `timers`
        keeps each timeout.
        """
        for handle, lent in list(self._lent.items()):
            process = lent.process
            if isinstance(process, ChildProcess):
                if lent.due and process.exited.is_set():
                    process.send_signal(SIGKILL)
                elif lent.due:
                    with suppress(OSError):  # no descriptor is free
                        left = lent.due - trio.current_time()
                        timers.start_soon(terminate_after, left, ProcessGroup(process.pid))
                if signal and not process.exited.is_set():
                    process.send_signal(signal)
                process.send_signal(SIGCONT)
            await self._close(handle)

    async def _open(self, call: messages.OpenProcess) -> object:
        if call.deadline and time.monotonic() > call.deadline:
            raise Unavailable("the server took too long to start the command")
        if call.command is None:
            opening = self._runtime.attach(call.pod, call.container, call.stdio)
        else:
            opening = self._runtime.exec_with(
                call.pod, call.container, call.command, call.stdio, call.options
            )
        stack, timeout = AsyncExitStack(), call.options.timeout
        process = await stack.enter_async_context(opening)
        due = trio.current_time() + timeout if timeout else None
        self._lent[call.handle] = _LentProcess(process, stack, due)
        kinds = Stream.STDIN, Stream.STDOUT, Stream.STDERR
        streams = [kind for kind in kinds if getattr(process, kind.name.lower())]
        if not isinstance(process, ChildProcess):
            return messages.OpenedProcess(streams)
        stat = process_stat(process.pid)
        opened = messages.OpenedProcess(
            streams, process.pid, stat.start_time if stat else 0, process.uses_toolbox
        )
        pipes = [pipe for pipe in (process.stdin, process.stdout, process.stderr) if pipe]
        reply = WithDescriptors.copying(opened, (pipe.fileno() for pipe in pipes))
        for pipe in pipes:
            if not (call.stdio.tty and pipe is process.stdout):  # resizes and signals need that one
                pipe.close()
        return reply

    async def _act_on(self, process: Process, message: messages.ProcessMessage) -> object:
        match message:
            case messages.WaitForExit():
                return await process.wait()
            case messages.ReadOutput(_, kind, max_bytes):
                output = process.stdout if kind is Stream.STDOUT else process.stderr
                return await output.receive_some(max_bytes) if output else b""
            case messages.WriteInput(_, data) if process.stdin:
                with suppress(*STREAM_GONE):
                    await (process.stdin.aclose() if data is None else process.stdin.send_all(data))
                    return True
                return False
            case messages.ResizeTerminal(_, size):
                await process.resize(size)
            case messages.SignalProcess(_, signal):
                process.send_signal(signal)
            case messages.CloseProcess(handle):
                await self._close(handle)
        return None

    async def _close(self, handle: int) -> None:
        lent = self._lent.pop(handle)
        for call in lent.calls:
            call.cancel()
        await lent.stack.aclose()
