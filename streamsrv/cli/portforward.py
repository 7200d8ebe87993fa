"""`streamsrv port-forward`"""

import os
import re
from contextlib import ExitStack, suppress
from functools import partial

import click
import trio

from ..client.cluster import Cluster, Json, containers
from ..client.forward import Forwarder, listen
from ..errors import ConfigError, StreamError
from ..settings import join_address
from ..tasks import background
from . import console
from .target import ClientCommand, cluster_options, pod_argument


@click.command(
    "port-forward",
    cls=ClientCommand,
    epilog="""\b
Examples:
  streamsrv port-forward web 8080
  streamsrv port-forward pod/web 8000:80 9000:metrics
  streamsrv port-forward web :80""",
)
@pod_argument
@click.argument("ports", nargs=-1, required=True, metavar="[LOCAL:]PORT...")
@click.option(
    "--address",
    "addresses",
    multiple=True,
    default=["localhost"],
    metavar="ADDRESS,...",
    help="Where to listen. Default: localhost.",
)
@cluster_options
def command(cluster: Cluster, pod: str, ports: tuple[str, ...], addresses: tuple[str, ...]) -> None:
    """Forward local ports to a pod, until interrupted.

    :PORT picks a free local port. A connection that fails is reported and ends nothing else,
    and a lost tunnel is opened again for the next connection.
    """
    hosts = [host for address in addresses for host in address.split(",")]
    if not all(hosts):
        raise click.UsageError("--address cannot be empty; 0.0.0.0 is every interface")

    async def work() -> None:
        found = await cluster.pod(pod)
        mappings = [_mapping(text, found) for text in ports]
        if found and (phase := found.get("status", {}).get("phase")) != "Running":
            raise StreamError(f"the pod {pod} is {phase}; try again once it is Running")
        with ExitStack() as stack:
            listeners = [
                (stack.enter_context(listener), remote)
                for local, remote in mappings
                for listener in listen(hosts, local)
            ]
            async with background() as nursery:
                forwarder = Forwarder(cluster, pod, nursery, console.note)
                await forwarder.tunnels.prepare()
                for listener, remote in listeners:
                    host, local = listener.getsockname()[:2]
                    _say(f"Forwarding from {join_address(host, local)} -> {remote}")
                    announce = partial(_say, f"Handling connection for {local}")
                    nursery.start_soon(forwarder.serve, listener, remote, announce)
                await trio.sleep_forever()

    console.run(work, until_interrupted=True)


def _mapping(text: str, pod: Json | None) -> tuple[int, int]:
    local, colon, remote = text.rpartition(":")
    named = {
        port.get("name"): str(port["containerPort"])
        for container in containers(pod)
        for port in container.get("ports") or []
    }
    remote = named.get(remote, remote)
    local = (local or "0") if colon else remote
    if all(re.fullmatch("[0-9]{1,5}", port) and int(port) <= 0xFFFF for port in (local, remote)):
        if int(remote):
            return int(local), int(remote)
    raise ConfigError(
        f"{text!r} is not PORT, LOCAL:PORT or :PORT, with a port from 1 to 65535 or one that "
        "the pod names"
    )


def _say(line: str) -> None:
    with suppress(OSError):  # scripts read the first line and close the pipe
        os.write(1, f"{line}\n".encode())
