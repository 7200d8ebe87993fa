"""HTTP/2. Most of these fail on Hypercorn as it is shipped."""

import random

import pytest
from h2.errors import ErrorCodes
from websockets.frames import Frame, Opcode
from websockets.protocol import Protocol, Side

from streamsrv.common import limits
from tests.support.waiting import wait_until
from .wire import Http2, ask, exec_path, run_path


def message(data):
    return Frame(Opcode.BINARY, data).serialize(mask=True)


def healthy(client):
    return client.response(client.request("/healthz")) == (200, b"ok")


def test_16_mb_pass_through_an_echo_in_a_tunnel(server):
    data = random.Random(0).randbytes(16_000_000)
    with Http2(server) as client:
        stream = client.tunnel(exec_path("cat", input=1))
        client.send(stream, message(b"\0" + data) + message(b"\xff\0"))
        client.until(lambda: b'"Success"' in client.bodies[stream][-100:])
    parser = Protocol(Side.CLIENT, max_size=None)
    parser.receive_data(client.bodies[stream])
    frames = [frame.data for frame in parser.events_received() if frame.opcode is Opcode.BINARY]
    assert b"".join(frame[1:] for frame in frames if frame[0] == 1) == data


def test_a_request_is_served_beside_a_tunnel_whose_input_is_stalled(server):
    with Http2(server) as client:
        stream = client.tunnel(exec_path("sleep", "999", input=1))
        assert client.status(stream) == 200
        chunk, sent = message(bytes(16000)), 0
        while healthy(client) and client.h2.local_flow_control_window(stream) >= len(chunk):
            client.h2.send_data(stream, chunk)
            sent += len(chunk)
            assert sent < 8 * limits.MiB, "input that nobody reads is still being taken"
        assert healthy(client)


def test_a_session_outlives_a_thousand_requests_on_its_connection(server):
    with Http2(server) as client:
        stream = client.tunnel(exec_path("cat", input=1))
        for _ in range(11):
            batch = [client.request("/healthz") for _ in range(100)]
            assert {client.response(request) for request in batch} == {(200, b"ok")}
        client.send(stream, message(b"\0still here"))
        client.until(lambda: b"still here" in client.bodies[stream])
        assert not client.goaway


def test_a_body_that_comes_after_its_answer_is_dropped(server):
    with Http2(server) as client:
        stream = client.request("/healthz", end=False)
        assert client.response(stream) == (200, b"ok")
        client.send(stream, bytes(2 * limits.HTTP2_WINDOW))
        client.h2.end_stream(stream)
        assert healthy(client)


def test_a_body_in_many_frames_holds_up_nothing(server):
    with Http2(server) as client:
        streams = [client.request(path, "POST", end=False) for path in ("/none", run_path("true"))]
        for stream in streams * 300:
            client.h2.send_data(stream, b"x")
        assert [client.response(stream)[0] for stream in streams] == [404, 200]
        assert healthy(client)


def test_a_large_answer_arrives_whole(server):
    expected = b"".join(b"%d\n" % number for number in range(1, 400_001))
    assert ask(server, "h2", run_path("seq 400000"), "POST") == (200, expected)


@pytest.mark.parametrize("tunnel", [False, True])
def test_a_reset_ends_only_its_own_session(server, audit, tunnel):
    with Http2(server) as client:
        if tunnel:
            stream = client.tunnel(exec_path("sleep", "999"))
        else:
            stream = client.request(run_path("sleep 999"), "POST")
        client.flush()
        audit(1)
        client.h2.reset_stream(stream)
        assert healthy(client)
        assert audit(2)[1]["outcome"] == "disconnected"
        wait_until(lambda: len(server.children) == 1)


@pytest.mark.parametrize(("path", "method"), [("/é", "GET"), ("/healthz", "GÉT")])
def test_a_request_line_that_is_not_ascii_resets_only_its_stream(server, path, method):
    with Http2(server) as client:
        stream = client.request(path, method)
        assert healthy(client)
        assert client.resets == {stream: ErrorCodes.PROTOCOL_ERROR}


def test_connect_opens_nothing_but_websockets(server):
    with Http2(server) as client:
        assert client.status(client.tunnel(exec_path("true"), {":protocol": "other"})) == 405
        assert client.status(client.tunnel("/healthz")) == 400


def test_priorities_are_ignored(server):
    with Http2(server) as client:
        for stream in range(1, 3000, 2):
            client.h2.prioritize(stream, depends_on=stream + 2)
        assert healthy(client)


def test_a_broken_frame_ends_only_its_connection(server):
    with Http2(server) as bystander, Http2(server) as client:
        assert healthy(bystander) and healthy(client)
        client.socket.sendall(b"\0\0\1\6\0\0\0\0\0x")
        client.until(lambda: client.goaway)
        assert client.goaway.error_code != ErrorCodes.NO_ERROR
        assert healthy(bystander)
