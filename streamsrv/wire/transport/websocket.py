"""A WebSocket connection that carries numbered channels, or one bare stream."""

import base64

from streamsrv.common import limits
from streamsrv.protocols import channels, websocket
from streamsrv.protocols.errors import LimitExceeded
from .channel import Channel
from .connection import Connection
from .link import Buffer, Link

# kubectl disconnects after 61 s without a pong, however much output arrives. The reply to a slow
# client's ping would wait behind queued output, so the server mixes unsolicited pongs into it.
_BYTES_PER_PONG = 512 * limits.KiB
# kr8s, which speaks v4, refuses a message of over 64 KiB. This much fits in base64 too.
_DATA_BEFORE_V5 = 48 * limits.KiB - 3
# In the units of `protocols.work`
_PONG_WORK = 8
_BASE64_BYTES_PER_UNIT = 1024


class WebSocketConnection(Connection):
    """A connection whose channels are numbered by the first byte of each WebSocket message.

    Both ends know the channels in advance, and open them before `running()`. To close with an
    error, set `close_frame` before `close()`.
    """

    def __init__(self, link: Link, framing: channels.Framing, *, client: bool) -> None:
        super().__init__(link, client=client)
        self.close_frame = websocket.Close()
        self._framing = framing
        self._codec = websocket.Codec(client=client, work=self._work, borrow=not framing.base64)
        self._decoder = channels.Decoder(framing)
        self._sent_since_pong = 0
        if framing.base64:
            self._largest_read = limits.TURN_WORK * _BASE64_BYTES_PER_UNIT

    def open_channel(self, number: int) -> Channel:
        """Data for a channel that is not open is skipped, so open them before `running()`."""
        channel = self.channels[number] = Channel(self, number)
        return channel

    def room(self, most: int) -> int:
        room = self.outbox.room(most)
        return room * 3 // 4 if self._framing.base64 else room

    def write_data(self, channel: Channel, data: Buffer) -> None:
        if len(data) > _DATA_BEFORE_V5 and not (self.client or self._framing.close_signal):
            view = memoryview(data)
            for start in range(0, len(view), _DATA_BEFORE_V5):
                self.write_data(channel, view[start : start + _DATA_BEFORE_V5])
            return
        prefix, body = self._encode(channel, data)
        self._write(*self._codec.message_parts(prefix, body, text=self._framing.base64))
        self._sent_since_pong += len(body)
        if self._sent_since_pong >= _BYTES_PER_PONG and not self.client:
            self._pong()

    def write_eof(self, channel: Channel) -> None:
        if self.client and self._framing.close_signal:  # only clients may send it
            self._write(self._codec.message(b"", channels.encode_close(channel.number)))

    def write_reset(self, channel: Channel) -> None:
        """Do nothing: the WebSocket channel protocols cannot reset a channel."""

    def _encode(self, channel: Channel, data: Buffer) -> tuple[bytes, Buffer]:
        return channels.encode(self._framing, channel.number, data)

    def _receive(self, data: Buffer) -> None:
        for event in self._codec.receive(data):
            if isinstance(event, websocket.Fragment):  # a hot path, and `match` is slower
                self._receive_fragment(event)
            elif isinstance(event, websocket.Ping):
                self._work.left -= _PONG_WORK
                self._count_ping()
                self._pong(event.payload)
            elif isinstance(event, websocket.Close):
                normal = event.code in (websocket.NORMAL_CLOSURE, websocket.NO_STATUS)
                self._receive_close(normal=normal)

    def _has_unparsed(self) -> bool:
        return bool(self._codec.unparsed)

    def _decoders_hold(self) -> int:
        return len(self._codec.unparsed) + self._decoder.held

    def _receive_fragment(self, fragment: websocket.Fragment) -> None:
        if self._framing.base64:
            self._work.left -= 1 + len(fragment.data) // _BASE64_BYTES_PER_UNIT
        event = self._decoder.receive(fragment.data, fragment.last)
        if event and (channel := self.channels.get(event.channel)):
            if isinstance(event, channels.ChannelData):
                self._deliver(channel, event.data)
            else:
                channel.deliver_fin()

    def _pong(self, payload: bytes = b"") -> None:
        self._sent_since_pong = 0
        self._write(self._codec.control(websocket.Pong(payload)))

    def _ping(self) -> None:
        self._write(self._codec.control(websocket.Ping()))
        if not self.client and any(channel.is_full for channel in self.channels.values()):
            self._pong()  # the client's pings are stuck behind input that we are not reading

    def _send_close(self) -> None:
        if self.violation:
            over_limit = isinstance(self.violation, LimitExceeded)
            code = websocket.POLICY_VIOLATION if over_limit else websocket.PROTOCOL_ERROR
            self.close_frame = websocket.Close(code, str(self.violation))
        self._write(self._codec.control(self.close_frame))


class LogConnection(WebSocketConnection):
    """The server's end of a logs WebSocket: messages have no channel byte; input is ignored."""

    def _encode(self, channel: Channel, data: Buffer) -> tuple[bytes, Buffer]:
        return b"", base64.b64encode(data) if self._framing.base64 else data

    def _receive_fragment(self, fragment: websocket.Fragment) -> None:
        pass
