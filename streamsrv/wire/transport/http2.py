"""HTTP/2 streams as links, with flow control: for WebSocket tunnels and for gRPC."""

from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, Self

import h2.config
import h2.connection
import h2.errors
import h2.events
import h2.exceptions
import h2.settings
import hpack
import trio
from hyperframe.frame import Frame, GoAwayFrame

from streamsrv.common import limits
from streamsrv.common.tasks import STREAM_GONE, Notifier, background
from .budget import MIN_READ, Account
from .link import Buffer, Link, Outbox

Header = tuple[bytes, bytes]
_MAX_WINDOW = 2**31 - 1
_MIN_WINDOW = 32 * limits.KiB
_GROWN_WINDOWS = 2 * limits.MiB, 8 * limits.MiB
_MAX_HEADERS = 1 * limits.MiB  # a gRPC error's message is a header, and may quote a whole command


class _PlainEncoder(hpack.Encoder):
    """HPACK without Huffman coding, which takes the hpack library seconds for a long command."""

    def encode(self, headers: Any, huffman: bool = False) -> bytes:
        return super().encode(headers, huffman)


class GracefulH2(h2.connection.H2Connection):
    """h2's state machine, except that open streams go on after the peer's GOAWAY.

    RFC 9113 section 6.8 allows that, and gRPC servers rely on it when they stop. The GOAWAY is
    still reported as `ConnectionTerminated`. One with an error code does end the connection.
    """

    def __init__(self, *, client: bool, settings: dict[h2.settings.SettingCodes, int]) -> None:
        super().__init__(h2.config.H2Configuration(client_side=client, header_encoding=None))
        self.local_settings = h2.settings.Settings(client=client, initial_values=settings)
        self.encoder = _PlainEncoder()

    def _receive_goaway_frame(
        self, frame: GoAwayFrame
    ) -> tuple[list[Frame], list[h2.events.Event]]:
        if frame.error_code:
            return super()._receive_goaway_frame(frame)
        event = h2.events.ConnectionTerminated()
        event.error_code, event.last_stream_id = h2.errors.ErrorCodes.NO_ERROR, frame.last_stream_id
        return [], [event]


class Http2Stream(Link):
    """One HTTP/2 stream as a link.

    Whoever opened or accepted it must end it with `aclose` or `reset`, which removes it from its
    connection. Flow-control credit returns to the peer when data is taken, not when it arrives, so
    the stream's window bounds its buffer. That buffer is charged to the connection's budget, and
    the window narrows as the budget fills. It grows while the consumer keeps up, so as to fill a
    long link. Once the peer has reset the stream or the connection has ended, sending raises
    `BrokenResourceError`.
    """

    def __init__(self, streams: "Http2Streams", stream_id: int) -> None:
        self.headers: list[Header] | None = None
        self.trailers: list[Header] = []
        self.received_eof = False
        self.reset_code: int | None = None  # set once the stream or its connection is gone
        self._streams = streams
        self._h2 = streams.h2
        self._id = stream_id
        self.budget = streams.outbox.account.budget
        self._unsent: Buffer = b""
        self._inbox = bytearray()
        self._account = Account(self.budget)
        self._grown_window = 0  # it is charged in full, as credit cannot be taken back
        self._taken_since_growth = 0
        self._changed = Notifier()

    def send_headers(self, headers: Iterable[Header], *, end: bool = False) -> None:
        with self._sending():
            self._h2.send_headers(self._id, list(headers), end_stream=end)

    async def receive_headers(self) -> list[Header]:
        while self.headers is None:
            await self._wait()
        return self.headers

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        """If this is cancelled halfway, the rest goes before the next send or `send_eof`."""
        await trio.lowlevel.checkpoint()
        await self._send_unsent()
        self._unsent = memoryview(data)
        await self._send_unsent()

    async def _send_unsent(self) -> None:
        while self._unsent:
            with self._sending():
                while self._unsent and (window := self._window()) > 0:
                    size = min(window, self._h2.max_outbound_frame_size)
                    self._h2.send_data(self._id, bytes(self._unsent[:size]))
                    self._unsent = self._unsent[size:] or b""
            if self._unsent:
                await self._wait()
            await self._streams.outbox.drain()

    def send_room(self, most: int) -> int:
        if (window := self._window()) <= 0:
            return 0
        # Any open window counts as room for a small frame, as a peer need never open it further.
        return min(self._streams.outbox.room(most), max(window, MIN_READ))

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.checkpoint()
        while self._window() <= 0:
            await self._wait()

    async def send_eof(self) -> None:
        await self._send_unsent()
        with self._sending():
            self._h2.end_stream(self._id)
        await trio.lowlevel.checkpoint()

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        await trio.lowlevel.checkpoint()
        while not self._inbox and not self.received_eof:
            await self._wait()
        size = max_bytes or len(self._inbox)
        if self.read_size:
            size = min(size, self.read_size())
        data = bytes(self._inbox[:size])
        del self._inbox[:size]
        self._taken_since_growth += len(data)
        if not self._inbox:
            self._grow_window()
        self._charge()
        self._renew_window()
        return data

    def reset(self, code: int = h2.errors.ErrorCodes.CANCEL) -> None:
        """Drop unread data and remove the stream. Sends RST_STREAM if it is still open."""
        self._inbox.clear()
        self._account.close()
        with suppress(trio.BrokenResourceError), self._sending():
            self._h2.reset_stream(self._id, code)
        self._streams.streams.pop(self._id, None)
        self.mark_reset(code)

    async def aclose(self) -> None:
        with suppress(trio.BrokenResourceError), self._sending():
            self._h2.end_stream(self._id)
        self.reset(h2.errors.ErrorCodes.NO_ERROR)
        await trio.lowlevel.checkpoint()

    def mark_reset(self, code: int) -> None:
        """Record that the stream is gone and wake its tasks, without telling the peer."""
        if self.reset_code is None:
            self.reset_code = code
            self._changed.notify()

    def handle(self, event: h2.events.Event) -> None:
        match event:
            case h2.events.RequestReceived() | h2.events.ResponseReceived():
                self.headers = [(name, value) for name, value in event.headers]
            case h2.events.TrailersReceived():
                self.trailers = [(name, value) for name, value in event.headers]
            case h2.events.DataReceived():
                self._inbox += event.data
                self._charge()
                if event.flow_controlled_length > len(event.data):  # nobody will take the padding
                    self._renew_window()
            case h2.events.StreamEnded():
                self.received_eof = True
            case h2.events.StreamReset():
                self.mark_reset(event.error_code)
        self._changed.notify()

    def _window(self) -> int:
        """What the peer will take now. A closed stream seems open, so that a send finds out."""
        try:
            return self._h2.local_flow_control_window(self._id) if self.reset_code is None else 1
        except h2.exceptions.ProtocolError:
            return 1

    def _charge(self) -> None:
        self._account.set(max(len(self._inbox), 0 if self.received_eof else self._grown_window))

    def _grow_window(self) -> None:
        """A large window only adds speed, so it must leave most of the budget free."""
        if self._taken_since_growth >= max(self._grown_window, limits.HTTP2_WINDOW):
            self._taken_since_growth, budget = 0, self.budget
            size = next((size for size in _GROWN_WINDOWS if size > self._grown_window), 0)
            if size and (not budget or budget.fits(size + budget.limit * 3 // 4)):
                self._grown_window = size

    def _renew_window(self) -> None:
        if self.received_eof:
            return
        wanted = self._grown_window or max(
            self._account.read_size(limits.HTTP2_WINDOW), _MIN_WINDOW
        )
        with suppress(trio.BrokenResourceError), self._sending():
            granted = self._h2.remote_flow_control_window(self._id) + len(self._inbox)
            if granted <= wanted * 3 // 4:
                self._h2.increment_flow_control_window(wanted - granted, self._id)

    async def _wait(self) -> None:
        if self.reset_code is not None:
            raise trio.BrokenResourceError("the HTTP/2 stream was cut")
        await self._changed.wait()

    @contextmanager
    def _sending(self) -> Iterator[None]:
        if self.reset_code is not None:
            raise trio.BrokenResourceError("the HTTP/2 stream was cut")
        try:
            yield
        except h2.exceptions.ProtocolError as error:
            raise trio.BrokenResourceError(str(error)) from error
        self._streams.flush()


class Http2Streams:
    """The streams of an h2 connection that are used as links.

    This class does not read. The owner of the connection passes each event to `handle`, and calls
    `mark_all_reset` when the connection ends.
    """

    def __init__(self, connection: h2.connection.H2Connection, outbox: Outbox) -> None:
        self.h2 = connection
        self.outbox = outbox
        self.streams: dict[int, Http2Stream] = {}

    def widen_windows(self) -> None:
        """Open the connection's window fully, so that a stalled stream blocks no other."""
        if not self.outbox.account.budget:  # on a budget, a stream gets more once it is being read
            initial = h2.settings.SettingCodes.INITIAL_WINDOW_SIZE
            self.h2.update_settings({initial: limits.HTTP2_WINDOW})
        self.renew_window()
        self.flush()

    def renew_window(self) -> None:
        if (window := self.h2.inbound_flow_control_window) < _MAX_WINDOW // 2:
            self.h2.increment_flow_control_window(_MAX_WINDOW - window)

    def add(self, stream_id: int) -> Http2Stream:
        stream = self.streams[stream_id] = Http2Stream(self, stream_id)
        return stream

    def handle(self, event: h2.events.Event) -> bool:
        """Pass an event to the streams that it concerns. True if it needs no other handling."""
        if isinstance(event, h2.events.DataReceived):
            self.renew_window()
        if stream := self.streams.get(getattr(event, "stream_id", 0)):
            stream.handle(event)
            return True
        if isinstance(event, h2.events.WindowUpdated | h2.events.RemoteSettingsChanged):
            for stream in self.streams.values():
                stream.handle(event)
        return False

    def mark_all_reset(self) -> None:
        for stream in list(self.streams.values()):
            stream.mark_reset(h2.errors.ErrorCodes.CONNECT_ERROR)

    def flush(self) -> None:
        if data := self.h2.data_to_send():
            self.outbox.write(data)


class Http2Connection(Http2Streams):
    """An HTTP/2 connection, of a client or a server, on which every stream is a link.

    It owns `link` from the start of `running()`, and is usable only inside that block. A client
    calls `request`. A server sets `on_request` beforehand, which takes ownership of each new
    stream. `ended` is set when the peer disconnects, reports an error or breaks the protocol.

    The number of streams has no limit, so a server must trust its clients.
    """

    def __init__(self, link: Link, *, client: bool) -> None:
        settings = {h2.settings.SettingCodes.MAX_HEADER_LIST_SIZE: _MAX_HEADERS}
        super().__init__(GracefulH2(client=client, settings=settings), Outbox(link))
        self.h2.decoder.max_header_list_size = _MAX_HEADERS
        self.on_request: Callable[[Http2Stream], None] = Http2Stream.reset
        self.settings_received = trio.Event()  # also set if the peer disconnects first
        self.ended = trio.Event()
        self._link = link
        self._peer_is_leaving = False

    @asynccontextmanager
    async def running(self) -> AsyncIterator[Self]:
        async with self._link, background() as nursery:
            self.h2.initiate_connection()
            self.widen_windows()
            nursery.start_soon(self.outbox.run)
            nursery.start_soon(self._read)
            yield self

    def request(self, headers: Iterable[Header]) -> Http2Stream:
        stream = self.add(self.h2.get_next_available_stream_id())
        if self.ended.is_set() or self._peer_is_leaving:
            stream.reset(h2.errors.ErrorCodes.REFUSED_STREAM)
        stream.send_headers(headers)
        return stream

    async def _read(self) -> None:
        try:
            with suppress(*STREAM_GONE, h2.exceptions.ProtocolError):
                while data := await self._link.receive_some():
                    for event in self.h2.receive_data(data):
                        self._dispatch(event)
                    self.flush()
                    if self.outbox.size > limits.SEND_BACKLOG:
                        await self.outbox.drain()
            self.flush()
        finally:
            self.mark_all_reset()
            self.settings_received.set()
            self.ended.set()

    def _dispatch(self, event: h2.events.Event) -> None:
        if self.handle(event):
            return
        match event:
            case h2.events.RequestReceived():
                stream = self.add(event.stream_id)
                stream.handle(event)
                self.on_request(stream)
            case h2.events.RemoteSettingsChanged():
                self.settings_received.set()
            case h2.events.ConnectionTerminated() if event.error_code:
                raise trio.BrokenResourceError("the peer sent GOAWAY with an error")
            case h2.events.ConnectionTerminated() if self.h2.config.client_side:
                self._peer_is_leaving = True
                for stream_id, stream in list(self.streams.items()):
                    if stream_id > (event.last_stream_id or 0):  # the server will ignore it
                        stream.mark_reset(h2.errors.ErrorCodes.REFUSED_STREAM)
