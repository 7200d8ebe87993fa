"""gRPC's length-prefixed messages, and its status and timeout headers."""

from contextlib import suppress
from unittest.mock import patch

from streamsrv.protocols import grpc
from streamsrv.protocols.errors import ProtocolError
from .splitting import decode_both_ways

_LIMIT = 256  # replaces the parser's limit, so that short inputs can exceed it

SEEDS = [
    grpc.encode_message(b"hello") + grpc.encode_message(b""),
    grpc.encode_message(bytes(_LIMIT)),
    b"5 not%20found%ff",
    b"100m",
]


def check(data: bytes) -> None:
    with patch.object(grpc, "MAX_MESSAGE", _LIMIT):
        messages, _ = decode_both_ways(grpc.MessageDecoder, data, _LIMIT + 4)
    assert all(len(message) <= _LIMIT for message in messages)
    assert data.startswith(b"".join(map(grpc.encode_message, messages)))

    assert grpc.parse_timeout([(b"grpc-timeout", data)]) >= 0
    code, _, message = data.partition(b" ")
    status = None
    with suppress(ProtocolError):
        status = grpc.parse_status([(b"grpc-status", code), (b"grpc-message", message)])
    assert not status or grpc.parse_status(grpc.status_headers(*status)) == status
