"""No input over HTTP makes one long turn of the loop. Work is counted, not timed."""

import ssl
from contextlib import ExitStack
from urllib.parse import parse_qs

import h11
import pytest
import trio
from h2.errors import ErrorCodes
from hyperframe.frame import PingFrame
from hypothesis import given
from hypothesis import strategies as st

from streamsrv.common import limits
from streamsrv.server.api.exchange import parse_query
from streamsrv.server.http import heads
from streamsrv.wire.transport.pacing import PER_TURN, Share
from tests.support.waiting import wait_until
from . import floods
from .turns import counting, frozen, watch_budgets
from .wire import Http2, ask, connect, credentials, dial, head, read_response, read_to_end

CALLS_IN_A_TURN = 15_000  # a few milliseconds' worth
HTTP2_FLOODS, HTTP1_FLOODS = floods.http2(3000), floods.http1(3000)


def assert_spread_out(turns):
    assert turns.most < CALLS_IN_A_TURN < turns.total / 2


@pytest.mark.parametrize(
    ("name", "stem"), [*((name, None) for name in HTTP2_FLOODS), ("HEADERS", "client")]
)
@pytest.mark.sampled
def test_a_flood_of_http2_frames(clocked, name, stem):
    server = clocked()
    with connect(server, credentials(server, stem), "h2") as sock, counting(server) as turns:
        sock.sendall(floods.PREFACE + HTTP2_FLOODS[name] + PingFrame(0, b"all done").serialize())
        received = b""
        while b"all done" not in received:
            received += (data := sock.recv(65536))
            assert data
    assert_spread_out(turns)


@pytest.mark.parametrize("name", HTTP1_FLOODS)
def test_a_flood_over_http1(clocked, name):
    server = clocked()
    with connect(server) as sock, counting(server) as turns:
        sock.sendall(HTTP1_FLOODS[name] + head("/version", headers={"Connection": "close"}))
        assert b'"major"' in read_to_end(sock)
    assert_spread_out(turns)


def test_the_longest_huffman_blocks_are_decoded_one_in_a_turn(clocked):
    server, block = clocked(), floods.huffman_block(heads.MAX_HTTP2_HEAD - 200)
    flood = b"".join(floods.request(stream, block) for stream in range(1, 20, 2))
    with connect(server, credentials(server, None), "h2") as sock, counting(server) as turns:
        sock.sendall(floods.PREFACE + flood + PingFrame(0, b"all done").serialize())
        received = b""
        while b"all done" not in received:
            received += (data := sock.recv(65536))
            assert data
    # Each decoded byte counts as a call, though it is only appended to a buffer.
    assert turns.most < heads.MAX_HTTP2_HEAD + CALLS_IN_A_TURN / 5 < turns.total / 5


@pytest.mark.parametrize(
    ("block", "code"),
    [
        (floods.huffman_block(500_000), ErrorCodes.ENHANCE_YOUR_CALM),
        (b"\x82" * 16_000, ErrorCodes.ENHANCE_YOUR_CALM),
        (b"\x20" * 16_000 + floods.block(), ErrorCodes.PROTOCOL_ERROR),
        (b"\xff" * 16_000, ErrorCodes.PROTOCOL_ERROR),
    ],
    ids=["Huffman", "fields", "table sizes", "integer"],
)
def test_a_header_block_that_would_be_slow_to_decode_is_refused(clocked, block, code):
    server = clocked()
    with Http2(server, credentials(server, None)) as client, counting(server) as turns:
        client.flush()
        client.socket.sendall(floods.request(1, block))
        client.until(lambda: client.goaway)
    assert client.goaway.error_code == code
    assert turns.most < CALLS_IN_A_TURN


def test_a_header_block_may_begin_with_two_table_sizes(clocked):
    with Http2(clocked()) as client:
        client.h2.encoder.header_table_size = 0
        client.h2.encoder.header_table_size = 4096
        assert client.status(client.request("/healthz")) == 200


def test_a_repeated_header_is_refused_at_once(clocked):
    server = clocked()
    with Http2(server, credentials(server, None)) as client, counting(server) as turns:
        client.flush()
        client.socket.sendall(floods.repeated_header())
        client.until(lambda: client.goaway)
    assert (client.goaway.error_code, client.goaway.last_stream_id) == (
        ErrorCodes.ENHANCE_YOUR_CALM,
        0,
    )
    assert turns.total < CALLS_IN_A_TURN


@pytest.mark.parametrize(
    ("request_", "status"),
    [
        (head("/healthz")[:-2] + b"a:b\r\n" * 100_000 + b"\r\n", 431),
        (head("/api/v1/pods?" + "a=b&" * 120_000), 413),
        (head("/api/v1/pods?a=" + "%41" * 170_000), 200),
        (head("/%41" * 100_000), 414),
    ],
    ids=["headers", "parameters", "escapes", "segments"],
)
def test_a_head_of_many_parts(clocked, request_, status):
    server = clocked()
    with connect(server) as sock, counting(server) as turns:
        sock.sendall(request_)
        assert read_response(sock).status == status
    assert turns.most < CALLS_IN_A_TURN


@pytest.mark.parametrize(
    "request_",
    [
        head("/healthz", headers={"a": " " * 8000 + "\0"}),
        head("/healthz", headers={"a": " " * 8000 + "\r "}),
        floods.CHUNKED + b"1;" + b" " * 8000 + b"\nx\r\n",
        floods.CHUNKED + b"0\r\na:" + b" " * 8000 + b"\0\r\n\r\n",
    ],
    ids=["NUL", "CR", "chunk", "trailer"],
)
def test_h11_never_sees_a_long_line_that_it_would_be_slow_to_reject(clocked, monkeypatch, request_):
    sizes, receive = [0], h11.Connection.receive_data
    monkeypatch.setattr(
        h11.Connection, "receive_data", lambda *both: (sizes.append(len(both[1])), receive(*both))
    )
    with connect(clocked()) as sock:
        sock.sendall(request_)
        assert read_response(sock).status == 400
    assert sum(sizes) < 1000


def test_an_oversized_http2_frame_is_not_buffered_whole(clocked):
    with Http2(clocked()) as client:
        client.flush()
        client.socket.sendall(b"\xff\xff\xff\0\0\0\0\0\1" + bytes(700_000))
        client.until(lambda: client.goaway)
    assert client.goaway.additional_data.decode() == heads.TOO_LARGE_FOR_HTTP2


def test_large_heads_count_against_the_budget(clocked, monkeypatch):
    budgets = watch_budgets(monkeypatch)
    server, path = clocked(buffer_budget=limits.MiB), "/healthz?" + "x" * 450_000
    with connect(server) as first, connect(server) as second:
        for sock in first, second:
            sock.sendall(head(path)[:-2])
        wait_until(lambda: budgets[0].used > 2 * 450_000)
        assert ask(server, "http/1.1", path) == (503, heads.NO_ROOM.encode())
        assert ask(server, "h2", "/healthz") == (200, b"ok")
    wait_until(lambda: budgets[0].used == 0)
    assert ask(server, "http/1.1", path) == (200, b"ok")


def test_handshakes_take_turns_and_those_that_stall_hold_up_nobody(clocked):
    server, hello = clocked(), ssl.MemoryBIO()
    with pytest.raises(ssl.SSLWantReadError):
        credentials(server).wrap_bio(ssl.MemoryBIO(), hello, False, "localhost").do_handshake()
    hello = hello.read()
    with ExitStack() as stack:
        crowd = [stack.enter_context(dial(server)) for _ in range(100)]
        server.advance()
        with counting(server, calls=False) as turns:
            with frozen(server):
                for sock in crowd:
                    sock.sendall(hello)
            assert all(sock.recv(1) for sock in crowd)
        assert turns.number > len(crowd) / 3
        assert ask(server, "http/1.1", "/healthz") == (200, b"ok")


def test_first_requests_take_turns(clocked):
    server = clocked()
    with ExitStack() as stack:
        tls = credentials(server, None)
        crowd = [stack.enter_context(connect(server, tls)) for _ in range(60)]
        server.advance()
        with counting(server) as turns:
            with frozen(server):
                for sock in crowd:
                    sock.sendall(head("/healthz"))
            assert {read_response(sock).status for sock in crowd} == {401}
    assert turns.most < turns.total / 5


@pytest.mark.parametrize("path", ["/healthz", "/api/v1/pods?watch=1"])
def test_clients_that_vanish_before_their_answer_leave_no_error(clocked, path):
    server = clocked()
    crowd = [connect(server) for _ in range(20)]
    server.advance()
    with frozen(server):
        for sock in crowd:
            sock.sendall(head(path))
            floods.reset(sock)
    server.advance()
    assert ask(server, "http/1.1", "/healthz") == (200, b"ok")


async def test_in_a_share_cheap_work_overtakes_and_costly_work_does_not_starve():
    share, order = Share(), []

    async def work(name, cost, times):
        for _ in range(times):
            await share.take(cost)
            order.append(name)

    await share.take(5 * PER_TURN)
    async with trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(work, "costly", 4 * PER_TURN, 1)
        await trio.lowlevel.checkpoint()  # so that the cheap work is the last to arrive
        nursery.start_soon(work, "cheap", PER_TURN, 20)
    # Work that is admitted in one turn runs in the next, in which trio's order is random.
    assert "cheap" in order[:2] and order[-1] == "cheap"


async def test_a_share_goes_on_when_the_caller_that_counts_its_turns_is_cancelled():
    share = Share()
    await share.take(50 * PER_TURN)
    with trio.fail_after(30):
        async with trio.open_nursery() as others, trio.open_nursery() as first:
            first.start_soon(share.take, PER_TURN)
            for _ in range(5):
                await trio.lowlevel.checkpoint()
                others.start_soon(share.take, PER_TURN)
            first.cancel_scope.cancel()


@given(st.lists(st.sampled_from(["a", "=", "&", "+", "\\", "n", "%26", "%3d", "%5C", "%ff", "é"])))
def test_a_query_means_what_it_means_to_the_standard_library(parts):
    query = "".join(parts)
    expected = parse_qs(query, keep_blank_values=True, errors="surrogateescape")
    assert parse_query(query.encode()) == expected
