"""Exec over WebSocket, message by message, on HTTP/1.1 and HTTP/2."""

import json

import pytest

from tests.support.waiting import wait_until
from .targets import DIRECT, MAIN, ONCE, OWN_PROCESSES, on
from .wire import DIALECTS, V4, V5, Http2, Http2Stream, WebSocket, command_path, exit_code

PROTOCOLS = ["", "channel.k8s.io", "base64.channel.k8s.io", V4, "v4.base64.channel.k8s.io", V5]
STDIN, STDOUT, STDERR, ERROR, RESIZE = range(5)
END_OF_STDIN = b"\xff\x00"

both_http_versions = pytest.mark.parametrize("over", ["http1", "http2"])


def start(target, script, protocol=V5, streams="stdin stdout stderr", over="http1", **route):
    path = command_path("sh", "-c", script, streams=streams, **route)
    return WebSocket(target, path, protocol, over=over)


@on(DIRECT, ONCE)
@both_http_versions
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_each_subprotocol(target, protocol, over):
    for dialect, code in zip(DIALECTS, (0, 3), strict=True):
        script = f"head -c 3; echo err >&2; exit {code}"
        socket = start(target, script, protocol, over=over, dialect=dialect)
        assert socket.protocol == (protocol or None)
        assert socket.read() == (STDOUT, b"")
        socket.write(STDIN, b"\0\xff\n")
        channels = socket.read_to_end()
        status = channels.pop(ERROR, b"")
        assert channels == {STDOUT: b"\0\xff\n", STDERR: b"err\n"}
        if protocol.startswith("v"):
            assert exit_code(status) == code
        else:
            assert status.startswith(b"command terminated") if code else not status


@on(MAIN, ONCE)
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_resizing_works_in_every_version(target, protocol):
    script = "until [ \"$(stty size 2>&1)\" = '24 80' ]; do sleep 0.05; done; echo sized"
    socket = start(target, script, protocol, "stdout tty")
    socket.write(RESIZE, b'{"height":24,"width":80}')
    assert socket.read_to_end()[STDOUT] == b"sized\r\n"


@pytest.mark.parametrize(("streams", "first"), [("stderr", STDERR), ("stdin", ERROR)])
def test_only_streams_that_were_asked_for_are_sent(target, streams, first):
    socket = start(target, "echo out; echo err >&2", streams=streams)
    assert socket.read() == (first, b"")
    assert socket.read_to_end().keys() == {first, ERROR}


@on(DIRECT, ONCE)
@both_http_versions
def test_v5_closes_stdin_alone_and_the_status_comes_last_in_one_message(target, over):
    socket = start(target, "cat; echo after", over=over)
    socket.write(STDIN, b"before ")
    socket.send(END_OF_STDIN)
    *output, (channel, status) = iter(socket.read, None)
    assert b"".join(data for _, data in output) == b"before after\n"
    assert (channel, exit_code(status)) == (ERROR, 0)


def test_text_fragments_and_messages_to_skip(target):
    socket = start(target, "cat")
    for skipped in (b"", b"\x09unknown", b"\x01output"):
        socket.send(skipped)
    socket.frames.send_text("\0é".encode())
    socket.frames.send_binary(b"", fin=False)
    socket.frames.send_continuation(b"\0a", fin=False)
    socket.frames.send_ping(b"between")
    socket.frames.send_continuation(b"\0b", fin=True)
    socket.send(END_OF_STDIN)
    assert socket.read_to_end()[STDOUT] == "éa\0b".encode()
    assert ("PONG", b"between") in socket.controls


@pytest.mark.parametrize("signal", [b"\xff", b"\xff\0\0", b"\xff\x05"])
def test_a_malformed_close_signal_fails_the_session(target, signal):
    socket = start(target, str(target.sleep()))
    socket.send(signal)
    *_, (channel, status) = iter(socket.read, None)
    assert (channel, json.loads(status)["status"]) == (ERROR, "Failure")
    assert socket.frames.close_rcvd.code == 1002


@on(OWN_PROCESSES & DIRECT, ONCE)
@both_http_versions
@pytest.mark.parametrize("size", [5, 400_000])
@pytest.mark.sampled
def test_a_v4_client_may_write_and_close_at_once(target, size, over):
    path = f"{target.scratch()}/count"
    socket = start(target, f"sleep 0.5; wc -c > {path}", V4, over=over)
    socket.write(STDIN, bytes(size))
    socket.send_close_frame()
    assert wait_until(lambda: target.run("cat", path).stdout).strip() == b"%d" % size


@both_http_versions
def test_negotiation(target, over):
    path = command_path("true")
    assert WebSocket(target, path, "v3.channel.k8s.io", V4, V5, over=over).protocol == V4
    assert WebSocket(target, path, "v3.channel.k8s.io", over=over).link.status == 403


@on(MAIN, ONCE)
def test_http2_carries_bulk_data_both_ways(target):
    socket, piece = start(target, "cat", over="http2"), bytes(range(256)) * 256
    for _ in range(64):
        socket.write(STDIN, piece + b"end\n")
        assert socket.read_until(STDOUT, b"end\n") == piece + b"end\n"


@on(MAIN, ONCE)
def test_sessions_on_one_http2_connection_are_independent(target):
    connection, job = Http2(target), target.sleep()
    unread = start(target, f"yes & {job}", over=connection)
    job.wait_started()
    unread.write(STDIN, bytes(400_000))
    assert start(target, "echo hi", over=connection).read_to_end()[STDOUT] == b"hi\n"
    assert Http2Stream(connection, "GET", "/healthz").receive() == b"ok"
    unread.close()
    job.wait_ended()
    assert start(target, "echo hi", over=connection).read_to_end()[STDOUT] == b"hi\n"
