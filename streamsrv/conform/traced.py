"""SPDY and WebSocket connections that expose every frame to a check.

The connections in `transport` cannot serve here: they hide what the checks examine, such as the
order of frames, and they never send a malformed one.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace

import trio

from streamsrv.common.limits import MiB
from streamsrv.common.tasks import STREAM_GONE
from streamsrv.protocols import channels, spdy, websocket
from streamsrv.protocols.remotecommand import V5
from streamsrv.wire.transport.link import Link, Outbox
from .assertions import Failure, require, show
from .trace import Frame, Trace, describe

_FRAME_SIZE = 32 * 1024  # the most that client-go puts in one frame
_MAX_RECEIVED = 128 * MiB
_MAY_HAVE_FIN = spdy.Data | spdy.SynStream | spdy.SynReply | spdy.Headers


class TracedConnection(ABC):
    """A connection that keeps what it receives, and notes every frame in the check's trace.

    A task of a `Probe` or `Trial` owns the socket and sends queued output, so writes never block.
    Reads happen only in `read` and the methods that call it: a check that calls none has stalled.
    A `number` is a SPDY stream id or a WebSocket channel number.
    """

    def __init__(self, link: Link, protocol: str, trace: Trace, *, client: bool = True) -> None:
        self.protocol = protocol
        self._client = client
        self.outbox = Outbox(link)
        self.lifetime = trio.CancelScope()  # cancelling it closes the socket
        self.frames: list[Frame] = []  # received
        self.data: defaultdict[int, bytearray] = defaultdict(bytearray)  # by stream or channel
        self.names: dict[int, str] = {}  # for reports
        self.ended: set[int] = set()  # the streams that the peer has closed or reset
        self.close_frame: spdy.GoAway | websocket.Close | None = None
        self.closed = False  # the socket has reached EOF or failed
        self._link = link
        self._trace = trace
        self._number = trace.connections
        self._received = 0

    @property
    def is_over(self) -> bool:
        """Whether the peer has ended the connection. Stock clients stop at a close frame."""
        return self.closed or self.close_frame is not None

    def write(self, data: bytes, what: Frame | str) -> None:
        """Send raw bytes. `what` describes them in the trace."""
        self._trace.note(self._number, ">", what)
        self.outbox.write(data)

    def send(self, number: int, data: bytes) -> None:
        for start in range(0, len(data), _FRAME_SIZE):
            self.send_whole(number, data[start : start + _FRAME_SIZE])

    def drop(self) -> None:
        """Close the socket without a close frame, as happens when a client is killed."""
        self._trace.note(self._number, ">", "closed the connection")
        self.lifetime.cancel()

    async def read(self, max_bytes: int | None = None) -> None:
        data = b""
        with suppress(*STREAM_GONE):
            data = bytes(await self._link.receive_some(max_bytes))
        self._received += len(data)
        require(self._received < _MAX_RECEIVED, "an end to the output", f"{self._received} bytes")
        if data:
            self._receive(data)
        else:
            self.closed = True
            self._trace.note(self._number, "<", "closed the connection")

    async def read_for(self, seconds: float) -> None:
        with trio.move_on_after(seconds):
            while not self.is_over:
                await self.read()

    async def until(
        self, condition: Callable[[], object], expected: str, otherwise: str = ""
    ) -> None:
        """Read until `condition` holds. The check fails if the connection ends first.

        `expected` describes the condition in the report. After a timeout the report gives
        `otherwise` as what was seen, or by default a summary of the data received.
        """
        self._trace.awaiting = expected
        self._trace.so_far = lambda: otherwise or self.summary()
        while not condition():
            if self.is_over:
                how = describe(self.close_frame) if self.close_frame else "the connection close"
                raise Failure(expected, f"{how} after {self.summary()}")
            await self.read()

    async def until_over(self, expected: str = "the server to end the connection") -> None:
        await self.until(lambda: self.is_over, expected)

    def summary(self) -> str:
        streams = {self.names.get(n, f"channel {n}"): data for n, data in self.data.items() if data}
        return ", ".join(f"{name} {show(data)}" for name, data in streams.items()) or "no data"

    def _keep(self, frame: Frame) -> None:
        self.frames.append(frame)
        self._trace.note(self._number, "<", frame)

    @abstractmethod
    def encode(self, number: int, data: bytes) -> bytes:
        """The bytes of one frame or message, for a check that sends them in its own way."""

    @abstractmethod
    def send_whole(self, number: int, data: bytes) -> None:
        """Send `data` in one frame or message."""

    @abstractmethod
    def send_eof(self, number: int) -> None:
        """Half-close one stream or channel."""

    @abstractmethod
    def ping(self) -> None: ...

    @abstractmethod
    def send_close(self) -> None:
        """Send GOAWAY or a WebSocket close frame."""

    @abstractmethod
    def _receive(self, data: bytes) -> None: ...


class TracedSpdy(TracedConnection):
    """SPDY/3.1. It answers pings as it reads them, and as a server it accepts every stream."""

    def __init__(self, link: Link, protocol: str, trace: Trace, *, client: bool = True) -> None:
        super().__init__(link, protocol, trace, client=client)
        self.encoder = spdy.Encoder()
        self.next_id = 1
        self.accepted: set[int] = set()
        self.reset: set[int] = set()
        self._decoder = spdy.Decoder()
        self._aborted: set[int] = set()
        self._pings = 0
        self._own_parity = 1 if client else 0  # of the ids of the pings that this side starts

    def send_frame(self, frame: spdy.Frame) -> None:
        self.write(self.encoder.encode(frame), frame)

    async def offer(self, headers: Mapping[str, str]) -> int:
        """Send SYN_STREAM, wait for the server to accept or reset the stream, and return its id."""
        number, self.next_id = self.next_id, self.next_id + 2
        name = self.names[number] = headers.get("streamtype", "untyped")
        self.send_frame(spdy.SynStream(number, headers))
        expected = f"an answer to the SYN_STREAM of {name}"
        await self.until(lambda: number in self.accepted or number in self.reset, expected)
        return number

    async def open(self, headers: Mapping[str, str]) -> int:
        """Like `offer`, but the check fails if the server resets the stream."""
        number = await self.offer(headers)
        require(number in self.accepted, f"a SYN_REPLY for {self.names[number]}", "RST_STREAM")
        return number

    def encode(self, number: int, data: bytes) -> bytes:
        return spdy.encode_data(number, data)

    def send_whole(self, number: int, data: bytes) -> None:
        self.send_frame(spdy.Data(number, data))

    def send_eof(self, number: int) -> None:
        self.send_frame(spdy.Data(number, b"", fin=True))

    def abort(self, number: int) -> None:
        """Reset a stream, and discard the data that still arrives for it."""
        self._aborted.add(number)
        self.send_frame(spdy.RstStream(number))

    def ping(self) -> None:
        self.send_frame(spdy.Ping(2 * self._pings + (1 if self._client else 2)))
        self._pings += 1

    def send_close(self) -> None:
        self.send_frame(spdy.GoAway())

    def _receive(self, data: bytes) -> None:
        for frame in self._decoder.receive(data):
            if self.close_frame:
                return
            if isinstance(frame, spdy.Data) and frame.stream_id in self._aborted:
                self._received -= len(frame.data)  # discarded data does not count to the limit
                continue
            self._keep(frame)
            match frame:
                case spdy.Data(number, piece):
                    if number not in self.ended:
                        self.data[number] += piece
                case spdy.SynStream(number, headers) if not self._client:
                    self.names[number] = headers.get("streamtype", "untyped")
                    self.send_frame(spdy.SynReply(number))
                case spdy.SynReply(number):
                    self.accepted.add(number)
                case spdy.RstStream(number):
                    self.reset.add(number)
                    self.ended.add(number)
                case spdy.Ping(number) if number % 2 != self._own_parity:
                    self.send_frame(frame)
                case spdy.GoAway():
                    self.close_frame = frame
            if isinstance(frame, _MAY_HAVE_FIN) and frame.fin:
                self.ended.add(frame.stream_id)


class TracedTunnel(TracedSpdy):
    """SPDY inside WebSocket messages, as kubectl uses for port-forward.

    A check may replace `split`, which divides each write into messages.
    """

    def __init__(self, link: Link, protocol: str, trace: Trace) -> None:
        super().__init__(link, protocol, trace)
        self.split: Callable[[bytes], list[bytes]] = lambda data: [data]
        self._codec = websocket.Codec(client=True)

    def write(self, data: bytes, what: Frame | str) -> None:
        super().write(b"".join(self._codec.message(b"", part) for part in self.split(data)), what)

    def _receive(self, data: bytes) -> None:
        for event in self._codec.receive(data):
            match event:
                case websocket.Fragment(piece, _, text):
                    require(not text, "only binary messages in a tunnel", "a text message")
                    super()._receive(piece)
                case websocket.Ping(payload):
                    self.outbox.write(self._codec.control(websocket.Pong(payload)))
                case websocket.Close():
                    self._keep(event)
                    self.close_frame = self.close_frame or event


class TracedWebSocket(TracedConnection):
    """A WebSocket whose messages each start with a channel number. It answers pings it reads."""

    def __init__(self, link: Link, protocol: str, trace: Trace, *, client: bool = True) -> None:
        super().__init__(link, protocol, trace, client=client)
        self.framing = channels.Framing("base64" in protocol, protocol == V5 and not client)
        self.messages: list[websocket.Fragment] = []  # reassembled from their fragments
        self._codec = websocket.Codec(client=client)
        self._decoder = channels.Decoder(self.framing)
        self._fragments: list[bytes] = []

    def send_message(self, data: bytes, *, text: bool = False) -> None:
        self.write(self._codec.message(b"", data, text=text), websocket.Fragment(data, text=text))

    def send_fragment(self, data: bytes, *, first: bool = False, last: bool = False) -> None:
        opcode = 2 if first else 0  # RFC 6455 section 5.2
        frame = bytes([last << 7 | opcode]) + self._codec.message(b"", data)[1:]
        self.write(frame, websocket.Fragment(data, last))

    def send_control(self, event: websocket.Ping | websocket.Pong | websocket.Close) -> None:
        self.write(self._codec.control(event), event)

    def encode(self, number: int, data: bytes) -> bytes:
        parts = channels.encode(self.framing, number, data)
        return self._codec.message(*parts, text=self.framing.base64)

    def send_whole(self, number: int, data: bytes) -> None:
        message = b"".join(channels.encode(self.framing, number, data))
        self.send_message(message, text=self.framing.base64)

    def send_eof(self, number: int) -> None:
        self.send_message(channels.encode_close(number))

    def ping(self) -> None:
        self.send_control(websocket.Ping())

    def send_close(self) -> None:
        self.send_control(websocket.Close())

    def _receive(self, data: bytes) -> None:
        for event in self._codec.receive(data):
            if self.close_frame:
                return
            if isinstance(event, websocket.Fragment):
                self._fragments.append(event.data)
                if event.last:
                    self._receive_message(replace(event, data=b"".join(self._fragments)))
                continue
            self._keep(event)
            if isinstance(event, websocket.Ping):
                self.send_control(websocket.Pong(event.payload))
            elif isinstance(event, websocket.Close):
                self.close_frame = event

    def _receive_message(self, message: websocket.Fragment) -> None:
        self._fragments.clear()
        self._keep(message)
        self.messages.append(message)
        match self._decoder.receive(message.data, True):
            case channels.ChannelData(number, data):
                self.data[number] += data
            case channels.ChannelClosed(number):
                self.ended.add(number)
