"""Finding the OCI runtime that holds a CRI container, so that an exec can go direct."""

import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from streamsrv.common.errors import Unavailable, Unsupported
from streamsrv.server.runtime.oci.container import OciContainer, Spec
from streamsrv.server.unix.children import ProcessStat, process_stat
from . import api_pb2 as api
from .inventory import ContainerRun, Sandbox
from .rpc import RpcError, call

_RUNC_SHIM = "io.containerd.runc.v2"
_KNOWN_BINARIES = ("runc", "crun", "crio-runc", "crio-crun")
_CRIO_DEFAULT_ROOTS = ("/run/crun", "/run/runc")  # which it is depends on CRI-O's version


class _CrioHandler(msgspec.Struct, rename="pascal"):
    """One `[crio.runtime.runtimes.NAME]` table of crio.conf."""

    runtime_path: str = ""
    runtime_type: str = ""
    runtime_root: str = ""


class CrioRuntimes(msgspec.Struct, rename="pascal"):
    """CRI-O's OCI runtimes, by the name that a RuntimeClass gives as its handler."""

    default_runtime: str
    runtimes: dict[str, _CrioHandler]


class _StatusConfig(msgspec.Struct):
    """The JSON in a runtime's verbose `Status`."""

    crio: CrioRuntimes | None = None


async def ask_crio(path: str) -> CrioRuntimes | None:
    """None if the runtime at `path` is not CRI-O, or is a version that does not tell."""
    request = api.RuntimeStatusRequest(verbose=True)
    try:
        answer = await call(path, "Status", request, api.RuntimeStatusResponse)
        return msgspec.json.decode(answer.info.get("config", "{}"), type=_StatusConfig).crio
    except (RpcError, msgspec.DecodeError):
        return None


@dataclass(frozen=True)
class Locator:
    """Finds what a direct exec needs. `root` and `binary` override what the runtime says."""

    root: Path | None
    binary: str | None

    def locate(
        self, run: ContainerRun, sandbox: Sandbox | None, crio: CrioRuntimes | None
    ) -> OciContainer:
        """Raises `Unsupported` if anything is in doubt. It reads /proc, which can block."""
        try:
            return self._locate(run, sandbox, crio)
        except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
            raise Unsupported(f"cannot read {error.filename}: {error.strerror}") from None
        except OSError as error:  # too many open files, say, which is no reason to go via stream
            raise Unavailable(f"cannot inspect the container: {error.strerror}") from None

    def _locate(
        self, run: ContainerRun, sandbox: Sandbox | None, crio: CrioRuntimes | None
    ) -> OciContainer:
        container_id, spec = run.status.id, run.info.runtime_spec
        if not (spec and spec.process and run.info.pid):
            raise Unsupported(run.error or "the runtime does not show its process")
        name, root = _by_crio(run, spec, sandbox, crio) if crio else self._by_containerd(run)
        if not (self.binary or Path(name).name in _KNOWN_BINARIES):
            raise Unsupported(f"its OCI runtime is {name}")
        root = self.root or root
        (root / container_id).stat()
        if not (init := _process_of(container_id, run.info.pid)):
            raise Unsupported("its process is not visible from this PID namespace")
        if not (binary := shutil.which(self.binary) if self.binary else _as_run_by(init, name)):
            raise Unsupported(f"{self.binary or name} is not installed")
        # containerd's shim raises its own soft limit on descriptors, as Go programs do, and gives
        # its children the original. The sandbox's process is a child that never changes it.
        pause = sandbox and _process_of(run.sandbox_id, sandbox.info.pid)
        pause_pid = pause.pid if pause else None
        nofile_from = init.parent if crio else pause_pid
        where = (container_id, os.path.abspath(binary), root.absolute())
        container = OciContainer.describe(*where, spec, init, init.parent, nofile_from)
        if config := run.info.config:  # only containerd shows it
            return replace(container, pod_groups=config.linux.security_context.supplemental_groups)
        return container

    def _by_containerd(self, run: ContainerRun) -> tuple[str, Path]:
        kind, options = run.info.runtime_type, run.info.runtime_options or {}
        if kind != _RUNC_SHIM and (kind or not self.root):
            raise Unsupported(f"its OCI runtime is {kind or 'not named'}")
        root = Path(options.get("root") or "/run/containerd/runc", "k8s.io")
        return options.get("binary_name") or "runc", root


def _by_crio(
    run: ContainerRun, spec: Spec, sandbox: Sandbox | None, crio: CrioRuntimes
) -> tuple[str, Path]:
    if not sandbox or sandbox.handler is None:
        raise Unsupported("the runtime does not show its sandbox")
    name = sandbox.handler or crio.default_runtime
    # The types `oci` and `pod` differ only in the monitor: conmon or conmon-rs.
    if not (handler := crio.runtimes.get(name)) or handler.runtime_type not in ("", "oci", "pod"):
        raise Unsupported(f"its OCI runtime is {name}")
    root = handler.runtime_root or max(
        _CRIO_DEFAULT_ROOTS, key=lambda root: Path(root, run.status.id).exists()
    )
    by_platform = spec.annotations.get("io.kubernetes.cri-o.PlatformRuntimePath")
    return by_platform or handler.runtime_path or name, Path(root)


def _process_of(container_id: str, pid: int) -> ProcessStat | None:
    """The container's id in its cgroup shows that the pid is valid in our PID namespace."""
    stat = process_stat(pid)
    try:
        return stat if container_id in Path(f"/proc/{pid}/cgroup").read_text() else None
    except (FileNotFoundError, ProcessLookupError):
        return None


def _as_run_by(init: ProcessStat, name: str) -> str | None:
    """The program that `name` means to the container's shim, which is the parent of `init`."""
    shim = Path(f"/proc/{init.parent}")
    candidates = [name]
    if "/" not in name:
        lines = os.fsdecode((shim / "environ").read_bytes()).split("\0")
        path = next((line.removeprefix("PATH=") for line in lines if line.startswith("PATH=")), "")
        candidates = [f"{folder}/{name}" for folder in path.split(":") if folder]
    for candidate in filter(os.path.isabs, candidates):
        if theirs := shutil.which(f"{shim}/root{candidate}"):
            if not (os.path.exists(candidate) and os.path.samefile(candidate, theirs)):
                raise Unsupported(f"the shim's {candidate} is not in this mount namespace")
            return candidate
    return None
