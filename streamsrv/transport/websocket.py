"""A WebSocket connection that carries numbered channels, or one bare stream."""

import base64

from .. import limits
from ..protocols import channels, websocket
from ..protocols.errors import LimitExceeded
from .channel import Channel
from .connection import Connection
from .link import Buffer, Link

# kubectl gives up after 61 s without a pong, however much output arrives. A slow reader finds
# pongs in time only if they are spread through the output that is queued ahead of it.
_BYTES_PER_PONG = 512 * limits.KiB


class WebSocketConnection(Connection):
    def __init__(self, link: Link, framing: channels.Framing, *, client: bool) -> None:
        super().__init__(link, client=client)
        self.close_frame = websocket.Close()
        self._framing = framing
        self._codec = websocket.Codec(client=client)
        self._decoder = channels.Decoder(framing)
        self._sent_since_pong = 0

    def open_channel(self, number: int) -> Channel:
        """Data for a channel that is not open is skipped, so open them before `running()`."""
        channel = self.channels[number] = Channel(self, number)
        return channel

    def write_data(self, channel: Channel, data: Buffer) -> None:
        prefix, body = self._encode(channel, data)
        self._write(*self._codec.message_parts(prefix, body, text=self._framing.base64))
        self._sent_since_pong += len(body)
        if self._sent_since_pong >= _BYTES_PER_PONG and not self.client:
            self._pong()

    def write_eof(self, channel: Channel) -> None:
        if self.client and self._framing.close_signal:  # no client understands it from a server
            self._write(self._codec.message(b"", channels.encode_close(channel.number)))

    def write_reset(self, channel: Channel) -> None:
        """Channels have no way to say so."""

    def _encode(self, channel: Channel, data: Buffer) -> tuple[bytes, Buffer]:
        return channels.encode(self._framing, channel.number, data)

    def _receive(self, data: Buffer) -> None:
        for event in self._codec.receive(data):
            if isinstance(event, websocket.Fragment):  # `match` is slower, and this is hot
                self._receive_fragment(event)
            elif isinstance(event, websocket.Ping):
                if not self.client:  # a client that has fallen behind finds many at once
                    self._pings.count()
                self._pong(event.payload)
            elif isinstance(event, websocket.Close):
                normal = event.code in (websocket.NORMAL_CLOSURE, websocket.NO_STATUS)
                self._hear_goodbye(closed_cleanly=normal)

    def _receive_fragment(self, fragment: websocket.Fragment) -> None:
        event = self._decoder.receive(fragment.data, fragment.last)
        if event and (channel := self.channels.get(event.channel)):
            if isinstance(event, channels.ChannelData):
                self._deliver(channel, event.data)
            else:
                channel.deliver_eof()

    def _pong(self, payload: bytes = b"") -> None:
        self._sent_since_pong = 0
        self._write(self._codec.control(websocket.Pong(payload)))

    def _ping(self) -> None:
        self._write(self._codec.control(websocket.Ping()))
        if not self.client and any(channel.is_full for channel in self.channels.values()):
            self._pong()  # the client's own pings are stuck behind input that nobody takes

    def _say_goodbye(self) -> None:
        if self.violation:
            too_much = isinstance(self.violation, LimitExceeded)
            code = websocket.POLICY_VIOLATION if too_much else websocket.PROTOCOL_ERROR
            self.close_frame = websocket.Close(code, str(self.violation))
        self._write(self._codec.control(self.close_frame))


class LogConnection(WebSocketConnection):
    """The server's side of a log: messages have no channel byte, and input is ignored."""

    def _encode(self, channel: Channel, data: Buffer) -> tuple[bytes, Buffer]:
        return b"", base64.b64encode(data) if self._framing.base64 else data

    def _receive_fragment(self, fragment: websocket.Fragment) -> None:
        pass
