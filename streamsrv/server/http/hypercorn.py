"""Hypercorn's HTTP/1.1 and HTTP/2 protocols, driven over our own link.

This is the only module that imports Hypercorn. It uses internals, so 0.18 is pinned.

Upgrades do not go through it: its WebSocket path copies data several times.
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
from hypercorn.protocol.events import Body, EndBody
from hypercorn.protocol.events import Event as StreamEvent
from hypercorn.protocol.h2 import H2Protocol
from hypercorn.protocol.h11 import STREAM_ID, H11Protocol
from hypercorn.trio.task_group import TaskGroup
from hypercorn.trio.worker_context import WorkerContext

from streamsrv.common import limits
from streamsrv.common.tasks import STREAM_GONE, background
from streamsrv.protocols.errors import LimitExceeded
from streamsrv.wire.transport.http2 import Http2Stream, Http2Streams
from streamsrv.wire.transport.link import Outbox
from . import heads
from .asgi import AsgiExchange
from .connection import HttpConnection
from .frames import PacedH2
from .requests import ParsedRequest
from .tunnel import TunnelExchange

logger = logging.getLogger(__name__)

_CONFIG = Config()
_CONFIG.errorlog = logger
_CONFIG.include_server_header = False
_CONFIG.keep_alive_max_requests = 2**62  # at the limit, a GOAWAY would end live sessions

_MAX_PIPELINED = 64 * limits.KiB


def _arguments(
    connection: HttpConnection, tasks: TaskGroup, send: Callable[[Event], Awaitable[None]]
) -> tuple[Any, ...]:
    """The constructor arguments that Hypercorn's two protocol classes share."""

    async def app(scope: Any, receive: Any, send: Any) -> None:
        await AsgiExchange(connection.peer, scope, send).serve(connection.handler, receive)

    return ASGIWrapper(app), _CONFIG, WorkerContext(None), tasks, {}, True, None, None, send


class _Http1(H11Protocol):
    """Hypercorn's HTTP/1.1 protocol, made anew for each request that gate.py has read."""

    def __init__(
        self, connection: HttpConnection, tasks: TaskGroup, send: Callable[[Event], Awaitable[None]]
    ) -> None:
        super().__init__(*_arguments(connection, tasks, send))
        self._drain = connection.drain
        self._was_cut = False

    async def start(self, request: ParsedRequest) -> None:
        self.connection = request.parser
        await self._create_stream(request.head)
        stream = self.stream
        assert stream
        if request.body:
            await stream.handle(Body(STREAM_ID, request.body))
        await stream.handle(EndBody(STREAM_ID))

    async def _send_h11_event(self, event: Any) -> None:
        # If a request is cancelled while its head is sent, Hypercorn follows that head with a 500.
        if isinstance(event, h11.Response) and self.connection.our_state is not h11.SEND_RESPONSE:
            self._was_cut = True
        if self._was_cut:
            return
        if isinstance(event, h11.Response) and self._drain.started:
            headers = [*event.headers, (b"connection", b"close")]
            event = h11.Response(status_code=event.status_code, headers=headers)
        await super()._send_h11_event(event)


async def serve_http1_request(connection: HttpConnection, request: ParsedRequest) -> bool:
    """Serve one request that is already read. Returns whether the connection can be reused."""
    outbox, reusable = Outbox(connection.link), False

    async def send(event: Event) -> None:
        nonlocal reusable
        match event:
            case RawData(data):
                outbox.write(data)
                try:
                    await outbox.drain()
                except STREAM_GONE:
                    nursery.cancel_scope.cancel()
                    await trio.lowlevel.checkpoint()
            case Updated(idle=True) | Closed():
                reusable = isinstance(event, Updated) and not outbox.size
                nursery.cancel_scope.cancel()

    async def watch_for_disconnect() -> None:
        """Cancel the request at EOF. Pipelined bytes are kept, up to a limit, for the next."""
        pipelined = bytearray()
        try:
            with suppress(*STREAM_GONE):
                while data := await connection.receive():
                    pipelined += data
                    if len(pipelined) > _MAX_PIPELINED:
                        await trio.sleep_forever()
            nursery.cancel_scope.cancel()
        finally:
            connection.link.unread(bytes(pipelined))

    with suppress(*STREAM_GONE):
        async with background() as nursery:
            nursery.start_soon(outbox.run)
            nursery.start_soon(watch_for_disconnect)
            async with TaskGroup() as tasks:
                await _Http1(connection, tasks, send).start(request)
    return reusable


def _is_acceptable(request: h2.events.RequestReceived) -> bool:
    """Hypercorn assumes, without checking, that the method and the path are ASCII."""
    fields = dict(request.headers)
    method, target = fields[b":method"], fields.get(b":path", b"")
    return (method == b"CONNECT" or (method + target).isascii()) and not heads.has_long_path(target)


class Http2Server(H2Protocol):
    """The server's end of one HTTP/2 connection.

    Plain requests go to Hypercorn's streams. An extended CONNECT becomes an `Http2Stream`, over
    which a WebSocket runs. Call `run` once: it owns the tasks of all the requests, and returns when
    they and the connection have ended. The caller closes the link.

    The body of a response is also sent through an `Http2Stream`, since Hypercorn's own buffers grow
    without bound while a client keeps its flow-control window closed.

    During a drain, the connection ends as soon as its last stream does. GOAWAY is never sent
    earlier, because clients built on the h2 library take it for the end of their open streams.
    """

    connection: PacedH2

    def __init__(self, client: HttpConnection) -> None:
        self._tasks = TaskGroup()
        super().__init__(*_arguments(client, self._tasks, self._on_event))
        self.connection = PacedH2(client.pace)
        self._client = client
        self._outbox = Outbox(client.link)
        self._tunnels = Http2Streams(self.connection, self._outbox)
        self._responses = Http2Streams(self.connection, self._outbox)
        self._reading = trio.CancelScope()
        self._ended = False
        self._client_is_leaving = False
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
                self.connection.initiate_connection()
                self._tunnels.widen_windows()
                self._reading.relative_deadline = limits.REQUEST_TIMEOUT
                with self._reading:
                    await self._read()
                orderly = self._is_ending and self._is_idle
                await self._close(limits.RESPONSE_TIMEOUT if orderly else 1)
        if orderly:
            # A request may have crossed the GOAWAY. Its client retries only if it reads that frame.
            await self._client.linger()

    @property
    def _is_idle(self) -> bool:
        return not (self.streams or self._tunnels.streams)

    @property
    def _is_ending(self) -> bool:
        return self._client.drain.started or self._client_is_leaving

    async def _read(self) -> None:
        try:
            while data := await self._client.receive():
                for frame in self.connection.frames(data):
                    await self.connection.prepare(frame)
                    if self._reading.cancel_called:
                        return  # too late for a request: the GOAWAY will tell its client to retry
                    for event in self.connection.receive(frame):
                        await self._dispatch(event)
                self._tunnels.flush()
                # With no stream, all that is queued answers frames of a client that does not read.
                if self._outbox.size > (0 if self._is_idle else limits.SEND_BACKLOG):
                    await self._outbox.drain()
        except LimitExceeded as error:
            logger.warning("dropped the connection from %s: %s", self._client.peer.address, error)
            self.connection.close_connection(
                h2.errors.ErrorCodes.ENHANCE_YOUR_CALM, str(error).encode()
            )
        except h2.exceptions.ProtocolError as error:
            self.connection.close_connection(error.error_code)
        except STREAM_GONE:
            pass
        finally:
            self._ended = True
            self._client.drain.set_busy(self._reading)

    async def _close(self, timeout: float) -> None:
        self._tunnels.mark_all_reset()
        if self.connection.state_machine.state.name != "CLOSED":
            self.connection.close_connection()
        self._tunnels.flush()
        await self.handle(Closed())
        with trio.move_on_after(timeout), suppress(*STREAM_GONE):
            await self._outbox.drain()
        self._outbox.abandon()

    async def _watch_for_dead_peer(self) -> None:
        """Poll, because the kernel has no suitable event: see `SocketLink.is_dead`."""
        while not self._client.link.is_dead():
            await trio.sleep(limits.PING_INTERVAL)
        self._reading.cancel()

    async def _on_event(self, event: Event) -> None:
        self._update_idle_deadline()

    def _update_idle_deadline(self) -> None:
        if self._ended:
            return
        if not self._is_idle:
            self._client.drain.set_busy(self._reading)
        elif self._is_ending:
            self._reading.cancel()
        else:
            self._client.drain.set_idle(self._reading)

    async def _flush(self) -> None:
        self._tunnels.flush()

    async def _dispatch(self, event: h2.events.Event) -> None:
        if rate := self._rates.get(type(event)):
            rate.count()
        if self._tunnels.handle(event):
            return
        match event:
            case h2.events.RequestReceived():
                await self._begin(event)
            case h2.events.DataReceived() if event.stream_id not in self.streams:
                self.connection.acknowledge_received_data(
                    event.flow_controlled_length, event.stream_id
                )
            case h2.events.DataReceived() | h2.events.StreamEnded():
                await self._handle_events([event])
            case h2.events.StreamReset():
                await self._close_stream(event.stream_id)
            case h2.events.WindowUpdated() | h2.events.RemoteSettingsChanged():
                self._responses.handle(event)
            case h2.events.ConnectionTerminated() if event.error_code:
                self._reading.cancel()
            case h2.events.ConnectionTerminated():
                self._client_is_leaving = True
                self._update_idle_deadline()

    async def _begin(self, request: h2.events.RequestReceived) -> None:
        if not _is_acceptable(request):
            self.connection.reset_stream(request.stream_id, h2.errors.ErrorCodes.PROTOCOL_ERROR)
        elif dict(request.headers)[b":method"].upper() == b"CONNECT":
            stream = self._tunnels.add(request.stream_id)
            stream.handle(request)
            self._tasks.spawn(self._serve_tunnel, stream)
        else:
            self._responses.add(request.stream_id)
            await self._create_stream(request)
            del self.stream_buffers[request.stream_id]
            self.priority.remove_stream(request.stream_id)
        self._update_idle_deadline()

    async def stream_send(self, event: StreamEvent) -> None:
        if not isinstance(event, Body | EndBody):
            await super().stream_send(event)
        elif response := self._responses.streams.get(event.stream_id):
            with suppress(*STREAM_GONE):  # the request's handler is about to be cancelled
                if isinstance(event, Body):
                    await response.send_all(event.data)
                else:
                    await response.send_eof()
                    self._responses.streams.pop(event.stream_id, None)

    async def _close_stream(self, stream_id: int) -> None:
        """Also reset the stream if its response is incomplete."""
        if response := self._responses.streams.get(stream_id):
            response.reset(h2.errors.ErrorCodes.INTERNAL_ERROR)
        await super()._close_stream(stream_id)
        self._update_idle_deadline()

    async def _serve_tunnel(self, stream: Http2Stream) -> None:
        async with stream:
            if dict(stream.headers or ()).get(b":protocol") == b"websocket":
                await self._client.handler(TunnelExchange(self._client.peer, stream))
            else:
                with suppress(*STREAM_GONE):
                    stream.send_headers([(b":status", b"405")])
        self._update_idle_deadline()
