"""A running OCI container, and how a further process in it must be confined."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import msgspec

from ...errors import NotFound, StreamError
from ...protocols.remotecommand import Stdio
from ...unix.children import ProcessStat, process_stat

# In the order of the rows of /proc/PID/limits
_LIMITS = (
    "CPU FSIZE DATA STACK CORE RSS NPROC NOFILE MEMLOCK AS LOCKS SIGPENDING MSGQUEUE NICE RTPRIO"
    " RTTIME"
)
_UNLIMITED = 2**64 - 1


class _Namespace(msgspec.Struct):
    type: str
    path: str = ""


class _Linux(msgspec.Struct):
    namespaces: list[_Namespace] = []


class Spec(msgspec.Struct):
    """What we need of a container's `config.json`."""

    process: dict[str, Any] = {}
    annotations: dict[str, str] = {}
    linux: _Linux = msgspec.field(default_factory=_Linux)

    def network_namespace(self, pid: int) -> str | None:
        """None if it shares the host's."""
        for namespace in self.linux.namespaces:
            if namespace.type == "network":
                return namespace.path or f"/proc/{pid}/ns/net"
        return None


@dataclass(frozen=True, eq=False)
class OciContainer:
    id: str
    binary: str
    root: Path
    process: dict[str, Any]
    init: ProcessStat
    umask: int

    @classmethod
    def describe(
        cls,
        id: str,
        binary: str,
        root: Path,
        process: dict[str, Any],
        init: ProcessStat,
        usual_caller: int,
    ) -> Self:
        """What the spec leaves open, a command inherits: as from `usual_caller`, never from us."""
        try:
            limits, status = _limits(usual_caller), Path(f"/proc/{usual_caller}/status").read_text()
            # Go programs raise this limit for themselves and put it back for their children.
            soft, hard = _limits(init.pid)["RLIMIT_NOFILE"][0], limits["RLIMIT_NOFILE"][1]
        except (FileNotFoundError, ProcessLookupError):
            raise NotFound("the container is not running") from None
        limits["RLIMIT_NOFILE"] = min(soft, hard), hard
        named = process.get("rlimits") or []
        for name in {limit["type"] for limit in named}:
            limits.pop(name, None)
        inherited = [{"type": n, "soft": soft, "hard": hard} for n, (soft, hard) in limits.items()]
        umask = int(status.partition("Umask:")[2].split()[0], 8)
        return cls(id, binary, root, process | {"rlimits": named + inherited}, init, umask)

    def is_running(self) -> bool:
        now = process_stat(self.init.pid)
        return bool(now and now.start_time == self.init.start_time and not now.exiting)

    def process_for(self, command: Sequence[str], stdio: Stdio) -> dict[str, Any]:
        process = dict(self.process, args=list(command), terminal=stdio.tty)
        if stdio.tty:
            env = [line for line in self.process.get("env") or [] if not line.startswith("TERM=")]
            process["env"] = [*env, "TERM=xterm"]
            if stdio.size:
                process["consoleSize"] = {"height": stdio.size.height, "width": stdio.size.width}
        return process


def _limits(pid: int) -> dict[str, tuple[int, int]]:
    rows = Path(f"/proc/{pid}/limits").read_text().replace("unlimited", str(_UNLIMITED))
    pairs = (row[25:].split()[:2] for row in rows.splitlines()[1:])
    return {
        f"RLIMIT_{name}": (int(soft), int(hard))
        for name, (soft, hard) in zip(_LIMITS.split(), pairs, strict=False)
    }


def check_text(command: Sequence[str]) -> None:
    """Runtimes take a command as JSON or protobuf, and would mangle other bytes."""
    try:
        "".join(command).encode()
    except UnicodeEncodeError:
        raise StreamError("a container's command must be valid UTF-8") from None
