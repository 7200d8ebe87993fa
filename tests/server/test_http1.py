"""HTTP/1.1, and the gate that looks at every request for an upgrade."""

import json
import subprocess

import pytest

from streamsrv.protocols import spdy
from tests.support.tools import need
from tests.support.waiting import wait_until
from .wire import (
    UPGRADES,
    ask,
    connect,
    dial,
    exec_path,
    head,
    read_response,
    read_to_end,
    run_path,
)

STREAMS = b"".join(
    map(
        spdy.Encoder().encode,
        [spdy.SynStream(1, {"streamtype": "error"}), spdy.SynStream(3, {"streamtype": "stdout"})],
    )
)
UPGRADE = head(exec_path("echo", "upgraded"), "POST", UPGRADES["spdy"])


def post(body, **headers):
    return (
        head("/run/default/sleeper/main", "POST", {"Content-Length": len(body), **headers}) + body
    )


def expect_upgraded_session(sock):
    assert read_response(sock).status == 101
    received = b""
    while b'"Success"' not in received:
        data = sock.recv(65536)
        assert data, received
        received += data
    assert b"upgraded\n" in received


def test_an_upgrade_may_follow_plain_requests_and_bring_early_bytes(server):
    with connect(server) as sock:
        sock.sendall(head("/healthz"))
        assert read_response(sock).body == b"ok"
        sock.sendall(post(b"cmd=echo+posted"))
        assert read_response(sock).body == b"posted\n"
        sock.sendall(UPGRADE + STREAMS)
        expect_upgraded_session(sock)


def test_a_pipelined_upgrade_waits_for_the_answers_before_it(server):
    with connect(server) as sock:
        sock.sendall(post(b"cmd=sleep+0.2") + head("/healthz") + UPGRADE + STREAMS)
        assert [read_response(sock).body for _ in range(2)] == [b"", b"ok"]
        expect_upgraded_session(sock)


def test_requests_may_arrive_a_byte_at_a_time(server):
    with connect(server) as sock:
        for byte in post(b"cmd=echo+slow") + UPGRADE + STREAMS:
            sock.sendall(bytes([byte]))
        assert read_response(sock).body == b"slow\n"
        expect_upgraded_session(sock)


def test_a_request_inside_a_body_is_not_served(server):
    with connect(server) as sock:
        sock.sendall(head("/healthz", headers={"Content-Length": len(UPGRADE)}) + UPGRADE)
        sock.sendall(head("/version", headers={"Connection": "close"}))
        assert read_response(sock).body == b"ok"
        assert json.loads(read_response(sock).body)["major"] == "1"
        assert read_to_end(sock) == b""


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        (head("/healthz", headers={"Connection": "Upgrade", "Upgrade": "h2c"}), b"ALPN"),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", b"ALPN"),
        (b"\0\1\2 secret\r\n\r\n", b"malformed"),
        (head("/healthz", headers={"Content-Length": "-1"}), b"malformed"),
    ],
)
def test_what_is_not_http1_is_refused(server, request_, cause):
    with connect(server) as sock:
        sock.sendall(request_)
        response = read_response(sock)
        assert (response.status, read_to_end(sock)) == (400, b"")
    assert cause in response.body
    assert b"secret" not in response.body


@pytest.mark.parametrize(
    ("request_", "status"),
    [
        (b"GET /healthz HTTP/1.0\r\n\r\n", 200),
        (head("https://node/healthz"), 200),
        (head("/healthz", "DELETE"), 405),
        (head("/healthz", "CONNECT"), 405),
        (head("*", "OPTIONS"), 404),
        (head("/%ff%00/"), 404),
        (head("/healthz", headers={"Connection": "Upgrade", "Upgrade": "other"}), 200),
        (head("/healthz", headers={"Host": "é"}), 200),
        (head("/healthz", headers=UPGRADES["websocket"] | {"Connection": "close"}), 200),
    ],
)
def test_unusual_requests_get_an_answer(server, request_, status):
    with connect(server) as sock:
        sock.sendall(request_)
        assert read_response(sock).status == status
    assert "Traceback" not in server.log


def test_a_chunked_body_may_wait_for_100_continue(server):
    headers = {"Transfer-Encoding": "chunked", "Expect": "100-continue"}
    with connect(server) as sock:
        sock.sendall(head("/run/default/sleeper/main", "POST", headers))
        assert sock.recv(65536) == b"HTTP/1.1 100 Continue\r\n\r\n"
        sock.sendall(b"4\r\ncmd=\r\n7\r\necho+hi\r\n0\r\n\r\n")
        assert sock.recv(12) == b"HTTP/1.1 200"


def test_a_client_that_leaves_ends_its_request(server, audit):
    with connect(server) as sock:
        sock.sendall(head(run_path("sleep 999"), "POST"))
        audit(1)
    assert audit(2)[1]["outcome"] == "disconnected"
    wait_until(lambda: len(server.children) == 1)


def test_plain_http_on_the_tls_port_harms_nothing(server):
    with dial(server) as sock:
        sock.sendall(head("/healthz"))
        assert b"ok" not in read_to_end(sock)
    assert ask(server, "http/1.1", "/healthz") == (200, b"ok")


@pytest.mark.parametrize("version", ["1.1", "2"])
def test_curl_reuses_its_connection(server, version):
    url = f"https://localhost:{server.port}"
    argv = [need("curl"), "-q", "-sS", "--noproxy", "*", f"--http{version}", "--cacert", "ca.crt"]
    argv += ["--cert", "client.crt", "--key", "client.key"]
    argv += ["-w", "|%{http_version} %{num_connects}|"]
    argv += [f"{url}/healthz", f"{url}/containerLogs/default/sleeper/main"]
    output = subprocess.check_output(argv, cwd=server.state, text=True, timeout=30)
    assert output == f"ok|{version} 1|hello\n|{version} 0|"
