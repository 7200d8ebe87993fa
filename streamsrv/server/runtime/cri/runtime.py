"""The runtime behind `--runtime cri`: containerd, CRI-O, or any other that serves CRI v1."""

import logging
import ssl
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

import trio

from streamsrv.common.errors import NotFound, Refused, StreamError, Unavailable, Unsupported
from streamsrv.common.options import ExecOptions, flag_names
from streamsrv.common.pods import Container, Pod
from streamsrv.common.process import Process
from streamsrv.common.values import socket_path
from streamsrv.protocols import remotecommand
from streamsrv.protocols.remotecommand import Stdio, TerminalSize
from streamsrv.server.runtime.base import RuntimeWithOptions
from streamsrv.server.runtime.oci.container import OciContainer, check_text
from streamsrv.server.runtime.oci.launcher import Launcher
from streamsrv.server.runtime.toolbox import Toolbox, for_pod
from streamsrv.server.unix.blocking import run_blocking
from streamsrv.server.unix.network import dial_pod
from streamsrv.wire.remote.command import open_command
from streamsrv.wire.remote.http import Endpoint
from . import api_pb2 as api
from .direct import Locator, ask_crio
from .inventory import Inventory
from .rpc import RpcError, call

logger = logging.getLogger(__name__)

_EXIT_CODE_TIMEOUT = 1


@dataclass
class _ExecChoice:
    """How the execs in one container go. Without a `target`, each exec looks for one again."""

    target: OciContainer | None = None
    logged: str = ""  # why the last exec went via stream
    choosing: trio.Lock = field(default_factory=trio.Lock)


class CriRuntime(RuntimeWithOptions):
    """The pods of the CRI runtime at `endpoint`.

    An exec goes either direct, through runc or crun and the `Launcher`, or via the runtime's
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
        self._choices: dict[str, _ExecChoice] = defaultdict(_ExecChoice)  # by container id

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        await self._launcher.run(task_status)

    async def pods(self) -> Sequence[Pod]:
        await self.inventory.refresh()
        for gone in self._choices.keys() - self.inventory.runs.keys():
            del self._choices[gone]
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
        if target := await self._direct_target(pod, container):
            toolbox = for_pod(self._toolbox, pod.annotations, asked=options.toolbox)
            opening = self._launcher.exec(target, command, stdio, options, toolbox)
        elif options:
            why = self._choices[container.id].logged or "the server has --exec-via stream"
            raise Unsupported(f"{flag_names(options)} needs a direct exec, but {why}")
        else:
            check_text(command)
            request = api.ExecRequest(container_id=container.id, cmd=command)
            opening = self._stream("Exec", request, stdio)
        async with opening as process:
            yield process

    @asynccontextmanager
    async def attach(self, pod: Pod, container: Container, stdio: Stdio) -> AsyncIterator[Process]:
        request = api.AttachRequest(container_id=container.id)
        async with self._stream("Attach", request, stdio) as streams:
            yield _AttachedProcess(streams, self.inventory, container.id)

    @asynccontextmanager
    async def dial(self, pod: Pod, port: int) -> AsyncIterator[trio.abc.HalfCloseableStream]:
        # The pod may have been given a new sandbox since the session began.
        now = self.inventory.pods.get(pod.uid)
        sandbox = now and await self.inventory.complete_sandbox(now.id)
        if not sandbox or sandbox.state != api.SANDBOX_READY:
            raise NotFound(f"pod {pod.name} is no longer running")
        if sandbox.error:
            raise Unavailable(sandbox.error)
        if not (spec := sandbox.info.runtime_spec):
            raise Unsupported(f"the runtime at {self.path} does not name pods' network namespaces")
        namespace = spec.network_namespace(sandbox.info.pid)
        addresses = sandbox.ips if namespace and not sandbox.host_network else ()
        async with dial_pod(port, namespace, addresses) as link:
            yield link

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

    async def _direct_target(self, pod: Pod, container: Container) -> OciContainer | None:
        """None if the exec is to go via the runtime's streaming URL."""
        if self._exec_via == "stream":
            return None
        if (choice := self._choices[container.id]).target:
            return choice.target
        title = f"{pod.namespace}/{pod.name}/{container.name}"
        run = await self.inventory.complete(self.inventory.run(container))
        sandbox = self.inventory.sandboxes.get(run.sandbox_id)
        crio = None if run.error or run.info.runtime_type else await ask_crio(self.path)
        async with choice.choosing:
            if choice.target:
                return choice.target
            try:
                target = await run_blocking(partial(self._locator.locate, run, sandbox, crio))
            except Unsupported as error:
                if self._exec_via == "direct":
                    raise Unsupported(f"--exec-via direct is not possible: {error}") from None
                if choice.logged != str(error):
                    logger.info("exec in %s goes via stream: %s", title, error)
                choice.logged = str(error)
                return None
            logger.info("exec in %s goes direct: %s --root %s", title, target.binary, target.root)
            choice.target = target
            return target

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
        opening = open_command(endpoint, url.path, stdio, "spdy", [remotecommand.V4], ping=False)
        with trio.CancelScope() as connection:
            async with AsyncExitStack() as stack:
                try:
                    process = await stack.enter_async_context(opening)
                except Refused:
                    raise
                except StreamError as error:  # the runtime may have started the command
                    raise Unavailable(str(error)) from None
                yield process
                # A close frame would end input that was cut. Without one, containerd 2 kills a
                # command that still runs, as it does when the kubelet loses its client.
                if method == "Exec":
                    connection.cancel()
                    await trio.lowlevel.checkpoint()


class _AttachedProcess(Process):
    """A container's main process, reached through the runtime's streaming URL.

    The runtime reports success for an attach however the container ended, so `wait` asks it for
    the real exit code. Valid only within the block of `CriRuntime.attach`, which owns the streams.
    """

    can_signal = False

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
