"""The pod that the suite makes for itself in a bare runtime, and that runtime's streaming URLs."""

import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit

import trio
from google.protobuf.message import Message

from streamsrv.certs.contexts import client_context
from streamsrv.common.errors import StreamError
from streamsrv.common.tasks import background
from streamsrv.server.runtime.cri import api_pb2 as api
from streamsrv.server.runtime.cri import lifecycle_pb2 as lifecycle
from streamsrv.server.runtime.cri import rpc
from streamsrv.wire.remote.http import Endpoint
from .target import Location, Operation

_NAME = "streamsrv-conform"  # of the namespace and the label, and the start of the pod's name
_IMAGE_SERVICE = "/runtime.v1.ImageService/"
_TIMEOUT = 60
_PULL_TIMEOUT = 600
_STOP_NOTICED_WITHIN = 3
_STOPPED = (
    "something stopped the suite's pod. A kubelet does that to any pod that it does not know: "
    "stop the kubelet, or use another runtime"
)


class ScratchSandbox:
    """One pod sandbox and its containers, in the runtime whose socket is `path`.

    `open_sandbox` owns it. Removing the sandbox removes its containers, so checks may add theirs.
    """

    def __init__(self, path: str, image: str) -> None:
        self.id = ""
        self.uid = str(uuid.uuid4())
        self.name = f"{_NAME}-{self.uid[:8]}"
        self.namespace = _NAME
        self.lasting: set[str] = set()  # the containers that must run for as long as it does
        self._path = path
        self._image = api.Image(image=image)
        self._pulled = False
        self._config = lifecycle.SandboxConfig(
            metadata=api.SandboxMetadata(name=self.name, uid=self.uid, namespace=_NAME),
            labels={_NAME: "scratch"},
        )

    async def _call(self, method: str, request: Message, answer: type[rpc.M]) -> rpc.M:
        service = _IMAGE_SERVICE if "Image" in method else rpc.SERVICE
        timeout = _PULL_TIMEOUT if method == "PullImage" else _TIMEOUT
        return await rpc.call(self._path, method, request, answer, service, timeout)

    async def _make(self, method: str, request: Message) -> str:
        """Make a call that is not cancelled, since the runtime might finish it after our exit."""
        with trio.CancelScope(shield=True):
            made = await self._call(method, request, lifecycle.Id)
        return made.id

    async def start(self) -> None:
        image = lifecycle.ImageRequest(image=self._image)
        if not (await self._call("ImageStatus", image, lifecycle.ImageStatusResponse)).image.id:
            await self._call("PullImage", image, lifecycle.Id)
            self._pulled = True
        linux = self._config.linux
        namespaces = linux.security_context.namespace_options
        namespaces.pid = api.CONTAINER
        status = await self._call("Status", api.Empty(), lifecycle.RuntimeConditionsResponse)
        if any(c.type == "NetworkReady" and c.status for c in status.status.conditions):
            self._config.hostname = self.name
        else:
            namespaces.network = api.NODE  # a bare runtime often has no CNI plugin
        with suppress(rpc.RpcError):  # older runtimes lack this method
            config = await self._call("RuntimeConfig", api.Empty(), lifecycle.RuntimeConfigResponse)
            if config.HasField("linux") and config.linux.cgroup_driver == lifecycle.SYSTEMD:
                linux.cgroup_parent = "system.slice"
        request = lifecycle.RunPodSandboxRequest(config=self._config)
        self.id = await self._make("RunPodSandbox", request)

    async def remove(self) -> None:
        if self.id:
            for method in ("StopPodSandbox", "RemovePodSandbox"):
                await self._call(method, lifecycle.Id(id=self.id), api.Empty)
        if self._pulled:
            await self._call("RemoveImage", lifecycle.ImageRequest(image=self._image), api.Empty)

    async def is_intact(self) -> bool:
        lasting = set(self.lasting)
        sandboxes = await self._call("ListPodSandbox", api.Empty(), api.ListPodSandboxResponse)
        listed = await self._call("ListContainers", api.Empty(), api.ListContainersResponse)
        running = {c.id for c in listed.containers if c.state == api.CONTAINER_RUNNING}
        is_ready = any((s.id, s.state) == (self.id, api.SANDBOX_READY) for s in sandboxes.items)
        return is_ready and lasting <= running

    async def start_container(
        self, *command: str, stdin: bool = False, stdin_once: bool = False, tty: bool = False
    ) -> str:
        """Return the container's id."""
        config = lifecycle.ContainerConfig(
            metadata=api.ContainerMetadata(name=f"container-{uuid.uuid4().hex[:8]}"),
            image=self._image,
            command=command,
            labels=self._config.labels,
            stdin=stdin,
            stdin_once=stdin_once,
            tty=tty,
        )
        namespaces = self._config.linux.security_context.namespace_options
        config.linux.security_context.namespace_options.CopyFrom(namespaces)
        request = lifecycle.CreateContainerRequest(
            pod_sandbox_id=self.id, config=config, sandbox_config=self._config
        )
        container_id = await self._make("CreateContainer", request)
        await self._make("StartContainer", lifecycle.Id(id=container_id))
        return container_id

    async def kill_container(self, container_id: str) -> None:
        await self._call("StopContainer", lifecycle.Id(id=container_id), api.Empty)

    async def exec_sync(self, container_id: str, argv: Sequence[str]) -> lifecycle.ExecSyncResponse:
        request = lifecycle.ExecSyncRequest(container_id=container_id, cmd=argv)
        return await self._call("ExecSync", request, lifecycle.ExecSyncResponse)

    async def streaming_url(self, operation: Operation) -> Location:
        """Ask for a one-time URL. Raises `RpcError` if the runtime refuses."""
        target, stdio = operation.target, operation.stdio
        request: api.ExecRequest | api.AttachRequest | api.PortForwardRequest
        if operation.verb == "portforward":
            method = "PortForward"
            request = api.PortForwardRequest(pod_sandbox_id=target.pod)
            request.port.extend(map(int, operation.ports))
        else:
            method = operation.verb.title()
            request = (
                api.ExecRequest(cmd=operation.argv) if method == "Exec" else api.AttachRequest()
            )
            request.container_id, request.tty = target.container, stdio.tty
            request.stdin, request.stdout, request.stderr = stdio.stdin, stdio.stdout, stdio.stderr
        url = urlsplit((await self._call(method, request, api.UrlResponse)).url)
        if url.scheme not in ("http", "https") or not url.hostname:
            raise StreamError(f"the runtime's answer to {method} is not an absolute HTTP URL")
        # A runtime signs its streaming certificate itself, and CRI does not say with what.
        tls = client_context(verify=False) if url.scheme == "https" else None
        path = url._replace(scheme="", netloc="").geturl()
        return Location(Endpoint(f"{url.scheme}://{url.netloc}", tls), path)


@asynccontextmanager
async def open_sandbox(
    path: str, image: str, warn: Callable[[str], None]
) -> AsyncIterator[ScratchSandbox]:
    """Run a sandbox. However the block ends, remove it, and the image if it had to be pulled."""
    sandbox = ScratchSandbox(path, image)
    try:
        await sandbox.start()
        async with background() as nursery:
            nursery.start_soon(_watch, sandbox)
            yield sandbox
    except StreamError:
        if sandbox.id:
            await rule_out_stop(sandbox)
        raise
    finally:
        with trio.CancelScope(shield=True):
            try:
                await sandbox.remove()
            except StreamError as error:
                warn(f"the sandbox {sandbox.name} may be left in the runtime: {error}")


async def rule_out_stop(sandbox: ScratchSandbox) -> None:
    """Raise if the sandbox is being stopped. A failure may be the first sign of that."""
    with trio.move_on_after(_STOP_NOTICED_WITHIN):
        await _watch(sandbox)


async def _watch(sandbox: ScratchSandbox) -> None:
    """End the run if the sandbox stops, since every later check would fail for that alone."""
    while await sandbox.is_intact():
        await trio.sleep(1)  # not every runtime sends events
    raise StreamError(_STOPPED)
