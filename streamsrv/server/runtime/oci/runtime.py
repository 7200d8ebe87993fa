"""The runtime behind `--runtime oci`: the containers in the folder of runc, crun or runsc."""

import logging
import os
import re
import shutil
import subprocess
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from itertools import groupby
from pathlib import Path

import msgspec
import trio

from streamsrv.common.errors import ConfigError, NotFound, StreamError, Unavailable, Unsupported
from streamsrv.common.options import ExecOptions
from streamsrv.common.pods import Container, Pod
from streamsrv.common.process import Process
from streamsrv.protocols.remotecommand import Stdio
from streamsrv.server.runtime.base import RuntimeWithOptions
from streamsrv.server.runtime.network import Network, check_tunnels_allowed
from streamsrv.server.runtime.porthelper import HelperHost, PortHelpers, SandboxNetwork
from streamsrv.server.runtime.toolbox import Toolbox, for_pod
from streamsrv.server.unix.blocking import run_blocking
from streamsrv.server.unix.children import process_stat, process_words
from streamsrv.server.unix.network import LOOPBACK, dial_pod, own_addresses
from .container import OciContainer, Spec
from .gvisor import Sandbox, find_waiter
from .launcher import Launcher
from .network import open_network

logger = logging.getLogger(__name__)

_TIMEOUT = 5
_RUNSC_STATE_FILE = re.compile(r"(.+)_sandbox:(.+)\.state")  # runc and crun have a folder instead
_RETRY_INTERVAL, _RETRY_TIMEOUT = 30, 1  # for a container whose `runc state` has hung
# Annotation keys, each as a pair: containerd's and CRI-O's
_NAMESPACE = ("io.kubernetes.cri.sandbox-namespace", "io.kubernetes.pod.namespace")
_POD = ("io.kubernetes.cri.sandbox-name", "io.kubernetes.pod.name")
_UID = ("io.kubernetes.cri.sandbox-uid", "io.kubernetes.pod.uid")
_NAME = ("io.kubernetes.cri.container-name", "io.kubernetes.container.name")
_TYPE = ("io.kubernetes.cri.container-type", "io.kubernetes.cri-o.ContainerType")
_SANDBOX_ID = ("io.kubernetes.cri.sandbox-id", "io.kubernetes.cri-o.SandboxID")
_IMAGE = ("io.kubernetes.cri.image-name", "io.kubernetes.cri-o.ImageName")


class _OciState(msgspec.Struct):
    """What `runc state` prints."""

    id: str
    pid: int
    status: str
    bundle: str
    created: datetime | None = None  # runsc does not tell


@dataclass(frozen=True)
class _Inspection:
    """What the state folder and the bundle said about one container when it was inspected."""

    state: _OciState
    spec: Spec
    target: OciContainer | None  # None if it was not running

    def annotation(self, keys: tuple[str, str], default: str = "") -> str:
        return next(filter(None, map(self.spec.annotations.get, keys)), default)

    @property
    def pod_key(self) -> tuple[str, str]:
        return self.annotation(_NAMESPACE, "default"), self.annotation(_POD, self.state.id)

    @property
    def created(self) -> datetime:
        return self.state.created or datetime.fromtimestamp(0, UTC)

    def is_running(self) -> bool:
        """This reads /proc, so call it with `run_blocking`."""
        return bool(self.target and self.target.is_running())

    def as_container(self) -> Container:
        name, image = self.annotation(_NAME, self.state.id), self.annotation(_IMAGE)
        if self.target:
            return Container(name, id=self.state.id, image=image, started=self.state.created)
        # The state `terminated` needs an exit code, which only the container's parent knows.
        reason = "Stopped" if self.state.status == "running" else self.state.status.capitalize()
        return Container(name, id=self.state.id, image=image, state="waiting", reason=reason)


class OciRuntime(RuntimeWithOptions):
    """The containers in the state folder `root`, grouped into pods by their CRI annotations.

    `exec` and `dial` use what the last call of `pods` found. `exec` needs `run` to be running.
    """

    def __init__(
        self,
        root: Path,
        binary: str = "runc",
        *,
        scratch: Path | None = None,
        toolbox: Toolbox | None = None,
    ) -> None:
        if not (found := shutil.which(binary)):
            raise ConfigError(f"--oci-binary: {binary} is not installed")
        self._root = root.absolute()
        self._binary = os.path.abspath(found)
        self._launcher = Launcher(scratch)
        self._toolbox = toolbox
        self._inspections: dict[str, _Inspection] = {}
        self._sandbox_ids: dict[str, str] = {}  # of the containers in gVisor
        self._port_helpers = PortHelpers()
        self._hung: dict[str, float] = {}  # when to inspect each such container again

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        await self._launcher.run(task_status)

    async def pods(self) -> Sequence[Pod]:
        try:
            entries = list(self._root.iterdir())
        except OSError as error:
            raise Unavailable(f"cannot read {self._root}: {error.strerror}") from None
        matches = (_RUNSC_STATE_FILE.fullmatch(entry.name) for entry in entries)
        self._sandbox_ids = {match[1]: match[2] for match in matches if match}
        ids = [*self._sandbox_ids, *(entry.name for entry in entries if entry.is_dir())]
        known = self._inspections
        running = await run_blocking(lambda: {i: it for i, it in known.items() if it.is_running()})
        inspections = {i: running.get(i) or await self._inspect_in_time(i) for i in ids}
        self._hung = {i: retry_at for i, retry_at in self._hung.items() if i in inspections}
        self._inspections = {i: found for i, found in inspections.items() if found}
        ordered = sorted(self._inspections.values(), key=lambda f: (f.pod_key, f.created))
        return [_pod(list(group)) for _, group in groupby(ordered, lambda found: found.pod_key)]

    def exec_with(
        self,
        pod: Pod,
        container: Container,
        command: Sequence[str],
        stdio: Stdio,
        options: ExecOptions,
    ) -> AbstractAsyncContextManager[Process]:
        if not ((found := self._inspections.get(container.id)) and found.target):
            raise NotFound(f"container {container.name} is not running")
        toolbox = self._toolbox_for(found, asked=options.toolbox)
        return self._launcher.exec(found.target, command, stdio, options, toolbox)

    def attach(
        self, pod: Pod, container: Container, stdio: Stdio
    ) -> AbstractAsyncContextManager[Process]:
        raise Unsupported("a bare OCI runtime does not hold a container's streams; use exec")

    async def log_file(self, pod: Pod, container: Container, previous: bool) -> Path | None:
        raise Unsupported("a bare OCI runtime keeps no logs; use --runtime cri")

    @asynccontextmanager
    async def dial(self, pod: Pod, port: int) -> AsyncIterator[trio.abc.HalfCloseableStream]:
        key = pod.namespace, pod.name
        members = [found for found in self._inspections.values() if found.pod_key == key]
        running = await run_blocking(lambda: list(filter(_Inspection.is_running, members)))
        if not running:
            raise NotFound(f"pod {pod.name} is no longer running")
        pid, addresses = running[0].state.pid, []
        if all(found.spec.network_namespace(found.state.pid) for found in members):
            addresses = await run_blocking(partial(own_addresses, pid))
        hosts = [
            HelperHost.direct(self._launcher, found.target, self._toolbox_for(found))
            for found in running
            if found.target and found.target.sandbox and found.annotation(_TYPE) != "sandbox"
        ]
        async with AsyncExitStack() as stack:
            link: trio.abc.HalfCloseableStream
            try:
                dialling = dial_pod(port, f"/proc/{pid}/ns/net", addresses)
                link = await stack.enter_async_context(dialling)
            except OSError:
                if not hosts:
                    raise
                addresses = [*LOOPBACK, *addresses]
                helping = self._port_helpers.dial(running[0].state.id, hosts, port, addresses)
                link = await stack.enter_async_context(helping)
            yield link

    @asynccontextmanager
    async def _network(self, pod: Pod, container: Container) -> AsyncIterator[Network]:
        if not ((found := self._inspections.get(container.id)) and found.target):
            raise NotFound(f"container {container.name} is not running")
        check_tunnels_allowed(found.spec.annotations)  # these pods have no annotations of their own
        if found.target.sandbox:
            host = HelperHost.direct(self._launcher, found.target, self._toolbox_for(found))
            yield SandboxNetwork(self._port_helpers, container.id, host)
        else:
            async with open_network(found.target) as network:
                yield network

    def _toolbox_for(self, found: _Inspection, *, asked: bool = False) -> Toolbox | None:
        return for_pod(self._toolbox, found.spec.annotations, asked=asked)

    async def _inspect_in_time(self, container_id: str) -> _Inspection | None:
        """Leave out a container for which the OCI runtime hangs, so that the others are served."""
        if (retry_at := self._hung.get(container_id)) and trio.current_time() < retry_at:
            return None
        with trio.move_on_after(_RETRY_TIMEOUT if retry_at else _TIMEOUT):
            found = await self._inspect(container_id)
            self._hung.pop(container_id, None)
            return found
        logger.warning("%s did not answer for container %s in time", self._binary, container_id)
        self._hung[container_id] = trio.current_time() + _RETRY_INTERVAL
        return None

    async def _inspect(self, container_id: str) -> _Inspection | None:
        """None for a container that is being created or deleted at this moment."""
        if not (state := await self._state(container_id)):
            return None
        config = Path(state.bundle, "config.json")
        try:
            spec = msgspec.json.decode(config.read_bytes(), type=Spec)
            state.created = state.created or datetime.fromtimestamp(config.stat().st_mtime, UTC)
        except (OSError, msgspec.DecodeError):
            spec, state.status = Spec(), "BundleUnreadable"
        found = _Inspection(state, spec, None)
        if state.status != "running":
            return found
        if state.id in self._sandbox_ids:
            return replace(found, target=await run_blocking(partial(self._in_gvisor, found)))
        # A sandbox's process was started in the same way, and never changes its limits.
        sandbox_id = found.annotation(_SANDBOX_ID, state.id)
        sandbox = await self._state(sandbox_id) if sandbox_id != state.id else None
        pause = sandbox.pid if sandbox and sandbox.status == "running" else None
        return replace(found, target=await run_blocking(partial(self._describe, found, pause)))

    def _describe(self, found: _Inspection, pause: int | None) -> OciContainer | None:
        """None if it has exited since `runc state` looked."""
        with suppress(NotFound):
            if init := process_stat(found.state.pid):
                where = (found.state.id, self._binary, self._root)
                return OciContainer.describe(*where, found.spec, init, init.pid, pause)
        return None

    def _in_gvisor(self, found: _Inspection) -> OciContainer | None:
        """Of the sandbox's flags only `--net-raw` affects an exec. It could have forged others."""
        container_id = found.state.id
        if not (host_process := process_stat(found.state.pid)):
            return None
        words = process_words(host_process.pid, "cmdline")
        flags = [word for word in words if word.partition("=")[0] == "--net-raw"]
        runsc = [self._binary, f"--root={self._root}", *flags]
        sandbox = Sandbox(runsc, self._sandbox_ids.get(container_id, container_id), container_id)
        waiter = find_waiter(container_id, host_process)
        lasts_as_long = waiter[0] if waiter else host_process
        return OciContainer.in_sandbox(sandbox, self._root, found.spec, lasts_as_long)

    async def _state(self, container_id: str) -> _OciState | None:
        argv = [self._binary, f"--root={self._root}", "state", "--", container_id]
        done = await trio.run_process(
            argv, capture_stdout=True, stderr=subprocess.DEVNULL, check=False
        )
        try:
            return None if done.returncode else msgspec.json.decode(done.stdout, type=_OciState)
        except msgspec.DecodeError as error:
            raise StreamError(f"{self._binary} printed no OCI state: {error}") from None


def _pod(oldest_first: list[_Inspection]) -> Pod:
    newest = oldest_first[-1]
    namespace, name = newest.pod_key
    containers = [f.as_container() for f in oldest_first if f.annotation(_TYPE) != "sandbox"]
    by_name = {container.name: container for container in containers}
    return Pod(
        name,
        tuple(by_name.values()),
        namespace=namespace,
        uid=newest.annotation(_UID),
        created=oldest_first[0].state.created,
        phase="Running" if any(c.state == "running" for c in containers) else "Pending",
        restart_policy="Never",
    )
