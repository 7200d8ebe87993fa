"""What the client subcommands share: kubectl's way of choosing a cluster, pod and container."""

import math
import os
import re
from collections.abc import Awaitable, Callable, Iterator
from functools import wraps
from typing import Any

import click
import trio

from streamsrv.client.offers import TRANSPORTS, OfferPolicy
from streamsrv.client.podclient import PodClient, containers, default_container
from streamsrv.client.workloads import Workload
from streamsrv.common.errors import ConfigError, StreamError
from streamsrv.wire.kubeconfig.loading import Overrides, load_kubeconfig
from streamsrv.wire.remote.http import TIMEOUT
from streamsrv.wire.remote.kubeapi import Json
from .console import note
from .params import DURATION, FILE, FOLDER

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
    @click.option("--state-dir", type=FOLDER, help="Use the local server that has this folder.")
    @click.option("-s", "--server", metavar="URL", help="The server, in place of the kubeconfig's.")
    @click.option("--token", help="A bearer token, in place of the kubeconfig's credentials.")
    @click.option("--certificate-authority", type=FILE, help="The CA of the server's certificate.")
    @click.option(
        "--request-timeout",
        type=DURATION,
        help="How long the server may take to connect or answer; 0 is for ever. Default: 30s.",
    )
    @click.option(
        "--pod-running-timeout", type=DURATION, help="Wait this long for a pod that is pending."
    )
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
    path, state_dir = params.pop("kubeconfig"), params.pop("state_dir")
    if state_dir:
        if path:
            raise ConfigError("use either --kubeconfig or --state-dir")
        if not os.path.exists(path := state_dir / "kubeconfig"):
            raise ConfigError(f"found no kubeconfig in {state_dir}; has a server been run with it?")
    overrides = Overrides(*map(params.pop, ("server", "token", "certificate_authority")))
    timeout = params.pop("request_timeout")
    return PodClient(
        load_kubeconfig(path, params.pop("context"), overrides),
        params.pop("namespace"),
        OfferPolicy(params.pop("transport") or "auto", params.pop("protocol")),
        request_timeout=TIMEOUT if timeout is None else timeout or math.inf,
        pod_running_timeout=params.pop("pod_running_timeout") or 0,
    )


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
    if len(by_name) > 1 and not (asked or quiet):
        note(f'Defaulted container "{chosen}" out of: {choices}')
    return name, by_name[chosen]
