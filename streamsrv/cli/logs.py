"""`streamsrv logs`"""

import math

import click

from ..client.logs import read_log
from ..client.podclient import PodClient
from . import console
from .params import DURATION
from .target import choose_container, client_command, client_options, container_option, pod_argument


@client_command(
    "logs",
    "streamsrv logs demo",
    "streamsrv logs -f --tail 10 pod/demo -c main",
    "streamsrv logs --since 1h --timestamps demo",
)
@pod_argument
@click.argument("named", metavar="[CONTAINER]", required=False)
@container_option
@click.option("-f", "--follow", is_flag=True, help="Stream new lines until the container stops.")
@click.option("-p", "--previous", is_flag=True, help="The log of the container's previous run.")
@click.option("--tail", type=click.IntRange(-1), default=-1, help="The last N lines; -1 for all.")
@click.option("--since", type=DURATION, default="0", help="Only lines newer than this, such as 5m.")
@click.option("--since-time", metavar="TIME", help="Only lines from this RFC 3339 time on.")
@click.option("--timestamps", is_flag=True, help="Begin each line with its timestamp.")
@click.option("--limit-bytes", type=click.IntRange(0), help="Stop after this many bytes.")
@client_options
def command(
    client: PodClient,
    target: str,
    named: str | None,
    container: str | None,
    follow: bool,
    previous: bool,
    tail: int,
    since: float,
    since_time: str | None,
    timestamps: bool,
    limit_bytes: int | None,
) -> None:
    """Print the log of a container.

    Exits with 1 if the log is truncated, as by a lost connection.
    """
    if named and container:
        raise click.UsageError("name the container either with -c or after the pod")
    if since and since_time:
        raise click.UsageError("use either --since or --since-time")

    async def work() -> None:
        pod, spec = await choose_container(client, target, named or container)
        query = {
            "container": spec["name"],
            "follow": follow,
            "previous": previous,
            "tailLines": tail if tail >= 0 else None,
            "sinceSeconds": math.ceil(since) or None,
            "sinceTime": since_time,
            "timestamps": timestamps,
            "limitBytes": limit_bytes or None,
        }
        await read_log(client, pod, query, console.write_stdout)

    console.run(work)
