"""Upgrading an HTTP request to a two-way link: SPDY, WebSocket, or WebSocket over HTTP/2."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Literal, NamedTuple

import trio

from streamsrv.common.errors import Refused, StreamError, Unsupported
from streamsrv.protocols import spdy
from streamsrv.wire.transport.connection import Connection
from streamsrv.wire.transport.link import Link
from .http import Endpoint, refusal, request

Transport = Literal["spdy", "websocket", "h2"]

_CLOSE_TIMEOUT = 1


class Upgraded(NamedTuple):
    """The link of an accepted upgrade, and the subprotocol that the server chose."""

    link: Link
    protocol: str  # empty if the server named none


@asynccontextmanager
async def upgrade(
    endpoint: Endpoint, path: str, transport: Transport, protocols: Sequence[str]
) -> AsyncIterator[Upgraded]:
    """Offer `protocols`, best first. Raises `Refused` if the server answers with an error."""
    start = {"spdy": _spdy, "websocket": _websocket, "h2": _websocket_over_h2}[transport]
    async with start(endpoint, path, [name for name in protocols if name]) as upgraded:
        if upgraded.protocol and upgraded.protocol not in protocols:
            raise StreamError(f"the server chose {upgraded.protocol!r}, which was not offered")
        yield upgraded


async def close_promptly(connection: Connection) -> None:
    """Send the close frame, and wait only for it to be delivered, not for the server's reply."""
    with trio.move_on_after(_CLOSE_TIMEOUT):
        await connection.close(timeout=0)


@asynccontextmanager
async def _spdy(endpoint: Endpoint, path: str, protocols: list[str]) -> AsyncIterator[Upgraded]:
    headers = [("Connection", "Upgrade"), ("Upgrade", spdy.UPGRADE)]
    headers += [(spdy.VERSION_HEADER, name) for name in protocols]
    async with request(endpoint, "POST", path, headers, expect=[101]) as response:
        yield Upgraded(response.link, response.header(spdy.VERSION_HEADER))


def _websocket_headers(protocols: list[str]) -> list[tuple[str, str]]:
    offer = [("sec-websocket-protocol", ", ".join(protocols))] if protocols else []
    return [("sec-websocket-version", "13"), *offer]


@asynccontextmanager
async def _websocket(
    endpoint: Endpoint, path: str, protocols: list[str]
) -> AsyncIterator[Upgraded]:
    from wsproto.utilities import (  # SPDY starts sooner without
        generate_accept_token,
        generate_nonce,
    )

    key = generate_nonce()
    headers = [("Connection", "Upgrade"), ("Upgrade", "websocket")]
    headers += [("Sec-WebSocket-Key", key.decode()), *_websocket_headers(protocols)]
    async with request(endpoint, "GET", path, headers, expect=[101]) as response:
        if response.header("sec-websocket-accept") != generate_accept_token(key).decode():
            raise StreamError("the server's Sec-WebSocket-Accept does not match our key")
        yield Upgraded(response.link, response.header("sec-websocket-protocol"))


@asynccontextmanager
async def _websocket_over_h2(
    endpoint: Endpoint, path: str, protocols: list[str]
) -> AsyncIterator[Upgraded]:
    """Open a WebSocket with the extended CONNECT method of RFC 8441."""
    # h2 is slow to import, and seldom needed.
    from streamsrv.wire.transport.http2 import Http2Connection

    headers = [(":method", "CONNECT"), (":protocol", "websocket"), (":scheme", "https")]
    headers += [(":authority", endpoint.authority), (":path", endpoint.target(path))]
    headers += [*endpoint.headers, *_websocket_headers(protocols)]
    unsupported = Unsupported(f"{endpoint.authority} does not offer WebSocket over HTTP/2")
    async with await endpoint.connect("h2") as link:
        if link.alpn != "h2":
            raise unsupported
        async with Http2Connection(link, client=True).running() as connection:
            with endpoint.waiting():
                await connection.settings_received.wait()
                if not connection.h2.remote_settings.enable_connect_protocol:
                    raise unsupported
                fields = [(name.lower().encode(), value.encode()) for name, value in headers]
                _check_head_size(fields, connection.h2.remote_settings.max_header_list_size)
                stream = connection.request(fields)
                answer = dict(await stream.receive_headers())
                if answer[b":status"] != b"200":
                    raise refusal(int(answer[b":status"]), await stream.receive_some())
            yield Upgraded(stream, answer.get(b"sec-websocket-protocol", b"").decode("latin-1"))


def _check_head_size(fields: list[tuple[bytes, bytes]], limit: int | None) -> None:
    """Refuse here, since a server may answer a head over its limit by ending the connection."""
    size = sum(len(name) + len(value) + 32 for name, value in fields)  # RFC 9113 section 6.5.2
    if limit is not None and size > limit:
        raise Refused(
            431,
            f"the request is over the server's limit of {limit} bytes for HTTP/2; "
            "use the transport websocket or spdy for a command this long",
        )
