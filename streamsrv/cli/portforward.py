"""`streamsrv port-forward`"""

import re
import select
from contextlib import ExitStack
from functools import partial

import click
import trio

from ..client.forward import LocalForwarder, listen
from ..client.podclient import Json, PodClient, containers
from ..client.workloads import Workload
from ..errors import ConfigError, StreamError
from ..settings import join_address
from ..tasks import background
from . import console
from .target import client_command, client_options, pod_argument


@client_command(
    "port-forward",
    "streamsrv port-forward web 8080",
    "streamsrv port-forward pod/web 8000:80 9000:metrics",
    "streamsrv port-forward svc/web :80",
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
@client_options
def command(
    client: PodClient, target: str, ports: tuple[str, ...], addresses: tuple[str, ...]
) -> None:
    """Forward local ports to a pod, until interrupted.

    :PORT picks a free local port. A failed connection is reported on stderr, and forwarding
    continues. If the tunnel to the server is lost, the next connection opens a new one.
    """
    hosts = [host for address in addresses for host in address.split(",")]
    if not all(hosts):
        raise click.UsageError("--address cannot be empty; 0.0.0.0 is every interface")

    async def work() -> None:
        workload = Workload.parse(target)
        found = await client.pod(pod := await workload.pod(client))
        service = await workload.spec(client) if workload.kind == "services" else None
        mappings = [_mapping(text, found, service) for text in ports]
        if found and (phase := found.get("status", {}).get("phase")) != "Running":
            raise StreamError(f"the pod {pod} is {phase}; try again once it is Running")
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


def _mapping(text: str, pod: Json | None, service: Json | None) -> tuple[int, int]:
    """Resolve a `[LOCAL:]PORT` argument to the numbers of the local port and the pod's port."""
    named = {
        port.get("name"): str(port["containerPort"])
        for container in containers(pod)
        for port in container.get("ports") or []
    }
    local, colon, asked = text.rpartition(":")
    default_local = remote = named.get(asked, asked)
    if service:
        ports = [p for p in service.get("ports", []) if asked in (str(p["port"]), p.get("name"))]
        if not ports:
            raise ConfigError(f"the service has no port {asked}; name its port, not the pod's")
        default_local, target_port = str(ports[0]["port"]), str(ports[0]["targetPort"])
        remote = named.get(target_port, target_port)
    local = (local or "0") if colon else default_local
    if all(re.fullmatch("[0-9]{1,5}", port) and int(port) <= 0xFFFF for port in (local, remote)):
        if int(remote):
            return int(local), int(remote)
    raise ConfigError(
        f"{text!r} is not PORT, LOCAL:PORT or :PORT, with a port from 1 to 65535 or one that "
        "the pod names"
    )


def _print_or_drop(line: str, fd: int = 1) -> None:
    """Print a line unless that would block.

    Scripts often read only the first line, and then close the pipe or let it fill up.
    """
    if select.select([], [fd], [], 0)[1]:
        console.note(line, fd)
