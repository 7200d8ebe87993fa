import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamsrv.protocols import remotecommand, status
from streamsrv.protocols.errors import LimitExceeded, ProtocolError
from streamsrv.protocols.remotecommand import ResizeDecoder, TerminalSize, Version, encode_resize
from streamsrv.protocols.status import Exited, Failed
from .splits import decode, splits

SIDES = st.integers(0, 0xFFFF)
V4 = Version(status=True)


@given(st.lists(st.builds(TerminalSize, SIDES, SIDES), max_size=3))
def test_sizes_survive_any_split(sizes):
    for pieces in splits(b"".join(map(encode_resize, sizes))):
        assert decode(ResizeDecoder(), pieces) == sizes


def test_sizes_are_read_as_go_reads_them():
    for pieces in splits(' {"width": 3, "é}": [{}], "HEIGHT": 4}{"Width":5}\r\n'.encode()):
        assert decode(ResizeDecoder(), pieces) == [(3, 4), (5, 0)]


@pytest.mark.parametrize(
    "message", [b"[]", b'{"Width":-1}', b'{"Width":65536}', b'{"Width":1.5}', b'{"Width":true}']
)
def test_a_bad_size_is_rejected(message):
    with pytest.raises(ProtocolError):
        decode(ResizeDecoder(), [message])


def test_a_resize_message_has_a_limit():
    longest = b'{"Width":1'.ljust(remotecommand.MAX_RESIZE_MESSAGE - 1) + b"}"
    assert decode(ResizeDecoder(), [longest]) == [(1, 0)]
    for message in (longest[:-1] + b" }", b'{"a":' + b"[" * 2000):
        with pytest.raises(LimitExceeded):
            decode(ResizeDecoder(), [message])


def test_the_order_of_the_client_decides_the_version():
    assert remotecommand.negotiate(["x", "b", "a"], ["a", "b"]) == "b"
    assert remotecommand.negotiate(["x"], ["a"]) is None


def test_every_exit_code_survives():
    for code in range(256):
        assert status.decode(status.encode(Exited(code), V4), V4) == Exited(code)


@pytest.mark.parametrize("code", [-1, 256])
def test_a_code_beyond_one_byte_is_still_a_failure(code):
    assert status.decode(status.encode(Exited(code), V4), V4) == Exited(255)


@pytest.mark.parametrize("version", [V4, Version()])
@given(st.text('aé%+ \n\0"😀'))
def test_a_failure_keeps_its_message(version, why):
    result = status.decode(status.encode(Failed(why), version), version)
    assert result == Failed(f"Internal error occurred: {why}")


@pytest.mark.parametrize("result", [Exited(0), Exited(10), Failed("why")])
def test_a_status_cut_at_any_byte_is_an_error(result):
    whole = status.encode(result, V4)
    for size in range(len(whole)):
        with pytest.raises(ProtocolError):
            status.decode(whole[:size], V4)


@pytest.mark.parametrize("data", [b"[]", b"null", b'{"status":"","reason":"NonZeroExitCode"}'])
def test_json_that_is_no_status_is_an_error(data):
    with pytest.raises(ProtocolError, match="unreadable status"):
        status.decode(data, V4)
