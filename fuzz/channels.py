"""Channel messages, and the WebSocket frames around them. The first byte picks the framing."""

from unittest.mock import patch

from wsproto.frame_protocol import FrameProtocol, ParseFailed

from streamsrv.protocols import channels, websocket
from streamsrv.protocols.channels import ChannelClosed, ChannelData, Framing
from streamsrv.protocols.errors import ProtocolError
from .splitting import cut, held

_FRAMINGS = [Framing(), Framing(close_signal=True), Framing(base64=True)]
_LIMIT = 256  # replaces the parser's limit, so that short inputs can exceed it
_SEPARATOR = b"|"

SEEDS = [
    b"\0\0hello|\4{}||\xff\0",
    b"\1\0hello|\xff\0|\xff\4|\xff|\1",
    b"\2" + b"0aGVsbG8=|4e30=|0aGVs\r\nbG8=|0|!",
    b"\1\x82\x82\0\0\0\0\xff\0\x02\x81abcd\x61\x80\x81abcd\x09\x88\x80abcd",
]

ChannelBytes = list[tuple[int, bytes | None]]  # (channel, one byte), or (channel, None) for a close


def decode(framing: Framing, fragments: list[tuple[bytes, bool]]) -> tuple[ChannelBytes, bool]:
    decoder = channels.Decoder(framing)
    decoded: ChannelBytes = []
    for fragment, last in fragments:
        try:
            event = decoder.receive(fragment, last)
        except ProtocolError:
            return decoded, True
        assert held(decoder) <= (_LIMIT if framing.base64 else 1)
        if isinstance(event, ChannelClosed):
            decoded.append((event.channel, None))
        elif isinstance(event, ChannelData):
            decoded += [(event.channel, bytes([byte])) for byte in event.data]
    return decoded, False


def unframe(pieces: list[bytes]) -> tuple[list[tuple[bytes, bool]], bool]:
    codec, fragments = websocket.Codec(client=False), []
    try:
        for piece in pieces:
            for event in codec.receive(piece):
                if isinstance(event, websocket.Fragment):
                    fragments.append((event.data, event.last))
    except ProtocolError:
        return fragments, True
    return fragments, False


def unframe_by_wsproto(data: bytes) -> tuple[list[tuple[bytes, bool]], bool]:
    frames, fragments = FrameProtocol(client=False, extensions=[]), []
    frames.receive_bytes(data)
    try:
        for opcode, payload, _, last in frames.received_frames():
            if not opcode.iscontrol():
                fragments.append((payload.encode() if isinstance(payload, str) else payload, last))
    except ParseFailed:
        return fragments, True
    return fragments, False


def check(data: bytes) -> None:
    framing, data = _FRAMINGS[sum(data[:1]) % len(_FRAMINGS)], data[1:]
    messages = data.split(_SEPARATOR, 8)
    client = websocket.Codec(client=True)
    framed, rejected = unframe(cut(b"".join(client.message(b"", each) for each in messages)))
    assert not rejected
    with patch.object(channels, "MAX_BASE64_MESSAGE", _LIMIT):
        assert decode(framing, framed) == decode(framing, [(each, True) for each in messages])
        # Also parse the input as raw frames. The output before a rejection depends on the split.
        (whole, rejected), (split, split_rejected) = unframe([data]), unframe(cut(data))
        theirs, they_rejected = unframe_by_wsproto(data)
        assert rejected == split_rejected == they_rejected
        results = [decode(framing, fragments) for fragments in (whole, split, theirs)]
        assert rejected or results[0] == results[1] == results[2]
    prefix, body = channels.encode(framing, 2, data)
    event = channels.Decoder(framing).receive(prefix + body, True)
    assert event == ChannelData(2, data)
