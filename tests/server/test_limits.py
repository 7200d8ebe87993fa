"""Past each limit comes a quick refusal that names it; up to it, service."""

import json
import subprocess
from types import SimpleNamespace

import pytest
from h2.errors import ErrorCodes
from h2.settings import SettingCodes
from websockets.frames import Frame, Opcode

from streamsrv.common import limits
from streamsrv.protocols import spdy
from tests.support.kubectl import Kubectl
from tests.support.tools import STREAMSRV
from tests.support.waiting import wait_until
from .wire import (
    UPGRADES,
    WAYS,
    Exec,
    Http2,
    ask,
    connect,
    exec_path,
    head,
    read_response,
    run_path,
)

RUN = "/run/default/sleeper/main"


def upgraded(server, way):
    sock = connect(server)
    sock.sendall(head(exec_path("cat", input=1), headers=UPGRADES[way]))
    assert read_response(sock).status == 101
    return sock


def spdy_frames(sock):
    decoder = spdy.Decoder()
    while data := sock.recv(65536):
        yield from decoder.receive(data)


def padded(size):
    return "/healthz?" + "x" * size


def test_request_head(server):
    room = limits.REQUEST_HEAD - len(head(padded(0)))
    assert ask(server, "http/1.1", padded(room))[0] == 200
    for size in (room + 1, 4 * room):
        status, body = ask(server, "http/1.1", padded(size))
        assert (status, body) == (431, b"the request head is over the limit of 1052672 bytes")


@pytest.mark.parametrize(
    ("path", "headers", "status", "cause"),
    [
        ("/healthz", {"a": "x" * 65_000}, 200, "ok"),
        ("/healthz", {"a": "x" * 66_000}, 431, "headers are over the limit of 65536 bytes"),
        ("/healthz", dict.fromkeys(range(999), "x"), 200, "ok"),
        ("/healthz", dict.fromkeys(range(1000), "x"), 431, "more than 1000 headers"),
        ("/healthz".ljust(8192, "/") + "?a", {}, 200, "ok"),
        ("/healthz".ljust(8193, "/"), {}, 414, "path is over the limit of 8192 bytes"),
    ],
    ids=range(6),
)
def test_the_parts_of_a_request_head(server, path, headers, status, cause):
    answer = ask(server, "http/1.1", path, headers=headers)
    assert answer[0] == status and answer[1].decode().endswith(cause)


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (padded(16_250), []),
        # Repeated headers are sent as one byte each, and still count in full.
        ("/", [("a", "x" * 2000)] * 8),
        ("/", [("a", "x")] * 477),
    ],
    ids=range(3),
)
def test_request_head_over_http2(server, path, fields):
    start = [(":method", "GET"), (":scheme", "https"), (":authority", "a")]
    with Http2(server) as client:
        client.h2.send_headers(1, [*start, (":path", path[:-100] or path), *fields[1:]], True)
        assert client.status(1) in (200, 404)
        client.h2.send_headers(3, [*start, (":path", path), *fields], True)
        client.until(lambda: client.goaway)
        assert client.goaway.error_code == ErrorCodes.ENHANCE_YOUR_CALM
        assert client.goaway.additional_data.decode() == (
            "the request head is over the limit of 16384 bytes for HTTP/2; use HTTP/1.1"
        )


@pytest.mark.parametrize("way", ["http/1.1", "spdy", "websocket"])
def test_query_parameters(server, way):
    assert ask(server, way, exec_path(*["a"] * 30_000, pod="missing"))[0] == 404
    status, body = ask(server, way, exec_path("a") + "&" * 120_000)
    assert status == 413 and b"more than 120000 parameters" in body


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("count", [1, 3000])
def test_a_malformed_escape(server, way, count):
    status, body = ask(server, way, exec_path("a") + "%" * count)
    assert status == 400 and b"two hex digits" in body


@pytest.mark.parametrize("way", ["websocket", "spdy"])
def test_a_command_of_thousands_of_arguments(server, way):
    words = [f"{number}\\x41 é%+&=" + "x" * 12 for number in range(8000)]
    output = Kubectl(server.kubeconfig, way).output("exec", "sleeper", "--", "echo", *words)
    assert output == " ".join(words) + "\n"


def test_a_long_command_over_http2_runs_or_is_refused_with_advice(server):
    argv = [*STREAMSRV, "exec", f"--kubeconfig={server.kubeconfig}", "--transport=h2", "sleeper"]
    output = subprocess.check_output([*argv, "--", "echo", "x" * 15_000], text=True)
    assert output == "x" * 15_000 + "\n"
    done = subprocess.run([*argv, "--", "echo", "x" * 17_000], capture_output=True, text=True)
    assert done.returncode and not done.stdout
    assert "limit of 16384 bytes for HTTP/2; use the transport websocket or spdy" in done.stderr


def test_request_body(server):
    body = b"cmd=true&padding=".ljust(limits.REQUEST_BODY, b"x")
    for extra, status in ((b"", 200), (b"x", 413)):
        assert server.request(RUN, "POST", body=body + extra).status == status
        with Http2(server) as client:
            client.send(stream := client.request(RUN, "POST", end=False), body + extra)
            client.h2.end_stream(stream)
            assert client.status(stream) == status


def test_run_output(server):
    status, body = ask(server, "http/1.1", run_path("yes"), "POST")
    assert status == 500
    assert body.endswith(b"the output is over the limit of 16777216 bytes")
    wait_until(lambda: len(server.children) == 1)


def test_max_sessions(start):
    server = start("--max-sessions=2")
    with Exec(server, "cat") as first, Exec(server, "cat") as second:
        for way in WAYS[2:]:
            assert ask(server, way, exec_path("true")) == (
                429,
                b"too many sessions: the limit is 2",
            )
        for path, method in [(run_path("true"), "POST"), (exec_path("true"), "GET")]:
            headers = UPGRADES["websocket"] if method == "GET" else {}
            assert server.request(path, method, headers).headers["Retry-After"] == "5"
        assert server.metric('streamsrv_refusals_total{reason="too_many_sessions"}') == 5
        first.finish()
        assert server.request(run_path("true"), "POST").status == 200
        second.echoes(b"unharmed")


def test_spdy_streams(server):
    encoder, last = spdy.Encoder(), 2 * limits.SPDY_STREAMS + 1
    with upgraded(server, "spdy") as sock:
        sock.sendall(b"".join(encoder.encode(spdy.SynStream(n, {})) for n in range(1, last + 1, 2)))
        reset = next(frame for frame in spdy_frames(sock) if isinstance(frame, spdy.RstStream))
    assert reset == spdy.RstStream(last, spdy.ResetStatus.REFUSED_STREAM)


def test_http2_streams(server):
    with Http2(server) as client:
        streams = [client.request("/api/v1/pods?watch=1") for _ in range(limits.HTTP2_STREAMS)]
        assert {client.status(stream) for stream in streams} == {200}
        assert client.h2.remote_settings.max_concurrent_streams == limits.HTTP2_STREAMS
        client.h2.remote_settings.max_concurrent_streams += 1
        client.h2.remote_settings.acknowledge()
        client.request("/healthz")
        client.until(lambda: client.goaway)
        assert client.goaway.error_code == ErrorCodes.PROTOCOL_ERROR


@pytest.mark.parametrize(
    ("frames", "cause"),
    [
        ([b"\x80\3\0\1\0\1\0\1"], "SPDY control frame over 65536 bytes"),
        ([spdy.SynStream(3, {"a": "x" * 70_000})], "SPDY header block over 65536 bytes"),
        (
            [spdy.SynStream(3, dict.fromkeys(map(str, range(101)), ""))],
            "more than 100 SPDY headers",
        ),
        ([spdy.Ping(1)] * 2001, "more than 1000 pings in 10 s"),
    ],
)
def test_spdy_frames(server, audit, frames, cause):
    encoder, frames = spdy.Encoder(), [spdy.SynStream(1, {"streamtype": "error"}), *frames]
    with upgraded(server, "spdy") as sock:
        sock.sendall(b"".join(f if isinstance(f, bytes) else encoder.encode(f) for f in frames))
        told = next(frame for frame in spdy_frames(sock) if isinstance(frame, spdy.Data))
    assert json.loads(bytes(told.data))["message"].endswith(cause)
    assert (audit(2)[1]["outcome"], audit(2)[1]["message"]) == ("failed", cause)


def test_websocket_pings(server):
    with Exec(server, "cat") as session:
        ping = Frame(Opcode.PING, b"").serialize(mask=True)
        session.socket.sendall(ping * limits.RATE_EVENTS)
        session.echoes(b"within the limit")
        session.socket.sendall(ping * (limits.RATE_EVENTS + 1))
        assert session.status()["message"].endswith("more than 1000 pings in 10 s")
        assert session.websocket.close_rcvd.code == 1008


@pytest.mark.parametrize(
    ("what", "send"),
    [
        ("pings", lambda client: client.h2.ping(bytes(8))),
        ("resets", lambda client: client.h2.reset_stream(client.request("/api/v1/pods?watch=1"))),
        (
            "settings frames",
            lambda client: client.h2.update_settings({SettingCodes.ENABLE_PUSH: 0}),
        ),
    ],
)
def test_http2_rates(clocked, monkeypatch, what, send):
    # On a busy machine, the frames would not all be served within one window of real time.
    monkeypatch.setattr(limits, "time", SimpleNamespace(monotonic=lambda: 1.0))
    with Http2(clocked()) as client:
        for _ in range(limits.RATE_EVENTS + 1):
            send(client)
        client.until(lambda: client.goaway)
    assert client.goaway.error_code == ErrorCodes.ENHANCE_YOUR_CALM
    assert client.goaway.additional_data == f"more than 1000 HTTP/2 {what} in 10 s".encode()


def test_an_oversized_resize_ends_resizing_but_not_the_command(server):
    with Exec(server, "sh", "-c", "echo ready; read a; stty size", tty=1) as session:
        session.resize(100, 30)
        session.expect(b"ready")
        session.send(b'{"Width":1,"Height":1' + b" " * 2_000_000 + b"}", 4)
        session.send(b"\n")
        assert session.status()["status"] == "Success"
        assert session.output.endswith(b"30 100\r\n")


def test_a_watcher_that_is_too_far_behind_is_told_to_list_again(server):
    version = json.loads(server.request("/api/v1/pods").body)["metadata"]["resourceVersion"]
    path = f"/api/v1/pods?watch=1&resourceVersion={int(version) - 86_400 * 10**6}"
    event = json.loads(server.request(path).body)
    assert (event["type"], event["object"]["code"]) == ("ERROR", 410)
