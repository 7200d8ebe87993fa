import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamsrv.protocols import channels
from streamsrv.protocols.channels import ChannelClosed, ChannelData, Framing
from streamsrv.protocols.errors import ProtocolError
from .splits import splits

V5, BASE64 = Framing(close_signal=True), Framing(base64=True)


def receive(decoder, fragments):
    events = [decoder.receive(part, n == len(fragments)) for n, part in enumerate(fragments, 1)]
    return list(filter(None, events))


@pytest.mark.parametrize("framing", [Framing(), V5, BASE64])
@given(st.integers(0, 254), st.binary(max_size=30))
def test_a_message_survives_any_fragmentation(framing, channel, data):
    decoder = channels.Decoder(framing)
    for fragments in splits(b"".join(channels.encode(framing, channel, data))):
        events = receive(decoder, fragments)
        assert {event.channel for event in events} == {channel}
        assert b"".join(event.data for event in events) == data


def test_only_v5_has_the_close_signal():
    for fragments in splits(channels.encode_close(0)):
        assert receive(channels.Decoder(V5), fragments) == [ChannelClosed(0)]
    assert receive(channels.Decoder(Framing()), [b"\xff\0"]) == [ChannelData(255, b"\0")]


@pytest.mark.parametrize("message", [b"\xff", b"\xff\0\0", b"\xff\5"])
def test_a_bad_close_signal_is_rejected(message):
    for fragments in splits(message):
        with pytest.raises(ProtocolError, match="close signal"):
            receive(channels.Decoder(V5), fragments)


def test_bad_base64_is_skipped_and_wrapped_lines_are_read():
    decoder = channels.Decoder(BASE64)
    for message in (b"", b"0a", b"0!!!!", b"\xff", b"\n"):
        assert receive(decoder, [message]) == []
    assert receive(decoder, [b"0aGVs\r\nbG8=\n"]) == [ChannelData(0, b"hello")]


@pytest.mark.parametrize("channel", [0, 200])
def test_a_long_base64_message_is_passed_on_as_it_arrives(channel):
    decoder, data, events = channels.Decoder(BASE64), random.Random(0).randbytes(200_001), []
    message = b"".join(channels.encode(BASE64, channel, data))
    for start in range(0, len(message), 7001):
        events.append(decoder.receive(message[start : start + 7001] + b"\n", last=False))
        assert decoder.held < channels.MAX_BASE64_MESSAGE
    events = [*filter(None, events), decoder.receive(b"", last=True)]
    assert {event.channel for event in events} == {channel}
    assert b"".join(event.data for event in events) == data


def test_a_long_base64_message_is_skipped_from_its_first_bad_block():
    decoder, block = channels.Decoder(BASE64), b"A" * channels.MAX_BASE64_MESSAGE
    events = receive(decoder, [b"0" + block, b"!" + block, block])
    assert events == [ChannelData(0, bytes(len(block) * 3 // 4))]
    assert receive(decoder, [b"1aGk="]) == [ChannelData(1, b"hi")]
