"""What the client subcommands share: kubectl's spellings, and its choice of pod and container."""

import re
from collections.abc import Awaitable, Callable, Iterator

import click
import trio

from streamsrv.client.container import PodContainer
from streamsrv.client.podclient import PodClient, containers, default_container
from streamsrv.client.workloads import Workload
from streamsrv.common.errors import StreamError
from .clusterflags import pop_client
from .console import note

_COMPLETION_TIMEOUT = 10
_TRUE, _FALSE = ("true", "t", "1"), ("false", "f", "0")


class ClientCommand(click.Command):
    """A subcommand that also accepts kubectl's spellings `-n=NAME` and `--flag=true`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        ctx.meta["after_dashes"] = args[end + 1 :]
        words = [word for arg in args[:end] for word in self._respelled(arg)]
        ctx.meta["before_dashes"] = words
        return super().parse_args(ctx, words + args[end:])

    def _respelled(self, arg: str) -> Iterator[str]:
        name, _, value = arg.partition("=")
        flags = [o for p in self.params if getattr(p, "is_flag", False) for o in p.opts]
        if name == "--user" and not any("--user" in param.opts for param in self.params):
            yield "--kube-user" + arg.removeprefix(name)
        elif name in flags and value.lower() in _TRUE + _FALSE:
            yield from [name] if value.lower() in _TRUE else []
        else:
            yield from (name, value) if re.match(r"-[a-z]=", arg) else [arg]


def client_command(name: str, *examples: str) -> Callable[[Callable[..., None]], ClientCommand]:
    """Declare a client subcommand, whose help ends with `examples`."""
    return click.command(name, ClientCommand, epilog="\n  ".join(["\b\nExamples:", *examples]))


def _completing(
    candidates: Callable[[PodClient, str], Awaitable[list[str]]],
) -> Callable[[click.Context, click.Parameter, str], list[str]]:
    async def ask(ctx: click.Context, typed: str) -> list[str]:
        # If the line ends with a flag, click has not yet parsed the positional arguments.
        named = ctx.params.get("target") or next(iter(ctx.args), typed)
        with trio.fail_after(_COMPLETION_TIMEOUT):
            return await candidates(pop_client(dict(ctx.params)), named)

    def complete(ctx: click.Context, param: click.Parameter, typed: str) -> list[str]:
        try:
            return [name for name in trio.run(ask, ctx, typed) if name.startswith(typed)]
        except (StreamError, trio.TooSlowError):
            return []

    return complete


async def _pod_names(client: PodClient, typed: str) -> list[str]:
    pods = (await client.get_json(client.object_path("pods")))["items"]
    return [("pod/" if "/" in typed else "") + pod["metadata"]["name"] for pod in pods]


async def _container_names(client: PodClient, target: str) -> list[str]:
    pod = await client.pod(await Workload.parse(target).pod(client))
    return [container["name"] for container in containers(pod)]


complete_pod, complete_container = _completing(_pod_names), _completing(_container_names)
pod_argument = click.argument("target", metavar="POD", shell_complete=complete_pod)
selector_option = click.option("-l", "--selector", help="The pods' labels, such as app=web.")
container_option = click.option(
    "-c",
    "--container",
    shell_complete=complete_container,
    help="The container. Default: the one in the pod's default-container annotation, or the first.",
)


async def choose_container(
    client: PodClient, target: str, asked: str | None, *, quiet: bool = False
) -> PodContainer:
    """The server checks a container that the user has named, so its pod is not looked at."""
    notice = (lambda text: None) if quiet else note
    name = await Workload.parse(target).pod(client, asked, notice)
    if asked or not (pod := await client.pod(name)):
        return PodContainer(client, name, asked or None)
    chosen, names = default_container(pod), [container["name"] for container in containers(pod)]
    if len(names) > 1:
        notice(f'Defaulted container "{chosen}" out of: {", ".join(names)}')
    return PodContainer(client, name, chosen)
