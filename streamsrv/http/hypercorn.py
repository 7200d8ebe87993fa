"""Hypercorn's HTTP/1.1 and HTTP/2 protocols, driven over our own link.

This is the only module that imports Hypercorn. It uses internals, so 0.18 is pinned.
"""

import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import h2.errors
import h2.events
import h2.exceptions
import h11
import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.events import Closed, Event, RawData, Updated
from hypercorn.protocol.h2 import BUFFER_HIGH_WATER, H2Protocol, StreamBuffer
from hypercorn.protocol.h11 import H11Protocol
from hypercorn.trio.task_group import TaskGroup
from hypercorn.trio.worker_context import WorkerContext
from priority.priority import MissingStreamError

from .. import limits
from ..api.exchange import Peer
from ..protocols.errors import LimitExceeded
from ..tasks import STREAM_GONE, background
from ..transport.http2 import Http2Stream, Http2Streams
from ..transport.link import Outbox
from ..transport.sockets import SocketLink
from .asgi import AsgiExchange, Handler
from .closing import Drain, linger
from .tunnel import TunnelExchange

logger = logging.getLogger(__name__)

_CONFIG = Config()
_CONFIG.errorlog = logger
_CONFIG.include_server_header = False
_CONFIG.h11_max_incomplete_size = _CONFIG.h2_max_header_list_size = limits.REQUEST_HEAD
_CONFIG.h2_max_concurrent_streams = limits.HTTP2_STREAMS
_CONFIG.keep_alive_max_requests = 2**62  # at the limit, a GOAWAY would end live sessions


def _arguments(
    handler: Handler, peer: Peer, tasks: TaskGroup, send: Callable[[Event], Awaitable[None]]
) -> tuple[Any, ...]:
    """The constructor arguments that Hypercorn's two protocol classes share."""

    async def app(scope: Any, receive: Any, send: Any) -> None:
        await AsgiExchange(peer, scope, send).serve(handler, receive)

    return ASGIWrapper(app), _CONFIG, WorkerContext(None), tasks, {}, True, None, None, send


class _Http1(H11Protocol):
    """Hypercorn's HTTP/1.1 protocol, made anew for each request that gate.py has read."""

    def __init__(self, drain: Drain, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._drain = drain

    async def _send_h11_event(self, event: Any) -> None:
        if isinstance(event, h11.Response) and self._drain.started:
            headers = [*event.headers, (b"connection", b"close")]
            event = h11.Response(status_code=event.status_code, headers=headers)
        if not isinstance(event, h11.InformationalResponse):  # gate.py has sent "100 Continue"
            await super()._send_h11_event(event)


async def serve_http1_request(
    link: SocketLink, request: bytes, peer: Peer, handler: Handler, drain: Drain
) -> bool:
    """Serve one request that is already read. Returns whether the connection can be reused."""
    outbox, reusable = Outbox(link), False

    async def send(event: Event) -> None:
        nonlocal reusable
        match event:
            case RawData(data):
                outbox.write(data)
                await outbox.drain()
            case Updated(idle=True) | Closed():
                reusable = isinstance(event, Updated) and not outbox.size
                nursery.cancel_scope.cancel()

    async def watch_for_disconnect() -> None:
        """Cancel the request at EOF. Pipelined bytes are kept, up to a limit, for the next."""
        pipelined = b""
        try:
            with suppress(*STREAM_GONE):
                while data := await link.receive_some():
                    pipelined += data
                    if len(pipelined) > limits.REQUEST_HEAD:
                        await trio.sleep_forever()
            nursery.cancel_scope.cancel()
        finally:
            link.unread(pipelined)

    with suppress(*STREAM_GONE):
        async with background() as nursery:
            nursery.start_soon(outbox.run)
            nursery.start_soon(watch_for_disconnect)
            async with TaskGroup() as tasks:
                protocol = _Http1(drain, *_arguments(handler, peer, tasks, send))
                await protocol.handle(RawData(request))
    return reusable


class _StreamBuffer(StreamBuffer):
    """The unsent response body of one HTTP/2 stream, with working back-pressure.

    Hypercorn's own buffer wakes the writer whenever little was taken from it, even if much remains.
    A client that keeps its flow-control window closed would fill our memory.
    """

    async def push(self, data: bytes) -> None:
        self.buffer.extend(data)
        await self._is_empty.clear()
        while len(self.buffer) >= BUFFER_HIGH_WATER:
            await self._paused.clear()
            await self._paused.wait()


def _is_ascii(request: h2.events.RequestReceived) -> bool:
    """Whether the method and path are ASCII, which Hypercorn assumes without checking."""
    return all(value.isascii() for name, value in request.headers if name in (b":method", b":path"))


class Http2Server(H2Protocol):
    """The server's end of one HTTP/2 connection.

    Plain requests go to Hypercorn's streams. An extended CONNECT becomes an `Http2Stream`, over
    which a WebSocket runs. Call `run` once: it owns the tasks of all the requests, and returns when
    they and the connection have ended. The caller closes the link.

    During a drain, the connection ends as soon as its last stream does. GOAWAY is never sent
    earlier, because clients built on the h2 library take it for the end of their open streams.
    """

    def __init__(self, link: SocketLink, peer: Peer, handler: Handler, drain: Drain) -> None:
        self._tasks = TaskGroup()
        super().__init__(*_arguments(handler, peer, self._tasks, self._on_event))
        self.connection.decoder.max_header_list_size = limits.REQUEST_HEAD
        self._link = link
        self._peer = peer
        self._handler = handler
        self._outbox = Outbox(link)
        self._tunnels = Http2Streams(self.connection, self._outbox)
        self._drain = drain
        self._reading = trio.CancelScope()
        self._ended = False
        self._dispatching = False  # h2 may know of streams that we have not seen yet
        self._rates = {
            h2.events.PingReceived: limits.Rate("HTTP/2 pings"),
            h2.events.StreamReset: limits.Rate("HTTP/2 resets"),
            h2.events.RemoteSettingsChanged: limits.Rate("HTTP/2 settings frames"),
        }

    async def run(self) -> None:
        async with background() as nursery:
            nursery.start_soon(self._outbox.run)
            nursery.start_soon(self._watch_for_dead_peer)
            async with self._tasks:
                await self.initiate()
                self._tunnels.widen_windows()
                self._reading.relative_deadline = limits.REQUEST_TIMEOUT
                with self._reading:
                    await self._read()
                orderly = self._drain.started and not (self.streams or self._tunnels.streams)
                await self._close(limits.RESPONSE_TIMEOUT if orderly else 1)
        if orderly:
            # A request may have crossed the GOAWAY. Its client retries only if it reads that frame.
            await linger(self._link)

    async def _read(self) -> None:
        try:
            # Small reads, so that the rate limits are checked before much work is done.
            while data := await self._link.receive_some(64 * limits.KiB):
                if self._reading.cancel_called:
                    return  # too late for a new request: the GOAWAY will tell its client to retry
                await self.handle(RawData(data))
                if self._outbox.size > limits.SEND_BACKLOG:
                    await self._outbox.drain()
        except LimitExceeded as error:
            logger.warning("dropped the connection from %s: %s", self._peer.address, error)
            self.connection.close_connection(
                h2.errors.ErrorCodes.ENHANCE_YOUR_CALM, str(error).encode()
            )
        except STREAM_GONE:
            pass
        finally:
            self._ended = True
            self._drain.set_busy(self._reading)

    async def _close(self, timeout: float) -> None:
        self._tunnels.mark_all_reset()
        with suppress(h2.exceptions.ProtocolError):
            if self.connection.state_machine.state.name != "CLOSED":
                self.connection.close_connection()
        self._tunnels.flush()
        await self.handle(Closed())
        with trio.move_on_after(timeout), suppress(*STREAM_GONE):
            await self._outbox.drain()
        self._outbox.abandon()

    async def _watch_for_dead_peer(self) -> None:
        """Poll, because the kernel has no suitable event: see `SocketLink.is_dead`."""
        while not self._link.is_dead():
            await trio.sleep(limits.PING_INTERVAL)
        self._reading.cancel()

    async def _on_event(self, event: Event) -> None:
        if isinstance(event, Closed):
            self._reading.cancel()
        self._update_idle_deadline()

    def _update_idle_deadline(self) -> None:
        if self._ended or self._dispatching:
            return
        if self.streams or self._tunnels.streams:
            self._drain.set_busy(self._reading)
        elif self._drain.started:
            self._reading.cancel()
        else:
            self._drain.set_idle(self._reading)

    async def _flush(self) -> None:
        self._tunnels.flush()

    async def _send_data(self, stream_id: int) -> None:
        with suppress(KeyError, MissingStreamError):  # the stream was reset in the meantime
            await super()._send_data(stream_id)
        with suppress(*STREAM_GONE):
            await self._outbox.drain()
        await trio.lowlevel.checkpoint()

    async def _handle_events(self, events: list[h2.events.Event]) -> None:
        had_streams = bool(self.streams or self._tunnels.streams)
        if has_request := any(isinstance(event, h2.events.RequestReceived) for event in events):
            self._drain.set_busy(self._reading)
        self._dispatching = True
        await self._dispatch(events)
        self._dispatching = False
        if had_streams or has_request:
            self._update_idle_deadline()

    async def _dispatch(self, events: list[h2.events.Event]) -> None:
        for event in events:
            if rate := self._rates.get(type(event)):
                rate.count()
            if self._tunnels.handle(event):
                continue
            match event:
                case h2.events.RequestReceived() if dict(event.headers)[b":method"] == b"CONNECT":
                    stream = self._tunnels.add(event.stream_id)
                    stream.handle(event)
                    self._tasks.spawn(self._serve_tunnel, stream)
                case h2.events.RequestReceived() if not _is_ascii(event):
                    with suppress(h2.exceptions.ProtocolError):
                        self.connection.reset_stream(
                            event.stream_id, h2.errors.ErrorCodes.PROTOCOL_ERROR
                        )
                case h2.events.DataReceived() if event.stream_id not in self.streams:
                    self.connection.acknowledge_received_data(
                        event.flow_controlled_length, event.stream_id
                    )
                case h2.events.PriorityUpdated():
                    pass  # unused, and a client could make the priority tree costly to maintain
                case _:
                    await super()._handle_events([event])
        self._tunnels.flush()

    async def _create_stream(self, request: h2.events.RequestReceived) -> None:
        await super()._create_stream(request)
        self.stream_buffers[request.stream_id] = _StreamBuffer(self.context.event_class)

    async def _close_stream(self, stream_id: int) -> None:
        """Also free the response's buffer, and reset the stream if the response is incomplete."""
        if buffer := self.stream_buffers.pop(stream_id, None):
            self.priority.remove_stream(stream_id)
            with suppress(h2.exceptions.ProtocolError):
                if buffer.complete:
                    self.connection.end_stream(stream_id)
                else:
                    self.connection.reset_stream(stream_id, h2.errors.ErrorCodes.INTERNAL_ERROR)
            self._tunnels.flush()
            await buffer.close()
        await super()._close_stream(stream_id)
        self._update_idle_deadline()

    async def _serve_tunnel(self, stream: Http2Stream) -> None:
        async with stream:
            if dict(stream.headers or ()).get(b":protocol") == b"websocket":
                await self._handler(TunnelExchange(self._peer, stream))
            else:
                with suppress(*STREAM_GONE):
                    stream.send_headers([(b":status", b"405")])
        self._update_idle_deadline()
