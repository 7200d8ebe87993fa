"""HTTP/1.1: read each request, then either upgrade the connection or pass it to Hypercorn.

Any request on a connection may be an upgrade, and Hypercorn cannot hand a connection over for SPDY.
So every request is read here first.
"""

from collections.abc import Callable
from http import HTTPStatus
from typing import Literal

import h11
import trio
from wsproto.utilities import generate_accept_token

from streamsrv.common import limits
from streamsrv.common.errors import Refused
from streamsrv.protocols import spdy
from streamsrv.server.api.exchange import TEXT, Headers, UpgradeExchange
from streamsrv.wire.transport.link import Link
from streamsrv.wire.transport.sockets import SocketLink
from .asgi import response_deadline
from .connection import HttpConnection, PacedConnection
from .drain import Drain
from .hypercorn import serve_http1_request
from .requests import read_request


class _Http1Upgrade(UpgradeExchange):
    """An HTTP/1.1 request to upgrade to SPDY or WebSocket.

    The handler calls one method, once: `switch` sends the 101 and returns the link, or `respond`
    sends an ordinary response and ends the connection.
    """

    def __init__(
        self, connection: HttpConnection, request: h11.Request, to: Literal["spdy", "websocket"]
    ) -> None:
        method = request.method.decode()
        super().__init__(connection.peer, method, request.target, request.headers, to)
        self._connection = connection

    async def respond(
        self, status: int, body: bytes, content_type: str = TEXT, headers: Headers = ()
    ) -> None:
        self.answered = True
        fields = [("Content-Type", content_type), *headers]
        await respond_and_close(self._connection, status, body, fields)

    async def switch(self, protocol: str) -> Link:
        self.answered = True
        if self.upgrade == "spdy":
            headers, protocol_header = [("Upgrade", spdy.UPGRADE)], spdy.VERSION_HEADER
        else:
            key = (self.header("sec-websocket-key") or "").encode("latin-1")
            accept = generate_accept_token(key)
            headers = [("Upgrade", "websocket"), ("Sec-WebSocket-Accept", accept.decode())]
            protocol_header = "Sec-WebSocket-Protocol"
        if protocol:
            headers.append((protocol_header, protocol))
        link = self._connection.link
        with response_deadline():
            await link.send_all(response_head(101, [("Connection", "Upgrade"), *headers]))
        return link


async def serve_http1(connection: HttpConnection, on_refusal: Callable[[Refused], None]) -> None:
    """Serve the requests of one connection. `on_refusal` is told of any that cannot be read."""
    while True:
        try:
            if not (request := await read_request(connection)):
                return
        except Refused as refusal:
            on_refusal(refusal)
            body, headers = str(refusal).encode(), [("Content-Type", TEXT)]
            await respond_and_close(connection, refusal.status, body, headers)
            return
        if to := _wanted_upgrade(request.head):
            exchange = _Http1Upgrade(connection, request.head, to)
            del request  # do not hold it for a session that may last hours
            await connection.handler(exchange)
            return
        if not await serve_http1_request(connection, request):
            await connection.linger()
            return
        del request
        if not await wait_for_request(connection.link, connection.drain):
            return


async def wait_for_request(link: SocketLink, drain: Drain) -> bool:
    """Wait on a connection that is kept alive. False if the client disconnects or stays idle."""
    with trio.CancelScope() as waiting:
        drain.set_idle(waiting)
        try:
            data = await link.receive_some(64 * limits.KiB)
            link.unread(data)
            return bool(data)
        finally:
            drain.set_busy(waiting)
    return False


def _wanted_upgrade(request: h11.Request) -> Literal["spdy", "websocket"] | None:
    def header(wanted: bytes) -> bytes:
        return b",".join(value for name, value in request.headers if name == wanted).lower()

    if b"upgrade" not in header(b"connection"):
        return None
    if b"websocket" in header(b"upgrade"):
        return "websocket"
    return "spdy" if spdy.UPGRADE.lower().encode() in header(b"upgrade") else None


def response_head(status: int, headers: Headers) -> bytes:
    """Format a response head. Nothing is escaped, so never pass text that came from a client."""
    lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}", *map(": ".join, headers)]
    return "\r\n".join([*lines, "", ""]).encode()


async def respond_and_close(
    connection: PacedConnection, status: int, body: bytes, headers: Headers
) -> None:
    headers = [*headers, ("Content-Length", str(len(body))), ("Connection", "close")]
    with trio.move_on_after(limits.RESPONSE_TIMEOUT):
        await connection.link.send_all(response_head(status, headers) + body)
        await connection.linger()
