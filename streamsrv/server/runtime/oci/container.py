"""A running OCI container, and the settings that confine a command exec'd in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import msgspec

from streamsrv.common.errors import NotFound, StreamError
from streamsrv.server.unix.children import ProcessStat, oom_score, process_stat
from .confinement import Seccomp, network_confinement
from .gvisor import Sandbox

# In the order of the rows of /proc/PID/limits
_LIMITS = (
    "CPU FSIZE DATA STACK CORE RSS NPROC NOFILE MEMLOCK AS LOCKS SIGPENDING MSGQUEUE NICE RTPRIO"
    " RTTIME"
)
_UNLIMITED = 2**64 - 1


class _SpecNamespace(msgspec.Struct):
    """An entry of `linux.namespaces` in `config.json`."""

    type: str
    path: str = ""


class _IdRange(msgspec.Struct, rename={"inside": "containerID", "outside": "hostID"}):
    """An entry of `linux.uidMappings` or `linux.gidMappings` in `config.json`."""

    inside: int
    outside: int
    size: int


IdMaps = tuple[list[_IdRange], list[_IdRange]]  # of users, and of groups


class _SpecLinux(msgspec.Struct, rename="camel"):
    """The `linux` section of `config.json`."""

    namespaces: list[_SpecNamespace] = []
    uid_mappings: list[_IdRange] | None = None
    gid_mappings: list[_IdRange] | None = None
    seccomp: Seccomp | None = None


class _SpecMount(msgspec.Struct):
    """An entry of `mounts` in `config.json`."""

    destination: str
    type: str = ""


class Spec(msgspec.Struct):
    """The fields that the server uses of an OCI runtime spec, a container's `config.json`."""

    process: dict[str, Any] = {}
    annotations: dict[str, str] = {}
    mounts: list[_SpecMount] = []
    linux: _SpecLinux = msgspec.field(default_factory=_SpecLinux)

    def network_namespace(self, pid: int) -> str | None:
        """The path of the container's network namespace, or None if it uses the host's."""
        for namespace in self.linux.namespaces:
            if namespace.type == "network":
                return namespace.path or f"/proc/{pid}/ns/net"
        return None

    def id_maps(self, pid: int) -> IdMaps | None:
        """None if the container has no user namespace."""
        if not any(namespace.type == "user" for namespace in self.linux.namespaces):
            return None
        uids = self.linux.uid_mappings or _id_ranges(f"/proc/{pid}/uid_map")
        return uids, self.linux.gid_mappings or _id_ranges(f"/proc/{pid}/gid_map")


@dataclass(frozen=True, eq=False)
class OciContainer:
    """All that an OCI runtime needs to start a command in one running container.

    `binary` and `root` are the OCI runtime and its state folder, `process` is that section of the
    spec, and `init` is the container's main process. It holds no resources. `describe` and
    `is_running` read that process's files in /proc, so call them with `run_blocking`.

    Under gVisor it has a `sandbox`, and `init` is a process of the host that lasts as long as it.
    """

    id: str
    binary: str
    root: Path
    process: dict[str, Any]
    init: ProcessStat
    umask: int = 0o022
    id_maps: IdMaps | None = None
    oom_score: int | None = None  # None if the OCI runtime sets it
    pod_groups: Sequence[int] | None = None  # `fsGroup` and `supplementalGroups`, if they are known
    keeps_term: bool = False  # whether a command on a terminal has the container's TERM
    sandbox: Sandbox | None = None
    has_own_dev: bool = True  # false if /dev is a volume
    network_confinement: str = ""  # see `confinement.py`

    @classmethod
    def in_sandbox(cls, sandbox: Sandbox, root: Path, spec: Spec, init: ProcessStat) -> Self:
        """gVisor sets a command's limits and umask itself, whoever asks it."""
        kinds = {mount.type for mount in spec.mounts if mount.destination.rstrip("/") == "/dev"}
        where = sandbox.container_id, sandbox.runsc[0], root
        return cls(*where, spec.process, init, sandbox=sandbox, has_own_dev=kinds <= {"tmpfs"})

    @classmethod
    def describe(
        cls,
        id: str,
        binary: str,
        root: Path,
        spec: Spec,
        init: ProcessStat,
        inherit_from: int,
        nofile_from: int | None,
    ) -> Self:
        """Complete the spec with the resource limits and umask of the process `inherit_from`.

        A command inherits whatever the spec leaves unset from the caller of `runc exec`. Under the
        kubelet that is containerd's shim, and the server's own values must not take their place.

        Many programs raise their own soft limit on descriptors, so that one comes from the process
        `nofile_from`. If there is none, it is the lower of those of `init` and of its parent.
        """
        try:
            limits, status = _limits(inherit_from), Path(f"/proc/{inherit_from}/status").read_text()
            umask = int(status.partition("Umask:")[2].split()[0], 8)
            sources = [nofile_from] if nofile_from else [init.pid, init.parent or init.pid]
            soft = min(_limits(pid)["RLIMIT_NOFILE"][0] for pid in sources)
            hard = limits["RLIMIT_NOFILE"][1]
            id_maps, score = spec.id_maps(init.pid), spec.process.get("oomScoreAdj")
            if score is None:
                score = oom_score(init.pid)
            elif (root / id / "state.json").exists():  # runc's; crun's exec ignores the score
                score = None
        except (FileNotFoundError, ProcessLookupError, LookupError):  # a zombie has no umask
            raise NotFound("the container is not running") from None
        limits["RLIMIT_NOFILE"] = min(soft, hard), hard
        explicit = spec.process.get("rlimits") or []
        for limit in explicit:
            limits.pop(limit["type"], None)
        inherited = [{"type": n, "soft": soft, "hard": hard} for n, (soft, hard) in limits.items()]
        process = spec.process | {"rlimits": explicit + inherited}
        confinement = network_confinement(process, spec.linux.seccomp)
        return cls(
            id, binary, root, process, init, umask, id_maps, score, network_confinement=confinement
        )

    def is_running(self) -> bool:
        now = process_stat(self.init.pid)
        return bool(now and now.start_time == self.init.start_time and not now.exiting)

    def on_host(self, user: dict[str, Any]) -> tuple[int, int] | None:
        """The host's ids for a `user` of the spec, or None if there is no user namespace."""
        if not self.id_maps:
            return None
        uids, gids = self.id_maps
        return _on_host(user.get("uid", 0), uids), _on_host(user.get("gid", 0), gids)


def _id_ranges(path: str) -> list[_IdRange]:
    return [_IdRange(*map(int, line.split())) for line in Path(path).read_text().splitlines()]


def _on_host(id: int, ranges: list[_IdRange]) -> int:
    """-1 if it is not mapped, which `chown` takes as no change."""
    return next((r.outside + id - r.inside for r in ranges if 0 <= id - r.inside < r.size), -1)


def _limits(pid: int) -> dict[str, tuple[int, int]]:
    rows = Path(f"/proc/{pid}/limits").read_text().replace("unlimited", str(_UNLIMITED))
    pairs = (row[25:].split()[:2] for row in rows.splitlines()[1:])
    return {
        f"RLIMIT_{name}": (int(soft), int(hard))
        for name, (soft, hard) in zip(_LIMITS.split(), pairs, strict=False)
    }


def check_text(command: Sequence[str]) -> None:
    """Refuse a command that is not UTF-8: runtimes take JSON or protobuf, and would corrupt it."""
    try:
        "".join(command).encode()
    except UnicodeEncodeError:
        raise StreamError("a container's command must be valid UTF-8") from None
