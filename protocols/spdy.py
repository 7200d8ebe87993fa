"""SPDY/3.1 frames as Kubernetes uses them: no flow control, no priorities, no server push."""

import struct
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from pkgutil import get_data

from .errors import LimitExceeded, ProtocolError
from .work import Work

UPGRADE = "SPDY/3.1"
VERSION_HEADER = "X-Stream-Protocol-Version"
ACCEPTED_VERSIONS_HEADER = "X-Accepted-Stream-Protocol-Versions"

MAX_DATA_FRAME = 0xFFFFFF  # all that the length field allows, as data frames are never buffered
MAX_CONTROL_FRAME = 64 * 1024
MAX_HEADER_BLOCK = 64 * 1024  # after decompression
MAX_HEADERS = 100

# SPDY/3 section 2.6.10.1
_DICTIONARY = get_data(__package__, "spdy3-dictionary.bin") or b""
_HEAD = struct.Struct("!II")  # section 2.2
_CONTROL = 0x8000_0000
_VERSION = 3
_ID_MASK = 0x7FFF_FFFF
_FIN = 0x01
_SYNC_FLUSH = b"\0\0\xff\xff"  # how a compressed header block ends
_WINDOW = 32 * 1024  # how far back deflate data can refer
_BLOCK_BYTES_PER_UNIT = 512  # inflating and parsing this much is one unit of work


class FrameType(IntEnum):
    """The types of control frame that are not ignored (section 2.6)."""

    SYN_STREAM = 1
    SYN_REPLY = 2
    RST_STREAM = 3
    PING = 6
    GOAWAY = 7
    HEADERS = 8


class ResetStatus(IntEnum):
    """Why a stream was reset (section 2.6.3)."""

    PROTOCOL_ERROR = 1
    REFUSED_STREAM = 3
    CANCEL = 5


@dataclass(slots=True)
class Data:
    """A data frame or, when received, as much of one as has arrived."""

    stream_id: int
    data: bytes | bytearray | memoryview
    fin: bool = False


@dataclass(frozen=True, slots=True)
class SynStream:
    """Opens a stream. Its headers say what the stream is for."""

    stream_id: int
    headers: Mapping[str, str]
    fin: bool = False


@dataclass(frozen=True, slots=True)
class SynReply:
    """Accepts a stream that the peer opened."""

    stream_id: int
    headers: Mapping[str, str] = field(default_factory=dict)
    fin: bool = False


@dataclass(frozen=True, slots=True)
class Headers:
    """More headers for an open stream. Only its `fin` flag matters here."""

    stream_id: int
    headers: Mapping[str, str]
    fin: bool = False


@dataclass(frozen=True, slots=True)
class RstStream:
    """Refuses a stream, or ends it in both directions."""

    stream_id: int
    status: int = ResetStatus.CANCEL


@dataclass(frozen=True, slots=True)
class Ping:
    """A ping, or its echo. A client's pings have odd ids, and a server's have even ones."""

    id: int


@dataclass(frozen=True, slots=True)
class GoAway:
    """The sender is closing the connection."""

    last_stream_id: int = 0
    status: int = 0  # 1 is a protocol error


Frame = Data | SynStream | SynReply | Headers | RstStream | Ping | GoAway


def data_head(stream_id: int, size: int, fin: bool = False) -> bytes:
    if size > MAX_DATA_FRAME:
        raise ValueError(f"a SPDY frame holds at most {MAX_DATA_FRAME} bytes")
    return _HEAD.pack(stream_id, fin << 24 | size)


def encode_data(stream_id: int, data: bytes | bytearray | memoryview, fin: bool = False) -> bytes:
    return data_head(stream_id, len(data), fin) + data


def encode_control(frame_type: int, payload: bytes, fin: bool = False) -> bytes:
    return _HEAD.pack(_CONTROL | _VERSION << 16 | frame_type, fin << 24 | len(payload)) + payload


class Encoder:
    """Encodes one direction's frames. They share a zlib stream: send them all, in order."""

    def __init__(self) -> None:
        self._started = False

    def encode(self, frame: Frame) -> bytes:
        match frame:
            case Data(stream_id, data, fin):
                return encode_data(stream_id, data, fin)
            case SynStream(stream_id, headers, fin):
                payload = struct.pack("!I6x", stream_id) + self._compress(headers)
                return encode_control(FrameType.SYN_STREAM, payload, fin)
            case SynReply(stream_id, headers, fin) | Headers(stream_id, headers, fin):
                kind = FrameType.SYN_REPLY if isinstance(frame, SynReply) else FrameType.HEADERS
                return encode_control(kind, stream_id.to_bytes(4) + self._compress(headers), fin)
            case RstStream(stream_id, status):
                return encode_control(FrameType.RST_STREAM, _HEAD.pack(stream_id, status))
            case Ping(ping_id):
                return encode_control(FrameType.PING, ping_id.to_bytes(4))
            case GoAway(last_stream_id, status):
                return encode_control(FrameType.GOAWAY, _HEAD.pack(last_stream_id, status))

    def _compress(self, headers: Mapping[str, str]) -> bytes:
        block = len(headers).to_bytes(4)
        for name, value in headers.items():
            for text in (name.lower().encode("latin-1"), value.encode("latin-1")):
                block += len(text).to_bytes(4) + text
        # A compressor is too large to keep for a few short headers. Each block gets a new one,
        # and after the first they add raw deflate data (negative `wbits`) to the same stream.
        if self._started:
            deflate = zlib.compressobj(wbits=-11, memLevel=1)
        else:
            deflate = zlib.compressobj(wbits=11, memLevel=1, zdict=_DICTIONARY)
        self._started = True
        return deflate.compress(block) + deflate.flush(zlib.Z_SYNC_FLUSH)


class _Inflater:
    """Decompresses one direction's header blocks, which share a zlib stream.

    A decompressor would be a third of an idle session's memory. After a flush none is kept, since
    a new one can go on from the history alone, taking what follows as raw deflate data.
    """

    def __init__(self) -> None:
        self._stream: zlib._Decompress | None = zlib.decompressobj(zdict=_DICTIONARY)
        self._history = _DICTIONARY

    def inflate(self, compressed: bytes) -> bytes:
        stream = self._stream or zlib.decompressobj(-zlib.MAX_WBITS, self._history)
        block = stream.decompress(compressed, MAX_HEADER_BLOCK + 1)
        if len(block) > MAX_HEADER_BLOCK:
            raise LimitExceeded(f"SPDY header block over {MAX_HEADER_BLOCK} bytes")
        if stream.unused_data:
            raise ProtocolError("SPDY header block after the end of the zlib stream")
        self._history = (self._history + block)[-_WINDOW:]
        self._stream = None if compressed.endswith(_SYNC_FLUSH) and not stream.eof else stream
        return block


class Decoder:
    """Decodes one direction's frames. It buffers control frames, but never a whole data frame."""

    def __init__(self, work: Work | None = None) -> None:
        self.unparsed = b""  # input that `work` did not allow for
        self._work = work or Work()
        self._inflater = _Inflater()
        self._partial = bytearray()  # an incomplete frame head or control frame payload
        self._head: tuple[int, bool] | None = None  # the current frame's first word and FIN flag
        self._remaining = 0

    @property
    def held(self) -> int:
        return len(self.unparsed) + len(self._partial)

    def receive(self, data: bytes | bytearray | memoryview) -> Iterator[Frame]:
        """Yield the frames in `data`. A `Data` frame holds a view of it, not a copy."""
        if self.unparsed:
            data, self.unparsed = self.unparsed + data, b""
        view, work = memoryview(data), self._work
        while view or (self._head and not self._remaining):
            if self._head is None:
                if work.left <= 0:
                    self.unparsed = view.tobytes()
                    return
                work.left -= 1
                if len(view) > _HEAD.size and not self._partial:
                    word, length = _HEAD.unpack_from(view)
                    end = _HEAD.size + length
                    # Nearly every frame is data that has arrived whole and has no flag.
                    if 0 < word < _CONTROL and end <= len(view) and length <= MAX_DATA_FRAME:
                        yield Data(word, view[_HEAD.size : end])
                        view = view[end:]
                        continue
                view = self._read_head(view)
                continue
            word, fin = self._head
            piece, view = view[: self._remaining], view[self._remaining :]
            self._remaining -= len(piece)
            if not self._remaining:
                self._head = None
            if not word & _CONTROL:
                yield Data(word, piece, fin and not self._remaining)
                continue
            self._partial += piece
            if not self._remaining:
                payload, self._partial = bytes(self._partial), bytearray()
                if frame := self._parse_control(word & 0xFFFF, payload, fin):
                    yield frame

    def _read_head(self, view: memoryview) -> memoryview:
        missing = _HEAD.size - len(self._partial)
        if len(view) < missing:
            self._partial += view
            return view[:0]
        head = self._partial + view[:missing] if self._partial else view
        word, flags_and_length = _HEAD.unpack_from(head)
        self._partial.clear()
        self._head = word, bool(flags_and_length >> 24 & _FIN)
        self._remaining = flags_and_length & MAX_DATA_FRAME
        if word & _CONTROL:
            if (version := word >> 16 & 0x7FFF) != _VERSION:
                raise ProtocolError(f"unsupported SPDY version {version}")
            if self._remaining > MAX_CONTROL_FRAME:
                raise LimitExceeded(f"SPDY control frame over {MAX_CONTROL_FRAME} bytes")
        elif word == 0:
            raise ProtocolError("SPDY data frame on stream 0")
        return view[missing:]

    def _parse_control(self, frame_type: int, payload: bytes, fin: bool) -> Frame | None:
        try:
            match frame_type:
                case FrameType.SYN_STREAM:
                    return SynStream(_stream_id(payload), self._headers(payload[10:]), fin)
                case FrameType.SYN_REPLY:
                    return SynReply(_stream_id(payload), self._headers(payload[4:]), fin)
                case FrameType.HEADERS:
                    return Headers(_stream_id(payload), self._headers(payload[4:]), fin)
                case FrameType.RST_STREAM:
                    return RstStream(_stream_id(payload), _HEAD.unpack(payload)[1])
                case FrameType.PING:
                    return Ping(*struct.unpack("!I", payload))
                case FrameType.GOAWAY:
                    return GoAway(*_HEAD.unpack(payload))
        except (struct.error, zlib.error) as error:
            name = FrameType(frame_type).name
            raise ProtocolError(f"malformed SPDY {name} frame: {error}") from None
        # Go peers ignore SETTINGS and WINDOW_UPDATE; section 2.2.1 says to ignore unknown types.
        return None

    def _headers(self, compressed: bytes) -> dict[str, str]:
        block = self._inflater.inflate(compressed)
        self._work.left -= 4 + (len(compressed) + len(block)) // _BLOCK_BYTES_PER_UNIT
        headers = parse_header_block(block)
        self._work.left -= int.from_bytes(block[:4]) // 2  # names may repeat, so not `len(headers)`
        return headers


def parse_header_block(block: bytes) -> dict[str, str]:
    count = int.from_bytes(block[:4])
    if count > MAX_HEADERS:
        raise LimitExceeded(f"more than {MAX_HEADERS} SPDY headers")
    texts, end = [], 4
    for _ in range(2 * count):
        start = end + 4
        end = start + int.from_bytes(block[end:start])
        texts.append(block[start:end].decode("latin-1"))
    if end != len(block):
        raise ProtocolError("the lengths in a SPDY header block do not add up")
    return {name.lower(): value for name, value in zip(texts[::2], texts[1::2], strict=True)}


def _stream_id(payload: bytes) -> int:
    stream_id: int = struct.unpack_from("!I", payload)[0] & _ID_MASK
    if stream_id == 0:
        raise ProtocolError("SPDY control frame on stream 0")
    return stream_id
