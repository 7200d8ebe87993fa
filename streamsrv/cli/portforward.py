"""`streamsrv port-forward`"""

import os
from contextlib import ExitStack
from functools import partial

import click
import trio

from streamsrv.client.forward.local import LocalForwarder, LocalReset, listen
from streamsrv.client.podclient import PodClient
from streamsrv.client.workloads import Workload
from streamsrv.common.errors import StreamError
from streamsrv.common.tasks import background
from streamsrv.common.values import join_address
from streamsrv.wire.transport.forwardedend import ForwardedEnd
from streamsrv.wire.transport.link import Link
from . import console
from .clusterflags import client_options
from .target import client_command, pod_argument


@client_command(
    "port-forward",
    "streamsrv port-forward web 8080",
    "streamsrv port-forward pod/web 8000:80 9000:metrics",
    "streamsrv port-forward svc/web :80",
    "ssh -o 'ProxyCommand streamsrv port-forward --stdio %h %p' dev@web",
)
@pod_argument
@click.argument("ports", nargs=-1, required=True, metavar="[LOCAL:]PORT...")
@click.option(
    "--address",
    "addresses",
    multiple=True,
    default=["localhost"],
    metavar="ADDRESS,...",
    help="The local addresses to listen on. Default: localhost.",
)
@click.option("--stdio", is_flag=True, help="Join one connection to stdin and stdout, and exit.")
@client_options
def command(
    client: PodClient, target: str, ports: tuple[str, ...], addresses: tuple[str, ...], stdio: bool
) -> None:
    """Forward local ports to a pod, until interrupted.

    :PORT picks a free local port. A failed connection is reported on stderr, and forwarding
    continues. If the tunnel to the server is lost, the next connection opens a new one.
    """
    hosts = [host for address in addresses for host in address.split(",")]
    if not all(hosts):
        raise click.UsageError("--address cannot be empty; 0.0.0.0 is every interface")
    workload = Workload.parse(target)
    if stdio:
        if len(ports) > 1 or ":" in ports[0]:
            raise click.UsageError("--stdio takes one port of the pod, and no local one")
        console.run(partial(_join_stdio, client, workload, ports))

    async def work() -> None:
        mappings = await workload.ports(client, ports, console.note)
        with ExitStack() as stack:
            listeners = [
                (stack.enter_context(listener), remote)
                for local, remote in mappings
                for listener in listen(hosts, local)
            ]
            async with background() as nursery:
                forwarder = LocalForwarder(client, workload, nursery, partial(_print_or_drop, fd=2))
                await forwarder.tunnels.prepare()
                for listener, remote in listeners:
                    host, local = listener.getsockname()[:2]
                    _print_or_drop(f"Forwarding from {join_address(host, local)} -> {remote}")
                    announce = partial(_print_or_drop, f"Handling connection for {local}")
                    nursery.start_soon(forwarder.serve, listener, remote, announce)
                await trio.sleep_forever()

    console.run(work, until_interrupted=True)


async def _join_stdio(client: PodClient, workload: Workload, ports: tuple[str, ...]) -> None:
    ((_, port),) = await workload.ports(client, ports)
    async with background() as nursery:
        forwarder = LocalForwarder(client, workload, nursery, console.note)
        await forwarder.tunnels.prepare()
        try:
            await forwarder.join(ForwardedEnd(_StandardStreams()), port)
        except LocalReset:
            raise StreamError("the pod fell silent, and this protocol cannot half-close") from None
        await forwarder.tunnels.flush()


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
