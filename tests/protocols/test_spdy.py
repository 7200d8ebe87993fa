import random
import struct
import tracemalloc
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fuzz.spdy_frames import encode, join_data
from streamsrv.protocols import spdy
from streamsrv.protocols.errors import LimitExceeded, ProtocolError
from .splits import decode, splits

IDS = st.integers(1, 2**31 - 1)
WORDS = st.integers(0, 2**32 - 1)
HEADERS = st.dictionaries(
    st.text("abcxyz-", max_size=8), st.text(st.characters(max_codepoint=255), max_size=8)
)
FRAMES = st.one_of(
    st.builds(spdy.Data, IDS, st.binary(max_size=20), st.booleans()),
    *(
        st.builds(kind, IDS, HEADERS, st.booleans())
        for kind in (spdy.SynStream, spdy.SynReply, spdy.Headers)
    ),
    st.builds(spdy.RstStream, IDS, WORDS),
    st.builds(spdy.Ping, WORDS),
    st.builds(spdy.GoAway, IDS, WORDS),
)


def reply(block):
    deflate = zlib.compressobj(zdict=spdy._DICTIONARY)
    compressed = deflate.compress(block) + deflate.flush(zlib.Z_SYNC_FLUSH)
    return spdy.encode_control(spdy.FrameType.SYN_REPLY, b"\0\0\0\1" + compressed)


@given(st.lists(FRAMES, max_size=4))
def test_frames_survive_any_split(frames):
    for pieces in splits(encode(*frames)):
        assert join_data(decode(spdy.Decoder(), pieces)) == join_data(frames)


def test_the_largest_data_frame_is_passed_on_as_it_arrives():
    decoder, piece = spdy.Decoder(), bytes(0xFFFFFF // 255)
    assert decode(decoder, [struct.pack("!II", 1, 0x01FFFFFF)]) == []
    for number in range(1, 256):
        assert decode(decoder, [piece]) == [spdy.Data(1, piece, fin=number == 255)]
    with pytest.raises(ValueError):
        spdy.encode_data(1, bytes(0x1000000))


@pytest.mark.parametrize("kind", [4, 9, 0xF000])
def test_settings_window_updates_and_unknown_frames_are_skipped(kind):
    for pieces in splits(spdy.encode_control(kind, bytes(12)) + encode(spdy.Ping(1))):
        assert decode(spdy.Decoder(), pieces) == [spdy.Ping(1)]


@pytest.mark.parametrize(
    ("wire", "error", "cause"),
    [
        (b"\x80\2\0\6\0\0\0\4", ProtocolError, "version 2"),
        (bytes(8), ProtocolError, "stream 0"),
        (spdy.encode_control(3, bytes(8)), ProtocolError, "stream 0"),
        (spdy.encode_control(6, b"abc"), ProtocolError, "malformed SPDY PING"),
        (spdy.encode_control(2, b"\0\0\0\1not zlib"), ProtocolError, "malformed SPDY SYN_REPLY"),
        (reply(b"\0\0\0\1\xff\xff\xff\xff"), ProtocolError, "do not add up"),
        (reply(bytes(5)), ProtocolError, "do not add up"),
        (reply(b"\0\0\0\x65" + bytes(808)), LimitExceeded, "more than 100"),
        (b"\x80\3\0\1\0\1\0\1", LimitExceeded, "control frame over 65536"),
    ],
)
def test_bad_frames_are_rejected_with_their_cause(wire, error, cause):
    for pieces in splits(wire):
        with pytest.raises(error, match=cause):
            decode(spdy.Decoder(), pieces)


def test_a_header_block_at_both_limits_passes():
    headers = {f"{number:02}": "" for number in range(100)}
    headers["00"] = "x" * (spdy.MAX_HEADER_BLOCK - 4 - 100 * 10)
    frame = spdy.SynStream(1, headers)
    assert decode(spdy.Decoder(), [encode(frame)]) == [frame]


@pytest.mark.parametrize(
    "flushes", [[zlib.Z_SYNC_FLUSH], [zlib.Z_SYNC_FLUSH, zlib.Z_PARTIAL_FLUSH]]
)
def test_header_blocks_may_refer_to_any_earlier_one(flushes):
    chance, deflate = random.Random(0), zlib.compressobj(zdict=spdy._DICTIONARY)
    decoder, values = spdy.Decoder(), [chance.randbytes(1000) for _ in range(30)]
    for value in chance.choices(values, k=200):
        block = b"\0\0\0\1\0\0\0\6status" + len(value).to_bytes(4) + value
        payload = b"\0\0\0\1" + deflate.compress(block) + deflate.flush(chance.choice(flushes))
        (frame,) = decoder.receive(spdy.encode_control(spdy.FrameType.SYN_REPLY, payload))
        assert frame.headers == {"status": value.decode("latin-1")}


def test_encoded_header_blocks_are_one_zlib_stream():
    encoder, inflate = spdy.Encoder(), zlib.decompressobj(zdict=spdy._DICTIONARY)
    for number in range(1, 50):
        headers = {"content-type": "text/plain" * number}
        block = inflate.decompress(encoder.encode(spdy.SynReply(1, headers))[12:])
        assert spdy.parse_header_block(block) == headers


def test_a_zlib_bomb_is_never_inflated():
    wire = reply(bytes(16 * 2**20))
    tracemalloc.start()
    try:
        with pytest.raises(LimitExceeded, match="header block over"):
            decode(spdy.Decoder(), [wire])
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()
