"""Where an installation keeps what, and the names of its systemd units."""

from pathlib import Path

HOME = Path("/opt/streamsrv")
VERSIONS = HOME / "versions"  # a bundle in each folder
CURRENT = HOME / "current"  # a link to one of those
PROGRAM = CURRENT / "bin/streamsrv"
COMMAND = Path("/usr/local/bin/streamsrv")  # a link, for operators
STATE = Path("/var/lib/streamsrv")

# What the host needs to go on without streamsrv is outside `HOME`, which may be deleted.
ETC = Path("/etc/streamsrv")
RECORD = ETC / "install.json"
IDENTITY_KUBECONFIG = ETC / "identity.kubeconfig"  # the chart's agent keeps it
UNITS = Path("/etc/systemd/system")

RUN = Path("/run/streamsrv")
RELAY = RUN / "relay.sock"
BYPASS = RUN / "bypass.sock"
BYPASSED = RUN / "bypassed"  # touched whenever the kubelet begins to use the bypass
LOCK = Path("/run/streamsrv-install.lock")
INSTALLED_RELAY = f"unix://{RELAY}"
_MANUAL_RELAY = "unix:///run/streamsrv.sock"  # of an installation by hand

OWN_FLAGS = "--runtime", "--runtime-endpoint", "--cri-listen"  # `install` sets these itself

SERVICE = "streamsrv.service"
BYPASS_TIMER = "streamsrv-bypass.timer"
BYPASS_SOCKET = "streamsrv-bypass.socket"
BYPASS_SERVICE = "streamsrv-bypass.service"
BYPASS_UNITS = BYPASS_TIMER, BYPASS_SOCKET, BYPASS_SERVICE

# The kubelet takes its container statistics from cAdvisor if its endpoint's path ends like this.
_CRIO_SUFFIX = "run/crio/crio.sock"


def default_relay() -> str:
    return INSTALLED_RELAY if RECORD.exists() else _MANUAL_RELAY


def kubelet_link(runtime_endpoint: str) -> Path:
    """The kubelet's endpoint: a link to `RELAY`, or to `BYPASS`."""
    return RUN / (_CRIO_SUFFIX if runtime_endpoint.endswith(_CRIO_SUFFIX) else "cri.sock")
