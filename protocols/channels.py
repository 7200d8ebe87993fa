"""Numbered channels inside WebSocket messages: the first byte of a message names its channel."""

import base64
import binascii
from dataclasses import dataclass

from .errors import LimitExceeded, ProtocolError

MAX_BASE64_MESSAGE = 8 * 1024 * 1024  # these alone are gathered before they are passed on
_CLOSE_SIGNAL = 0xFF
_LAST_CLOSABLE = 4


@dataclass(frozen=True, slots=True)
class Framing:
    base64: bool = False
    close_signal: bool = False


@dataclass(slots=True)
class ChannelData:
    channel: int
    data: bytes | bytearray | memoryview


@dataclass(frozen=True, slots=True)
class ChannelClosed:
    channel: int


def encode(
    framing: Framing, channel: int, data: bytes | bytearray | memoryview
) -> tuple[bytes, bytes | bytearray | memoryview]:
    """The two parts of a message: a text message with base64, otherwise a binary one."""
    if framing.base64:
        return chr(ord("0") + channel).encode(), base64.b64encode(data)
    return channel.to_bytes(), data


def encode_close(channel: int) -> bytes:
    return bytes([_CLOSE_SIGNAL, channel])


class Decoder:
    def __init__(self, framing: Framing) -> None:
        self._framing = framing
        self._channel: int | None = None  # of the message in progress
        self._gathered = bytearray()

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
        self._gathered += data
        if len(self._gathered) > 1 or (last and not self._gathered):
            raise ProtocolError("a close signal must be two bytes long")
        if not last:
            return None
        if (channel := self._gathered.pop()) > _LAST_CLOSABLE:
            raise ProtocolError(f"close signal for unknown channel {channel}")
        return ChannelClosed(channel)

    def _receive_base64(self, fragment: bytes, last: bool) -> ChannelData | None:
        self._gathered += fragment
        if len(self._gathered) > MAX_BASE64_MESSAGE:
            raise LimitExceeded(f"base64 message over {MAX_BASE64_MESSAGE} bytes")
        if not last or not self._gathered:
            return None
        message, self._gathered = self._gathered, bytearray()
        try:
            # Some encoders wrap their lines, which Go's decoder accepts.
            text = message.decode().replace("\r", "").replace("\n", "")
            return ChannelData(ord(text[0]) - ord("0"), base64.b64decode(text[1:], validate=True))
        except (binascii.Error, ValueError, IndexError):
            return None  # skipped, as upstream does
