"""`streamsrv exec`"""

from dataclasses import replace
from functools import partial
from typing import Any

import click

from streamsrv.client.cuts import check_reconnect, despite_cuts
from streamsrv.client.podclient import PodClient
from streamsrv.client.starting import choose_start
from streamsrv.common.options import ExecOptions, parse_variable
from . import console
from .clusterflags import client_options, handoff_option, refused_option
from .interactive import choose_stdio, interact, stream_options
from .params import DURATION
from .target import choose_container, client_command, container_option, pod_argument


@client_command(
    "exec",
    "streamsrv exec demo -- date",
    "streamsrv exec -it pod/demo -c main -- sh",
    "streamsrv exec -i -n shop db -- psql < schema.sql",
    "streamsrv exec -i --reconnect 1m db -- pg_restore -d shop < shop.dump",
    "streamsrv exec --job migrate-42 db -- ./migrate up",
)
@pod_argument
@click.argument("argv", nargs=-1, metavar="-- COMMAND [ARG]...")
@container_option
@stream_options
@click.option("-w", "--workdir", metavar="DIR", help="Start in this folder.")
@click.option(
    "-e", "--env", type=parse_variable, multiple=True, metavar="NAME=VALUE", help="Add a variable."
)
@click.option("--timeout", type=DURATION, help="End the command after this long, with code 124.")
@click.option("-u", "--user", metavar="USER[:GROUP]", help="Run as this user of the container.")
@click.option("--toolbox", is_flag=True, help="Put the node's toolbox last on PATH.")
@click.option("--job", metavar="NAME", help="Run it as this job, or join the job if it exists.")
@click.option("--pod-uid", metavar="UID", default="", help="Refuse any other pod of this name.")
@click.option("--detach", is_flag=True, help="Return once the job has started.")
@click.option("--reconnect", type=DURATION, help="Ride out each cut for up to this long.")
@handoff_option
@refused_option("-f", "--filename")
@client_options
def command(
    client: PodClient,
    target: str,
    argv: tuple[str, ...],
    container: str | None,
    stdin: bool,
    tty: bool,
    quiet: bool,
    job: str | None,
    pod_uid: str,
    detach: bool,
    reconnect: float | None,
    env: tuple[tuple[str, str], ...],
    **other_options: Any,
) -> None:
    """Run a command in a container.

    Exits with the command's exit code, or with 1 if the session ends without one. --workdir,
    --env and --timeout need streamsrv on the pod's node, or sh in its image. The flags from --user
    to --reconnect need streamsrv.
    """
    # Without `--`, the -c of `sh -c` would be parsed as --container.
    if not argv or list(argv) != click.get_current_context().meta["after_dashes"]:
        raise click.UsageError("put the command after --, as in: streamsrv exec POD -- ls -l")
    options = ExecOptions(env=dict(env), **other_options)
    if reconnect is not None:
        check_reconnect(reconnect)
        if detach:
            raise click.UsageError("--reconnect cannot go with --detach")

    async def work() -> int | None:
        choose = partial(choose_container, client, target, container, quiet=quiet)
        place = replace(await despite_cuts(choose, reconnect or 0, console.notice), pod_uid=pod_uid)
        stdio = choose_stdio(stdin=stdin, tty=tty, quiet=quiet)
        tell = partial(console.notice, is_raw=stdio.tty)
        opening = await choose_start(
            place, argv, stdio, options, job, reconnect, tell, detach=detach
        )
        async with opening as process:
            code = await interact(process, stdio)
        if code and not quiet:
            console.note(f"command terminated with exit code {code}")
        return code

    console.run(work)
