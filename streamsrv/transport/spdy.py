"""A SPDY connection, bare or tunnelled in WebSocket messages."""

from collections.abc import Callable, Mapping

import trio

from .. import limits
from ..protocols import spdy, websocket
from ..protocols.errors import ProtocolError
from ..tasks import Notifier
from .channel import Channel
from .connection import Connection
from .link import Buffer, Link


class SpdyConnection(Connection):
    def __init__(self, link: Link, *, client: bool) -> None:
        super().__init__(link, client=client)
        # A server's say on each new stream: true accepts it. It runs before any reply is sent.
        self.on_stream: Callable[[Channel], bool] = lambda channel: False
        self._encoder = spdy.Encoder()
        self._decoder = spdy.Decoder()
        self._last_stream_id = -1
        self._last_ping_id = -1 if client else 0
        self._unanswered: set[int] = set()
        self._answered = Notifier()

    def start_stream(self, headers: Mapping[str, str]) -> Channel:
        """As a client, ask for a stream. Write to it only after `wait_accepted`."""
        self._last_stream_id += 2
        channel = self.channels[self._last_stream_id] = Channel(self, self._last_stream_id, headers)
        self._unanswered.add(channel.number)
        self._send(spdy.SynStream(channel.number, headers))
        return channel

    async def wait_accepted(self, channel: Channel) -> None:
        while channel.number in self._unanswered:
            if channel.was_reset or self.ended.is_set():
                self._unanswered.discard(channel.number)
                raise trio.BrokenResourceError("the server did not accept the stream")
            await self._answered.wait()

    def write_data(self, channel: Channel, data: Buffer) -> None:
        self._write(spdy.data_head(channel.number, len(data)), data)

    def write_eof(self, channel: Channel) -> None:
        self._write(spdy.data_head(channel.number, 0, fin=True))
        self._forget_if_done(channel)

    def write_reset(self, channel: Channel) -> None:
        if self.channels.pop(channel.number, None):
            self._send(spdy.RstStream(channel.number))

    def forget(self, channel: Channel) -> None:
        """Stop tracking a stream that we have ended, without waiting for the peer's end."""
        channel.discard_input()
        self.channels.pop(channel.number, None)

    def _send(self, frame: spdy.Frame) -> None:
        self._write(self._encoder.encode(frame))

    def _receive(self, data: Buffer) -> None:
        for frame in self._decoder.receive(data):
            match frame:
                case spdy.Data():
                    if channel := self.channels.get(frame.stream_id):
                        self._deliver(channel, frame.data)
                case spdy.SynStream():
                    self._receive_stream(frame)
                case spdy.SynReply():
                    self._unanswered.discard(frame.stream_id)
                    self._answered.notify()
                case spdy.RstStream():
                    if channel := self.channels.pop(frame.stream_id, None):
                        channel.deliver_reset()
                        self._answered.notify()
                    continue
                case spdy.Ping():
                    if frame.id and frame.id % 2 != self.client:
                        self._receive_ping(frame)
                    continue
                case spdy.GoAway():
                    return self._hear_goodbye(closed_cleanly=frame.status == 0)
            if frame.fin and (channel := self.channels.get(frame.stream_id)):
                channel.deliver_eof()
                self._forget_if_done(channel)

    def _receive_ping(self, ping: spdy.Ping) -> None:
        if not self.client:  # a client that has fallen behind finds many at once
            self._pings.count()
        self._send(ping)

    def _receive_stream(self, frame: spdy.SynStream) -> None:
        number = frame.stream_id
        if self.client or number % 2 == 0 or number <= self._last_stream_id:
            if number in self.channels:
                raise ProtocolError(f"SPDY stream {number} was opened twice")
            return self._send(spdy.RstStream(number, spdy.ResetStatus.PROTOCOL_ERROR))
        self._last_stream_id = number
        channel = Channel(self, number, frame.headers)
        if len(self.channels) < limits.SPDY_STREAMS and self.on_stream(channel):
            channel.headers = {}  # up to 64 KiB, and of no more use
            self.channels[number] = channel
            self._send(spdy.SynReply(number))
        else:
            self._send(spdy.RstStream(number, spdy.ResetStatus.REFUSED_STREAM))

    def _forget_if_done(self, channel: Channel) -> None:
        if channel.sent_eof and channel.received_eof:
            self.channels.pop(channel.number, None)

    def _ping(self) -> None:
        self._last_ping_id += 2
        self._send(spdy.Ping(self._last_ping_id))

    def _end(self) -> None:
        super()._end()
        self._answered.notify()

    def _say_goodbye(self) -> None:
        for channel in list(self.channels.values()):
            channel.write_eof()
        self._send(spdy.GoAway(max(self._last_stream_id, 0), status=bool(self.violation)))


class TunnelledSpdyConnection(SpdyConnection):
    """The SPDY bytes travel in binary WebSocket messages, whose boundaries mean nothing."""

    def __init__(self, link: Link, *, client: bool) -> None:
        super().__init__(link, client=client)
        self._codec = websocket.Codec(client=client)

    def _write(self, head: bytes, body: Buffer = b"") -> None:
        super()._write(*self._codec.message_parts(head, body))

    def _receive(self, data: Buffer) -> None:
        for event in self._codec.receive(data):
            match event:
                case websocket.Fragment(text=True):
                    raise ProtocolError("a text message in a SPDY tunnel")
                case websocket.Fragment():
                    super()._receive(event.data)
                case websocket.Ping():
                    self._pings.count()
                    super()._write(self._codec.control(websocket.Pong(event.payload)))
                case websocket.Close():
                    self._hear_goodbye(closed_cleanly=event.code == websocket.NORMAL_CLOSURE)

    def _say_goodbye(self) -> None:
        super()._say_goodbye()
        code = websocket.PROTOCOL_ERROR if self.violation else websocket.NORMAL_CLOSURE
        super()._write(self._codec.control(websocket.Close(code)))
