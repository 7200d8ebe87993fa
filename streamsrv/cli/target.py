"""What the client subcommands share: kubectl's way of choosing a cluster, pod and container."""

import re
from collections.abc import Awaitable, Callable, Iterator
from functools import wraps
from typing import Any

import click
import trio

from ..client.config import load_kubeconfig
from ..client.offers import TRANSPORTS, OfferPolicy
from ..client.podclient import Json, PodClient, containers, default_container
from ..client.workloads import Workload
from ..errors import ConfigError, StreamError
from .console import note
from .params import FILE

_COMPLETION_TIMEOUT = 10


class ClientCommand(click.Command):
    """A subcommand that also accepts kubectl's spellings `-n=NAME` and `--flag=true`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        ctx.meta["after_dashes"] = args[end + 1 :]
        words = [word for arg in args[:end] for word in self._respelled(arg)]
        return super().parse_args(ctx, words + args[end:])

    def _respelled(self, arg: str) -> Iterator[str]:
        name, _, value = arg.partition("=")
        flags = [o for p in self.params if getattr(p, "is_flag", False) for o in p.opts]
        if name in flags and value in ("true", "false"):
            yield from [name] if value == "true" else []
        else:
            yield from (name, value) if re.match(r"-[a-z]=", arg) else [arg]


def client_command(name: str, *examples: str) -> Callable[[Callable[..., None]], ClientCommand]:
    """Declare a client subcommand, whose help ends with `examples`."""
    return click.command(name, ClientCommand, epilog="\n  ".join(["\b\nExamples:", *examples]))


_KUBECONFIG_HELP = "Default: $KUBECONFIG, else ~/.kube/config, else the local server's."
kubeconfig_option = click.option("--kubeconfig", type=FILE, help=_KUBECONFIG_HELP)


def client_options(function: Callable[..., None]) -> Callable[..., None]:
    """Add the connection flags to a subcommand, which receives them as one `PodClient`."""

    @click.option("-n", "--namespace", help="The pod's namespace. Default: that of the context.")
    @kubeconfig_option
    @click.option("--context", help="The kubeconfig context. Default: the current one.")
    @click.option(
        "--transport",
        type=click.Choice(TRANSPORTS),
        default="auto",
        help="h2 is WebSocket over HTTP/2. Default: auto, which tries WebSocket and then SPDY.",
    )
    @click.option("--protocol", help="Offer only this subprotocol, as in v4.channel.k8s.io or v4.")
    @wraps(function)
    def with_client(**params: Any) -> None:
        function(_pop_client(params), **params)

    return with_client


def _pop_client(params: dict[str, Any]) -> PodClient:
    config = load_kubeconfig(params.pop("kubeconfig"), params.pop("context"))
    offers = OfferPolicy(params.pop("transport") or "auto", params.pop("protocol"))
    return PodClient(config, params.pop("namespace"), offers)


def _completing(
    candidates: Callable[[PodClient, str], Awaitable[list[str]]],
) -> Callable[[click.Context, click.Parameter, str], list[str]]:
    async def ask(ctx: click.Context, typed: str) -> list[str]:
        # If the line ends with a flag, click has not yet parsed the positional arguments.
        named = ctx.params.get("target") or next(iter(ctx.args), typed)
        with trio.fail_after(_COMPLETION_TIMEOUT):
            return await candidates(_pop_client(dict(ctx.params)), named)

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


pod_argument = click.argument("target", metavar="POD", shell_complete=_completing(_pod_names))
container_option = click.option(
    "-c",
    "--container",
    shell_complete=_completing(_container_names),
    help="The container. Default: the one in the pod's default-container annotation, or the first.",
)


async def choose_container(
    client: PodClient, target: str, asked: str | None, *, quiet: bool = False
) -> tuple[str, Json]:
    """Return the name of the target's pod, and the spec of the chosen container.

    If the user may not get the pod, the spec is a placeholder, and the server checks the request.
    """
    name = await Workload.parse(target).pod(client)
    if not (pod := await client.pod(name)):
        return name, {"name": asked, "stdin": True}
    defaults = {"stdin": False, "tty": False}
    by_name = {container["name"]: defaults | container for container in containers(pod)}
    chosen, choices = asked or default_container(pod), ", ".join(by_name)
    if chosen not in by_name:
        raise ConfigError(f"the pod {name} has no container {chosen}; it has {choices}")
    if not (asked or quiet) and len(by_name) > 1:
        note(f'Defaulted container "{chosen}" out of: {choices}')
    return name, by_name[chosen]
