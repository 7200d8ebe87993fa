"""The HTTP/2 frames of the CRI relay, and the request headers that it encodes anew."""

import hpack

from streamsrv.protocols import grpc, h2frames
from streamsrv.protocols.errors import ProtocolError
from .splitting import decode_both_ways

_HEADERS = grpc.request_headers("/runtime.v1.RuntimeService/Exec", 5)
_BLOCK = hpack.Encoder().encode(_HEADERS)
SEEDS = [
    h2frames.encode_headers(1, _HEADERS) + h2frames.encode(h2frames.DATA, 9, 1, b"\1request\0"),
    h2frames.encode(h2frames.HEADERS, 0x20, 3, bytes(5) + _BLOCK[:9])
    + h2frames.encode(h2frames.CONTINUATION, 4, 3, _BLOCK[9:])
    + h2frames.encode_window_update(0, 100),
]


def check(data: bytes) -> None:
    frames, _ = decode_both_ways(lambda: h2frames.Decoder(from_client=False), data, len(data))
    assert data.startswith(b"".join(frame.raw for frame in frames))
    fields = h2frames.Decoder(from_client=False)
    for frame in frames:
        if frame.type == h2frames.HEADERS:
            try:
                headers = fields.headers(frame)
            except ProtocolError:
                return
            receiver = h2frames.Decoder(from_client=False)
            (again,) = receiver.receive(h2frames.encode_headers(frame.stream_id, headers))
            assert (again.stream_id, receiver.headers(again)) == (frame.stream_id, headers)
