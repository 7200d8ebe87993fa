"""SPDY header blocks. Mutated zlib data is rarely valid, so the target compresses its input."""

import zlib
from unittest.mock import patch

from streamsrv.protocols import spdy
from streamsrv.protocols.errors import ProtocolError
from .spdy_frames import encode
from .splitting import decode_both_ways, feed

_LIMIT = 512  # replaces the parser's limit, so that short inputs can exceed it

SEEDS = [
    bytes(4),
    b"\0\0\0\1\0\0\0\x0astreamType\0\0\0\5stdin",
    b"\0\0\0\2\0\0\0\4port\0\0\0\x0280\0\0\0\1a\0\0\0\3b\0c",
    b"\0\0\0\1\0\0\0\1a\0\0\1\xf3" + bytes(499),
]


def check(block: bytes) -> None:
    deflate = zlib.compressobj(zdict=spdy._DICTIONARY)
    wire = b""
    for stream_id in (1, 3):  # the second block uses the first one's zlib state
        compressed = deflate.compress(block) + deflate.flush(zlib.Z_SYNC_FLUSH)
        wire += spdy.encode_control(spdy.FrameType.SYN_REPLY, stream_id.to_bytes(4) + compressed)
    with patch.object(spdy, "MAX_HEADER_BLOCK", _LIMIT):
        decoded = decode_both_ways(spdy.Decoder, wire, len(wire))
    try:
        headers = spdy.parse_header_block(block)
    except ProtocolError:
        assert decoded == ([], True)
        return
    frames = [spdy.SynReply(1, headers), spdy.SynReply(3, headers)]
    assert decoded == ((frames, False) if len(block) <= _LIMIT else ([], True))
    assert len(headers) <= spdy.MAX_HEADERS
    assert sum(8 + len(name) + len(value) for name, value in headers.items()) <= len(block) - 4
    assert feed(spdy.Decoder(), [encode(*frames)], 0) == (frames, False)
