"""The runtime behind `--runtime cri`: containerd, CRI-O, or any other that serves CRI v1."""

import logging
import shutil
import ssl
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

import trio

from ...client.command import open_command
from ...client.http import Endpoint
from ...errors import NotFound, StreamError, Unsupported
from ...pods import Container, Pod
from ...process import Process
from ...protocols import remotecommand
from ...protocols.remotecommand import Stdio, TerminalSize
from ...settings import socket_path
from ...unix.children import process_stat
from ...unix.network import dial_loopback
from ..base import Runtime
from ..oci.container import OciContainer, check_text
from ..oci.launcher import Launcher
from . import api_pb2 as api
from .inventory import ContainerRun, Inventory
from .rpc import RpcError, call

logger = logging.getLogger(__name__)

_RUNC_SHIM = "io.containerd.runc.v2"
_EXIT_CODE_TIMEOUT = 1


class CriRuntime(Runtime):
    """The pods of the CRI runtime at `endpoint`.

    An exec goes either direct, through runc or crun and the `Launcher`, or via the runtime's
    streaming URL. The choice is made at a container's first exec and kept while it exists. `exec`
    needs `run` to be running. No connection to the runtime is held between calls.
    """

    def __init__(
        self,
        endpoint: str,
        exec_via: Literal["auto", "direct", "stream"] = "auto",
        oci_root: Path | None = None,
        oci_binary: str | None = None,
        *,
        scratch: Path | None = None,
    ) -> None:
        self.path = socket_path(endpoint)
        self.inventory = Inventory(self.path)
        self._exec_via = exec_via
        self._oci_root = oci_root
        self._oci_binary = oci_binary
        self._launcher = Launcher(scratch)
        self._direct_targets: dict[str, OciContainer | None] = {}  # None: use the streaming URL

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        await self._launcher.run(task_status)

    async def pods(self) -> Sequence[Pod]:
        await self.inventory.refresh()
        for gone in self._direct_targets.keys() - self.inventory.runs.keys():
            del self._direct_targets[gone]
        # If two pods have the same name, as when one replaces the other, list the newer.
        return list({(p.namespace, p.name): p for p in self.inventory.pods.values()}.values())

    def exec(
        self, pod: Pod, container: Container, command: Sequence[str], stdio: Stdio
    ) -> AbstractAsyncContextManager[Process]:
        if container.id not in self._direct_targets:
            self._direct_targets[container.id] = self._choose_direct_target(pod, container)
        if target := self._direct_targets[container.id]:
            return self._launcher.exec(target, command, stdio)
        check_text(command)
        request = api.ExecRequest(container_id=container.id, cmd=command)
        return self._stream("Exec", request, stdio)

    @asynccontextmanager
    async def attach(self, pod: Pod, container: Container, stdio: Stdio) -> AsyncIterator[Process]:
        request = api.AttachRequest(container_id=container.id)
        async with self._stream("Attach", request, stdio) as streams:
            yield _AttachedProcess(streams, self.inventory, container.id)

    def dial(
        self, pod: Pod, port: int
    ) -> AbstractAsyncContextManager[trio.abc.HalfCloseableStream]:
        # The pod may have been given a new sandbox since the session began.
        now = self.inventory.pods.get(pod.uid)
        if not now or (sandbox := self.inventory.sandboxes[now.id]).state != api.SANDBOX_READY:
            raise NotFound(f"pod {pod.name} is no longer running")
        if not (spec := sandbox.info.runtime_spec):
            raise Unsupported(f"the runtime at {self.path} does not name pods' network namespaces")
        return dial_loopback(port, spec.network_namespace(sandbox.info.pid))

    async def log_file(self, pod: Pod, container: Container, previous: bool) -> Path | None:
        runs = self.inventory.history(pod, container.name)
        wanted = runs[-2:-1] if previous else runs[-1:]
        if not (wanted and wanted[0].status.started_at):
            return None
        if not wanted[0].status.log_path:
            raise Unsupported(f"the runtime keeps no log of container {container.name}")
        return Path(wanted[0].status.log_path)

    def _choose_direct_target(self, pod: Pod, container: Container) -> OciContainer | None:
        if self._exec_via == "stream":
            return None
        title = f"{pod.namespace}/{pod.name}/{container.name}"
        try:
            target = self._locate(self.inventory.run(container))
        except Unsupported as error:
            if self._exec_via == "direct":
                raise Unsupported(f"--exec-via direct is not possible: {error}") from None
            logger.info("exec in %s goes via stream: %s", title, error)
            return None
        logger.info("exec in %s goes direct: %s --root %s", title, target.binary, target.root)
        return target

    def _locate(self, run: ContainerRun) -> OciContainer:
        """Find what a direct exec needs. Raises `Unsupported` if any of it is in doubt."""
        info, container_id = run.info, run.status.id
        options = info.runtime_options or {}
        name = self._oci_binary or options.get("binary_name") or "runc"
        root = self._oci_root or Path(options.get("root") or "/run/containerd/runc", "k8s.io")
        if info.runtime_type != _RUNC_SHIM and (info.runtime_type or not self._oci_root):
            raise Unsupported(f"its OCI runtime is {info.runtime_type or 'not named'}")
        if not (self._oci_binary or Path(name).name in ("runc", "crun")):
            raise Unsupported(f"its OCI runtime is {name}")
        if not (binary := shutil.which(name)):
            raise Unsupported(f"{name} is not installed")
        if not (info.runtime_spec and info.runtime_spec.process and info.pid):
            raise Unsupported("the runtime does not show its process")
        try:
            (root / container_id).stat()
            # The container's id in its cgroup shows that the pid is valid in our PID namespace.
            cgroups = Path(f"/proc/{info.pid}/cgroup").read_text()
        except OSError as error:
            raise Unsupported(f"cannot read {error.filename}: {error.strerror}") from None
        if container_id not in cgroups or not (init := process_stat(info.pid)):
            raise Unsupported("its process is not visible from this PID namespace")
        process = info.runtime_spec.process
        return OciContainer.describe(container_id, binary, root, process, init, init.parent)

    @asynccontextmanager
    async def _stream(
        self, method: str, request: api.ExecRequest | api.AttachRequest, stdio: Stdio
    ) -> AsyncIterator[Process]:
        request.stdin, request.stdout, request.stderr = stdio.stdin, stdio.stdout, stdio.stderr
        request.tty = stdio.tty
        url = urlsplit((await call(self.path, method, request, api.UrlResponse)).url)
        tls = ssl.create_default_context() if url.scheme == "https" else None
        endpoint = Endpoint(f"{url.scheme}://{url.netloc}", tls)
        # A ping that arrives after the runtime closes causes a TCP reset, losing unread output.
        async with open_command(
            endpoint, url.path, stdio, "spdy", [remotecommand.V4], ping=False
        ) as process:
            yield process


class _AttachedProcess(Process):
    """A container's main process, reached through the runtime's streaming URL.

    The runtime reports success for an attach however the container ended, so `wait` asks it for
    the real exit code. Valid only within the block of `CriRuntime.attach`, which owns the streams.
    """

    def __init__(self, streams: Process, inventory: Inventory, container_id: str) -> None:
        self.stdin, self.stdout, self.stderr = streams.stdin, streams.stdout, streams.stderr
        self._streams = streams
        self._inventory = inventory
        self._id = container_id

    async def resize(self, size: TerminalSize) -> None:
        await self._streams.resize(size)

    async def wait(self) -> int:
        await self._streams.wait()
        with trio.move_on_after(_EXIT_CODE_TIMEOUT):
            with suppress(RpcError):
                while True:
                    status = (await self._inventory.container_status(self._id)).status
                    if status.state == api.CONTAINER_EXITED:
                        return status.exit_code
                    await trio.sleep(0.05)  # poll: not every runtime serves CRI's container events
            raise StreamError("the container was removed")
        return 0  # the container closed its output, but is still running
