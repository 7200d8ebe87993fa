"""The relay's answers to Exec, Attach and PortForward: one-time URLs that lead to a worker."""

from collections.abc import Awaitable, Callable
from dataclasses import replace

from google.protobuf.message import DecodeError

from ..errors import NotFound, Refused, StreamError, Unavailable
from ..pods import Container, Pod
from ..protocols.grpc import Code
from ..protocols.remotecommand import Stdio
from ..request import Request, check_command
from ..runtime.cri import api_pb2 as api
from ..runtime.cri.inventory import Inventory
from ..runtime.cri.rpc import M, RpcError
from .tokens import PendingRequest, Tokens

USER = "cri-socket"  # CRI carries no identity


class StreamingUrls:
    """Checks a streaming call, finds its container, and issues a URL. The relay owns it.

    `methods` maps each call's name to a function from its request to its response, both encoded.
    """

    def __init__(self, base: str, tokens: Tokens, inventory: Inventory) -> None:
        self.methods: dict[str, Callable[[bytes], Awaitable[bytes]]] = {
            "Exec": self._exec,
            "Attach": self._attach,
            "PortForward": self._port_forward,
        }
        self._base = base
        self._tokens = tokens
        self._inventory = inventory

    async def _exec(self, message: bytes) -> bytes:
        call = _parse(api.ExecRequest, message)
        stdio, command = _stdio(call), list(call.cmd)
        check_command(command)
        pod, container = await self._find_container(call.container_id)
        return self._issue(Request(verb="exec", command=command, stdio=stdio), pod, container)

    async def _attach(self, message: bytes) -> bytes:
        call = _parse(api.AttachRequest, message)
        stdio = _stdio(call)
        pod, container = await self._find_container(call.container_id)
        return self._issue(Request(verb="attach", stdio=stdio), pod, container)

    async def _port_forward(self, message: bytes) -> bytes:
        call = _parse(api.PortForwardRequest, message)
        if not all(0 < port <= 0xFFFF for port in call.port):
            raise Refused(400, "a port must be from 1 to 65535")
        pod = await self._find_pod(call.pod_sandbox_id)
        return self._issue(Request(verb="portforward", ports=list(call.port)), pod)

    def _issue(self, request: Request, pod: Pod, container: Container | None = None) -> bytes:
        name = container.name if container else ""
        request = replace(request, user=USER, namespace=pod.namespace, pod=pod.name, container=name)
        path = self._tokens.issue(PendingRequest(request, pod, container))
        return api.UrlResponse(url=self._base + path).SerializeToString()

    async def _find_container(self, container_id: str) -> tuple[Pod, Container]:
        def look_up(full_id: str) -> tuple[Pod, Container] | None:
            pairs = ((pod, c) for pod in self._inventory.pods.values() for c in pod.containers)
            return next(((p, c) for p, c in pairs if (c.id, c.state) == (full_id, "running")), None)

        if not container_id:
            raise Refused(400, "missing required container_id")
        if not (found := look_up(container_id)):
            # The container may be new, or its id a prefix. The runtime refuses an unknown id.
            full_id = (await self._inventory.container_status(container_id)).status.id
            await self._inventory.refresh()
            if not (found := look_up(full_id)):
                raise StreamError(f"container {container_id} is not running")
        return found

    async def _find_pod(self, sandbox_id: str) -> Pod:
        if not sandbox_id:
            raise Refused(400, "missing required pod_sandbox_id")
        full_id = (await self._inventory.sandbox_status(sandbox_id)).status.id
        await self._inventory.refresh()
        for pod in self._inventory.pods.values():
            if pod.id == full_id and pod.phase in ("Pending", "Running"):
                return pod
        raise StreamError(f"sandbox {sandbox_id} is not running")


def status_of(error: StreamError) -> int:
    """The gRPC status code for an error."""
    match error:
        case RpcError():
            return error.code
        case Refused():
            return Code.RESOURCE_EXHAUSTED if error.status == 429 else Code.INVALID_ARGUMENT
        case NotFound():
            return Code.NOT_FOUND
        case Unavailable():
            return Code.UNAVAILABLE
    return Code.UNKNOWN


def _parse(kind: type[M], message: bytes) -> M:
    try:
        return kind.FromString(message)
    except DecodeError as error:
        raise Refused(400, str(error)) from None


def _stdio(call: api.ExecRequest | api.AttachRequest) -> Stdio:
    if call.tty and call.stderr:
        raise Refused(400, "tty and stderr cannot both be true")
    if not (call.stdin or call.stdout or call.stderr):
        raise Refused(400, "one of stdin, stdout, or stderr must be set")
    return Stdio(call.stdin, call.stdout, call.stderr, call.tty)
