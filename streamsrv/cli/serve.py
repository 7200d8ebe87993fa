"""`streamsrv serve`: the flags. What they start is in `daemon.py`."""

import ipaddress
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import click

from ..settings import Settings, default_state_dir
from .params import DURATION, FILE, FOLDER


def flag(name: str, help: str, **options: Any) -> Callable[[Any], Any]:
    """Every flag has a variable: `--idle-timeout` is `STREAMSRV_IDLE_TIMEOUT`."""
    variable = "STREAMSRV_" + name.removeprefix("--").replace("-", "_").upper()
    options.setdefault("show_default", not options.get("is_flag"))
    return click.option(name, help=help, envvar=variable, show_envvar=True, **options)


class _Names(click.types.StringParamType):
    def split_envvar_value(self, rv: str) -> list[str]:
        return [name.strip() for name in rv.split(",") if name.strip()]  # a name may hold spaces


def _ip_address(text: str) -> str:
    if (address := ipaddress.ip_address(text)).is_unspecified:
        raise ValueError(f"{text} is not an address that can be dialled")
    return str(address)


def choice(*values: str) -> dict[str, Any]:
    return {"type": click.Choice(values), "default": values[0]}


def duration(seconds: float) -> dict[str, Any]:
    return {
        "type": DURATION,
        "default": f"{seconds / 3600:g}h" if seconds >= 3600 else f"{seconds:g}s",
    }


_NAMES: dict[str, Any] = {"type": _Names(), "multiple": True}


@click.command(
    "serve",
    epilog="""\b
Examples:
  streamsrv serve
  streamsrv serve --pods pods.yaml --audit-log audit.jsonl
  streamsrv serve --runtime cri --runtime-endpoint unix:///run/containerd/containerd.sock
  streamsrv serve --runtime oci --runtime-root /run/runc""",
)
@flag("--listen", "Where to serve.", default=Settings.listen, metavar="HOST:PORT")
@flag(
    "--state-dir",
    "Certificates, the kubeconfig and logs.",
    type=FOLDER,
    default=default_state_dir,
    show_default="~/.local/state/streamsrv",
)
@flag(
    "--runtime",
    "What runs the pods; process runs them unisolated.",
    **choice("process", "cri", "oci"),
)
@flag("--pods", "process: Pod manifests, YAML or JSON. Default: a demo pod.", type=FILE)
@flag(
    "--log-max-size",
    "process: rotate a container's log at this many bytes.",
    type=click.IntRange(1024),
    default=10 * 2**20,
)
@flag("--log-max-files", "process: log files kept for a run.", type=click.IntRange(2), default=5)
@flag(
    "--runtime-endpoint",
    "cri: the runtime's socket.",
    default="unix:///run/containerd/containerd.sock",
)
@flag(
    "--exec-via",
    "cri: the OCI runtime's own exec, or the streaming URL.",
    **choice("auto", "direct", "stream"),
)
@flag(
    "--cri-listen", "cri: a socket for the kubelet to use as its runtime.", metavar="unix:///PATH"
)
@flag("--runtime-root", "oci, cri: the OCI runtime's state folder.", type=FOLDER)
@flag("--oci-binary", "oci, cri: runc, crun or a path to one. Default: runc.", metavar="PROGRAM")
@flag("--tls-cert", "Serve this certificate instead of a generated one.", type=FILE)
@flag("--tls-key", "The key of --tls-cert.", type=FILE)
@flag("--tls-san", "A further name or address for the generated certificate.", **_NAMES)
@flag("--client-ca", "Also trust client certificates signed by these CAs.", type=FILE)
@flag("--allow-user", "Let in certificates with this CN.", **_NAMES)
@flag("--allow-group", "Let in certificates with this O.", **_NAMES)
@flag("--allow-origin", "Let this site's pages open WebSockets; * for any.", **_NAMES)
@flag("--cluster-kubeconfig", "A cluster that reviews tokens and access.", type=FILE)
@flag("--register-node", "Join the cluster as a node, and run its pods.", is_flag=True)
@flag("--bootstrap-kubeconfig", "A token with which to request the node's certificates.", type=FILE)
@flag("--node-name", "This node's name. Default: the host name.")
@flag(
    "--node-ip",
    "Where the API server reaches this node, and the default host of --listen.",
    type=_ip_address,
    metavar="IP",
)
@flag(
    "--stream-creation-timeout",
    "How long a client has to open its streams.",
    **duration(Settings.stream_creation_timeout),
)
@flag(
    "--idle-timeout",
    "End a session that carries no data for this long; 0 never does.",
    **duration(Settings.idle_timeout),
)
@flag(
    "--drain-timeout",
    "How long a finished command's children may hold its output.",
    **duration(Settings.drain_timeout),
)
@flag(
    "--on-disconnect",
    "What happens to a command whose client has gone.",
    **choice("hangup", "kill", "keep"),
)
@flag(
    "--forward-stall-timeout",
    "How long one forwarded connection may hold up others; 0 for ever.",
    **duration(Settings.forward_stall_timeout),
)
@flag(
    "--forward-errors",
    "report tells kubectl of a refused connection, and it exits.",
    **choice("quiet", "report"),
)
@flag(
    "--max-sessions",
    "Refuse sessions past this many.",
    type=click.IntRange(1),
    default=Settings.max_sessions,
)
@flag(
    "--shutdown-grace",
    "How long sessions may go on after SIGTERM.",
    **duration(Settings.shutdown_grace),
)
@flag("--audit-log", "Append a JSON line for each start, end and refusal.", type=FILE)
@flag("--record-dir", "Record terminal sessions here as asciicast files.", type=FOLDER)
@flag("--record-input", "Record what is typed too, passwords included.", is_flag=True)
@flag("--log-format", "The server's own log, on stderr.", **choice("text", "json"))
@flag(
    "--log-level", "debug also logs every session.", **choice("info", "debug", "warning", "error")
)
@click.pass_context
def command(context: click.Context, /, **flags: Any) -> None:
    """Serve exec, attach, port-forward and logs to kubectl and other clients."""
    from . import daemon

    given = {
        name
        for name in flags
        if context.get_parameter_source(name) is not click.core.ParameterSource.DEFAULT
    }
    shared = {field.name: flags.pop(field.name) for field in fields(Settings)}
    settings = Settings(**{name: value for name, value in shared.items() if value is not None})
    daemon.run(settings, daemon.Options(**flags, given=frozenset(given)))
