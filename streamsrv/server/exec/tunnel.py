"""`streamsrv:connect` and `streamsrv:listen`: a tunnel, as a `Process` that carries frames."""

import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import (
    AbstractAsyncContextManager,
    ExitStack,
    asynccontextmanager,
    closing,
    suppress,
)
from dataclasses import dataclass
from functools import partial

import trio

from streamsrv.common.errors import StreamError, describe
from streamsrv.common.pods import Container, Pod
from streamsrv.common.process import Process
from streamsrv.common.tasks import background, first_error
from streamsrv.protocols.tunnel import MAX_PAYLOAD, Frame, Kind
from streamsrv.server.runtime.base import Runtime
from streamsrv.server.runtime.network import KernelNetwork, Network, check_tunnels_allowed
from streamsrv.wire.transport.budget import Budget
from streamsrv.wire.transport.forwardedend import ForwardedEnd
from streamsrv.wire.transport.sockets import SocketLink
from streamsrv.wire.transport.turns import wait_for_turn
from streamsrv.wire.tunnel import Flow, TunnelEnd, join

_POLL_INTERVAL = 0.5  # no event says that a container has stopped, or that a descriptor is free


@dataclass(frozen=True)
class PodSide:
    """The container of one tunnel. `is_running` says whether that very run of it still is."""

    runtime: Runtime
    pod: Pod
    container: Container
    is_running: Callable[[], bool]
    budget: Budget

    @asynccontextmanager
    async def connect(self, host: str, port: int, *, udp: bool) -> AsyncIterator[Process]:
        """The client opens the flows, and each leads to `host`."""
        async with self._network() as network, background() as nursery:
            carry: Callable[[Flow], Awaitable[None]] = partial(_carry_stream, network, host, port)
            if udp:
                carry = partial(_carry_datagrams, network.whole("UDP"), host, port)

            def on_open(flow: Flow) -> None:
                nursery.start_soon(_serve, carry, flow)

            with closing(TunnelEnd(self.budget, has_datagrams=udp, on_open=on_open)) as tunnel:
                tunnel.send(Frame(Kind.READY, 0))
                yield _TunnelProcess(tunnel, self.is_running)

    @asynccontextmanager
    async def listen(self, port: int) -> AsyncIterator[Process]:
        """Each connection to the loopback's `port` opens a flow."""
        with ExitStack() as stack:
            async with self._network() as network, background() as nursery:
                try:
                    listeners = await network.whole("listening").listen(port, stack)
                except OSError as error:
                    raise StreamError(f"port {port}: {describe(error)}") from None
                tunnel = stack.enter_context(closing(TunnelEnd(self.budget)))
                tunnel.send(Frame(Kind.READY, listeners[0].getsockname()[1]))
                for listener in listeners:
                    nursery.start_soon(_accept, tunnel, listener, nursery)
                yield _TunnelProcess(tunnel, self.is_running)

    def _network(self) -> AbstractAsyncContextManager[Network]:
        check_tunnels_allowed(self.pod.annotations)
        return self.runtime._network(self.pod, self.container)


async def _serve(carry: Callable[[Flow], Awaitable[None]], flow: Flow) -> None:
    with suppress(OSError, StreamError), flow, first_error():  # the flow tells the client why
        await carry(flow)


async def _carry_stream(network: Network, host: str, port: int, flow: Flow) -> None:
    async with network.connect(host, port) as stream:
        flow.accept()
        await join(flow, ForwardedEnd(stream))


async def _carry_datagrams(network: KernelNetwork, host: str, port: int, flow: Flow) -> None:
    async def from_pod() -> None:
        while True:
            await trio.lowlevel.wait_readable(sock)  # so that an idle flow holds no buffer
            await flow.send_datagram(await sock.recv(MAX_PAYLOAD))

    with await network.open_datagrams(host, port) as sock:
        async with background() as nursery:
            flow.accept()
            nursery.start_soon(from_pod)
            while (data := await flow.receive()) is not None:
                await sock.send(data)


async def _accept(tunnel: TunnelEnd, listener: socket.socket, nursery: trio.Nursery) -> None:
    """While the tunnel is full, connections wait in the listener's backlog."""
    while True:
        await trio.lowlevel.wait_readable(listener)
        await tunnel.wait_until_sent()
        await wait_for_turn()
        if tunnel.has_room:
            with suppress(OSError):
                link = SocketLink(listener.accept()[0])
                nursery.start_soon(_serve, partial(_carry_accepted, link), tunnel.open())
                continue
        with trio.move_on_after(_POLL_INTERVAL):
            await tunnel.changed.wait()


async def _carry_accepted(link: SocketLink, flow: Flow) -> None:
    with closing(link):
        await join(flow, ForwardedEnd(link))


class _TunnelProcess(Process):
    """A tunnel as the command of an exec. It exits with 0 at the end of its input."""

    can_signal = False

    def __init__(self, tunnel: TunnelEnd, is_running: Callable[[], bool]) -> None:
        self.stdin = self.stdout = self._frames = _FrameStream(tunnel)
        self._is_running = is_running

    async def wait(self) -> int:
        while self._is_running():
            with trio.move_on_after(_POLL_INTERVAL):
                await self._frames.closed.wait()
                return 0
        self._frames.close()
        raise StreamError("the container has stopped")


class _FrameStream(trio.abc.Stream):
    """The stdin and the stdout of a `_TunnelProcess`, which end together."""

    def __init__(self, tunnel: TunnelEnd) -> None:
        self.closed = trio.Event()
        self._tunnel = tunnel
        self._reading = trio.CancelScope()

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        await self._tunnel.receive(data)

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.checkpoint()

    async def receive_some(self, max_bytes: int | None = None) -> bytes | bytearray:
        with trio.CancelScope() as self._reading:
            if not self.closed.is_set():
                return await self._tunnel.next_frames(max_bytes)
        return b""

    def close(self) -> None:
        self.closed.set()
        self._reading.cancel()

    async def aclose(self) -> None:
        self.close()
        await trio.lowlevel.checkpoint()
