"""HTTP/2 frames for a relay, which passes most of them on as they are. See RFC 9113 section 4.

h2 would keep the state of both connections, which costs more time than a runtime's answer does.
"""

import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import hpack

from .errors import LimitExceeded, ProtocolError
from .grpc import Header

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DATA, HEADERS, RST_STREAM, PING, WINDOW_UPDATE, CONTINUATION = 0, 1, 3, 6, 8, 9
ACK, END_STREAM, _END_HEADERS, _PADDED, _PRIORITY = 0x01, 0x01, 0x04, 0x08, 0x20
MAX_HEADER_BLOCK = 16 * 1024 * 1024  # what grpc-go allows; an error's message is a header

_HEAD = struct.Struct("!IBI")  # the first word is the length and the type
_ID_MASK = 0x7FFF_FFFF
_PAYLOAD_SIZE = 16 * 1024  # what every peer accepts


class Frame(NamedTuple):
    """One frame as it was received. A HEADERS frame includes its CONTINUATION frames."""

    type: int
    flags: int
    stream_id: int
    raw: bytes
    block: bytes = b""  # the header block, if this is a HEADERS frame

    @property
    def payload(self) -> bytes:
        return self.raw[_HEAD.size :]

    @property
    def content(self) -> bytes:
        """The payload of a DATA or HEADERS frame, without padding or priority."""
        payload = self.payload
        if self.flags & _PADDED:
            if not payload or payload[0] >= len(payload):
                raise ProtocolError("an HTTP/2 frame has more padding than payload")
            payload = payload[1 : len(payload) - payload[0]]
        return payload[5:] if self.type == HEADERS and self.flags & _PRIORITY else payload


class Decoder:
    """Splits one direction into whole frames. Pass each HEADERS frame to `headers`, in order."""

    def __init__(self, *, from_client: bool) -> None:
        self._preface = PREFACE if from_client else b""  # what is still to come of it
        self._buffer = bytearray()
        self._unfinished: list[Frame] = []  # the frames of a header block so far
        self._unfinished_size = 0
        self._fields = hpack.Decoder(MAX_HEADER_BLOCK)
        self._fields.max_allowed_table_size = MAX_HEADER_BLOCK  # the real peer sets the limit

    def receive(self, data: bytes | bytearray | memoryview) -> Iterator[Frame]:
        buffer = self._buffer
        buffer += data
        if self._preface:
            size = min(len(buffer), len(self._preface))
            if buffer[:size] != self._preface[:size]:
                raise ProtocolError("the client does not speak HTTP/2")
            self._preface = self._preface[size:]
            del buffer[:size]
        while len(buffer) >= _HEAD.size:
            word, flags, stream_id = _HEAD.unpack_from(buffer)
            end = _HEAD.size + (word >> 8)
            if len(buffer) < end:
                return
            frame = Frame(word & 0xFF, flags, stream_id & _ID_MASK, bytes(buffer[:end]))
            del buffer[:end]
            if not (self._unfinished or frame.type in (HEADERS, CONTINUATION)):
                yield frame
            elif whole := self._add_to_block(frame):
                yield whole

    def headers(self, frame: Frame) -> list[Header]:
        try:
            return self._fields.decode(frame.block, raw=True)  # type: ignore[return-value]
        except hpack.HPACKError:
            raise ProtocolError("malformed HTTP/2 header block") from None

    def _add_to_block(self, frame: Frame) -> Frame | None:
        parts = self._unfinished
        expected = (CONTINUATION, parts[0].stream_id) if parts else (HEADERS, frame.stream_id)
        if (frame.type, frame.stream_id) != expected:
            raise ProtocolError("an HTTP/2 header block is interrupted")
        parts.append(frame)
        self._unfinished_size += len(frame.raw)
        if self._unfinished_size > MAX_HEADER_BLOCK:
            raise LimitExceeded(f"HTTP/2 header block over {MAX_HEADER_BLOCK} bytes")
        if not frame.flags & _END_HEADERS:
            return None
        self._unfinished, self._unfinished_size = [], 0
        block = b"".join([parts[0].content, *(part.payload for part in parts[1:])])
        return parts[0]._replace(raw=b"".join([part.raw for part in parts]), block=block)


def encode(kind: int, flags: int, stream_id: int, payload: bytes) -> bytes:
    return _HEAD.pack(len(payload) << 8 | kind, flags, stream_id) + payload


def encode_window_update(stream_id: int, size: int) -> bytes:
    return encode(WINDOW_UPDATE, 0, stream_id, size.to_bytes(4))


def encode_headers(stream_id: int, headers: Iterable[Header], flags: int = 0) -> bytes:
    """The fields are plain literals, so the frames leave the receiver's HPACK table as it is."""
    block = b"".join([b"\0" + _string(name) + _string(value) for name, value in headers])
    frames, kind = [], HEADERS
    while len(block) > _PAYLOAD_SIZE:
        frames.append(encode(kind, flags, stream_id, block[:_PAYLOAD_SIZE]))
        block, kind, flags = block[_PAYLOAD_SIZE:], CONTINUATION, 0
    return b"".join([*frames, encode(kind, flags | _END_HEADERS, stream_id, block)])


def _string(text: bytes) -> bytes:
    size = len(text)
    return (size.to_bytes() if size < 127 else bytes(hpack.hpack.encode_integer(size, 7))) + text
