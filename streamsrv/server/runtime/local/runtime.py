"""The process runtime: Pod manifests run as local processes, with no isolation at all."""

import logging
import shutil
import signal
from collections.abc import AsyncIterator, Collection, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

import msgspec
import trio

from streamsrv.common.errors import NotFound
from streamsrv.common.options import ExecOptions
from streamsrv.common.pods import Container, Pod, uid_of
from streamsrv.common.process import Process
from streamsrv.common.tasks import Notifier, background
from streamsrv.protocols.remotecommand import Stdio
from streamsrv.server.runtime.base import RuntimeWithOptions
from streamsrv.server.runtime.network import KernelNetwork, Network
from streamsrv.server.runtime.toolbox import Toolbox, for_pod
from streamsrv.server.unix import orphans
from streamsrv.server.unix.children import reset_inherited_signals
from streamsrv.server.unix.network import dial_pod
from .container import LocalContainer, RuntimeContext
from .logwriter import Rotation
from .manifests import Manifest

logger = logging.getLogger(__name__)

_SHUTDOWN_GRACE = 2  # caps each pod's termination grace period when the server shuts down


class _LocalPod:
    """One pod: runs its init containers in order, and then its other containers together.

    `ProcessRuntime` owns it and starts `run` once. `done` is set when no container runs or will
    run again. `stop` may be called at any time, and more than once.
    """

    def __init__(self, context: RuntimeContext, manifest: Manifest, logs: Path) -> None:
        self.manifest = manifest
        self.containers = {
            spec.name: LocalContainer(context, manifest, spec, logs / spec.name)
            for spec in manifest.all_containers
        }
        self.done = trio.Event()
        self._context = context
        self._created = datetime.now(UTC)
        self._sidecars = [
            spec.name for spec in manifest.spec.init_containers if spec.restart_policy == "Always"
        ]

    def snapshot(self) -> Pod:
        metadata = self.manifest.metadata
        return Pod(
            metadata.name,
            tuple(container.status for container in self.containers.values()),
            namespace=metadata.namespace,
            uid=metadata.uid,
            labels=metadata.labels,
            annotations=metadata.annotations,
            created=self._created,
            phase=self._phase(),
            restart_policy=self.manifest.spec.restart_policy,
            node_ip=self._context.ip,
            ip=self._context.ip,
            ephemeral_storage_limit=self.manifest.ephemeral_storage_limit,
        )

    def _phase(self) -> Literal["Pending", "Running", "Succeeded", "Failed"]:
        main = [self.containers[spec.name].status for spec in self.manifest.spec.containers]
        if self.done.is_set():
            return "Succeeded" if all(status.exit_code == 0 for status in main) else "Failed"
        return "Running" if all(status.started for status in main) else "Pending"

    async def run(self) -> None:
        policy = self.manifest.spec.restart_policy
        async with background() as timers, trio.open_nursery() as sidecars:
            if await self._initialize(sidecars, "Never" if policy == "Never" else "OnFailure"):
                async with trio.open_nursery() as nursery:
                    for spec in self.manifest.spec.containers:
                        nursery.start_soon(self.containers[spec.name].supervise, policy)
            self._signal(signal.SIGTERM, self._sidecars)  # last, as other containers need them
            timers.start_soon(self.stop, self.manifest.spec.termination_grace_period_seconds)
        self.done.set()
        self._context.on_change()

    async def _initialize(self, sidecars: trio.Nursery, policy: str) -> bool:
        """Run the init containers and start the sidecars. False if an init container failed."""
        for spec in self.manifest.spec.init_containers:
            container = self.containers[spec.name]
            if spec.name in self._sidecars:
                sidecars.start_soon(container.supervise, "Always")
                await container.start_attempted.wait()
                continue
            await container.supervise(policy)
            if container.status.exit_code != 0:
                return False
        return True

    async def stop(self, grace: float) -> None:
        self._signal(signal.SIGTERM, self.containers.keys() - self._sidecars)
        with trio.move_on_after(grace):
            await self.done.wait()
        self._signal(signal.SIGKILL, self.containers)
        await self.done.wait()

    def _signal(self, number: int, names: Iterable[str]) -> None:
        for name in names:
            self.containers[name].stop(number)


class ProcessRuntime(RuntimeWithOptions):
    """Runs pods as local processes, and owns those processes.

    `run` starts the pods in `manifests`, and stops all pods when it is cancelled. In between, node
    mode adds and removes pods with `start_pod`, `stop_pod` and `remove_pod`. `folder` holds the
    logs, and marker files by which the next server finds the processes that a crash left running.
    """

    def __init__(
        self,
        folder: Path,
        manifests: Iterable[Manifest] = (),
        *,
        rotation: Rotation = Rotation(),  # noqa: B008
        ip: str = "127.0.0.1",
        toolbox: Toolbox | None = None,
    ) -> None:
        self._toolbox = toolbox
        self._folder = folder.absolute()
        self._initial = list(manifests)
        self._rotation = rotation
        self._ip = ip
        self._pods: dict[tuple[str, str], _LocalPod] = {}
        self._changed = Notifier()

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        logger.warning("the process runtime runs pods as local processes, unisolated")
        reset_inherited_signals()
        markers = self._folder / "running"
        markers.mkdir(parents=True, exist_ok=True)
        await orphans.kill_marked(markers)
        tools = self._folder / "toolbox"
        shutil.rmtree(tools, ignore_errors=True)
        if self._toolbox:
            tools.mkdir()
            self._toolbox.install(tools)
        async with trio.open_nursery() as nursery:
            shielded, notify = await nursery.start(_shielded_nursery), self._changed.notify
            self._context = RuntimeContext(shielded, markers, self._rotation, self._ip, notify)
            try:
                for manifest in self._initial:
                    self.start_pod(manifest)
                for pod in self._pods.values():
                    await next(iter(pod.containers.values())).start_attempted.wait()
                task_status.started()
                await trio.sleep_forever()
            finally:
                with trio.CancelScope(shield=True):
                    await self._stop_all()
                shielded.cancel_scope.cancel()

    async def _stop_all(self) -> None:
        async with trio.open_nursery() as nursery:
            for pod in self._pods.values():
                grace = pod.manifest.spec.termination_grace_period_seconds
                nursery.start_soon(pod.stop, min(grace, _SHUTDOWN_GRACE))

    def start_pod(self, manifest: Manifest) -> None:
        """Start a pod in the background. `run` must be running, and the name must be unused."""
        if manifest.key in self._pods:
            raise ValueError(f"pod {'/'.join(manifest.key)} is already here")
        logs = self._folder.joinpath("logs", *manifest.key)
        if manifest.metadata.uid:  # so that a later pod of the same name does not inherit the logs
            logs = logs.with_name(f"{logs.name[:180]}_{manifest.metadata.uid}")
        else:
            uid = uid_of(Pod(manifest.metadata.name, (), namespace=manifest.metadata.namespace))
            metadata = msgspec.structs.replace(manifest.metadata, uid=uid)
            manifest = msgspec.structs.replace(manifest, metadata=metadata)
        pod = _LocalPod(self._context, manifest, logs)
        self._pods[manifest.key] = pod
        self._context.nursery.start_soon(pod.run)
        self._changed.notify()

    async def stop_pod(self, namespace: str, name: str, grace: float) -> None:
        """Send SIGTERM, then SIGKILL after `grace`. The pod stays listed, with its last state."""
        if pod := self._pods.get((namespace, name)):
            await pod.stop(grace)

    async def end_run(self, pod: Pod, container: Container, grace: float) -> None:
        """Stop one run of a container as `stop_pod` would. Its restart policy then applies."""
        local = self._find(pod).containers[container.name]

        def is_running() -> bool:
            return local.status.id == container.id and local.status.state == "running"

        for number in (signal.SIGTERM, signal.SIGKILL):
            if is_running():
                local.send_signal(number)
            with trio.move_on_after(grace):
                while is_running():
                    await self._changed.wait()

    def unix_sessions(self, pod: Pod) -> set[int]:
        """The ids of the Unix sessions that hold the processes of the pod's running containers."""
        containers = self._find(pod).containers.values()
        return {session for container in containers for session in container.unix_sessions()}

    def remove_pod(self, namespace: str, name: str) -> None:
        """Forget a stopped pod."""
        if self._pods.pop((namespace, name), None):
            self._changed.notify()

    def has_logs(self, uid: str) -> bool:
        return any(self._folder.glob(f"logs/*/*_{uid}"))

    def remove_logs_except(self, uids: Collection[str]) -> None:
        """Delete the logs of pods whose manifest had a uid, also those of an earlier server."""
        for logs in list(self._folder.glob("logs/*/*_*")):
            if logs.name.rpartition("_")[2] not in uids:
                shutil.rmtree(logs, ignore_errors=True)

    def pod(self, namespace: str, name: str) -> Pod:
        return self._pods[namespace, name].snapshot()

    async def pods(self) -> Sequence[Pod]:
        return [pod.snapshot() for pod in self._pods.values()]

    async def wait_for_change(self) -> None:
        await self._changed.wait()

    @asynccontextmanager
    async def exec_with(
        self,
        pod: Pod,
        container: Container,
        command: Sequence[str],
        stdio: Stdio,
        options: ExecOptions,
    ) -> AsyncIterator[Process]:
        toolbox = for_pod(self._toolbox, pod.annotations, asked=options.toolbox)
        tools = self._folder / "toolbox" if toolbox else None
        local = self._find(pod).containers[container.name]
        with local.exec(command, stdio, options, tools) as process:
            yield process

    @asynccontextmanager
    async def attach(self, pod: Pod, container: Container, stdio: Stdio) -> AsyncIterator[Process]:
        with self._find(pod).containers[container.name].attach(stdio) as process:
            yield process

    def dial(
        self, pod: Pod, port: int
    ) -> AbstractAsyncContextManager[trio.abc.HalfCloseableStream]:
        if self._find(pod).done.is_set():
            raise NotFound(f"pod {pod.name} is no longer running")
        return dial_pod(port)

    def _network(self, pod: Pod, container: Container) -> AbstractAsyncContextManager[Network]:
        rights = self._find(pod).containers[container.name].rights
        user = rights.user[:2] if rights.user else None
        is_unlimited = not (rights.user or rights.setpriv_options)
        return nullcontext(KernelNetwork.of_server(user, is_unlimited))

    async def log_file(self, pod: Pod, container: Container, previous: bool) -> Path | None:
        return self._find(pod).containers[container.name].log_file(previous)

    def _find(self, pod: Pod) -> _LocalPod:
        found = self._pods.get((pod.namespace, pod.name))
        if not found or found.manifest.metadata.uid != pod.uid:
            raise NotFound(f"pod {pod.name} no longer exists")
        return found


async def _shielded_nursery(task_status: trio.TaskStatus[trio.Nursery]) -> None:
    """Provide a nursery that outlasts the cancellation of `run`, so pods can stop gracefully."""
    with trio.CancelScope(shield=True):
        async with trio.open_nursery() as nursery:
            task_status.started(nursery)
            await trio.sleep_forever()
