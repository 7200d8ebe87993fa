"""SPDY frames, from the bytes of a connection."""

from unittest.mock import patch

from streamsrv.protocols import spdy
from .splitting import decode_both_ways, feed


def encode(*frames: spdy.Frame) -> bytes:
    return b"".join(map(spdy.Encoder().encode, frames))


SEEDS = [
    encode(spdy.SynStream(1, {"streamtype": "error"}), spdy.SynStream(3, {"port": "80"}, True)),
    encode(spdy.SynReply(1), spdy.Headers(1, {"a": "b"}), spdy.RstStream(1)),
    encode(spdy.Data(1, b"hello"), spdy.Data(1, b"", True), spdy.Ping(1), spdy.GoAway(3)),
    spdy.encode_control(4, bytes(12)) + spdy.encode_control(9, bytes(8)),
]


def join_data(frames: list[spdy.Frame]) -> list[spdy.Frame]:
    """Merge adjacent data frames of a stream, since their boundaries have no meaning."""
    joined: list[spdy.Frame] = []
    for frame in frames:
        if isinstance(frame, spdy.Data):
            data, last = bytes(frame.data), joined[-1] if joined else None
            if isinstance(last, spdy.Data) and (last.stream_id, last.fin) == (frame.stream_id, 0):
                data = bytes(last.data) + data
                joined.pop()
            frame = spdy.Data(frame.stream_id, data, frame.fin)
        joined.append(frame)
    return joined


def check(data: bytes) -> None:
    with patch.object(spdy, "MAX_CONTROL_FRAME", 256):  # a limit that short inputs hit
        frames, _ = decode_both_ways(spdy.Decoder, data, 256, join_data)
    again, rejected = feed(spdy.Decoder(), [encode(*frames)], 0)
    assert not rejected
    assert join_data(again) == frames
