"""WebSocket frames. wsproto parses all but unfragmented binary messages; masking is done in C."""

import os
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from websockets.speedups import apply_mask
from wsproto.frame_protocol import FrameDecoder, FrameProtocol, Opcode, ParseFailed, XorMaskerSimple

from .errors import ProtocolError
from .work import Work

# RFC 6455 section 7.4.1
NORMAL_CLOSURE = 1000
PROTOCOL_ERROR = 1002
NO_STATUS = 1005
POLICY_VIOLATION = 1008
INTERNAL_ERROR = 1011

_WHOLE_BINARY = 0x82  # a frame's first byte, in section 5.2: FIN, and the opcode
_LONGEST_HEAD = 14
# The work that wsproto does: for each call, for each frame, and for payload
_CALL_WORK, _FRAME_WORK, _BYTES_PER_UNIT = 2, 4, 2048
_LONGEST_CALL = 64 * 1024

TOKEN_PREFIX = "base64url.bearer.authorization.k8s.io."


@dataclass(slots=True)
class Fragment:
    """As much of a message as has arrived. `last` is set on its final part."""

    data: bytes
    last: bool = True
    text: bool = False


@dataclass(frozen=True, slots=True)
class Ping:
    """A ping frame, which must be answered by a pong with the same payload."""

    payload: bytes = b""


@dataclass(frozen=True, slots=True)
class Pong:
    """A pong frame: the answer to a ping, or an unsolicited heartbeat."""

    payload: bytes = b""


@dataclass(frozen=True, slots=True)
class Close:
    """A close frame. The sender sends nothing after it."""

    code: int = NORMAL_CLOSURE
    reason: str = ""


Event = Fragment | Ping | Pong | Close


def _key_after(size: int, key: bytes) -> bytes:
    """The masking key, rotated to continue after `size` bytes of payload."""
    return key[size % 4 :] + key[: size % 4]


class _Masker(XorMaskerSimple):
    """wsproto's masker for one frame, with the XOR done in C by the websockets package."""

    def process(self, data: bytearray) -> bytearray:
        key = bytes(self._masking_key)
        self._masking_key = _key_after(len(data), key)
        return apply_mask(data, key)  # type: ignore[return-value]  # `bytes` saves a copy


class _FrameDecoder(FrameDecoder):
    """wsproto's frame decoder, using `_Masker`. Each `Codec` has one."""

    def parse_header(self) -> bool:
        parsed = super().parse_header()
        if parsed and isinstance(self.masker, XorMaskerSimple):
            self.masker = _Masker(self.masker._masking_key)
        return parsed

    @property
    def wanted(self) -> int:
        """How many bytes to pass in next, so as not to run far into the following frame."""
        if not self.header:
            return _LONGEST_HEAD
        return self.header.payload_len - self.payload_consumed - len(self.buffer)


class Codec:
    """Encodes and decodes the frames of one end of a WebSocket, after the handshake.

    No extension is ever negotiated. Input that follows a close frame is ignored.

    Nearly every message is binary and in one frame, and those are parsed here. wsproto would copy
    each twice more, and take longer to parse its head than TLS takes to decrypt its payload.
    """

    def __init__(self, *, client: bool, work: Work | None = None, borrow: bool = False) -> None:
        """With `borrow`, a client's binary `Fragment` may hold a view of the input, not a copy."""
        self._unmasked: Callable[[memoryview], Any] = memoryview if borrow else bytes
        self.unparsed = b""  # input that `work` did not allow for
        self._work = work or Work()
        self._client = client
        self._frames = FrameProtocol(client, extensions=[])
        self._frames._frame_decoder = self._decoder = _FrameDecoder(client)
        self._between_messages = True
        self._closed = False
        self._remaining = 0  # payload bytes still to come of a frame that bypasses wsproto
        self._key = b""

    def receive(self, data: bytes | bytearray | memoryview) -> Iterator[Event]:
        if self.unparsed:
            data, self.unparsed = self.unparsed + data, b""
        view, work = memoryview(data), self._work
        while view and not self._closed:
            if self._remaining:
                piece, view = view[: self._remaining], view[self._remaining :]
                self._remaining -= len(piece)
                plain = apply_mask(piece, self._key) if self._key else self._unmasked(piece)
                if self._remaining:
                    self._key = _key_after(len(piece), self._key)
                yield Fragment(plain, not self._remaining)
            elif work.left <= 0:
                self.unparsed = view.tobytes()
                return
            elif self._between_messages and (size := self._read_binary_head(view)):
                work.left -= 1
                view = view[size:]
            else:
                size = min(self._decoder.wanted, len(view), _LONGEST_CALL)
                work.left -= _CALL_WORK + size // _BYTES_PER_UNIT
                yield from self._parse(view[:size])
                view = view[size:]

    def _read_binary_head(self, view: memoryview) -> int:
        """Parse the head of an unfragmented binary message, and return the size of the head.

        Returns 0 for a head that is incomplete, invalid or of another kind, which leaves it to
        wsproto.
        """
        head = view[:_LONGEST_HEAD].tobytes()
        if len(head) < 2 or head[0] != _WHOLE_BINARY:
            return 0
        is_masked = head[1] >= 0x80
        if is_masked == self._client:  # a client must mask its frames, and a server must not
            return 0
        length, least, key_at = head[1] & 0x7F, 1, 2
        if length >= 126:
            least, key_at = (126, 4) if length == 126 else (1 << 16, 10)
            length = int.from_bytes(head[2:key_at])
        size = key_at if self._client else key_at + 4
        if len(head) < size or not least <= length < 1 << 63:
            return 0
        self._remaining, self._key = length, head[key_at:size]
        return size

    def _parse(self, data: memoryview) -> Iterator[Event]:
        self._frames.receive_bytes(data)  # type: ignore[arg-type]  # it takes any buffer
        try:
            for opcode, payload, _, finished in self._frames.received_frames():
                self._work.left -= _FRAME_WORK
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
        """One message of `prefix + data`, in two parts. A server does not copy `data`."""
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
