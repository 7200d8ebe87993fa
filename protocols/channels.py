"""Numbered channels inside WebSocket messages: the first byte of a message names its channel."""

import base64
from dataclasses import dataclass

from .errors import ProtocolError

MAX_BASE64_MESSAGE = 16 * 1024  # a longer one is decoded in blocks of this size, as it arrives
_CLOSE_SIGNAL = 0xFF
_LAST_CLOSABLE = 4


@dataclass(frozen=True, slots=True)
class Framing:
    """How a WebSocket subprotocol encodes its channels.

    With `base64`, a message is text: a digit for the channel, then the data in base64. With
    `close_signal` (v5), the two bytes 0xFF and a channel number half-close that channel.
    """

    base64: bool = False
    close_signal: bool = False


@dataclass(slots=True)
class ChannelData:
    """Data for one channel: a whole message, or a part of one."""

    channel: int
    data: bytes | bytearray | memoryview


@dataclass(frozen=True, slots=True)
class ChannelClosed:
    """The peer will send no more on this channel."""

    channel: int


def encode(
    framing: Framing, channel: int, data: bytes | bytearray | memoryview
) -> tuple[bytes, bytes | bytearray | memoryview]:
    """A message's channel prefix and its body. Send it as text if the framing is base64."""
    if framing.base64:
        return chr(ord("0") + channel).encode(), base64.b64encode(data)
    return channel.to_bytes(), data


def encode_close(channel: int) -> bytes:
    return bytes([_CLOSE_SIGNAL, channel])


class Decoder:
    """Turns the message fragments that one WebSocket receives into channel events."""

    def __init__(self, framing: Framing) -> None:
        self._framing = framing
        self._channel: int | None = None  # the channel of the message in progress
        self._buffer = bytearray()
        self._skipping = False  # the rest of a message that is not valid base64

    @property
    def held(self) -> int:
        return len(self._buffer)

    def receive(self, fragment: bytes, last: bool) -> ChannelData | ChannelClosed | None:
        if self._framing.base64:
            return self._receive_base64(fragment, last)
        data, channel = memoryview(fragment), self._channel
        if channel is None:
            if not data:
                return None
            channel, data = data[0], data[1:]
        self._channel = None if last else channel
        if channel == _CLOSE_SIGNAL and self._framing.close_signal:
            return self._receive_close_signal(data, last)
        return ChannelData(channel, data)

    def _receive_close_signal(self, data: memoryview, last: bool) -> ChannelClosed | None:
        self._buffer += data
        if len(self._buffer) > 1 or (last and not self._buffer):
            raise ProtocolError("a close signal must be two bytes long")
        if not last:
            return None
        if (channel := self._buffer.pop()) > _LAST_CLOSABLE:
            raise ProtocolError(f"close signal for unknown channel {channel}")
        return ChannelClosed(channel)

    def _receive_base64(self, fragment: bytes, last: bool) -> ChannelData | None:
        buffer, blocks = self._buffer, []
        if not self._skipping:
            # Some encoders wrap their lines, which Go's decoder accepts.
            buffer += fragment.translate(None, b"\r\n")
        try:
            if self._channel is None and len(buffer) > (0 if last else 1):
                size = 1 if buffer[0] < 0x80 else 2  # one character of UTF-8
                self._channel = ord(buffer[:size].decode()) - ord("0")
                del buffer[:size]
            while len(buffer) >= MAX_BASE64_MESSAGE or (last and buffer):
                blocks.append(base64.b64decode(buffer[:MAX_BASE64_MESSAGE], validate=True))
                del buffer[:MAX_BASE64_MESSAGE]
        except ValueError:
            self._skipping = True  # Kubernetes also skips a message that it cannot decode
            buffer.clear()
        channel, is_empty_message = self._channel, last and not self._skipping
        if last:
            self._channel, self._skipping = None, False
        if channel is not None and (blocks or is_empty_message):
            return ChannelData(channel, b"".join(blocks))
        return None
