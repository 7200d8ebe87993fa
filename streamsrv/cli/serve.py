"""`streamsrv serve`: its flags. `daemon.py` starts the server from them."""

import ipaddress
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

import click

from streamsrv.common.values import DEFAULT_RUNTIME_ENDPOINT, default_state_dir
from streamsrv.server.settings import Settings
from .params import DURATION, FILE, FOLDER


def flag(name: str, help: str, **options: Any) -> Callable[[Any], Any]:
    """Declare a flag and its environment variable: STREAMSRV_IDLE_TIMEOUT for --idle-timeout."""
    variable = "STREAMSRV_" + name.removeprefix("--").replace("-", "_").upper()
    options.setdefault("show_default", not options.get("is_flag"))
    return click.option(name, help=help, envvar=variable, show_envvar=True, **options)


class _CommaSeparated(click.types.StringParamType):
    """A repeatable flag whose environment variable is split at commas, not at spaces."""

    def split_envvar_value(self, rv: str) -> list[str]:
        return [name.strip() for name in rv.split(",") if name.strip()]  # a name may hold spaces


def _ip_address(text: str) -> str:
    if (address := ipaddress.ip_address(text)).is_unspecified:
        raise ValueError(f"{text} is not an address that can be dialled")
    return str(address)


def choice(*values: str) -> dict[str, Any]:
    return {"type": click.Choice(values), "default": values[0]}


def duration_flag(name: str, help: str) -> Callable[[Any], Any]:
    """Declare a flag whose default is that of the `Settings` field of the same name."""
    seconds = getattr(Settings, name.removeprefix("--").replace("-", "_"))
    default = f"{seconds / 3600:g}h" if seconds >= 3600 else f"{seconds:g}s"
    return flag(name, help, type=DURATION, default=default)


def count_flag(name: str, help: str, least: int = 1) -> Callable[[Any], Any]:
    """Like `duration_flag`, for a number of things or of bytes."""
    default = getattr(Settings, name.removeprefix("--").replace("-", "_"))
    return flag(name, help, type=click.IntRange(least), default=default)


_SETTINGS = [field.name for field in fields(Settings)]
_NAMES: dict[str, Any] = {"type": _CommaSeparated(), "multiple": True}


@click.command(
    "serve",
    epilog="""\b
Examples:
  streamsrv serve
  streamsrv serve --pods pods.yaml --audit-log audit.jsonl
  streamsrv serve --runtime cri --runtime-endpoint unix:///run/containerd/containerd.sock
  streamsrv serve --runtime oci --runtime-root /run/runc""",
)
@flag("--listen", "The address to listen on.", default=Settings.listen, metavar="HOST:PORT")
@flag(
    "--state-dir",
    "The folder for certificates, the kubeconfig, container logs and jobs.",
    type=FOLDER,
    default=default_state_dir,
    show_default="~/.local/state/streamsrv",
)
@flag(
    "--runtime",
    "process runs pods as unisolated local processes; cri and oci serve existing containers.",
    **choice("process", "cri", "oci"),
)
@flag("--pods", "process: a YAML or JSON file of Pod manifests. Default: a demo pod.", type=FILE)
@flag(
    "--log-max-size",
    "process: rotate a container's log at this many bytes.",
    type=click.IntRange(1024),
    default=10 * 2**20,
)
@flag("--log-max-files", "process: log files per container run.", type=click.IntRange(2), default=5)
@flag(
    "--runtime-endpoint",
    "cri: the socket of the container runtime.",
    default=DEFAULT_RUNTIME_ENDPOINT,
)
@flag(
    "--exec-via",
    "cri: direct execs with runc or crun; stream uses the CRI runtime's streaming server.",
    **choice("auto", "direct", "stream"),
)
@flag("--cri-listen", "cri: serve CRI to the kubelet on this socket.", metavar="unix:///PATH")
@flag(
    "--cri-fallback",
    "cri: whether the runtime serves the kubelet's sessions while no worker can. "
    "auto refuses with --audit-log, --record-dir or --require-identity, and otherwise allows.",
    **choice("auto", "allow", "refuse"),
)
@flag("--runtime-root", "oci, cri: the OCI runtime's state folder.", type=FOLDER)
@flag("--oci-binary", "oci, cri: runc, crun or a path. oci: also runsc.", metavar="PROGRAM")
@flag("--tls-cert", "Serve this certificate instead of a generated one.", type=FILE)
@flag("--tls-key", "The key of --tls-cert.", type=FILE)
@flag("--tls-san", "An extra DNS name or IP address for the generated certificate.", **_NAMES)
@flag("--client-ca", "Also trust client certificates signed by these CAs.", type=FILE)
@flag("--allow-user", "Authorize client certificates with this user name (CN).", **_NAMES)
@flag("--allow-group", "Authorize client certificates with this group (O).", **_NAMES)
@flag("--allow-origin", "Accept WebSockets from web pages of this origin; * for any.", **_NAMES)
@flag("--cluster-kubeconfig", "Delegate token and access reviews to this cluster.", type=FILE)
@flag("--register-node", "Join the cluster as a node, and run its pods.", is_flag=True)
@flag("--bootstrap-kubeconfig", "Credentials for requesting the node's certificates.", type=FILE)
@flag("--node-name", "This node's name. Default: the host name.")
@flag(
    "--node-ip",
    "The address at which the API server reaches this node; also the default host of --listen.",
    type=_ip_address,
    metavar="IP",
)
@duration_flag("--stream-creation-timeout", "How long a client has to open its streams.")
@duration_flag(
    "--idle-timeout", "End a session that carries no data for this long; 0 for no limit."
)
@duration_flag(
    "--drain-timeout",
    "Fail a session whose command has exited, if its children keep its output open this long; "
    "0 for no limit.",
)
@flag(
    "--on-disconnect",
    "What a command gets when its client disconnects: SIGHUP, SIGKILL or no signal.",
    **choice("hangup", "kill", "keep"),
)
@duration_flag(
    "--forward-stall-timeout",
    "Reset a forwarded connection that blocks others in its tunnel this long; 0 for no limit.",
)
@flag(
    "--forward-errors",
    "Whether to tell the client that a pod refused a connection. kubectl exits when told.",
    **choice("quiet", "report"),
)
@flag(
    "--workers",
    "How many processes serve sessions. Default: one for every 8 cores, from 1 to 4.",
    type=click.IntRange(1, 64),
    metavar="N",
)
@count_flag("--max-sessions", "Refuse new sessions while this many are open.")
@count_flag(
    "--buffer-budget", "The most bytes that all sessions together may hold in buffers.", 2**20
)
@flag(
    "--allow-exec-as",
    "Whom streamsrv:run --user may choose: nobody, any user and group but 0, or any.",
    **choice("none", "non-root", "any"),
)
@flag("--toolbox", "A static busybox, for the programs that an image lacks.", type=FILE)
@flag(
    "--builtins",
    "Turn on jobs and the other streamsrv:VERB commands under a kubelet and in node mode, where "
    "they step around admission rules on the command.",
    is_flag=True,
)
@flag("--no-builtins", "Turn them off for clients that connect directly too.", is_flag=True)
@flag(
    "--handoff",
    "Let a client that the API server has admitted bring its streams straight to --listen.",
    is_flag=True,
)
@count_flag(
    "--max-jobs",
    "Refuse new jobs while this many are kept, finished ones included. "
    "A namespace may take half of what the others leave.",
)
@count_flag("--max-jobs-per-pod", "The most jobs that are kept for one pod.")
@count_flag("--job-spool-size", "The most bytes of one job's output that are kept.", 2**16)
@count_flag("--job-spool-per-pod", "The same for all jobs of one pod.", 2**16)
@count_flag(
    "--job-spool-total",
    "The same for all jobs. A namespace may take half of what the others leave.",
    2**16,
)
@duration_flag(
    "--job-retention",
    "How long a finished job keeps its output, and a deleted pod its jobs' names.",
)
@duration_flag("--shutdown-grace", "How long sessions may continue after SIGTERM.")
@flag(
    "--audit-log",
    "Append a JSON line here for each session start, end and refusal; - is stdout.",
    type=FILE,
)
@flag("--record-dir", "Record sessions here as asciicast files.", type=FOLDER)
@flag("--record-input", "Record what is typed or piped in too, passwords included.", is_flag=True)
@count_flag("--record-stream-size", "Without a terminal, record this many bytes of a stream.", 0)
@duration_flag("--record-retention", "Delete a recording this long after its end; 0 for never.")
@count_flag(
    "--record-total",
    "The most bytes of all recordings; 0 for no limit. The largest namespace loses its oldest.",
    0,
)
@flag("--identity-kubeconfig", "Learn who asked from this streamsrv webhook.", type=FILE)
@flag("--require-identity", "Refuse a session whose user the webhook cannot tell.", is_flag=True)
@flag("--log-format", "The format of the server's log on stderr.", **choice("text", "json"))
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
    others = {name: value for name, value in flags.items() if name not in _SETTINGS}
    daemon.run(settings_of(flags), daemon.Options(**others, given=frozenset(given)))


def settings_of(flags: Mapping[str, Any]) -> Settings:
    return Settings(**{name: flags[name] for name in _SETTINGS if flags[name] is not None})
