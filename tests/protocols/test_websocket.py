"""Our codec against two others: wsproto as shipped, and the websockets package."""

from itertools import groupby

import pytest
from hypothesis import given
from hypothesis import strategies as st
from websockets.frames import Frame, Opcode
from websockets.protocol import Protocol, Side
from wsproto.frame_protocol import FrameProtocol, XorMaskerSimple

from streamsrv.protocols import websocket
from streamsrv.protocols.errors import ProtocolError
from .splits import decode, splits

both_roles = pytest.mark.parametrize("client", [False, True])


def messages(events):
    found, gathered = [], b""
    for event in events:
        gathered += event.data
        if event.last:
            found.append(gathered.decode() if event.text else gathered)
            gathered = b""
    return found


@given(st.binary(min_size=4, max_size=4), st.lists(st.binary(max_size=67)))
def test_unmasking_in_c_agrees_with_wsproto_on_odd_splits(key, pieces):
    ours, theirs = websocket._Masker(key), XorMaskerSimple(key)
    for piece in pieces:
        assert ours.process(bytearray(piece)) == theirs.process(bytearray(piece))


def test_the_masker_of_wsproto_is_not_used(monkeypatch):
    wire = FrameProtocol(client=True, extensions=[]).send_data("hello")
    monkeypatch.delattr(XorMaskerSimple, "process")
    assert messages(decode(websocket.Codec(client=False), [wire])) == ["hello"]


@both_roles
@given(st.lists(st.binary(max_size=140) | st.text(max_size=9), max_size=3))
def test_messages_from_wsproto_survive_any_split(client, sent):
    peer = FrameProtocol(client=not client, extensions=[])
    wire = b"".join(
        peer.send_data(message[:3], fin=False) + peer.send_data(message[3:]) for message in sent
    )
    for pieces in splits(wire):
        assert messages(decode(websocket.Codec(client=client), pieces)) == sent


@both_roles
@given(st.lists(st.tuples(st.binary(max_size=140), st.booleans()), max_size=4))
def test_whole_and_fragmented_messages_may_take_turns(client, sent):
    peer, wire = FrameProtocol(client=not client, extensions=[]), b""
    for message, whole in sent:
        wire += peer.send_data(message, fin=whole) + (b"" if whole else peer.send_data(b""))
    for pieces in splits(wire):
        events = decode(websocket.Codec(client=client), pieces)
        assert messages(events) == [message for message, _ in sent]


def test_nothing_is_read_after_a_close():
    client = websocket.Codec(client=True)
    wire = client.control(websocket.Close()) + client.message(b"", b"late") * 3
    for pieces in splits(wire):
        assert decode(websocket.Codec(client=False), pieces) == [websocket.Close()]


@both_roles
@pytest.mark.parametrize("size", [0, 124, 125, 126, 65534, 65535, 65536])
def test_websockets_reads_what_we_write(client, size):
    codec, data = websocket.Codec(client=client), (b"0123456789" * 7000)[:size]
    peer = Protocol(Side.SERVER if client else Side.CLIENT)
    peer.receive_data(codec.message(b"\1", memoryview(data)) + codec.message(b"1", data, text=True))
    for event in (websocket.Ping(b"a"), websocket.Pong(b"b"), websocket.Close(1011, "why")):
        peer.receive_data(codec.control(event))
    assert [(frame.opcode, frame.data) for frame in peer.events_received()] == [
        (Opcode.BINARY, b"\1" + data),
        (Opcode.TEXT, b"1" + data),
        (Opcode.PING, b"a"),
        (Opcode.PONG, b"b"),
        (Opcode.CLOSE, b"\x03\xf3why"),
    ]


def test_a_long_close_reason_is_cut_between_characters():
    wire = websocket.Codec(client=False).control(websocket.Close(1011, "é" * 100))
    assert decode(websocket.Codec(client=True), [wire]) == [websocket.Close(1011, "é" * 61)]


def test_a_ping_may_come_inside_a_message():
    frames = [Frame(Opcode.BINARY, b"a", False), Frame(Opcode.PING, b"?"), Frame(Opcode.CONT, b"b")]
    for pieces in splits(b"".join(frame.serialize(mask=True) for frame in frames)):
        events = decode(websocket.Codec(client=False), pieces)
        kinds = [kind for kind, _ in groupby(map(type, events))]
        assert kinds == [websocket.Fragment, websocket.Ping, websocket.Fragment]
        events.remove(websocket.Ping(b"?"))
        assert messages(events) == [b"ab"]


@pytest.mark.parametrize(
    "wire",
    [
        pytest.param(b"\x82\x01a", id="unmasked"),
        pytest.param(b"\xc2\x80\0\0\0\0", id="reserved bit"),
        pytest.param(b"\x83\x80\0\0\0\0", id="unknown opcode"),
        pytest.param(b"\x80\x80\0\0\0\0", id="continuation of nothing"),
        pytest.param(b"\x81\x81\0\0\0\0\xff", id="text that is not UTF-8"),
        pytest.param(b"\x89\xfe\0\x7e\0\0\0\0", id="long ping"),
        pytest.param(b"\x82\xfe\0\1\0\0\0\0a", id="length in more bytes than it needs"),
        pytest.param(b"\x82\xff\x80" + bytes(11), id="length with its top bit set"),
        pytest.param(b"\x02\x80\0\0\0\0\x82\x81\0\0\0\0a", id="message inside another"),
    ],
)
def test_bad_frames_are_rejected(wire):
    for pieces in splits(wire):
        with pytest.raises(ProtocolError):
            decode(websocket.Codec(client=False), pieces)
