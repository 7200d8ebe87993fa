import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamsrv.protocols import grpc
from streamsrv.protocols.errors import LimitExceeded, ProtocolError
from .splits import decode, splits


@given(st.lists(st.binary(max_size=20), max_size=4))
def test_messages_survive_any_split(messages):
    for pieces in splits(b"".join(map(grpc.encode_message, messages))):
        assert decode(grpc.MessageDecoder(), pieces) == messages


@pytest.mark.parametrize(
    ("prefix", "error"), [(b"\1\0\0\0\0", ProtocolError), (b"\0\1\0\0\1", LimitExceeded)]
)
def test_a_compressed_or_huge_message_is_rejected_by_its_prefix(prefix, error):
    with pytest.raises(error):
        decode(grpc.MessageDecoder(), [prefix])


@given(st.integers(0, 16), st.text('aé%+ \n\0"😀'))
def test_a_status_survives_in_printable_headers(code, message):
    headers = grpc.status_headers(code, message)
    assert all(0x20 < byte < 0x7F for _, value in headers for byte in value)
    assert grpc.parse_status(headers) == (code, message)


def test_a_missing_status_is_not_success():
    with pytest.raises(ProtocolError):
        grpc.parse_status(grpc.RESPONSE_HEADERS)


@pytest.mark.parametrize(
    ("text", "seconds"), [(b"2H", 7200), (b"1500m", 1.5), (b"5", math.inf), (b"-1S", math.inf)]
)
def test_timeouts_are_read(text, seconds):
    assert grpc.parse_timeout([(b"grpc-timeout", text)]) == seconds


@given(st.floats(0, 10**7))
def test_a_timeout_survives(seconds):
    told = grpc.parse_timeout(grpc.request_headers("/a", seconds))
    assert told == pytest.approx(seconds, rel=1e-4, abs=2e-3)
