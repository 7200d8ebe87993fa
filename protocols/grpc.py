"""What gRPC adds to HTTP/2: length-prefixed messages, deadlines and a status."""

import math
import re
import struct
from collections.abc import Iterable, Iterator
from enum import IntEnum
from urllib.parse import quote, unquote

from .errors import LimitExceeded, ProtocolError

MAX_MESSAGE = 16 * 1024 * 1024
RESPONSE_HEADERS = ((b":status", b"200"), (b"content-type", b"application/grpc"))
_PREFIX = struct.Struct("!BI")
_MAX_TIMEOUT = 99_999_999
_TIME_UNITS = {b"H": 3600, b"M": 60, b"S": 1, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}

Header = tuple[bytes, bytes]


class Code(IntEnum):
    """The common gRPC status codes. A peer may send others."""

    OK = 0
    UNKNOWN = 2
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    RESOURCE_EXHAUSTED = 8
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14


def request_headers(path: str, timeout: float) -> list[Header]:
    return [
        (b":method", b"POST"),
        (b":scheme", b"http"),
        (b":authority", b"localhost"),
        (b":path", path.encode()),
        (b"content-type", b"application/grpc"),
        (b"te", b"trailers"),
        (b"grpc-timeout", _format_timeout(timeout)),
    ]


def _format_timeout(seconds: float) -> bytes:
    """`grpc-timeout` allows eight digits, so a long timeout is given in seconds."""
    if seconds * 1000 <= _MAX_TIMEOUT:
        return b"%dm" % (seconds * 1000)
    return b"%dS" % min(seconds, _MAX_TIMEOUT)


def parse_timeout(headers: Iterable[Header]) -> float:
    found = re.fullmatch(rb"(\d{1,8})([HMSmun])", dict(headers).get(b"grpc-timeout", b""))
    return int(found[1]) * _TIME_UNITS[found[2]] if found else math.inf


def status_headers(code: int, message: str = "") -> list[Header]:
    return [(b"grpc-status", b"%d" % code), (b"grpc-message", quote(message).encode())]


def parse_status(headers: Iterable[Header]) -> tuple[int, str]:
    fields = dict(headers)
    code = fields.get(b"grpc-status", b"")
    if not re.fullmatch(rb"\d{1,3}", code):
        raise ProtocolError("the answer has no gRPC status")
    return int(code), unquote(fields.get(b"grpc-message", b""))


def encode_message(message: bytes) -> bytes:
    return _PREFIX.pack(0, len(message)) + message


class MessageDecoder:
    """Splits the body of one gRPC request or response into its messages."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def receive(self, data: bytes) -> Iterator[bytes]:
        self._buffer += data
        while len(self._buffer) >= _PREFIX.size:
            compressed, size = _PREFIX.unpack_from(self._buffer)
            if compressed:
                raise ProtocolError("compressed gRPC messages are not supported")
            if size > MAX_MESSAGE:
                raise LimitExceeded(f"gRPC message over {MAX_MESSAGE} bytes")
            end = _PREFIX.size + size
            if len(self._buffer) < end:
                return
            message = bytes(self._buffer[_PREFIX.size : end])
            del self._buffer[:end]
            yield message
