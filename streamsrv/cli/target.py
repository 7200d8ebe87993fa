"""What all client commands share: kubectl's flags and habits for naming a cluster and a pod."""

import re
from collections.abc import Awaitable, Callable, Iterator
from functools import wraps
from typing import Any

import click
import trio

from ..client.cluster import Json, PodClient, containers, default_container
from ..client.config import load_kubeconfig
from ..client.wire import TRANSPORTS, Wire
from ..client.workloads import Workload
from ..errors import ConfigError, StreamError
from .console import note
from .params import FILE

_COMPLETION_TIMEOUT = 10


class ClientCommand(click.Command):
    """Also takes `-n=NAME` and `--flag=true`, as kubectl does."""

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


def cluster_options(function: Callable[..., None]) -> Callable[..., None]:
    """Passes the flags on as one `PodClient`."""

    @click.option("-n", "--namespace", help="Default: that of the context.")
    @click.option(
        "--kubeconfig",
        type=FILE,
        help="Default: $KUBECONFIG, else ~/.kube/config, else the local server's.",
    )
    @click.option("--context", help="Default: the kubeconfig's current one.")
    @click.option(
        "--transport",
        type=click.Choice(TRANSPORTS),
        default="auto",
        help="Default: auto, which tries WebSocket and then SPDY.",
    )
    @click.option("--protocol", help="Offer only this one, such as v4.channel.k8s.io or v4.")
    @wraps(function)
    def with_cluster(**params: Any) -> None:
        function(_take_cluster(params), **params)

    return with_cluster


def _take_cluster(params: dict[str, Any]) -> PodClient:
    config = load_kubeconfig(params.pop("kubeconfig"), params.pop("context"))
    wire = Wire(params.pop("transport") or "auto", params.pop("protocol"))
    return PodClient(config, params.pop("namespace"), wire)


def _completing(
    candidates: Callable[[PodClient, str], Awaitable[list[str]]],
) -> Callable[[click.Context, click.Parameter, str], list[str]]:
    async def ask(ctx: click.Context, typed: str) -> list[str]:
        # In a line that ends with a flag, click has not yet given out the arguments.
        named = ctx.params.get("target") or next(iter(ctx.args), typed)
        with trio.fail_after(_COMPLETION_TIMEOUT):
            return await candidates(_take_cluster(dict(ctx.params)), named)

    def complete(ctx: click.Context, param: click.Parameter, typed: str) -> list[str]:
        try:
            return [name for name in trio.run(ask, ctx, typed) if name.startswith(typed)]
        except (StreamError, trio.TooSlowError):
            return []

    return complete


async def _pod_names(cluster: PodClient, typed: str) -> list[str]:
    pods = (await cluster.get_json(cluster.object_path("pods")))["items"]
    return [("pod/" if "/" in typed else "") + pod["metadata"]["name"] for pod in pods]


async def _container_names(cluster: PodClient, target: str) -> list[str]:
    pod = await cluster.pod(await Workload.parse(target).pod(cluster))
    return [container["name"] for container in containers(pod)]


pod_argument = click.argument("target", metavar="POD", shell_complete=_completing(_pod_names))
container_option = click.option(
    "-c",
    "--container",
    shell_complete=_completing(_container_names),
    help="Default: the one that the pod marks as its default, else its first.",
)


async def choose_container(
    cluster: PodClient, target: str, asked: str | None, *, quiet: bool = False
) -> tuple[str, Json]:
    """A pod's name and a container's spec, which is a guess for a user who may not see the pod."""
    name = await Workload.parse(target).pod(cluster)
    if not (pod := await cluster.pod(name)):
        return name, {"name": asked, "stdin": True}
    specs = {"stdin": False, "tty": False}
    by_name = {container["name"]: specs | container for container in containers(pod)}
    chosen, choices = asked or default_container(pod), ", ".join(by_name)
    if chosen not in by_name:
        raise ConfigError(f"the pod {name} has no container {chosen}; it has {choices}")
    if not (asked or quiet) and len(by_name) > 1:
        note(f'Defaulted container "{chosen}" out of: {choices}')
    return name, by_name[chosen]
