"""WebSocket frames. wsproto parses and validates all but the plainest kind; masking is in C."""

import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass

from websockets.speedups import apply_mask
from wsproto.frame_protocol import FrameDecoder, FrameProtocol, Opcode, ParseFailed, XorMaskerSimple

from .errors import ProtocolError

# RFC 6455 section 7.4.1
NORMAL_CLOSURE = 1000
PROTOCOL_ERROR = 1002
NO_STATUS = 1005
POLICY_VIOLATION = 1008
INTERNAL_ERROR = 1011

_WHOLE_BINARY = 0x82  # a frame's first byte, in section 5.2: FIN, and the opcode
_LONGEST_HEAD = 14

TOKEN_PREFIX = "base64url.bearer.authorization.k8s.io."


@dataclass(slots=True)
class Fragment:
    """As much of a message as has arrived."""

    data: bytes
    last: bool = True
    text: bool = False


@dataclass(frozen=True, slots=True)
class Ping:
    payload: bytes = b""


@dataclass(frozen=True, slots=True)
class Pong:
    payload: bytes = b""


@dataclass(frozen=True, slots=True)
class Close:
    code: int = NORMAL_CLOSURE
    reason: str = ""


Event = Fragment | Ping | Pong | Close


def _key_after(size: int, key: bytes) -> bytes:
    return key[size % 4 :] + key[: size % 4]


class _Masker(XorMaskerSimple):
    def process(self, data: bytearray) -> bytearray:
        key = bytes(self._masking_key)
        self._masking_key = _key_after(len(data), key)
        return apply_mask(data, key)  # type: ignore[return-value]  # bytes saves wsproto a copy


class _FrameDecoder(FrameDecoder):
    def parse_header(self) -> bool:
        parsed = super().parse_header()
        if parsed and isinstance(self.masker, XorMaskerSimple):
            self.masker = _Masker(self.masker._masking_key)
        return parsed

    @property
    def wanted(self) -> int:
        """How much it can be given without getting far into the next frame."""
        if not self.header:
            return _LONGEST_HEAD
        return self.header.payload_len - self.payload_consumed - len(self.buffer)


class Codec:
    """One end of a connection, after the handshake. No extension is ever negotiated.

    A binary message in one frame, as nearly all are, is read here: wsproto would copy it twice
    more, and take longer over its head than TLS takes over its payload.
    """

    def __init__(self, *, client: bool) -> None:
        self._client = client
        self._frames = FrameProtocol(client, extensions=[])
        self._frames._frame_decoder = self._decoder = _FrameDecoder(client)
        self._between_messages = True
        self._closed = False
        self._left = 0  # of such a message
        self._key = b""

    def receive(self, data: bytes | bytearray | memoryview) -> Iterator[Event]:
        view = memoryview(data)
        while view and not self._closed:
            if self._left:
                piece, view = view[: self._left], view[self._left :]
                self._left -= len(piece)
                plain = apply_mask(piece, self._key) if self._key else piece.tobytes()
                if self._left:
                    self._key = _key_after(len(piece), self._key)
                yield Fragment(plain, not self._left)
            elif self._between_messages and (size := self._read_plain_head(view)):
                view = view[size:]
            else:
                size = self._decoder.wanted
                yield from self._parse(view[:size])
                view = view[size:]

    def _read_plain_head(self, view: memoryview) -> int:
        """The size of the head, or 0 to leave the frame to wsproto, whatever is wrong with it."""
        head = view[:_LONGEST_HEAD].tobytes()
        if len(head) < 2 or head[0] != _WHOLE_BINARY or head[1] >> 7 == self._client:
            return 0
        length, least, key_at = head[1] & 0x7F, 1, 2
        if length >= 126:
            least, key_at = (126, 4) if length == 126 else (1 << 16, 10)
            length = int.from_bytes(head[2:key_at])
        size = key_at if self._client else key_at + 4
        if len(head) < size or not least <= length < 1 << 63:
            return 0
        self._left, self._key = length, head[key_at:size]
        return size

    def _parse(self, data: memoryview) -> Iterator[Event]:
        self._frames.receive_bytes(data)  # type: ignore[arg-type]  # it takes any buffer
        try:
            for opcode, payload, _, finished in self._frames.received_frames():
                if isinstance(payload, str):
                    yield Fragment(payload.encode(), finished, text=True)
                elif isinstance(payload, tuple):
                    self._closed = True
                    yield Close(int(payload[0]), payload[1])
                elif opcode is Opcode.BINARY:
                    yield Fragment(payload, finished)
                else:
                    yield Ping(payload) if opcode is Opcode.PING else Pong(payload)
        except ParseFailed as error:
            raise ProtocolError(f"malformed WebSocket frame: {error}") from None
        in_frame = self._decoder.header or len(self._decoder.buffer)
        self._between_messages = not in_frame and self._frames._message_decoder.opcode is None

    def message(
        self, prefix: bytes, data: bytes | bytearray | memoryview, *, text: bool = False
    ) -> bytes:
        return b"".join(self.message_parts(prefix, data, text=text))

    def message_parts(
        self, prefix: bytes, data: bytes | bytearray | memoryview, *, text: bool = False
    ) -> tuple[bytes, bytes | bytearray | memoryview]:
        """A whole message of `prefix` and `data`. From a server, the second part is `data`."""
        # RFC 6455 section 5.2
        first = 0x80 | Opcode.TEXT if text else _WHOLE_BINARY
        masked, size = self._client << 7, len(prefix) + len(data)
        if size < 126:
            head = struct.pack("!BB", first, masked | size)
        elif size < 1 << 16:
            head = struct.pack("!BBH", first, masked | 126, size)
        else:
            head = struct.pack("!BBQ", first, masked | 127, size)
        if not masked:
            return head + prefix, data
        key = os.urandom(4)
        return head + key, apply_mask(prefix + data, key)

    def control(self, event: Ping | Pong | Close) -> bytes:
        match event:
            case Ping(payload):
                return bytes(self._frames.ping(payload))
            case Pong(payload):
                return bytes(self._frames.pong(payload))
            case Close(code, reason):
                return bytes(self._frames.close(code, reason or None))
