"""The timers of SPDY and WebSocket connections, on trio's mock clock and in-memory links."""

from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
import trio
import trio.testing

from streamsrv.common import limits
from streamsrv.common.tasks import background
from streamsrv.protocols import channels, spdy, websocket
from streamsrv.protocols.errors import LimitExceeded, ProtocolError
from streamsrv.wire.transport.link import Link
from streamsrv.wire.transport.spdy import SpdyConnection
from streamsrv.wire.transport.websocket import WebSocketConnection

HOUR = 3600
INSTANT = 0.001


class MemoryLink(Link):
    """A link whose far end, and whose kernel, are played by the test."""

    def __init__(self):
        self.incoming = trio.testing.MemoryReceiveStream()
        self.sent = []  # (time, bytes)
        self.writable = trio.Event()
        self.writable.set()
        self.unacknowledged = self.dead = self.reset = False
        self.polls = 0

    async def send_all(self, data):
        await self.writable.wait()
        if self.reset:
            raise trio.BrokenResourceError
        self.sent.append((trio.current_time(), bytes(data)))

    async def receive_some(self, max_bytes=None):
        return await self.incoming.receive_some(max_bytes)

    async def aclose(self):
        await self.incoming.aclose()

    def has_undelivered(self):
        self.polls += 1
        return self.unacknowledged

    def is_dead(self):
        return self.dead


class Peer:
    """The far end of `connection`, which has one `channel`. It sends only what a test asks for."""

    def __init__(self, *, client):
        self.link = MemoryLink()
        self.client = client  # the role of the connection under test

    async def send(self, data):
        self.link.incoming.put_data(data)
        await trio.testing.wait_all_tasks_blocked()

    def times_of(self, kind):
        """When the connection sent each frame of this kind."""
        decoder = self.decoder()
        return [
            time
            for time, data in self.link.sent
            for frame in decoder.receive(data)
            if isinstance(frame, kind)
        ]


class SpdyPeer(Peer):
    Ping = Pong = spdy.Ping
    Close = spdy.GoAway
    decoder = spdy.Decoder
    garbage = bytes(8)

    def connect(self):
        self.connection = SpdyConnection(self.link, client=self.client)
        self.connection.on_stream = lambda channel: True
        if self.client:
            self.connection.start_stream({})
        else:
            self.link.incoming.put_data(spdy.Encoder().encode(spdy.SynStream(1, {})))

    def data(self, data):
        return spdy.encode_data(1, data)

    def ping(self):
        return spdy.Encoder().encode(spdy.Ping(2 if self.client else 1))

    def close(self):
        return spdy.Encoder().encode(spdy.GoAway())


class WebSocketPeer(Peer):
    Ping, Pong, Close = websocket.Ping, websocket.Pong, websocket.Close
    garbage = b"\x83\x80\0\0\0\0"

    def connect(self):
        self.connection = WebSocketConnection(self.link, channels.Framing(), client=self.client)
        self.connection.open_channel(1)

    def decoder(self):
        return websocket.Codec(client=not self.client)

    def data(self, data):
        return self.decoder().message(b"\1", data)

    def ping(self):
        return self.decoder().control(websocket.Ping())

    def close(self):
        return self.decoder().control(websocket.Close())


@pytest.fixture(params=[SpdyPeer, WebSocketPeer], ids=["spdy", "websocket"])
def connected(request):
    """Runs a connection, by default a server's, from time 0, and gives its peer."""

    @asynccontextmanager
    async def connected(*, client=False, ping=True):
        peer = request.param(client=client)
        peer.connect()
        with trio.fail_after(10 * HOUR):
            async with peer.connection.running(ping=ping), background() as peer.nursery:
                await trio.testing.wait_all_tasks_blocked()
                peer.channel = peer.connection.channels[1]
                yield peer

    return connected


def at(peer, time, action):
    async def later():
        await trio.sleep_until(time)
        action()

    peer.nursery.start_soon(later)


def send_at(peer, time, data):
    at(peer, time, lambda: peer.link.incoming.put_data(data))


async def fill_channel(peer):
    await peer.send(peer.data(bytes(limits.CHANNEL_BUFFER + 10)))


both_roles = pytest.mark.parametrize("client", [False, True], ids=["server", "client"])


# Pings


@both_roles
async def test_a_quiet_connection_pings_every_five_seconds(autojump_clock, connected, client):
    async with connected(client=client) as peer:
        await trio.sleep(21)
        assert peer.times_of(peer.Ping) == [5, 10, 15, 20]


async def test_pings_can_be_turned_off(autojump_clock, connected):
    async with connected(client=True, ping=False) as peer:
        await trio.sleep(HOUR)
        assert peer.times_of(peer.Ping) == []


@pytest.mark.parametrize(("client", "times"), [(False, [5, 10, 15]), (True, [5, 15])])
async def test_only_a_client_skips_the_ping_after_it_received_data(
    autojump_clock, connected, client, times
):
    async with connected(client=client) as peer:
        send_at(peer, 7, peer.data(b"output"))
        assert await peer.channel.receive_some() == b"output"
        await trio.sleep_until(16)
        assert peer.times_of(peer.Ping) == times


async def test_a_client_does_not_ping_while_it_holds_unread_output(autojump_clock, connected):
    async with connected(client=True) as peer:
        await peer.send(peer.data(b"output"))
        await trio.sleep(31)
        await peer.channel.receive_some()
        await trio.sleep(5)
        assert peer.times_of(peer.Ping) == [35]


async def test_pings_do_not_pile_up_behind_a_blocked_link(autojump_clock, connected):
    async with connected() as peer:
        peer.link.writable = trio.Event()
        await trio.sleep(101)
        peer.link.writable.set()
        await trio.sleep(5)
        assert peer.times_of(peer.Ping) == [101, 105]


async def test_a_server_takes_a_limited_number_of_pings_in_each_window(
    autojump_clock, connected, monkeypatch
):
    monkeypatch.setattr(limits, "time", SimpleNamespace(monotonic=trio.current_time))
    async with connected(ping=False) as peer:
        await trio.sleep(1)
        await peer.send(peer.ping() * limits.RATE_EVENTS)
        await trio.sleep(limits.RATE_WINDOW + INSTANT)
        await peer.send(peer.ping() * limits.RATE_EVENTS)
        await trio.sleep(limits.RATE_WINDOW - INSTANT)
        assert not peer.connection.ended.is_set()
        await peer.send(peer.ping())
        assert peer.connection.ended.is_set()
        assert isinstance(peer.connection.violation, LimitExceeded)
        assert len(peer.times_of(peer.Pong)) == 2 * limits.RATE_EVENTS


async def test_a_client_answers_any_burst_of_pings(autojump_clock, connected):
    async with connected(client=True) as peer:
        await peer.send(peer.ping() * (limits.RATE_EVENTS + 1))
        assert not peer.connection.ended.is_set()
        assert len(peer.times_of(peer.Pong)) == limits.RATE_EVENTS + 1


# Closing


async def test_close_waits_for_a_silent_peer_until_the_timeout_without_polling(
    autojump_clock, connected
):
    async with connected() as peer:
        await peer.connection.close()
        assert trio.current_time() == limits.CLOSE_TIMEOUT
        assert peer.link.polls <= 2
        assert peer.times_of(peer.Close) == [0]
        assert peer.times_of(peer.Ping) == []
        assert not peer.connection.ended.is_set()


async def test_close_with_no_timeout_does_not_wait_for_the_peer(autojump_clock, connected):
    async with connected(client=True) as peer:
        peer.link.send_nowait = lambda head, body: len(head) + len(body)
        await peer.connection.close(timeout=0)
        assert trio.current_time() == 0


async def test_close_with_no_timeout_does_not_spin_until_delivery(autojump_clock, connected):
    polls = []

    def has_undelivered():
        polls.append(trio.current_time())
        return len(polls) < 3

    async with connected(client=True) as peer:
        peer.link.has_undelivered = has_undelivered
        peer.link.send_nowait = lambda head, body: len(head) + len(body)
        await peer.connection.close(timeout=0)
        assert polls == [0, 0.005, 0.01]


@pytest.mark.parametrize("close_frame", [False, True])
@pytest.mark.parametrize("unacknowledged", [False, True])
async def test_close_returns_as_soon_as_the_peer_closes(
    autojump_clock, connected, close_frame, unacknowledged
):
    async with connected() as peer:
        peer.link.unacknowledged = unacknowledged
        if close_frame:
            send_at(peer, 7.5, peer.close())
        else:
            at(peer, 7.5, peer.link.incoming.put_eof)
        await peer.connection.close()
        assert trio.current_time() == 7.5
        assert peer.connection.ended.is_set()
        assert peer.connection.closed_cleanly == close_frame


async def test_anything_from_the_peer_restarts_the_close_timeout(autojump_clock, connected):
    async with connected() as peer:
        for time in 50, 100:
            send_at(peer, time, peer.ping())
        await peer.connection.close()
        assert trio.current_time() == 100 + limits.CLOSE_TIMEOUT
        assert peer.times_of(peer.Pong) == []  # nothing follows a close frame


@pytest.mark.parametrize("held_by", ["outbox", "kernel"])
async def test_the_close_timeout_does_not_run_while_data_is_in_flight(
    autojump_clock, connected, held_by
):
    async with connected() as peer:
        if held_by == "outbox":
            peer.link.writable = trio.Event()
            at(peer, 300.5, peer.link.writable.set)
        else:
            peer.link.unacknowledged = True
            at(peer, 300.5, lambda: setattr(peer.link, "unacknowledged", False))
        await peer.connection.close()
        assert trio.current_time() == 300 + limits.CLOSE_TIMEOUT  # from the last poll that saw it
        assert len(peer.times_of(peer.Close)) == 1


async def test_a_peer_that_broke_the_protocol_gets_two_seconds_to_close(autojump_clock, connected):
    async with connected() as peer:
        await peer.send(peer.garbage)
        assert isinstance(peer.connection.violation, ProtocolError)
        peer.link.unacknowledged = True
        send_at(peer, 1, peer.close())  # discarded, like all that follows a violation
        await peer.connection.close()
        assert trio.current_time() == 2
        assert peer.times_of(peer.Close) == [0]
        assert not peer.connection.closed_cleanly


async def test_a_peer_that_closed_first_gets_two_seconds_to_take_our_close_frame(
    autojump_clock, connected
):
    async with connected() as peer:
        peer.link.writable = trio.Event()
        await peer.send(peer.close())
        await peer.connection.close()
        assert trio.current_time() == 2


# Dead peers


@both_roles
async def test_a_dead_peer_ends_the_connection_at_the_next_ping(autojump_clock, connected, client):
    async with connected(client=client) as peer:
        ends = []
        peer.connection.on_end = lambda: ends.append(trio.current_time())
        at(peer, 101, lambda: setattr(peer.link, "dead", True))
        with pytest.raises(trio.BrokenResourceError):
            await peer.channel.receive_some()
        await trio.sleep(HOUR)
        assert ends == [105]
        with pytest.raises(trio.BrokenResourceError):
            await peer.channel.send_all(b"late")


async def test_a_dead_peer_ends_a_close_whose_data_is_never_acknowledged(autojump_clock, connected):
    async with connected() as peer:
        peer.link.unacknowledged = True
        at(peer, 101, lambda: setattr(peer.link, "dead", True))
        await peer.connection.close()
        assert trio.current_time() == 105


async def test_a_live_peer_need_not_answer_pings(autojump_clock, connected):
    async with connected() as peer:
        await trio.sleep(10 * limits.DEAD_PEER_TIMEOUT)
        assert not peer.connection.ended.is_set()


# Full channels


async def test_a_stall_is_reported_with_the_time_since_data_was_last_taken(
    autojump_clock, connected
):
    async with connected() as peer:
        reports = []
        peer.connection.on_stall = lambda *report: reports.append(report)
        await fill_channel(peer)
        await trio.sleep(0.875)
        await peer.channel.receive_some(1)  # progress, but the channel is still full
        await trio.sleep(0.625)
        await peer.channel.receive_some()
        await trio.sleep(60)
        assert reports == [(peer.channel, seconds) for seconds in (0.25, 0.5, 0.75, 0.25, 0.5)]


async def test_reading_resumes_the_moment_that_a_full_channel_has_room(autojump_clock, connected):
    async with connected() as peer:
        await fill_channel(peer)
        await peer.send(peer.data(b"next"))
        await trio.sleep(0.125)
        assert await peer.channel.receive_some() == bytes(limits.CHANNEL_BUFFER + 10)
        assert await peer.channel.receive_some() == b"next"
        assert trio.current_time() == 0.125


@pytest.mark.parametrize(("client", "times"), [(False, [0.25, 0.5, 0.75]), (True, [])])
async def test_only_a_server_probes_its_peer_during_a_stall(
    autojump_clock, connected, client, times
):
    async with connected(client=client) as peer:
        await fill_channel(peer)
        await trio.sleep(0.875)
        assert peer.times_of(peer.Ping) == times


async def test_a_server_notices_a_disconnect_during_a_stall(autojump_clock, connected):
    async with connected() as peer:
        await fill_channel(peer)
        at(peer, 1.125, lambda: setattr(peer.link, "reset", True))
        await peer.connection.ended.wait()
        assert trio.current_time() == 1.25
