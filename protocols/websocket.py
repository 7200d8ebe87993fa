"""WebSocket frames: wsproto parses and validates them, with the masking done in C."""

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


class _Masker(XorMaskerSimple):
    def process(self, data: bytearray) -> bytearray:
        key, turn = self._masking_key, len(data) % 4
        self._masking_key = bytes(key[turn:] + key[:turn])
        return apply_mask(data, key)  # type: ignore[return-value]  # bytes saves wsproto a copy


class _FrameDecoder(FrameDecoder):
    def parse_header(self) -> bool:
        parsed = super().parse_header()
        if parsed and isinstance(self.masker, XorMaskerSimple):
            self.masker = _Masker(self.masker._masking_key)
        return parsed


class Codec:
    """One end of a connection, after the handshake. No extension is ever negotiated."""

    def __init__(self, *, client: bool) -> None:
        self._client = client
        self._frames = FrameProtocol(client, extensions=[])
        self._frames._frame_decoder = _FrameDecoder(client)

    def receive(self, data: bytes | bytearray | memoryview) -> Iterator[Event]:
        self._frames.receive_bytes(data)  # type: ignore[arg-type]  # it takes any buffer
        try:
            for opcode, payload, _, finished in self._frames.received_frames():
                if isinstance(payload, str):
                    yield Fragment(payload.encode(), finished, text=True)
                elif isinstance(payload, tuple):
                    yield Close(int(payload[0]), payload[1])
                elif opcode is Opcode.BINARY:
                    yield Fragment(payload, finished)
                else:
                    yield Ping(payload) if opcode is Opcode.PING else Pong(payload)
        except ParseFailed as error:
            raise ProtocolError(f"malformed WebSocket frame: {error}") from None

    def message(
        self, prefix: bytes, data: bytes | bytearray | memoryview, *, text: bool = False
    ) -> bytes:
        """A whole message of `prefix` and `data`, built with one copy of the data."""
        # RFC 6455 section 5.2
        first = 0x80 | (Opcode.TEXT if text else Opcode.BINARY)
        masked, size = self._client << 7, len(prefix) + len(data)
        if size < 126:
            head = struct.pack("!BB", first, masked | size)
        elif size < 1 << 16:
            head = struct.pack("!BBH", first, masked | 126, size)
        else:
            head = struct.pack("!BBQ", first, masked | 127, size)
        if not masked:
            return head + prefix + data
        key = os.urandom(4)
        return head + key + apply_mask(prefix + data, key)

    def control(self, event: Ping | Pong | Close) -> bytes:
        match event:
            case Ping(payload):
                return bytes(self._frames.ping(payload))
            case Pong(payload):
                return bytes(self._frames.pong(payload))
            case Close(code, reason):
                return bytes(self._frames.close(code, reason or None))
