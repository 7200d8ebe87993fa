"""Finding the pod and the container that a streaming call names by id. This runs in a worker."""

from dataclasses import replace

from streamsrv.common.errors import ConfigError, NotFound, StreamError, Unavailable
from streamsrv.common.pods import Container, Pod
from streamsrv.protocols.grpc import Code
from streamsrv.server.request import PendingRequest, StreamingCall
from streamsrv.server.runtime.base import Runtime
from streamsrv.server.runtime.cri.rpc import RpcError
from streamsrv.server.runtime.cri.runtime import CriRuntime


class CallTargets:
    """Looks up the targets of the kubelet's calls in a CRI runtime's inventory. A worker owns it.

    `endpoint` is that runtime's socket.
    """

    def __init__(self, runtime: Runtime) -> None:
        if not isinstance(runtime, CriRuntime):
            raise ConfigError("--cri-listen needs --runtime cri")
        self.endpoint = runtime.path
        self._inventory = runtime.inventory

    async def find(self, call: StreamingCall) -> PendingRequest:
        """Raises `Unavailable` if the runtime might serve the call although we cannot."""
        try:
            if call.request.verb == "portforward":
                pod, container = await self._find_pod(call.target_id), None
            else:
                pod, container = await self._find_container(call.target_id)
        except RpcError as error:
            raise (NotFound if error.code == Code.NOT_FOUND else Unavailable)(str(error)) from None
        name = container.name if container else ""
        request = replace(call.request, namespace=pod.namespace, pod=pod.name, container=name)
        return PendingRequest(request, pod, container)

    async def _find_container(self, container_id: str) -> tuple[Pod, Container]:
        def look_up(full_id: str) -> tuple[Pod, Container] | None:
            pairs = ((pod, c) for pod in self._inventory.pods.values() for c in pod.containers)
            return next(((p, c) for p, c in pairs if (c.id, c.state) == (full_id, "running")), None)

        if not (found := look_up(container_id)):
            # The container may be new, or its id a prefix. The runtime refuses an unknown id.
            full_id = (await self._inventory.container_status(container_id)).status.id
            await self._inventory.refresh()
            if not (found := look_up(full_id)):
                raise StreamError(f"container {container_id} is not running")
        return found

    async def _find_pod(self, sandbox_id: str) -> Pod:
        def look_up(full_id: str) -> Pod | None:
            pods = (p for p in self._inventory.pods.values() if p.phase in ("Pending", "Running"))
            return next((pod for pod in pods if pod.id == full_id), None)

        if not (found := look_up(sandbox_id)):
            full_id = (await self._inventory.sandbox_status(sandbox_id)).status.id
            await self._inventory.refresh()
            if not (found := look_up(full_id)):
                raise StreamError(f"sandbox {sandbox_id} is not running")
        return found
