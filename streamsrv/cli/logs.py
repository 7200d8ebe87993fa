"""`streamsrv logs`"""

from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import Any

import click
import trio

from streamsrv.client.cuts import check_reconnect, despite_cuts
from streamsrv.client.logs.reading import LogRequest, open_log
from streamsrv.client.logs.resuming import read_lines
from streamsrv.client.logs.selection import SelectionFollower
from streamsrv.client.podclient import PodClient, containers, default_container
from streamsrv.client.podlist import list_pods
from streamsrv.client.workloads import Workload
from streamsrv.common.errors import StreamError
from streamsrv.common.tasks import first_error
from streamsrv.wire.remote.kubeapi import Json
from . import console
from .clusterflags import client_options
from .console import notice
from .params import DURATION
from .target import (
    choose_container,
    client_command,
    complete_container,
    complete_pod,
    container_option,
    selector_option,
)

_TAIL_WITH_SELECTOR = 10  # as in kubectl


@client_command(
    "logs",
    "streamsrv logs demo",
    "streamsrv logs -f --tail 10 pod/demo -c main",
    "streamsrv logs --since 1h --timestamps demo",
    "streamsrv logs -f --reconnect 1m --prefix --all-containers -l app=web",
)
@click.argument("target", metavar="[POD]", required=False, shell_complete=complete_pod)
@click.argument("named", metavar="[CONTAINER]", required=False, shell_complete=complete_container)
@container_option
@selector_option
@click.option("--all-containers", is_flag=True, help="The logs of all of a pod's containers.")
@click.option(
    "--all-pods", is_flag=True, help="The logs of all of a workload's pods, with --prefix."
)
@click.option("--ignore-errors", is_flag=True, help="Exit with 0 even if a log cannot be read.")
@click.option(
    "--insecure-skip-tls-verify-backend",
    is_flag=True,
    help="Have the API server accept any certificate of the kubelet.",
)
@click.option("--prefix", is_flag=True, help="Begin each line with [pod/NAME/CONTAINER].")
@click.option("-f", "--follow", is_flag=True, help="Stream new lines until the container stops.")
@click.option("-p", "--previous", is_flag=True, help="The log of the container's previous run.")
@click.option(
    "--tail", type=click.IntRange(-1), default=-1, help="The last N lines; -1 for all. With -l: 10."
)
@click.option("--since", type=DURATION, default="0", help="Only lines newer than this, such as 5m.")
@click.option("--since-time", metavar="TIME", help="Only lines from this RFC 3339 time on.")
@click.option("--timestamps", is_flag=True, help="Begin each line with its timestamp.")
@click.option("--limit-bytes", type=click.IntRange(0), help="Stop after this many bytes.")
@click.option("--reconnect", type=DURATION, help="Ride out each cut for up to this long.")
@click.option(
    "--max-log-requests",
    type=click.IntRange(1),
    default=200,
    show_default=True,
    help="The most logs to follow at once.",
)
@client_options
def command(
    client: PodClient,
    target: str | None,
    named: str | None,
    container: str | None,
    selector: str | None,
    all_containers: bool,
    all_pods: bool,
    ignore_errors: bool,
    prefix: bool,
    tail: int,
    limit_bytes: int | None,
    reconnect: float | None,
    max_log_requests: int,
    **fields: Any,
) -> None:
    """Print the logs of containers.

    With -f and -l it goes on until interrupted, and picks up new pods and restarted containers.
    Exits with 1 if a log is truncated, as by a lost connection.
    """
    source = click.get_current_context().get_parameter_source("tail")
    if selector and source is click.core.ParameterSource.DEFAULT:
        tail = _TAIL_WITH_SELECTOR
    request = LogRequest(
        "", named or container, tail=tail if tail >= 0 else None, limit_bytes=limit_bytes or None
    )
    request = replace(request, **fields)
    is_watching = bool(selector and request.follow and not request.previous)
    for is_wrong, why in (
        (bool(target) == bool(selector), "name either a pod or, with -l, some labels"),
        (named and container, "name the container either with -c or after the pod"),
        (request.container and all_containers, "use either -c or --all-containers"),
        (request.since and request.since_time, "use either --since or --since-time"),
        (limit_bytes and (reconnect or is_watching), "--limit-bytes cannot span connections"),
    ):
        if is_wrong:
            raise click.UsageError(why)
    if reconnect is not None:
        check_reconnect(reconnect)
    is_shared = bool(selector or all_containers or all_pods)
    printer = _Printer(client, reconnect, prefix or all_pods, is_shared, ignore_errors)

    def choose(pod: Json) -> list[str]:
        if all_containers:  # in kubectl's order
            first = pod.get("spec", {}).get("initContainers") or []
            return list(dict.fromkeys(spec["name"] for spec in first + containers(pod)))
        return [request.container or default_container(pod) or ""]

    async def find() -> list[LogRequest]:
        if selector:
            pods = (await list_pods(client, selector))["items"]
        elif all_pods:
            pods = await Workload.parse(target or "").pods(client)
            pods.sort(key=lambda pod: pod["metadata"]["name"])
        elif all_containers:
            name = await Workload.parse(target or "").pod(client, notice=console.note)
            pods = [await client.get_json(client.object_path("pods", name))]
        else:
            place = await choose_container(client, target or "", request.container)
            return [replace(request, pod=place.pod, container=place.name)]
        return [
            replace(request, pod=pod["metadata"]["name"], container=name)
            for pod in pods
            for name in choose(pod)
        ]

    async def work() -> int:
        if selector and is_watching:
            sink, seconds, most = printer.write, reconnect or 0, max_log_requests
            await SelectionFollower(
                client, selector, choose, request, sink, seconds, most, notice, printer.complain
            ).run()
        if not (requests := await despite_cuts(find, reconnect or 0, notice)):
            console.note(f"No pods found in {client.namespace}.")
        if request.follow and len(requests) > max_log_requests:
            raise StreamError(f"{len(requests)} logs to follow; see --max-log-requests")
        with first_error():
            async with trio.open_nursery() as nursery:
                for each in requests:
                    if request.follow:
                        nursery.start_soon(printer.print_log, each)
                    else:
                        await printer.print_log(each)
        return int(printer.has_failed and not ignore_errors)

    console.run(work)


@dataclass
class _Printer:
    """Prints the logs of one command. If several share stdout, one's failure stops no other."""

    client: PodClient
    reconnect: float | None
    has_prefix: bool
    is_shared: bool
    goes_on: bool  # even after the failure of the only log
    has_failed: bool = False
    _writing: trio.Lock = field(default_factory=trio.Lock)

    async def print_log(self, request: LogRequest) -> None:
        try:
            await self._print(request)
        except StreamError as error:
            if not (self.is_shared or self.goes_on):
                raise
            self.complain(f"{request.pod}/{request.container}: {error}")

    async def _print(self, request: LogRequest) -> None:
        if self.reconnect or self.has_prefix or self.is_shared:
            blocks = read_lines(self.client, request, self.reconnect, notice, self.complain)
            async with aclosing(blocks):
                async for lines in blocks:
                    await self.write(request, lines)
        else:
            async with open_log(self.client, request) as receive:
                while data := await receive():
                    await console.write_stdout(data)

    async def write(self, request: LogRequest, lines: bytes) -> None:
        if self.is_shared and not lines.endswith(b"\n"):
            lines += b"\n"
        if self.has_prefix:
            prefix = f"[pod/{request.pod}/{request.container}] ".encode()
            lines = prefix + lines[:-1].replace(b"\n", b"\n" + prefix) + lines[-1:]
        async with self._writing:
            await console.write_stdout(lines)

    def complain(self, text: str) -> None:
        self.has_failed = True
        console.note(f"Error: {text}")
