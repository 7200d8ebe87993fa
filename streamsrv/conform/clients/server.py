"""An API server with the one pod `demo`. It leaves the answer to each exec request to the check."""

import base64
import json
import secrets
import ssl
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import h11
import trio
from wsproto.utilities import generate_accept_token

from streamsrv.certs.authority import Authority
from streamsrv.certs.contexts import server_context
from streamsrv.common.tasks import STREAM_GONE
from streamsrv.conform.assertions import Skip
from streamsrv.conform.trace import Trace
from streamsrv.conform.traced import TracedSpdy, TracedWebSocket
from streamsrv.protocols import remotecommand, spdy
from streamsrv.protocols.remotecommand import Stdio
from streamsrv.wire.remote.upgrade import Transport
from streamsrv.wire.transport.sockets import SocketLink, take_over
from .served import ServedCommand

_HOST = "127.0.0.1"
_PODS = "/api/v1/namespaces/default/pods"
_POD = {
    "kind": "Pod",
    "apiVersion": "v1",
    "metadata": {"name": "demo", "namespace": "default", "uid": "demo", "resourceVersion": "1"},
    "spec": {"containers": [{"name": "main", "image": "scripted"}]},
    "status": {
        "phase": "Running",
        "conditions": [{"type": kind, "status": "True"} for kind in ("Ready", "ContainersReady")],
        "containerStatuses": [
            {"name": "main", "image": "scripted", "imageID": "", "restartCount": 0}
            | {"ready": True, "state": {"running": {}}}
        ],
    },
}
_RESOURCE = {"name": "pods", "singularName": "pod", "kind": "Pod", "namespaced": True}
_DOCUMENTS = {
    "/version": {"major": "1", "minor": "34", "gitVersion": "v1.34.0"},
    "/api": {"kind": "APIVersions", "versions": ["v1"]},
    "/apis": {"kind": "APIGroupList", "apiVersion": "v1", "groups": []},
    "/api/v1": {
        "kind": "APIResourceList",
        "groupVersion": "v1",
        "resources": [_RESOURCE | {"verbs": ["get", "list"]}],
    },
    _PODS: {"kind": "PodList", "apiVersion": "v1", "metadata": {}, "items": [_POD]},
    f"{_PODS}/demo": _POD,
}
_MAX_WAITING_REQUESTS = 100


def status_body(code: int, reason: str, message: str) -> bytes:
    status = {"kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Failure"}
    return json.dumps(status | {"message": message, "reason": reason, "code": code}).encode()


@dataclass(frozen=True)
class ServerIdentity:
    """A throwaway CA, and a TLS context with a certificate from it."""

    ca: bytes
    context: ssl.SSLContext

    @classmethod
    def create(cls, folder: Path) -> "ServerIdentity":
        folder.mkdir()
        Authority(folder).ensure_server([_HOST])
        context = server_context(folder / "server.crt", folder / "server.key", [])
        context.verify_mode = ssl.CERT_NONE
        context.set_alpn_protocols(["http/1.1"])
        return cls((folder / "ca.crt").read_bytes(), context)


class ExecRequest:
    """A request for an exec. The check answers it once, by `refuse`, `drop` or `accept`."""

    def __init__(
        self, head: h11.Request, link: SocketLink, nursery: trio.Nursery, trace: Trace
    ) -> None:
        self.method = head.method.decode()
        self._headers = [(name.decode(), value.decode("latin-1")) for name, value in head.headers]
        self._link, self._nursery, self._trace = link, nursery, trace
        query = parse_qs(urlsplit(head.target.decode("latin-1")).query, keep_blank_values=True)
        self.argv = query.get("command", [])
        flags = (query.get(name, ["0"])[0] for name in ("stdin", "stdout", "stderr", "tty"))
        stdin, stdout, stderr, tty = (flag.lower() not in ("0", "false") for flag in flags)
        self.stdio = Stdio(stdin, stdout, stderr, tty)
        is_websocket = self.header("upgrade").lower() == "websocket"
        self.transport: Transport = "websocket" if is_websocket else "spdy"

    def header(self, name: str) -> str:
        return ",".join(value for key, value in self._headers if key == name.lower())

    @property
    def offer(self) -> list[str]:
        name = spdy.VERSION_HEADER if self.transport == "spdy" else "sec-websocket-protocol"
        return [protocol.strip() for protocol in self.header(name).split(",")]

    def choose(self, among: Sequence[str] = ()) -> str | None:
        is_spdy = self.transport == "spdy"
        known = remotecommand.SPDY_VERSIONS if is_spdy else remotecommand.WEBSOCKET_VERSIONS
        return remotecommand.negotiate(self.offer, [p for p in among or known if p in known])

    async def refuse(self, status: int, body: bytes) -> None:
        self._trace.note(self._trace.connections, ">", f"HTTP {status}")
        with suppress(*STREAM_GONE):
            await _respond(self._link, status, body)

    def drop(self) -> None:
        self._trace.note(self._trace.connections, ">", "closed the connection")
        self._link.stop_sending()

    async def accept(self, protocol: str | None = None, *, key: str = "") -> ServedCommand:
        """Upgrade, by default to the client's first choice. `key` replaces the client's own."""
        if protocol is None and (protocol := self.choose()) is None:
            raise Skip(f"the client offers no protocol that Kubernetes has: {self.offer}")
        headers = [("Connection", "Upgrade")]
        if self.transport == "spdy":
            headers += [("Upgrade", spdy.UPGRADE), (spdy.VERSION_HEADER, protocol)]
        else:
            token = generate_accept_token((key or self.header("sec-websocket-key")).encode())
            headers += [("Upgrade", "websocket"), ("Sec-WebSocket-Accept", token.decode())]
            headers += [("Sec-WebSocket-Protocol", protocol)] if protocol else []
        self._trace.note(self._trace.connections, ">", f"upgraded to {protocol!r}")
        await self._link.send_all(_head("101 Switching Protocols", headers))
        kind = TracedSpdy if self.transport == "spdy" else TracedWebSocket
        connection = kind(self._link, protocol, self._trace, client=False)

        async def send_output() -> None:
            with connection.lifetime:
                await connection.outbox.run()
                await trio.sleep_forever()  # a write failed, but the check may still read
            self._link.close()

        self._nursery.start_soon(send_output)
        return ServedCommand(connection, self._link, self.stdio)


class ScriptedServer:
    """The server of one `Trial`, whose nursery holds its connections. It listens on loopback."""

    def __init__(self, identity: ServerIdentity, nursery: trio.Nursery, trace: Trace) -> None:
        self.token = secrets.token_hex(16)
        self.has_pod = True
        self.requests_seen = 0  # of any kind
        self.on_exec, self.execs = trio.open_memory_channel[ExecRequest](_MAX_WAITING_REQUESTS)
        self._identity, self._nursery, self._trace = identity, nursery, trace

    async def start(self, trusted_ca: bytes) -> bytes:
        """Listen, and return a kubeconfig."""
        listen = partial(trio.serve_tcp, self._serve, 0, host=_HOST)
        (listener,) = await self._nursery.start(listen)
        cluster = {"server": f"https://{_HOST}:{listener.socket.getsockname()[1]}"}
        cluster["certificate-authority-data"] = base64.b64encode(trusted_ca).decode()
        context = {"cluster": "scripted", "user": "client", "namespace": "default"}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "scripted", "cluster": cluster}],
            "users": [{"name": "client", "user": {"token": self.token}}],
            "contexts": [{"name": "scripted", "context": context}],
            "current-context": "scripted",
        }
        return json.dumps(config).encode()

    async def _serve(self, stream: trio.SocketStream) -> None:
        async with take_over(stream.socket) as link:
            with suppress(OSError, h11.RemoteProtocolError, *STREAM_GONE):
                await link.start_tls(self._identity.context)
                if head := await _receive_request(link):
                    await self._route(head, link)

    async def _route(self, head: h11.Request, link: SocketLink) -> None:
        path = urlsplit(head.target.decode("latin-1")).path.rstrip("/")
        self.requests_seen += 1
        self._trace.connections += 1
        self._trace.note(self._trace.connections, "<", f"{head.method.decode()} {path}")
        if not self.has_pod and path == _PODS:
            await _respond(link, 200, b'{"kind":"PodList","apiVersion":"v1","items":[]}')
        elif not self.has_pod and path.startswith(_PODS):
            await _respond(link, 404, status_body(404, "NotFound", 'pods "demo" not found'))
        elif path == f"{_PODS}/demo/exec":
            with suppress(trio.ClosedResourceError):  # the client has exited
                await self.on_exec.send(ExecRequest(head, link, self._nursery, self._trace))
                await trio.sleep_forever()  # this task owns the link until the check's end
        elif path in _DOCUMENTS:
            await _respond(link, 200, json.dumps(_DOCUMENTS[path]).encode())
        else:
            await _respond(link, 404, status_body(404, "NotFound", f"there is no {path}"))


async def _receive_request(link: SocketLink) -> h11.Request | None:
    parser, head = h11.Connection(h11.SERVER), None
    while not isinstance(event := parser.next_event(), h11.EndOfMessage | h11.ConnectionClosed):
        if event is h11.NEED_DATA:
            parser.receive_data(await link.receive_some())
        elif isinstance(event, h11.Request):
            head = event
    link.unread(parser.trailing_data[0])
    return head


def _head(status: str, headers: Iterable[tuple[str, str]]) -> bytes:
    lines = [f"HTTP/1.1 {status}", *(f"{name}: {value}" for name, value in headers), "", ""]
    return "\r\n".join(lines).encode("latin-1")


async def _respond(link: SocketLink, status: int, body: bytes) -> None:
    kind = "application/json" if body.startswith(b"{") else "text/plain"
    headers = [("Content-Type", kind), ("Content-Length", str(len(body))), ("Connection", "close")]
    await link.send_all(_head(f"{status} {HTTPStatus(status).phrase}", headers) + body)
    link.stop_sending()
