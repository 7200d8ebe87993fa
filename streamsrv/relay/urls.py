"""Our answers to CRI's Exec, Attach and PortForward: one-time URLs that lead back to us."""

from collections.abc import Awaitable, Callable

from google.protobuf.message import DecodeError

from ..api.exchange import Exchange
from ..api.streaming import Streaming, check_command
from ..api.tokens import Tokens
from ..errors import NotFound, Refused, StreamError, Unavailable
from ..observe.audit import Entry
from ..pods import Container, Pod
from ..protocols.grpc import Code
from ..protocols.remotecommand import Stdio
from ..runtime.cri import api_pb2 as api
from ..runtime.cri.inventory import Inventory
from ..runtime.cri.rpc import M, RpcError

USER = "cri-socket"  # CRI carries no identity


class StreamingUrls:
    def __init__(
        self, base: str, tokens: Tokens, inventory: Inventory, streaming: Streaming
    ) -> None:
        self.methods: dict[str, Callable[[bytes], Awaitable[bytes]]] = {
            "Exec": self._exec,
            "Attach": self._attach,
            "PortForward": self._port_forward,
        }
        self._base = base
        self._tokens = tokens
        self._inventory = inventory
        self._streaming = streaming

    async def _exec(self, message: bytes) -> bytes:
        request = _parse(api.ExecRequest, message)
        stdio, command = _stdio(request), list(request.cmd)
        check_command(command)
        pod, container = await self._find_container(request.container_id)
        return self._mint(
            pod,
            Entry("", verb="exec", container=container.name, command=command),
            lambda exchange: self._streaming.exec(exchange, pod, container, command, stdio),
        )

    async def _attach(self, message: bytes) -> bytes:
        request = _parse(api.AttachRequest, message)
        stdio = _stdio(request)
        pod, container = await self._find_container(request.container_id)
        return self._mint(
            pod,
            Entry("", verb="attach", container=container.name),
            lambda exchange: self._streaming.attach(exchange, pod, container, stdio),
        )

    async def _port_forward(self, message: bytes) -> bytes:
        request = _parse(api.PortForwardRequest, message)
        if not all(0 < port <= 0xFFFF for port in request.port):
            raise Refused(400, "a port must be from 1 to 65535")
        pod, ports = await self._find_pod(request.pod_sandbox_id), list(request.port)
        return self._mint(
            pod,
            Entry("", verb="portforward"),
            lambda exchange: self._streaming.port_forward(exchange, pod, ports),
        )

    def _mint(self, pod: Pod, entry: Entry, serve: Callable[[Exchange], Awaitable[None]]) -> bytes:
        entry.user, entry.namespace, entry.pod = USER, pod.namespace, pod.name
        return api.UrlResponse(url=self._base + self._tokens.mint(entry, serve)).SerializeToString()

    async def _find_container(self, container_id: str) -> tuple[Pod, Container]:
        def look_up(full_id: str) -> tuple[Pod, Container] | None:
            pairs = ((pod, c) for pod in self._inventory.pods.values() for c in pod.containers)
            return next(((p, c) for p, c in pairs if (c.id, c.state) == (full_id, "running")), None)

        if not container_id:
            raise Refused(400, "missing required container_id")
        if not (found := look_up(container_id)):
            # It may be new, or the id shortened; if it is unknown, the runtime will say so.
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


def _stdio(request: api.ExecRequest | api.AttachRequest) -> Stdio:
    if request.tty and request.stderr:
        raise Refused(400, "tty and stderr cannot both be true")
    if not (request.stdin or request.stdout or request.stderr):
        raise Refused(400, "one of stdin, stdout, or stderr must be set")
    return Stdio(request.stdin, request.stdout, request.stderr, request.tty)
