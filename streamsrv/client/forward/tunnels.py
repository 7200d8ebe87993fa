"""The client's end of the tunnels that `streamsrv:connect` and `streamsrv:listen` carry."""

import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    asynccontextmanager,
    closing,
    contextmanager,
    suppress,
)
from functools import partial
from typing import Any

import trio

from streamsrv.client.container import PodContainer
from streamsrv.client.cuts import Notice
from streamsrv.common.errors import ConfigError, NoExitCode, StreamError, describe
from streamsrv.common.tasks import STREAM_GONE, background, first_error
from streamsrv.common.values import join_address
from streamsrv.protocols.remotecommand import Stdio
from streamsrv.protocols.tunnel import MAX_PAYLOAD
from streamsrv.wire.remote.conversation import OutputHead, converse
from streamsrv.wire.transport.forwardedend import ForwardedEnd
from streamsrv.wire.transport.sockets import SocketLink, take_over
from streamsrv.wire.tunnel import MAX_FLOWS, Flow, FlowReset, TunnelEnd, join

Dial = Callable[[], AbstractAsyncContextManager[SocketLink]]

_CONNECT_TIMEOUT = 10
_CLOSE_TIMEOUT = 2
_DATAGRAM_IDLE_TIMEOUT = 60
# A resolver uses a new socket for each question, so the oldest make way. That takes a moment.
_MOST_SENDERS = MAX_FLOWS // 2
_QUEUED_DATAGRAMS = 64  # for each local socket; more are dropped, as a network would drop them


@asynccontextmanager
async def _carried(
    container: PodContainer, words: Sequence[str], tunnel: TunnelEnd
) -> AsyncIterator[None]:
    """Carry `tunnel` on an exec. If that ends, the block is cancelled and raises `StreamError`."""

    async def send_frames(stdin: trio.abc.SendStream) -> None:
        with suppress(*STREAM_GONE):
            with sending:
                while True:
                    await stdin.send_all(await tunnel.next_frames())
            await stdin.aclose()

    async def carry() -> None:
        code = await converse(process, send_frames, tunnel.receive, (errors := OutputHead()).add)
        if not sending.cancel_called:
            raise NoExitCode(str(errors.failure("the tunnel", code)))
        ended.set()

    sending, ended = trio.CancelScope(), trio.Event()
    with first_error():
        async with container.command(words, Stdio(stdin=True)) as process, background() as nursery:
            nursery.start_soon(carry)
            while tunnel.ready_port is None:
                await tunnel.changed.wait()
            yield
            # Once the exec has ended, the pod's port is surely free again.
            with trio.move_on_after(_CLOSE_TIMEOUT):
                await tunnel.flush()
                sending.cancel()
                await ended.wait()


@asynccontextmanager
async def connecting_from_pod(
    container: PodContainer, host: str, port: int, *, udp: bool = False
) -> AsyncIterator[TunnelEnd]:
    """A tunnel whose flows lead to `host`, as from the container. A cut ends the block."""
    tunnel, flags = TunnelEnd(has_datagrams=udp), ["--udp"] if udp else []
    async with _carried(container, ["streamsrv:connect", *flags, "--", host, str(port)], tunnel):
        yield tunnel


@asynccontextmanager
async def listening_in_pod(
    container: PodContainer, port: int, dial: Dial, report: Notice
) -> AsyncIterator[int]:
    """Join each connection to a port of the pod's loopback with one from `dial`. Yields that port.

    A cut resets them all, and ends the block.
    """

    async def carry(flow: Flow) -> None:
        try:
            with flow:
                async with dial() as link:
                    flow.accept()
                    await join(flow, ForwardedEnd(link))
        except StreamError as error:
            report(f"a connection from the pod's port {tunnel.ready_port} failed: {error}")

    if not 0 <= port <= 0xFFFF:
        raise ConfigError(f"{port} is not a port")
    async with background() as flows:
        tunnel = TunnelEnd(on_open=lambda flow: flows.start_soon(carry, flow))
        async with _carried(container, ["streamsrv:listen", str(port)], tunnel):
            yield tunnel.ready_port or port


@asynccontextmanager
async def dial_local(host: str, port: int) -> AsyncIterator[SocketLink]:
    try:
        with trio.fail_after(_CONNECT_TIMEOUT):
            link = take_over((await trio.open_tcp_stream(host, port)).socket)
    except (OSError, OverflowError, trio.TooSlowError) as error:
        why = describe(error.__cause__ or error) if isinstance(error, OSError) else "no answer"
        raise FlowReset(f"cannot connect to {join_address(host, port)}: {why}") from None
    with closing(link):
        yield link


class TunnelForwarder:
    """Forwards local connections or datagrams to one host and port, as a container reaches those.

    Its tunnel runs in `nursery`. A cut resets what it carries, and the next flow opens a new one in
    the container that `find` gives then. Each failure is described to `report`.
    """

    def __init__(
        self,
        find: Callable[[], Awaitable[PodContainer]],
        host: str,
        port: int,
        nursery: trio.Nursery,
        report: Notice,
        *,
        udp: bool,
    ) -> None:
        self._find = find
        self._open = partial(connecting_from_pod, host=host, port=port, udp=udp)
        self._name = join_address(host, port)
        self._nursery = nursery
        self._report = report
        self._opening = trio.Lock()
        self._current: tuple[TunnelEnd, trio.Nursery] | None = None  # the nursery is for its flows

    async def prepare(self) -> tuple[TunnelEnd, trio.Nursery]:
        """Open the tunnel if there is none, so that a refusal shows before any flow comes."""
        async with self._opening:
            while not self._current:
                await self._nursery.start(self._hold)
            return self._current

    async def _hold(self, task_status: trio.TaskStatus[None]) -> None:
        has_started = False
        try:
            async with self._open(await self._find()) as tunnel, background() as flows:
                try:
                    self._current, has_started = (tunnel, flows), True
                    task_status.started()
                    await trio.sleep_forever()
                finally:
                    self._current = None
        except StreamError as error:
            if not has_started:
                raise
            self._report(f"the tunnel to {self._name} has ended: {error}")

    async def _in_flow(self, carry: Callable[[Flow], Awaitable[None]]) -> None:
        """Returns once the flow has ended, however it has."""

        async def run(tunnel: TunnelEnd) -> None:
            try:
                with self._reporting(), first_error(), tunnel.open() as flow:
                    await carry(flow)
            finally:
                ended.set()

        ended = trio.Event()
        with self._reporting():
            tunnel, flows = await self.prepare()
            flows.start_soon(run, tunnel)
            await ended.wait()

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (StreamError, OSError) as error:
            self._report(f"a connection to {self._name} failed: {describe(error)}")

    async def forward(self, link: SocketLink) -> None:
        """It takes `link` over."""
        with closing(link):
            await self._in_flow(partial(join, end=ForwardedEnd(link)))

    async def forward_datagrams(self, bound: socket.socket) -> None:
        """Each local socket that sends to `bound` gets a flow, until it has been idle a while."""
        sock = trio.socket.from_stdlib_socket(bound)
        queues: dict[Any, trio.MemorySendChannel[bytes]] = {}

        async def serve(sender: Any, queue: trio.MemoryReceiveChannel[bytes]) -> None:
            await self._in_flow(partial(_exchange_datagrams, sock, sender, queue))
            if queue.statistics().open_send_channels:  # else it has made way for another already
                del queues[sender]

        while True:
            with suppress(ConnectionError, trio.WouldBlock):  # Windows reports a sender's exit here
                data, sender = await sock.recvfrom(MAX_PAYLOAD)
                if sender not in queues:
                    if len(queues) >= _MOST_SENDERS:
                        queues.pop(next(iter(queues))).close()
                    queues[sender], queue = trio.open_memory_channel[bytes](_QUEUED_DATAGRAMS)
                    self._nursery.start_soon(serve, sender, queue)
                queues[sender] = queues.pop(sender)  # the least recently used is first
                queues[sender].send_nowait(data)


async def _exchange_datagrams(
    sock: trio.socket.SocketType, sender: Any, queue: trio.MemoryReceiveChannel[bytes], flow: Flow
) -> None:
    async def from_pod() -> None:
        while (data := await flow.receive()) is not None:
            nursery.cancel_scope.relative_deadline = _DATAGRAM_IDLE_TIMEOUT
            await sock.sendto(data, sender)

    async with background() as nursery:
        nursery.start_soon(from_pod)
        async for data in queue:
            nursery.cancel_scope.relative_deadline = _DATAGRAM_IDLE_TIMEOUT
            await flow.send_datagram(data)
