"""What all client commands share: kubectl's flags and habits for naming a cluster and a pod."""

import re
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any

import click
import trio

from ..client.cluster import Cluster, Json, containers, default_container
from ..client.config import load_kubeconfig
from ..client.wire import TRANSPORTS, Wire
from ..errors import ConfigError, StreamError
from .console import note
from .params import FILE

_COMPLETION_TIMEOUT = 3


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
    """Passes the flags on as one `Cluster`."""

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


def _take_cluster(params: dict[str, Any]) -> Cluster:
    config = load_kubeconfig(params.pop("kubeconfig"), params.pop("context"))
    wire = Wire(params.pop("transport") or "auto", params.pop("protocol"))
    return Cluster(config, params.pop("namespace"), wire)


def _pod_name(ctx: click.Context, param: click.Parameter, text: str | None) -> str:
    kind, slash, name = (text or "").rpartition("/")
    if slash and kind.lower() not in ("pod", "pods", "po"):
        raise click.UsageError(f"{text} is not a pod; write NAME or pod/NAME")
    return name


def _completing(
    candidates: Callable[[Cluster, str], Any],
) -> Callable[[click.Context, click.Parameter, str], list[str]]:
    async def ask(params: dict[str, Any]) -> list[str]:
        with trio.fail_after(_COMPLETION_TIMEOUT):
            return list(await candidates(_take_cluster(params), params.get("pod") or ""))

    def complete(ctx: click.Context, param: click.Parameter, typed: str) -> list[str]:
        kind, slash, _ = typed.rpartition("/")
        try:
            names = [kind + slash + name for name in trio.run(ask, dict(ctx.params))]
        except (StreamError, trio.TooSlowError):
            return []
        return [name for name in names if name.startswith(typed)]

    return complete


async def _container_names(cluster: Cluster, pod: str) -> list[str]:
    return [container["name"] for container in containers(await cluster.pod(pod))]


pod_argument = click.argument(
    "pod", callback=_pod_name, shell_complete=_completing(lambda cluster, _: cluster.pod_names())
)
container_option = click.option(
    "-c",
    "--container",
    shell_complete=_completing(_container_names),
    help="Default: the one that the pod marks as its default, else its first.",
)


async def choose_container(
    cluster: Cluster, name: str, asked: str | None, *, quiet: bool = False
) -> Json:
    """The container's spec; or, for a user who may not see the pod, just what they asked for."""
    if not (pod := await cluster.pod(name)):
        return {"name": asked, "stdin": True}
    specs = {"stdin": False, "tty": False}
    by_name = {container["name"]: specs | container for container in containers(pod)}
    chosen, choices = asked or default_container(pod), ", ".join(by_name)
    if chosen not in by_name:
        raise ConfigError(f"the pod {name} has no container {chosen}; it has {choices}")
    if not (asked or quiet) and len(by_name) > 1:
        note(f'Defaulted container "{chosen}" out of: {choices}')
    return by_name[chosen]
