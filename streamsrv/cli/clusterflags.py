"""kubectl's global flags, which say how to reach a cluster and as whom."""

import math
import os
from collections.abc import Callable
from dataclasses import fields
from functools import partial, wraps
from typing import Any, TypeVar

import click

from streamsrv.client.offers import TRANSPORTS, OfferPolicy
from streamsrv.client.podclient import PodClient
from streamsrv.common.errors import ConfigError
from streamsrv.common.options import parse_variable
from streamsrv.wire.apiclient import ApiClient
from streamsrv.wire.kubeconfig.loading import Overrides, load_kubeconfig
from streamsrv.wire.remote.http import TIMEOUT
from . import console
from .params import DURATION, FILE, FOLDER

F = TypeVar("F", bound=Callable[..., None])

_TRACING_LEVEL = 6  # as in kubectl
_KUBECONFIG_HELP = "Default: $KUBECONFIG, else ~/.kube/config, else the local server's."
kubeconfig_option = click.option("--kubeconfig", type=FILE, help=_KUBECONFIG_HELP)
handoff_option = click.option(
    "--handoff", is_flag=True, help="Once admitted, go straight to the node, if that offers it."
)


def refused_option(*names: str, is_flag: bool = False) -> Callable[[F], F]:
    """Declare a flag of kubectl that we lack, so that it is refused by name."""

    def refuse(ctx: click.Context, param: click.Parameter, value: object) -> None:
        if value and not ctx.resilient_parsing:
            raise click.UsageError(
                f"kubectl's {names[-1]} is not supported; docs/client.md lists the differences"
            )

    return click.option(*names, is_flag=is_flag, hidden=True, expose_value=False, callback=refuse)


_OPTIONS = [
    click.option("-n", "--namespace", help="The pod's namespace. Default: that of the context."),
    kubeconfig_option,
    click.option("--context", help="The kubeconfig context. Default: the current one."),
    click.option("--cluster", help="The kubeconfig's cluster, in place of the context's."),
    click.option("--kube-user", help="The kubeconfig's user, in place of the context's."),
    click.option("--state-dir", type=FOLDER, help="Use the local server that has this folder."),
    click.option("-s", "--server", metavar="URL", help="The server, in place of the kubeconfig's."),
    click.option("--certificate-authority", type=FILE, help="The CA of the server's certificate."),
    click.option("--tls-server-name", help="The name that the server's certificate must have."),
    click.option("--insecure-skip-tls-verify", is_flag=True, help="Accept any certificate."),
    click.option("--token", help="A bearer token, in place of the kubeconfig's credentials."),
    click.option("--client-certificate", type=FILE, help="In place of the kubeconfig's."),
    click.option("--client-key", type=FILE, help="In place of the kubeconfig's."),
    click.option("--username", hidden=True),
    click.option("--password", hidden=True),
    click.option("--as", "as_user", metavar="USER", help="Impersonate this user."),
    click.option("--as-group", multiple=True, help="Impersonate this group too. Repeatable."),
    click.option("--as-uid", help="Impersonate this UID too."),
    click.option(
        "--as-user-extra", type=parse_variable, multiple=True, metavar="KEY=VALUE", help="Likewise."
    ),
    click.option("--kuberc", type=FILE, help="The policy on plugins. Default: ~/.kube/kuberc."),
    click.option(
        "--request-timeout",
        type=DURATION,
        help="How long the server may take to connect or answer; 0 is for ever. Default: 30s.",
    ),
    click.option(
        "--pod-running-timeout", type=DURATION, help="Wait this long for the container to start."
    ),
    click.option(
        "--transport",
        type=click.Choice(TRANSPORTS),
        default="auto",
        help="h2 is WebSocket over HTTP/2. Default: auto, which tries SPDY and then WebSocket.",
    ),
    click.option("--protocol", help="Offer only this subprotocol, as in v4.channel.k8s.io or v4."),
    click.option("-v", "--v", "level", type=int, default=0, help="From 6 on, log each request."),
    # We keep no cache, and ask for no compression.
    click.option("--cache-dir", hidden=True, expose_value=False),
    click.option("--disable-compression", is_flag=True, hidden=True, expose_value=False),
    *map(refused_option, ["--log-flush-frequency", "--profile", "--profile-output", "--vmodule"]),
    refused_option("--match-server-version", is_flag=True),
    refused_option("--warnings-as-errors", is_flag=True),
]


def client_options(function: Callable[..., None]) -> Callable[..., None]:
    """Add the connection flags to a subcommand, which receives them as one `PodClient`."""

    @wraps(function)
    def with_client(**params: Any) -> None:
        function(pop_client(params), **params)

    decorated: Callable[..., None] = with_client
    for option in reversed(_OPTIONS):
        decorated = option(decorated)
    return decorated


def pop_client(params: dict[str, Any]) -> PodClient:
    path, state_dir = params.pop("kubeconfig"), params.pop("state_dir")
    if state_dir:
        if path:
            raise ConfigError("use either --kubeconfig or --state-dir")
        if not os.path.exists(path := state_dir / "kubeconfig"):
            raise ConfigError(f"found no kubeconfig in {state_dir}; has a server been run with it?")
    given = {field.name: params.pop(field.name) for field in fields(Overrides)}
    overrides = Overrides(**{name: value for name, value in given.items() if value})
    config = load_kubeconfig(path, params.pop("context"), overrides)
    timeout = params.pop("request_timeout")
    api = ApiClient(
        config.endpoint,
        timeout=TIMEOUT if timeout is None else timeout or math.inf,
        trace=console.notice if (params.pop("level") or 0) >= _TRACING_LEVEL else None,
    )
    make: Callable[..., PodClient] = PodClient
    if params.pop("handoff", False):
        from streamsrv.client.handoff import HandoffClient

        make = partial(HandoffClient, notice=_ignore if params.get("quiet") else console.notice)
    return make(
        config,
        params.pop("namespace"),
        OfferPolicy(params.pop("transport") or "auto", params.pop("protocol")),
        api=api,
        pod_running_timeout=params.pop("pod_running_timeout") or 0,
    )


def _ignore(text: str) -> None:
    pass
