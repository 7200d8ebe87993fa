"""`streamsrv job`"""

from collections.abc import Callable

import click

from streamsrv.client.container import check_job_name
from streamsrv.client.podclient import PodClient
from streamsrv.protocols.remotecommand import Stdio
from . import console
from .clusterflags import client_options
from .interactive import interact
from .params import KubectlGroup
from .target import choose_container, client_command, container_option, pod_argument

_OFFSET = click.IntRange(0)


@click.group("job", cls=KubectlGroup)
def command() -> None:
    """List, watch and end the jobs that `exec --job` has started."""


def _subcommand(name: str, example: str) -> Callable[[Callable[..., None]], None]:
    def declare(function: Callable[..., None]) -> None:
        with_target = pod_argument(container_option(function))
        command.add_command(client_command(name, f"streamsrv job {name} {example}")(with_target))

    return declare


def _run(client: PodClient, target: str, container: str | None, verb: str, *words: str) -> None:
    """Exec a built-in command, and exit with its code."""

    async def work() -> int | None:
        place = await choose_container(client, target, container)
        async with place.builtin(verb, *words) as process:
            return await interact(process, Stdio())

    console.run(work)


@_subcommand("list", "db --json")
@click.option("--json", is_flag=True, help="Print a JSON list instead of a table.")
@client_options
def list_(client: PodClient, target: str, container: str | None, json: bool) -> None:
    """List a container's jobs."""
    flags = ["--json"] if json else []
    _run(client, target, container, "jobs", *flags)


def _reading(verb: str, summary: str) -> None:
    @click.argument("name")
    @click.option(
        "--stdout-offset", type=_OFFSET, default=0, help="Skip this many bytes of stdout."
    )
    @click.option(
        "--stderr-offset", type=_OFFSET, default=0, help="Skip this many bytes of stderr."
    )
    @client_options
    def read(
        client: PodClient,
        target: str,
        container: str | None,
        name: str,
        stdout_offset: int,
        stderr_offset: int,
    ) -> None:
        offsets = f"--stdout-offset={stdout_offset}", f"--stderr-offset={stderr_offset}"
        _run(client, target, container, verb, *offsets, check_job_name(name))

    read.__doc__ = summary
    _subcommand(verb, "db migrate-42")(read)


_reading("attach", "Watch a job's output, and exit with its code.")
_reading("logs", "Print a job's output so far, and return.")


@_subcommand("wait", "db migrate-42")
@click.argument("name")
@client_options
def wait(client: PodClient, target: str, container: str | None, name: str) -> None:
    """Exit with a job's code, and print nothing."""
    _run(client, target, container, "wait", check_job_name(name))


@_subcommand("kill", "db migrate-42 --signal INT")
@click.argument("name")
@click.option(
    "--signal", help="A signal's name or number. Default: TERM, and on a terminal also HUP."
)
@client_options
def kill(
    client: PodClient, target: str, container: str | None, name: str, signal: str | None
) -> None:
    """Signal a job's process group."""
    flags = [] if signal is None else [f"--signal={signal}"]
    _run(client, target, container, "kill", *flags, check_job_name(name))


@_subcommand("rm", "db migrate-42")
@click.argument("name")
@client_options
def remove(client: PodClient, target: str, container: str | None, name: str) -> None:
    """Remove a finished job, so that its name can be run again."""
    _run(client, target, container, "rm", check_job_name(name))
