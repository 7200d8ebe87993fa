"""A worker that is being replaced: it stops accepting, and ends each connection once it is idle."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest
import trio.testing
from h2.errors import ErrorCodes

from streamsrv.server.http.connection import LINGER_TIMEOUT
from streamsrv.server.http.drain import DRAIN_IDLE_TIMEOUT
from tests.support.kubectl import Kubectl
from tests.support.waiting import wait_until
from .clocked import is_closed
from .relief import Relief
from .test_http2 import healthy, message
from .wire import Exec, Http2, connect, credentials, dial, exec_path, head, read_response

MOMENT = 0.1


@pytest.fixture
def server(tmp_path):
    with Relief(tmp_path, trio.testing.MockClock()) as server:
        yield server


def test_a_connection_that_was_just_accepted_gets_its_first_request(server):
    with dial(server) as plain, Http2(server) as client:
        server.replace()
        server.advance(DRAIN_IDLE_TIMEOUT + 1)
        with credentials(server).wrap_socket(plain, server_hostname="127.0.0.1") as sock:
            sock.sendall(head("/healthz"))
            response = read_response(sock)
        assert (response.body, response.headers["Connection"]) == (b"ok", "close")
        assert healthy(client)
        client.until(lambda: client.goaway)
        assert not server.drained
    wait_until(lambda: server.drained)


def test_an_idle_connection_is_closed_after_a_short_wait(server):
    with connect(server) as sock, Http2(server) as client:
        sock.sendall(head("/healthz"))
        assert "Connection" not in read_response(sock).headers
        assert healthy(client)
        server.replace()
        server.advance(DRAIN_IDLE_TIMEOUT - MOMENT)
        assert not is_closed(sock) and not is_closed(client.socket)
        server.advance(2 * MOMENT)
        assert sock.recv(1) == b""
        client.until(lambda: client.goaway)
        wait_until(lambda: server.advance(LINGER_TIMEOUT) or server.drained)


def test_sessions_and_watches_go_on(server):
    with Exec(server, "cat") as session, Http2(server) as client:
        tunnel = client.tunnel(exec_path("cat", input=1))
        watch = client.request("/api/v1/pods?watch=1")
        assert client.status(tunnel) == client.status(watch) == 200
        server.replace()
        server.advance(30)
        session.echoes(b"still here")
        client.send(tunnel, message(b"\0still here"))
        client.until(lambda: b"still here" in client.bodies[tunnel])
        client.h2.reset_stream(tunnel)
        assert healthy(client) and healthy(client) and not client.goaway
        client.h2.reset_stream(watch)
        client.until(lambda: client.goaway)
        assert session.finish()["status"] == "Success"
    wait_until(lambda: server.drained)


def test_a_request_that_crosses_the_goaway_can_be_retried(server):
    with Http2(server) as client:
        assert healthy(client)
        server.replace()
        server.advance(DRAIN_IDLE_TIMEOUT + MOMENT)
        crossed = client.request("/healthz")
        client.flush()
        server.advance()
        assert not client.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR), "it was reset"
        client.until(lambda: client.goaway)
        assert client.goaway.error_code == ErrorCodes.NO_ERROR
        assert client.goaway.last_stream_id < crossed


def test_no_client_notices_that_workers_come_and_go(tmp_path):
    done = threading.Event()

    def repeat(action):
        action()
        while not done.is_set():
            action()

    def getting(**options):
        client = stack.enter_context(httpx.Client(verify=credentials(server), **options))
        return lambda: client.get(f"https://127.0.0.1:{server.port}/healthz").raise_for_status()

    def run_commands(flavour):
        kubectl = Kubectl(server.kubeconfig, flavour)
        for _ in range(5):
            assert kubectl.output("exec", "sleeper", "--", "cat") == "output\n"

    with Relief(tmp_path) as server, ExitStack() as stack, ThreadPoolExecutor(4) as pool:
        loops = [pool.submit(repeat, action) for action in (getting(), getting(http2=True))]
        execs = [pool.submit(run_commands, flavour) for flavour in ("websocket", "spdy")]
        try:
            while not all(future.done() for future in execs):
                server.replace()
                wait_until(lambda: server.drained)
        finally:
            done.set()
        for future in execs + loops:
            future.result()
