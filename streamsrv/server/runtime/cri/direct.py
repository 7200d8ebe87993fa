"""Finding the OCI runtime that made a CRI container, so that an exec can go direct.

A guess would be dangerous. Runtimes can share a state folder, and `crun exec` into a container of
krun would run outside its virtual machine.
"""

import os
import shutil
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from streamsrv.common.errors import Unavailable, Unsupported
from streamsrv.server.runtime.oci.container import OciContainer, Spec
from streamsrv.server.runtime.oci.gvisor import Sandbox, find_waiter
from streamsrv.server.unix.children import ProcessStat, process_stat, process_words
from .inventory import ContainerRun, PodSandbox

_RUNC_SHIM, _RUNSC_SHIM = "io.containerd.runc.v2", "io.containerd.runsc.v1"
_KNOWN_BINARIES = ("runc", "crun", "crio-runc", "crio-crun")
_SHIMS_LOG_FLAGS = ("--log", "--log-format", "--panic-log", "--alsologtostderr")
_NOT_VISIBLE = "its process is not visible from this PID namespace"


@dataclass(frozen=True)
class Locator:
    """Finds what a direct exec needs.

    `root` and `binary` say where runc or crun is, in place of containerd or of a runtime that does
    not say. They never apply to a container that another program has made.
    """

    root: Path | None
    binary: str | None

    def locate(self, run: ContainerRun, sandbox: PodSandbox | None) -> OciContainer:
        """Raises `Unsupported` if anything is in doubt. It blocks."""
        spec = run.info.runtime_spec
        if not (spec and spec.process and run.info.pid):
            raise Unsupported(run.error or "the runtime does not show its process")
        try:
            if run.info.runtime_type == _RUNSC_SHIM:
                container = _locate_in_gvisor(run, spec)
            else:
                container = self._locate_on_host(run, spec, sandbox)
        except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
            raise Unsupported(f"cannot read {error.filename}: {error.strerror}") from None
        except OSError as error:  # too many open files, say, which is no reason to go via stream
            raise Unavailable(f"cannot inspect the container: {error.strerror}") from None
        if config := run.info.config:  # only containerd shows it
            return replace(container, pod_groups=config.linux.security_context.supplemental_groups)
        return container

    def _locate_on_host(
        self, run: ContainerRun, spec: Spec, sandbox: PodSandbox | None
    ) -> OciContainer:
        container_id, kind = run.status.id, run.info.runtime_type
        if kind not in ("", _RUNC_SHIM):
            raise Unsupported(f"its OCI runtime is {kind}")
        if not (init := _process_of(container_id, run.info.pid)):
            raise Unsupported(_NOT_VISIBLE)
        by_conmon = None if kind else _by_conmon(container_id, init)
        name, root = by_conmon or self._by_containerd(run)
        override = None if by_conmon else self.binary
        if Path(name).name not in (*_KNOWN_BINARIES, Path(override or "runc").name):
            raise Unsupported(f"its OCI runtime is {name}")
        if by_conmon and spec.process.get("execCPUAffinity"):
            raise Unsupported(
                "it has execCPUAffinity, for which CRI-O gives an exec its own cgroup"
            )
        if any(word.startswith("SCHED_CORE=") for word in process_words(init.parent, "environ")):
            raise Unsupported("it has sched_core, whose cookie only the shim can give an exec")
        (root / container_id).stat()
        if not (binary := shutil.which(override) if override else _as_run_by(init.parent, name)):
            raise Unsupported(f"{override or name} is not installed")
        # containerd's shim raises its own soft limit on descriptors, as Go programs do, and gives
        # its children the original. The sandbox's process is a child that never changes it.
        pause = sandbox and _process_of(run.sandbox_id, sandbox.info.pid)
        nofile_from = init.parent if by_conmon else pause.pid if pause else None
        where = (container_id, os.path.abspath(binary), root.absolute())
        container = OciContainer.describe(*where, spec, init, init.parent, nofile_from)
        return replace(container, keeps_term=bool(by_conmon))

    def _by_containerd(self, run: ContainerRun) -> tuple[str, Path]:
        if not (run.info.runtime_type or self.root):
            raise Unsupported("its OCI runtime is not named")
        options = run.info.runtime_options or {}
        root = Path(options.get("root") or "/run/containerd/runc", "k8s.io")
        return options.get("binary_name") or "runc", self.root or root


def is_under_runc_shim(run: ContainerRun) -> bool:
    """Whether containerd says that runc or crun has made it. This needs no view of the host."""
    name = (run.info.runtime_options or {}).get("binary_name") or "runc"
    return run.info.runtime_type == _RUNC_SHIM and Path(name).name in _KNOWN_BINARIES


def _by_conmon(container_id: str, init: ProcessStat) -> tuple[str, Path] | None:
    """What CRI-O has told the container's monitor. Its answers over CRI do not name the runtime."""
    argv = process_words(init.parent, "cmdline")
    if not (argv and Path(argv[0]).name.endswith(("conmon", "conmonrs"))):
        return None
    after = dict(pairwise(argv))  # the word after each flag
    if after.get("-c") == container_id and after.get("--runtime-arg", "").startswith("--root="):
        return after.get("-r", ""), Path(after["--runtime-arg"].removeprefix("--root="))
    if "--runtime" in after and "--runtime-root" in after:  # conmon-rs, which serves a whole pod
        return after["--runtime"], Path(after["--runtime-root"])
    raise Unsupported("its monitor does not name an OCI runtime and a state folder")


def _locate_in_gvisor(run: ContainerRun, spec: Spec) -> OciContainer:
    if not (sandbox_process := process_stat(run.info.pid)):
        raise Unsupported(_NOT_VISIBLE)
    if not (found := find_waiter(run.status.id, sandbox_process)):
        raise Unsupported("its shim's runsc is not visible from this PID namespace")
    waiter, (name, *words) = found
    flags = [word for word in words if word.partition("=")[0] not in _SHIMS_LOG_FLAGS]
    if not (binary := _as_run_by(waiter.parent, name)):
        raise Unsupported(f"{name} is not installed")
    sandbox = Sandbox([binary, *flags], run.sandbox_id, run.status.id)
    try:
        sandbox.check()
    except OSError as error:
        raise Unsupported(f"{binary} cannot run our helper: {error.strerror}") from None
    root = dict(flag.partition("=")[::2] for flag in flags).get("--root", "")
    return OciContainer.in_sandbox(sandbox, Path(root), spec, waiter)


def _process_of(container_id: str, pid: int) -> ProcessStat | None:
    """The container's id in its cgroup shows that the pid is valid in our PID namespace."""
    stat = process_stat(pid)
    try:
        return stat if container_id in Path(f"/proc/{pid}/cgroup").read_text() else None
    except (FileNotFoundError, ProcessLookupError):
        return None


def _as_run_by(shim: int, name: str) -> str | None:
    """The program that `name` means to the process `shim`."""
    candidates = [name]
    if "/" not in name:
        variables = dict(word.partition("=")[::2] for word in process_words(shim, "environ"))
        candidates = [
            f"{folder}/{name}" for folder in variables.get("PATH", "").split(":") if folder
        ]
    for candidate in filter(os.path.isabs, candidates):
        if theirs := shutil.which(f"/proc/{shim}/root{candidate}"):
            if not (os.path.exists(candidate) and os.path.samefile(candidate, theirs)):
                raise Unsupported(f"the shim's {candidate} is not in this mount namespace")
            return candidate
    return None
