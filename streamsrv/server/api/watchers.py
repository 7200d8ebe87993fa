"""The client's end of a watch: a response with an event on each line, or a WebSocket."""

import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial

import trio

from streamsrv.common import limits
from streamsrv.common.errors import Refused
from streamsrv.protocols.channels import Framing
from streamsrv.protocols.websocket import TOKEN_PREFIX
from streamsrv.wire.transport.channel import Channel
from streamsrv.wire.transport.link import Buffer
from streamsrv.wire.transport.websocket import LogConnection
from .exchange import JSON, Exchange, PlainExchange
from .negotiation import as_upgrade, negotiate_websocket

# Sends an event's type and its object. Raises `trio.BrokenResourceError` if the client has gone.
SendEvent = Callable[[str, object], Awaitable[None]]


class _WatchConnection(LogConnection):
    """The server's end of a watch over WebSocket, where each event is one text message."""

    def write_data(self, channel: Channel, data: Buffer) -> None:
        self._write(*self._codec.message_parts(b"", data, text=True))


def open_watcher(exchange: Exchange) -> AbstractAsyncContextManager[SendEvent]:
    """Accept the watch. Leaving the block ends it in an orderly way."""
    return _in_body(exchange) if isinstance(exchange, PlainExchange) else _in_websocket(exchange)


@asynccontextmanager
async def _in_body(exchange: PlainExchange) -> AsyncIterator[SendEvent]:
    await exchange.start_body(JSON)
    yield partial(_send_event, exchange.send)
    with trio.move_on_after(limits.RESPONSE_TIMEOUT):
        await exchange.end_body()


@asynccontextmanager
async def _in_websocket(exchange: Exchange) -> AsyncIterator[SendEvent]:
    if exchange.upgrade == "spdy":
        raise Refused(400, "a watch is served over plain HTTP or WebSocket, not SPDY")
    # A subprotocol means nothing to a watch, but a browser that sends its token as one must offer
    # a second, and fails unless that is accepted. It goes into a header, so it must be plain.
    offers = exchange.header_list("sec-websocket-protocol")
    plain = [name for name in offers if name.isascii() and name.isprintable()]
    usable = [name for name in plain if not name.startswith(TOKEN_PREFIX)]
    name = negotiate_websocket(exchange, ["", *usable[:1]])
    connection = _WatchConnection(await as_upgrade(exchange).switch(name), Framing(), client=False)
    channel = connection.open_channel(0)

    async def send(message: bytes) -> None:
        await trio.lowlevel.checkpoint()
        await channel.send_frame(message)  # `send_all` would split a large event

    async with connection.running():
        with trio.CancelScope() as watching:
            connection.on_end = watching.cancel
            yield partial(_send_event, send)
        with trio.move_on_after(limits.RESPONSE_TIMEOUT):
            await connection.close()


async def _send_event(send: Callable[[bytes], Awaitable[None]], kind: str, shown: object) -> None:
    with trio.move_on_after(limits.RESPONSE_TIMEOUT) as sending:
        await send(json.dumps({"type": kind, "object": shown}).encode() + b"\n")
    if sending.cancelled_caught:
        raise trio.BrokenResourceError("the watcher has stopped reading")
