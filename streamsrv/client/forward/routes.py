"""Listening on local ports, and leading each by port-forward or through a tunnel."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from typing import NamedTuple

from streamsrv.client.container import PodContainer
from streamsrv.client.cuts import Notice
from streamsrv.client.podclient import PodClient
from streamsrv.client.workloads import PortRoute, Workload
from streamsrv.common.tasks import background
from streamsrv.wire.transport.sockets import SocketLink
from .local import LocalForwarder, accept_forever, listen
from .tunnels import TunnelForwarder


class Bound(NamedTuple):
    """A local address that leads along `route`."""

    address: str
    port: int
    route: PortRoute


@asynccontextmanager
async def forwarding(
    client: PodClient,
    workload: Workload,
    container: str | None,
    routes: Sequence[PortRoute],
    addresses: Sequence[str],
    report: Notice,
    on_connection: Callable[[int], None] = lambda local_port: None,
) -> AsyncIterator[list[Bound]]:
    """Forward within the block. Leaving it resets the connections that are still open."""

    async def find() -> PodContainer:
        return PodContainer(client, await workload.pod(client), container)

    def start(
        forward: Callable[[SocketLink], Awaitable[None]], port: int, link: SocketLink
    ) -> None:
        on_connection(port)
        nursery.start_soon(forward, link)

    with ExitStack() as stack:
        listeners = [
            [*map(stack.enter_context, listen(addresses, route.local, udp=route.udp))]
            for route in routes
        ]
        async with background() as nursery:
            plain, bound = LocalForwarder(client, workload, nursery, report), []
            for route, sockets in zip(routes, listeners, strict=True):
                forward: Callable[[SocketLink], Awaitable[None]] = partial(
                    plain.forward, route.port
                )
                if route.needs_tunnel:
                    host = route.host or "localhost"
                    tunnel = TunnelForwarder(find, host, route.port, nursery, report, udp=route.udp)
                    forward = tunnel.forward
                await (tunnel.prepare() if route.needs_tunnel else plain.trunks.prepare())
                for sock in sockets:
                    address, port = sock.getsockname()[:2]
                    bound.append(Bound(address, port, route))
                    if route.udp:
                        nursery.start_soon(tunnel.forward_datagrams, sock)
                    else:
                        nursery.start_soon(
                            accept_forever, sock, partial(start, forward, port), report
                        )
            yield bound
