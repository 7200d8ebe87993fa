"""HTTP/1.1. Every request is read here first, since any of them may be an upgrade."""

from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from typing import Literal

import h11
import trio
from wsproto.utilities import generate_accept_token

from .. import limits
from ..api.exchange import TEXT, Headers, Peer, UpgradeExchange
from ..errors import Refused
from ..protocols import spdy
from ..tasks import STREAM_GONE
from ..transport.link import Link
from ..transport.sockets import SocketLink
from .asgi import Handler
from .hypercorn import serve_http1_request

_LINGER = 2


class _Upgrade(UpgradeExchange):
    def __init__(
        self, link: SocketLink, peer: Peer, request: h11.Request, to: Literal["spdy", "websocket"]
    ) -> None:
        super().__init__(peer, request.method.decode(), request.target, request.headers, to)
        self._link = link

    async def respond(
        self, status: int, body: bytes, content_type: str = TEXT, headers: Headers = ()
    ) -> None:
        self.answered = True
        await _respond_and_close(
            self._link, status, body, [("Content-Type", content_type), *headers]
        )

    async def switch(self, protocol: str) -> Link:
        self.answered = True
        if self.upgrade == "spdy":
            headers, protocol_header = [("Upgrade", spdy.UPGRADE)], spdy.VERSION_HEADER
        else:
            accept = generate_accept_token(
                (self.header("sec-websocket-key") or "").encode("latin-1")
            )
            headers = [("Upgrade", "websocket"), ("Sec-WebSocket-Accept", accept.decode())]
            protocol_header = "Sec-WebSocket-Protocol"
        if protocol:
            headers.append((protocol_header, protocol))
        with trio.move_on_after(limits.RESPONSE_TIMEOUT):
            await self._link.send_all(_head(101, [("Connection", "Upgrade"), *headers]))
            return self._link
        raise trio.BrokenResourceError("the client has stopped reading")


async def serve_http1(
    link: SocketLink, peer: Peer, handler: Handler, on_refusal: Callable[[Refused], None]
) -> None:
    patience = limits.REQUEST_TIMEOUT
    while True:
        try:
            if not (received := await _read_request(link, patience)):
                return
        except Refused as refusal:
            on_refusal(refusal)
            body = str(refusal).encode()
            return await _respond_and_close(link, refusal.status, body, [("Content-Type", TEXT)])
        request, raw = received
        if to := _wanted_upgrade(request):
            exchange = _Upgrade(link, peer, request, to)
            del received, request, raw  # a session may last for hours
            return await handler(exchange)
        if not await serve_http1_request(link, raw, peer, handler):
            return await _linger(link)
        patience = limits.KEEP_ALIVE_TIMEOUT


async def _read_request(link: SocketLink, patience: float) -> tuple[h11.Request, bytes] | None:
    """The next request with all its bytes; None if the client has no more."""
    parser = h11.Connection(h11.SERVER, max_incomplete_event_size=limits.REQUEST_HEAD)
    raw, request = bytearray(), None
    head_size = 0
    with trio.move_on_after(patience) as reading:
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
                raise Refused(
                    413, f"the request body is over the limit of {limits.REQUEST_BODY} bytes"
                )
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
    """No header given here holds a peer's text."""
    lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}", *map(": ".join, headers)]
    return "\r\n".join([*lines, "", ""]).encode()


async def _respond_and_close(link: SocketLink, status: int, body: bytes, headers: Headers) -> None:
    headers = [*headers, ("Content-Length", str(len(body))), ("Connection", "close")]
    with trio.move_on_after(limits.RESPONSE_TIMEOUT):
        await link.send_all(_head(status, headers) + body)
        await _linger(link)


async def _linger(link: SocketLink) -> None:
    """Closing with input unread sends a reset, which may wipe out the answer."""
    link.stop_sending()
    with trio.move_on_after(_LINGER), suppress(*STREAM_GONE):
        while await link.receive_some():
            pass
