"""The runtime behind `--runtime cri`: containerd, CRI-O, or any other that serves CRI v1."""

import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal

import trio

from streamsrv.common.errors import NotFound, Unavailable, Unsupported
from streamsrv.common.options import ExecOptions, flag_names
from streamsrv.common.pods import Container, Pod
from streamsrv.common.process import Process
from streamsrv.common.values import socket_path
from streamsrv.protocols.remotecommand import Stdio
from streamsrv.server.runtime.base import RuntimeWithOptions
from streamsrv.server.runtime.network import Network
from streamsrv.server.runtime.oci.container import OciContainer
from streamsrv.server.runtime.oci.launcher import Launcher
from streamsrv.server.runtime.oci.network import open_network
from streamsrv.server.runtime.porthelper import HelperHost, PortHelpers, SandboxNetwork
from streamsrv.server.runtime.toolbox import Toolbox, for_pod
from streamsrv.server.unix.blocking import run_blocking
from streamsrv.server.unix.network import LOOPBACK, dial_pod
from streamsrv.wire.remote.wrapper import can_wrap
from . import api_pb2 as api
from .direct import Locator, is_under_runc_shim
from .inventory import Inventory
from .streamed import StreamedContainer

logger = logging.getLogger(__name__)


@dataclass
class _Ways:
    """The ways into one container. While there is no `direct` one, each exec looks for it again."""

    streamed: StreamedContainer
    direct: OciContainer | None = None
    why_not_direct: str = ""
    logged: str = ""  # how the last exec went
    locating: trio.Lock = field(default_factory=trio.Lock)


class CriRuntime(RuntimeWithOptions):
    """The pods of the CRI runtime at `endpoint`.

    An exec goes either direct, through the OCI runtime and the `Launcher`, or via the runtime's
    streaming URL. Once one has gone direct, all in that container do. `exec` needs `run` to be
    running. No connection to the runtime is held between calls.
    """

    def __init__(
        self,
        endpoint: str,
        exec_via: Literal["auto", "direct", "stream"] = "auto",
        oci_root: Path | None = None,
        oci_binary: str | None = None,
        *,
        scratch: Path | None = None,
        toolbox: Toolbox | None = None,
    ) -> None:
        self.path = socket_path(endpoint)
        self.inventory = Inventory(self.path)
        self._exec_via = exec_via
        self._locator = Locator(oci_root, oci_binary)
        self._launcher = Launcher(scratch)
        self._toolbox = toolbox
        self._port_helpers = PortHelpers()
        self._ways: dict[str, _Ways] = {}  # by container id

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        await self._launcher.run(task_status)

    async def pods(self) -> Sequence[Pod]:
        await self.inventory.refresh()
        for gone in self._ways.keys() - self.inventory.runs.keys():
            del self._ways[gone]
        # If two pods have the same name, as when one replaces the other, list the newer.
        return list({(p.namespace, p.name): p for p in self.inventory.pods.values()}.values())

    @asynccontextmanager
    async def exec_with(
        self,
        pod: Pod,
        container: Container,
        command: Sequence[str],
        stdio: Stdio,
        options: ExecOptions,
    ) -> AsyncIterator[Process]:
        opening: AbstractAsyncContextManager[Process]
        streamed = self._ways_into(container).streamed
        if target := await self._direct_target(pod, container):
            toolbox = for_pod(self._toolbox, pod.annotations, asked=options.toolbox)
            opening = self._launcher.exec(target, command, stdio, options, toolbox)
        elif not options:
            opening = streamed.exec(command, stdio)
        elif can_wrap(options) and await streamed.has_shell():
            opening = streamed.exec_wrapped(command, stdio, options)
        else:
            needs = f"{flag_names(options)} needs sh in the image, or a direct exec"
            if not can_wrap(options):
                needs = f"{'--user' if options.user else '--toolbox'} needs a direct exec"
            why = self._ways_into(container).why_not_direct
            if self._exec_via == "stream":
                why = "the server has --exec-via stream"
            raise Unsupported(f"{needs}, but {why}")
        async with opening as process:
            yield process

    @asynccontextmanager
    async def exec_for_job(
        self, pod: Pod, container: Container, command: Sequence[str], stdio: Stdio
    ) -> AsyncIterator[Process]:
        if await self._direct_target(pod, container):
            opening = self.exec(pod, container, command, stdio)
        else:
            opening = self._ways_into(container).streamed.exec_for_job(command, stdio)
        async with opening as process:
            yield process

    def attach(
        self, pod: Pod, container: Container, stdio: Stdio
    ) -> AbstractAsyncContextManager[Process]:
        return self._ways_into(container).streamed.attach(stdio, self.inventory)

    @asynccontextmanager
    async def dial(self, pod: Pod, port: int) -> AsyncIterator[trio.abc.HalfCloseableStream]:
        # The pod may have been given a new sandbox since the session began.
        now = self.inventory.pods.get(pod.uid)
        sandbox = now and await self.inventory.complete_sandbox(now.id)
        if not (now and sandbox) or sandbox.state != api.SANDBOX_READY:
            raise NotFound(f"pod {pod.name} is no longer running")
        if sandbox.error:
            raise Unavailable(sandbox.error)
        spec = sandbox.info.runtime_spec
        namespace = spec.network_namespace(sandbox.info.pid) if spec else None
        addresses = () if sandbox.host_network else sandbox.ips
        async with AsyncExitStack() as stack:
            link: trio.abc.HalfCloseableStream
            try:
                if not (namespace or sandbox.host_network):  # the node's loopback is not the pod's
                    raise Unsupported(f"the runtime names no network namespace for pod {pod.name}")
                link = await stack.enter_async_context(dial_pod(port, namespace, addresses))
            except (OSError, Unsupported):
                if not (hosts := await self._helper_hosts(now)):
                    raise
                dialling = self._port_helpers.dial(now.id, hosts, port, [*LOOPBACK, *addresses])
                link = await stack.enter_async_context(dialling)
            yield link

    @asynccontextmanager
    async def _network(self, pod: Pod, container: Container) -> AsyncIterator[Network]:
        ways = await self._locate(container)
        if ways.direct and not ways.direct.sandbox:
            async with open_network(ways.direct) as network:
                yield network
        elif host := self._helper_host(pod, ways):
            yield SandboxNetwork(self._port_helpers, pod.id, host)
        else:
            raise Unsupported(f"--exec-via direct is not possible: {ways.why_not_direct}")

    async def log_file(self, pod: Pod, container: Container, previous: bool) -> Path | None:
        runs = self.inventory.history(pod, container.name)
        wanted = runs[-2:-1] if previous else runs[-1:]
        if not wanted:
            return None
        run = wanted[0] if wanted[0].status.log_path else await self.inventory.complete(wanted[0])
        if run.error and not run.status.log_path:
            raise Unavailable(run.error)
        if not run.status.started_at:
            return None
        if not run.status.log_path:
            raise Unsupported(f"the runtime keeps no log of container {container.name}")
        return Path(run.status.log_path)

    def _ways_into(self, container: Container) -> _Ways:
        if container.id not in self._ways:
            self._ways[container.id] = _Ways(StreamedContainer(self.path, container.id))
        return self._ways[container.id]

    async def _locate(self, container: Container) -> _Ways:
        if not (ways := self._ways_into(container)).direct:
            run = await self.inventory.complete(self.inventory.run(container))
            locate = partial(
                self._locator.locate, run, self.inventory.sandboxes.get(run.sandbox_id)
            )
            async with ways.locating:
                try:
                    ways.direct = ways.direct or await run_blocking(locate)
                except Unsupported as error:
                    ways.why_not_direct = str(error)
        return ways

    async def _direct_target(self, pod: Pod, container: Container) -> OciContainer | None:
        """None if the exec is to go via the runtime's streaming URL."""
        if self._exec_via == "stream":
            return None
        ways = await self._locate(container)
        if target := ways.direct:
            how = f"direct: {target.binary} --root {target.root}"
        elif self._exec_via == "direct":
            raise Unsupported(f"--exec-via direct is not possible: {ways.why_not_direct}")
        else:
            how = f"via stream: {ways.why_not_direct}"
        if ways.logged != how:
            ways.logged = how
            logger.info("exec in %s/%s/%s goes %s", pod.namespace, pod.name, container.name, how)
        return target

    async def _helper_hosts(self, pod: Pod) -> list[HelperHost]:
        """None for a pod that is known to use the network stack of the node's kernel."""
        hosts = []
        for container in (each for each in pod.containers if each.state == "running"):
            if is_under_runc_shim(self.inventory.run(container)):
                return []
            ways = await self._locate(container)
            if ways.direct and not ways.direct.sandbox:
                return []
            if host := self._helper_host(pod, ways):
                hosts.append(host)
        return hosts

    def _helper_host(self, pod: Pod, ways: _Ways) -> HelperHost | None:
        if ways.direct and self._exec_via != "stream":
            toolbox = for_pod(self._toolbox, pod.annotations, asked=False)
            return HelperHost.direct(self._launcher, ways.direct, toolbox)
        if self._exec_via == "direct":
            return None
        return HelperHost(partial(ways.streamed.exec_wrapped, options=ExecOptions()))
