"""ssh's -L, -D and -R. A socket pair joins each channel (asyncio) to its connection (trio)."""

import asyncio
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager, closing, suppress
from functools import partial
from typing import Any

import asyncssh
import trio
from asyncssh.stream import SSHTCPStreamSession

from streamsrv.client.asynciobridge import call_in_trio, inside, result_of
from streamsrv.client.container import PodContainer
from streamsrv.client.cuts import Notice
from streamsrv.client.failures import NoBuiltins
from streamsrv.client.forward.local import LocalForwarder, LocalReset
from streamsrv.client.forward.tunnels import connecting_from_pod, listening_in_pod
from streamsrv.client.workloads import Workload
from streamsrv.common.errors import StreamError
from streamsrv.common.tasks import background
from streamsrv.common.threads import in_thread
from streamsrv.common.values import join_address
from streamsrv.wire.transport.forwardedend import ForwardedEnd
from streamsrv.wire.transport.sockets import SocketLink
from streamsrv.wire.tunnel import join

_OWN_HOSTS = "localhost", "127.0.0.1", "::1"
_READ_SIZE = 256 * 1024
_NEEDS_TUNNELS = "it needs streamsrv on the pod's node, with --builtins"
_tasks: set[asyncio.Future[Any]] = set()  # asyncio itself keeps no task alive


def _why(error: StreamError) -> str:
    return _NEEDS_TUNNELS if isinstance(error, NoBuiltins) else str(error)


async def connect(
    container: PodContainer, host: str, port: int, report: Notice
) -> asyncssh.SSHTCPSession[bytes]:
    """The session for a channel that leads to `host`, as from the container."""

    async def carry() -> None:
        try:
            with far:
                await call_in_trio(partial(_carry, container, host, port, far, connected))
        except StreamError as error:
            report(text := f"cannot forward to {join_address(host, port)}: {_why(error)}")
            if not connected.done():
                refusal = asyncssh.ChannelOpenError(asyncssh.OPEN_CONNECT_FAILED, text)
                connected.set_exception(refusal)

    (near, far), connected = socket.socketpair(), Future[None]()
    carrying = _keep(carry())
    try:
        await result_of(connected)
    except BaseException:
        carrying.cancel()
        near.close()
        raise

    async def abandon() -> None:
        carrying.cancel()
        await asyncio.wait([carrying])

    return SSHTCPStreamSession[bytes](partial(_splice, near, abandon))


async def _carry(
    container: PodContainer, host: str, port: int, sock: socket.socket, connected: Future[None]
) -> None:
    end = ForwardedEnd(SocketLink(sock))
    if host in _OWN_HOSTS:  # Kubernetes' port-forward tells of a refusal only later
        async with background() as nursery:
            pod = Workload("pods", container.pod)
            forwarder = LocalForwarder(container.client, pod, nursery, lambda text: None)
            await forwarder.trunks.prepare()
            connected.set_result(None)
            with suppress(LocalReset):
                await forwarder.join(end, port)
            await forwarder.trunks.flush()
    else:
        async with connecting_from_pod(container, host, port) as tunnel:
            with tunnel.open() as flow:
                await flow.wait_for_credit()
                connected.set_result(None)
                await join(flow, end)


async def _splice(
    sock: socket.socket,
    abandon: Callable[[], Awaitable[None]],
    from_ssh: asyncssh.SSHReader[bytes],
    to_ssh: asyncssh.SSHWriter[bytes],
) -> None:
    """Copy both ways. If the channel is cut, `abandon` resets the flow before it can see an EOF."""
    loop = asyncio.get_running_loop()

    async def upload() -> None:
        with suppress(ConnectionError):  # the flow has ended, as `download` will find
            while data := await from_ssh.read(_READ_SIZE):
                await loop.sock_sendall(sock, data)
            sock.shutdown(socket.SHUT_WR)

    async def download() -> None:
        with suppress(ConnectionError):
            while data := await loop.sock_recv(sock, _READ_SIZE):
                to_ssh.write(data)
                await to_ssh.drain()
            to_ssh.write_eof()

    with sock, closing(to_ssh):
        sock.setblocking(False)
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(upload())
                group.create_task(download())
        except* (asyncssh.Error, OSError, asyncio.CancelledError):
            await abandon()


async def listen(
    container: PodContainer,
    connection: asyncssh.SSHServerConnection,
    host: str,
    port: int,
    report: Notice,
) -> asyncssh.SSHListener | None:
    """Listen on the pod's loopback, whatever `host` is. None if that is refused."""
    loop, bound = asyncio.get_running_loop(), Future[int]()

    async def open_channel(sock: socket.socket, abandon: Callable[[], Awaitable[None]]) -> None:
        try:
            streams = await connection.open_connection(host, await result_of(bound))
        except (asyncssh.Error, OSError) as error:
            sock.close()
            raise StreamError(str(error)) from None
        _keep(_splice(sock, abandon, *streams))

    @asynccontextmanager
    async def dial() -> AsyncIterator[SocketLink]:
        async def abandon() -> None:
            with suppress(trio.RunFinishedError):
                token.run_sync_soon(scope.cancel)
                await result_of(left)

        (near, far), left = socket.socketpair(), Future[None]()
        token = trio.lowlevel.current_trio_token()
        with trio.CancelScope() as scope, closing(SocketLink(far)) as link:
            try:
                opening = asyncio.run_coroutine_threadsafe(open_channel(near, abandon), loop)
                await in_thread(opening.result, abandon=True)
                yield link
            finally:
                left.set_result(None)

    async def hold() -> None:
        try:
            async with inside(listening_in_pod(container, port, dial, report)) as (thread, number):
                bound.set_result(number)
                await result_of(thread.ended)
        except StreamError as error:
            report(f"cannot listen on the pod's port {port}: {_why(error)}")
            if bound.done():  # ssh has no other way to hear that a forward is lost
                connection.close()
            else:
                bound.set_result(0)

    holding = _keep(hold())
    return _PodListener(number, holding) if (number := await result_of(bound)) else None


def _keep(coroutine: Awaitable[None]) -> asyncio.Future[None]:
    _tasks.add(task := asyncio.ensure_future(coroutine))
    task.add_done_callback(_tasks.discard)
    return task


class _PodListener(asyncssh.SSHListener):
    """A port of the pod that leads to the ssh client. Its connection owns it."""

    def __init__(self, port: int, holding: asyncio.Future[None]) -> None:
        super().__init__()
        self._port = port
        self._holding = holding

    def get_port(self) -> int:
        return self._port

    def close(self) -> None:
        self._holding.cancel()

    async def wait_closed(self) -> None:
        await asyncio.wait([self._holding])
