"""`streamsrv exec`"""

import click

from ..client.podclient import PodClient
from . import console
from .interactive import choose_stdio, interact, stream_options
from .target import choose_container, client_command, client_options, container_option, pod_argument


@client_command(
    "exec",
    "streamsrv exec demo -- date",
    "streamsrv exec -it pod/demo -c main -- sh",
    "streamsrv exec -i -n shop db -- psql < schema.sql",
)
@pod_argument
@click.argument("argv", nargs=-1, metavar="-- COMMAND [ARG]...")
@container_option
@stream_options
@client_options
def command(
    client: PodClient,
    target: str,
    argv: tuple[str, ...],
    container: str | None,
    stdin: bool,
    tty: bool,
    quiet: bool,
) -> None:
    """Run a command in a container.

    Exits with the command's exit code, or with 1 if the session ends without one.
    """
    # Without `--`, the -c of `sh -c` would be parsed as --container.
    if not argv or list(argv) != click.get_current_context().meta["after_dashes"]:
        raise click.UsageError("put the command after --, as in: streamsrv exec POD -- ls -l")

    async def work() -> int | None:
        pod, spec = await choose_container(client, target, container, quiet=quiet)
        stdio = choose_stdio(stdin=stdin, tty=tty, quiet=quiet)
        async with client.command(pod, spec["name"], argv, stdio) as process:
            code = await interact(process, stdio)
        if code and not quiet:
            console.note(f"command terminated with exit code {code}")
        return code

    console.run(work)
