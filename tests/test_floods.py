"""However many frames peers send, and of whatever kind, a turn of the event loop stays short.

Work is counted in function calls, and in bytes for what C code does. Nothing is timed.
"""

import base64
import socket
import sys
import zlib
from contextlib import AsyncExitStack, contextmanager
from itertools import count

import pytest
import trio
import trio.testing

from streamsrv.common import limits
from streamsrv.common.tasks import background
from streamsrv.protocols import channels, spdy
from streamsrv.protocols.remotecommand import Stream, TerminalSize, encode_resize
from streamsrv.wire.transport.budget import MIN_READ, Budget
from streamsrv.wire.transport.sockets import SocketLink
from streamsrv.wire.transport.spdy import SpdyConnection
from streamsrv.wire.transport.tunnelled import TunnelledSpdyConnection
from streamsrv.wire.transport.websocket import WebSocketConnection
from .session.harness import TRANSPORTS, open_node

PEERS = 12
FRAMES = 500
# A call takes about 0.2 µs.
MOST_CALLS = 20_000


class Turns(trio.abc.Instrument):
    """The most work that one turn has done."""

    def __init__(self):
        self.now = self.most = 0

    def before_io_wait(self, timeout):
        self.now, self.most = 0, max(self.most, self.now)

    def count_call(self, frame, event, argument):
        self.now += event in ("call", "c_call")


@contextmanager
def counting(*, calls=True):
    trio.lowlevel.add_instrument(turns := Turns())
    sys.setprofile(turns.count_call if calls else None)
    try:
        yield turns
    finally:
        sys.setprofile(None)
        trio.lowlevel.remove_instrument(turns)
        turns.before_io_wait(0)


def frame(first_byte, payload=b""):
    """A WebSocket frame from a client, masked with zeros."""
    size = len(payload)
    if size < 126:
        length = bytes([0x80 | size])
    else:
        length = b"\xfe" + size.to_bytes(2) if size < 2**16 else b"\xff" + size.to_bytes(8)
    return bytes([first_byte]) + length + bytes(4) + payload


WEBSOCKET_FLOODS = {
    "pongs": frame(0x8A) * FRAMES,
    "pings": frame(0x89) * (FRAMES // 2),
    "empty messages": frame(0x82) * FRAMES,
    "tiny messages": frame(0x82, b"\1x") * FRAMES,
    "fragments": frame(0x02, b"\1") + frame(0x00) * FRAMES + frame(0x80),
    "text": frame(0x81, b"\1x") * FRAMES,
    "unknown channels": frame(0x82, b"\x09x") * FRAMES,
    "close signals": frame(0x82, b"\xff\1") * FRAMES,
}


class SpdyPeer:
    """Makes frames. Stream 1 is for the data that must get through."""

    def __init__(self):
        self._deflate = zlib.compressobj(zdict=spdy._DICTIONARY)
        self._ids = count(1, 2)

    def block(self, headers=0, size=0):
        block = headers.to_bytes(4) + (bytes(4) + size.to_bytes(4) + bytes(size)) * headers
        return self._deflate.compress(block) + self._deflate.flush(zlib.Z_SYNC_FLUSH)

    def open(self, number=None, **block):
        self.last = number or next(self._ids)
        return spdy.encode_control(1, self.last.to_bytes(4) + bytes(6) + self.block(**block))

    def headers(self, **block):
        return spdy.encode_control(8, b"\0\0\0\1" + self.block(**block))

    def reset(self, number):
        return spdy.encode_control(3, number.to_bytes(4) + b"\0\0\0\5")


SPDY_FLOODS = {
    "empty data": (FRAMES, lambda peer: spdy.encode_data(1, b"")),
    "tiny data": (FRAMES, lambda peer: spdy.encode_data(99, b"x")),
    "settings": (FRAMES, lambda peer: spdy.encode_control(4, bytes(4))),
    "window updates": (FRAMES, lambda peer: spdy.encode_control(9, bytes(8))),
    "unknown types": (FRAMES, lambda peer: spdy.encode_control(77, b"")),
    "pings": (FRAMES // 2, lambda peer: spdy.encode_control(6, b"\0\0\0\1")),
    "resets": (FRAMES, lambda peer: peer.reset(99)),
    "many headers": (20, lambda peer: peer.headers(headers=100)),
    "streams opened and reset": (200, lambda peer: peer.open() + peer.reset(peer.last)),
    "invalid streams": (200, lambda peer: peer.open(2)),
}


def websocket_server(link, framing=channels.Framing(close_signal=True)):  # noqa: B008
    connection = WebSocketConnection(link, framing, client=False)
    connection.open_channel(1).discard_input()
    return connection, [connection.open_channel(0)]


def base64_server(link):
    return websocket_server(link, channels.Framing(base64=True))


def spdy_server(link, kind=SpdyConnection):
    connection, opened = kind(link, client=False), []
    connection.on_stream = lambda channel: opened.append(channel) or True
    return connection, opened


def tunnel_server(link):
    return spdy_server(link, TunnelledSpdyConnection)


def spdy_flood(times, make, text):
    peer = SpdyPeer()
    start = peer.open() + spdy.encode_data(1, text)
    return start + b"".join(make(peer) for _ in range(times)) + spdy.encode_data(1, text, fin=True)


async def flood(server, wire_around, *, calls=True, on_turns=lambda turns: None):
    """Every peer sends a text of its own before and after its flood, and both must arrive.

    The peers share one receive buffer, so a text would be overwritten if it were left there.
    """

    async def discard(link):
        async for _ in link:
            pass

    async def receive(opened, text):
        while not opened:
            await trio.lowlevel.checkpoint()
        assert b"".join([data async for data in opened[0]]) == text * 2

    budget, texts = Budget(64 * limits.MiB), [b"peer %d" % number for number in range(PEERS)]
    wires = [wire_around(text) for text in texts]
    async with AsyncExitStack() as stack, background() as peers:
        inputs = []
        for wire in wires:
            near, far = map(SocketLink, socket.socketpair())
            far.budget = budget
            connection, opened = server(far)
            await stack.enter_async_context(near)
            await peers.start(run, connection)
            inputs.append((near, wire, opened))
        with counting(calls=calls) as turns, trio.fail_after(60):
            on_turns(turns)
            async with trio.open_nursery() as nursery:
                for (near, wire, opened), text in zip(inputs, texts, strict=True):
                    peers.start_soon(near.send_all, wire)
                    peers.start_soon(discard, near)
                    nursery.start_soon(receive, opened, text)
    assert budget.used == 0
    return turns.most


async def run(connection, task_status):
    async with connection.running(ping=False):
        task_status.started()
        await trio.sleep_forever()


@pytest.mark.parametrize("kind", WEBSOCKET_FLOODS)
@pytest.mark.sampled
async def test_websocket(kind):
    def wire(text):
        message = frame(0x82, b"\0" + text)
        return message + WEBSOCKET_FLOODS[kind] + message + frame(0x88)

    assert await flood(websocket_server, wire) < MOST_CALLS


def base64_around(filler):
    def wire(text):
        message = frame(0x81, b"0" + base64.b64encode(text))
        return message + filler + message + frame(0x88)

    return wire


@pytest.mark.parametrize("payload", [b"1eA==", b"1!"])
async def test_base64(payload):
    assert await flood(base64_server, base64_around(frame(0x81, payload) * FRAMES)) < MOST_CALLS


@pytest.mark.parametrize("kind", SPDY_FLOODS)
async def test_spdy(kind):
    assert await flood(spdy_server, lambda text: spdy_flood(*SPDY_FLOODS[kind], text)) < MOST_CALLS


@pytest.mark.parametrize("kind", ["empty data", "unknown types", "streams opened and reset"])
async def test_spdy_in_one_message_of_a_tunnel(kind):
    def wire(text):
        return frame(0x82, spdy_flood(*SPDY_FLOODS[kind], text)) + frame(0x88)

    assert await flood(tunnel_server, wire) < MOST_CALLS


@pytest.mark.parametrize("kind", ["pongs", "empty messages"])
async def test_websocket_frames_of_a_tunnel(kind):
    def wire(text):
        inside = spdy_flood(0, None, text)
        single_bytes = [frame(0x82, bytes([byte])) for byte in inside]
        return b"".join([*single_bytes[:30], WEBSOCKET_FLOODS[kind], *single_bytes[30:]])

    assert await flood(tunnel_server, wire) < MOST_CALLS


async def test_a_tunnels_last_bytes_arrive_wherever_the_turn_ends():
    """wsproto parses a short fragment and the close frame after it in one call."""
    for filler in range(limits.TURN_WORK):
        inside = SpdyPeer().open() + bytes([0, 0, 0, 1, 0, 0, 0, 0]) * filler
        last = spdy.encode_data(1, b"x")
        near, far = map(SocketLink, socket.socketpair())
        connection, opened = tunnel_server(far)
        await near.send_all(frame(0x02, inside + last[:-2]) + frame(0x80, last[-2:]) + frame(0x88))
        async with near, connection.running():
            await connection.ended.wait()
            assert await opened[0].receive_some() == b"x"


async def test_a_peer_that_reads_no_replies_is_no_longer_read():
    near, far = map(SocketLink, socket.socketpair())
    far.budget = budget = Budget(0)
    peer, (connection, _) = SpdyPeer(), spdy_server(far)
    async with near, connection.running(ping=False), background() as nursery:
        nursery.start_soon(near.send_all, b"".join(peer.open(2) for _ in range(20_000)))
        await trio.testing.wait_all_tasks_blocked(0.05)
        assert 0 < budget.used < 3 * MIN_READ
    assert budget.used == 0


def count_bytes(monkeypatch, owner, name):
    """Count the length of what `owner.name` takes as its first argument, as a turn's work."""
    original = getattr(owner, name)

    def install(turns):
        def counted(data, **options):
            turns.now += len(data)
            return original(data, **options)

        monkeypatch.setattr(owner, name, counted)

    return install


@pytest.mark.parametrize("make", [SpdyPeer.headers, SpdyPeer.open])
async def test_highly_compressed_header_blocks(monkeypatch, make):
    def wire(text):
        return spdy_flood(100, lambda peer: make(peer, headers=1, size=60_000), text)

    counter = count_bytes(monkeypatch, spdy, "parse_header_block")
    assert 0 < await flood(spdy_server, wire, calls=False, on_turns=counter) < 2 * limits.MiB


@pytest.mark.parametrize("first_byte", [0x81, 0x82])
async def test_long_base64_messages(monkeypatch, first_byte):
    wire = base64_around(frame(first_byte, b"1" + b"A" * 2 * limits.MiB))
    counter = count_bytes(monkeypatch, base64, "b64decode")
    assert 0 < await flood(base64_server, wire, calls=False, on_turns=counter) < 2 * limits.MiB


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_resize_messages(tmp_path, transport):
    last, resized = TerminalSize(12, 34), []

    async def resize(size):
        resized.append(size)

    async with open_node(tmp_path) as node:
        sessions = [await node.start(transport, tty=True) for _ in range(4)]
        with counting() as turns:
            for client, command in sessions:
                command.resize = resize
                client.channels[Stream.RESIZE].write(b"{}" * 4 * FRAMES + encode_resize(last))
            while resized.count(last) < len(sessions):
                await trio.lowlevel.checkpoint()
    assert turns.most < MOST_CALLS
