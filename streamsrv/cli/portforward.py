"""`streamsrv port-forward`"""

import os
from contextlib import AsyncExitStack
from functools import partial

import click
import trio

from streamsrv.client.container import PodContainer
from streamsrv.client.forward.local import LocalForwarder, LocalReset
from streamsrv.client.forward.routes import forwarding
from streamsrv.client.forward.tunnels import dial_local, listening_in_pod
from streamsrv.client.podclient import PodClient
from streamsrv.client.workloads import Workload, is_port
from streamsrv.common.errors import StreamError
from streamsrv.common.tasks import background
from streamsrv.common.values import join_address
from streamsrv.wire.transport.forwardedend import ForwardedEnd
from streamsrv.wire.transport.link import Link
from . import console
from .clusterflags import client_options
from .target import client_command, container_option, pod_argument


def _parse_reverse(text: str) -> tuple[int, str, int]:
    remote, _, rest = text.partition(":")
    host, _, local = rest.rpartition(":")
    if not (is_port(remote or "0") and is_port(local) and int(local)):
        raise ValueError(f"{text!r} is not REMOTE:LOCAL or REMOTE:HOST:LOCAL")
    return int(remote or 0), host.strip("[]") or "localhost", int(local)


@client_command(
    "port-forward",
    "streamsrv port-forward web 8080",
    "streamsrv port-forward pod/web 8000:80 9000:metrics",
    "streamsrv port-forward svc/web :80",
    "streamsrv port-forward web 5432:db.shop:5432 5353:53/udp",
    "streamsrv port-forward web -R 9229:9229",
    "ssh -o 'ProxyCommand streamsrv port-forward --stdio %h %p' dev@web",
)
@pod_argument
@click.argument("ports", nargs=-1, metavar="[LOCAL:[HOST:]]PORT[/udp]...")
@click.option(
    "-R",
    "--reverse",
    multiple=True,
    type=_parse_reverse,
    metavar="REMOTE:[HOST:]LOCAL",
    help="Lead a port of the pod's loopback to this machine. Repeatable.",
)
@click.option(
    "--address",
    "addresses",
    multiple=True,
    default=["localhost"],
    metavar="ADDRESS,...",
    help="The local addresses to listen on. Default: localhost.",
)
@click.option("--stdio", is_flag=True, help="Join one connection to stdin and stdout, and exit.")
@container_option
@client_options
def command(
    client: PodClient,
    target: str,
    ports: tuple[str, ...],
    reverse: tuple[tuple[int, str, int], ...],
    addresses: tuple[str, ...],
    stdio: bool,
    container: str | None,
) -> None:
    """Forward local ports to a pod, and its ports back, until interrupted.

    :PORT picks a free local port. A failed connection is reported on stderr, and forwarding
    continues. If the server is lost, the next connection reaches it anew, but -R exits with 1.

    HOST, /udp and -R are tunnels, which act as the container does. They need built-in commands.
    """
    hosts = [host for address in addresses for host in address.split(",")]
    if not all(hosts):
        raise click.UsageError("--address cannot be empty; 0.0.0.0 is every interface")
    if not (ports or reverse):
        raise click.UsageError("name a port to forward")
    workload, report = Workload.parse(target), partial(_print_or_drop, fd=2)
    if stdio:
        if len(ports) != 1 or set(":/") & set(ports[0]) or reverse:
            raise click.UsageError("--stdio takes one port of the pod, and no local one")
        console.run(partial(_join_stdio, client, workload, ports))

    def announce(local_port: int) -> None:
        _print_or_drop(f"Handling connection for {local_port}")

    async def work() -> None:
        routes = await workload.routes(client, ports, console.note)
        async with AsyncExitStack() as stack:
            opening = forwarding(client, workload, container, routes, hosts, report, announce)
            for address, port, route in await stack.enter_async_context(opening):
                _print_or_drop(f"Forwarding from {join_address(address, port)} -> {route}")
            for remote, host, local in reverse:
                place = PodContainer(client, await workload.pod(client), container)
                dial = partial(dial_local, host, local)
                port = await stack.enter_async_context(
                    listening_in_pod(place, remote, dial, report)
                )
                _print_or_drop(f"Forwarding from the pod's {port} -> {join_address(host, local)}")
            await trio.sleep_forever()

    console.run(work, until_interrupted=True)


async def _join_stdio(client: PodClient, workload: Workload, ports: tuple[str, ...]) -> None:
    (route,) = await workload.routes(client, ports)
    async with background() as nursery:
        forwarder = LocalForwarder(client, workload, nursery, console.note)
        await forwarder.trunks.prepare()
        try:
            await forwarder.join(ForwardedEnd(_StandardStreams()), route.port)
        except LocalReset:
            raise StreamError("the pod fell silent, and this protocol cannot half-close") from None
        await forwarder.trunks.flush()


class _StandardStreams(Link, trio.abc.HalfCloseableStream):
    """Our stdin and stdout, as the local end of one forwarded connection."""

    def __init__(self) -> None:
        self._reading = trio.CancelScope()
        self._is_typed = os.isatty(0)

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        self._reading = trio.CancelScope(deadline=self._reading.deadline)
        with self._reading:
            return await console.read_stdin()
        return b""

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        await console.write_stdout(bytes(data))

    async def send_eof(self) -> None:
        console.close_stdout()
        if self._is_typed:  # a person cannot see that EOF, and would be left waiting
            self._reading.deadline = trio.current_time()

    async def aclose(self) -> None:
        await self.send_eof()


def _print_or_drop(line: str, fd: int = 1) -> None:
    """Print a line unless that would block.

    Scripts often read only the first line, and then close the pipe or let it fill up.
    """
    if console.can_write(fd):
        console.note(line, fd)
