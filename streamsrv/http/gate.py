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

from .. import limits
from ..api.exchange import TEXT, Headers, Peer, UpgradeExchange
from ..errors import Refused
from ..protocols import spdy
from ..transport.link import Link
from ..transport.sockets import SocketLink
from .asgi import Handler, body_too_large, response_deadline
from .closing import Drain, linger
from .hypercorn import serve_http1_request


class _Http1Upgrade(UpgradeExchange):
    """An HTTP/1.1 request to upgrade to SPDY or WebSocket.

    The handler calls one method, once: `switch` sends the 101 and returns the link, or `respond`
    sends an ordinary response and ends the connection.
    """

    def __init__(
        self, link: SocketLink, peer: Peer, request: h11.Request, to: Literal["spdy", "websocket"]
    ) -> None:
        super().__init__(peer, request.method.decode(), request.target, request.headers, to)
        self._link = link

    async def respond(
        self, status: int, body: bytes, content_type: str = TEXT, headers: Headers = ()
    ) -> None:
        self.answered = True
        fields = [("Content-Type", content_type), *headers]
        await _respond_and_close(self._link, status, body, fields)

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
        with response_deadline():
            await self._link.send_all(_head(101, [("Connection", "Upgrade"), *headers]))
        return self._link


async def serve_http1(
    link: SocketLink,
    peer: Peer,
    handler: Handler,
    drain: Drain,
    on_refusal: Callable[[Refused], None],
) -> None:
    """Serve the requests of one connection. `on_refusal` is told of any that cannot be read."""
    while True:
        try:
            if not (received := await _read_request(link)):
                return
        except Refused as refusal:
            on_refusal(refusal)
            body = str(refusal).encode()
            return await _respond_and_close(link, refusal.status, body, [("Content-Type", TEXT)])
        request, raw = received
        if to := _wanted_upgrade(request):
            exchange = _Http1Upgrade(link, peer, request, to)
            del received, request, raw  # do not hold them for a session that may last hours
            return await handler(exchange)
        if not await serve_http1_request(link, raw, peer, handler, drain):
            return await linger(link)
        if not await _wait_for_request(link, drain):
            return


async def _wait_for_request(link: SocketLink, drain: Drain) -> bool:
    """Wait on a connection that is kept alive. False if the client disconnects or stays idle."""
    with trio.CancelScope() as waiting:
        drain.set_idle(waiting)
        try:
            link.unread(data := await link.receive_some(64 * limits.KiB))
            return bool(data)
        finally:
            drain.set_busy(waiting)
    return False


async def _read_request(link: SocketLink) -> tuple[h11.Request, bytes] | None:
    """The next request, parsed and raw. None if the client disconnects or stays idle."""
    parser = h11.Connection(h11.SERVER, max_incomplete_event_size=limits.REQUEST_HEAD)
    raw, request = bytearray(), None
    head_size = 0
    with trio.move_on_after(limits.REQUEST_TIMEOUT) as reading:
        while not isinstance(event := _next_event(parser), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                if not (data := await link.receive_some(64 * limits.KiB)):
                    return None
                if not raw:
                    reading.relative_deadline = limits.REQUEST_TIMEOUT
                raw += data
                parser.receive_data(data)
            elif isinstance(event, h11.Request):
                request, head_size = event, len(raw) - len(parser.trailing_data[0])
                _check_head(event, head_size)
                if parser.they_are_waiting_for_100_continue:
                    await link.send_all(_head(100, []))
            elif len(raw) - len(parser.trailing_data[0]) - head_size > limits.REQUEST_BODY:
                raise body_too_large()
        assert request
        link.unread(following := parser.trailing_data[0])
        return request, bytes(raw[: len(raw) - len(following)])
    if raw:
        raise Refused(408, f"the request did not arrive within {limits.REQUEST_TIMEOUT} s")
    return None


def _next_event(parser: h11.Connection) -> object:
    try:
        return parser.next_event()
    except h11.RemoteProtocolError as error:
        if error.error_status_hint == 431:
            raise _head_too_large() from None
        # h11's message quotes the line, which may hold a token.
        raise Refused(error.error_status_hint, "malformed HTTP request") from None


def _check_head(request: h11.Request, size: int) -> None:
    if size > limits.REQUEST_HEAD:
        raise _head_too_large()
    upgrades = [value.lower() for name, value in request.headers if name == b"upgrade"]
    if request.method == b"PRI" or b"h2c" in upgrades:
        raise Refused(400, "HTTP/2 is offered through TLS ALPN only")


def _head_too_large() -> Refused:
    return Refused(431, f"the request head is over the limit of {limits.REQUEST_HEAD} bytes")


def _wanted_upgrade(request: h11.Request) -> Literal["spdy", "websocket"] | None:
    def header(wanted: bytes) -> bytes:
        return b",".join(value for name, value in request.headers if name == wanted).lower()

    if b"upgrade" not in header(b"connection"):
        return None
    if b"websocket" in header(b"upgrade"):
        return "websocket"
    return "spdy" if spdy.UPGRADE.lower().encode() in header(b"upgrade") else None


def _head(status: int, headers: Headers) -> bytes:
    """Format a response head. Nothing is escaped, so never pass text that came from a client."""
    lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}", *map(": ".join, headers)]
    return "\r\n".join([*lines, "", ""]).encode()


async def _respond_and_close(link: SocketLink, status: int, body: bytes, headers: Headers) -> None:
    headers = [*headers, ("Content-Length", str(len(body))), ("Connection", "close")]
    with trio.move_on_after(limits.RESPONSE_TIMEOUT):
        await link.send_all(_head(status, headers) + body)
        await linger(link)
