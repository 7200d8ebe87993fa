"""Peers that say or read nothing. Each deadline has its real value, on a mock clock, and is checked
from both sides: a moment before it, and a moment after."""

from contextlib import ExitStack

from h2.errors import ErrorCodes
from h2.settings import SettingCodes

from streamsrv.common import limits
from .clocked import is_closed
from .wire import (
    Exec,
    Http2,
    ask,
    connect,
    credentials,
    dial,
    head,
    read_response,
    read_to_end,
    run_path,
)

RUN = "/run/default/sleeper/main"
MOMENT = 0.1


def test_a_handshake_must_finish(clocked):
    server = clocked()
    with dial(server) as silent, dial(server) as halting:
        halting.sendall(b"\x16\3\1\2\0\1")
        server.advance(limits.HANDSHAKE_TIMEOUT - MOMENT)
        assert not is_closed(silent) and not is_closed(halting)
        server.advance(2 * MOMENT)
        assert read_to_end(silent) == read_to_end(halting) == b""


def test_a_request_must_arrive(clocked):
    server = clocked()
    with ExitStack() as stack:
        late = []
        for beginning in (b"GET /hea", head(RUN, "POST", {"Content-Length": 9})):
            late.append(stack.enter_context(connect(server)))
            late[-1].sendall(beginning)
        late_body = stack.enter_context(Http2(server))
        stream = late_body.request(RUN, "POST", end=False)
        late_body.flush()
        silent, silent_h2 = map(stack.enter_context, (connect(server), Http2(server)))

        server.advance(limits.REQUEST_TIMEOUT - MOMENT)
        assert not any(map(is_closed, [*late, silent, silent_h2.socket]))
        assert late_body.status(late_body.request("/healthz")) == 200
        assert stream not in late_body.headers
        server.advance(2 * MOMENT)
        assert [read_response(sock).status for sock in late] == [408, 408]
        assert late_body.status(stream) == 408
        assert read_to_end(silent) == b""
        silent_h2.until(lambda: silent_h2.goaway)


def test_an_idle_connection_is_closed_but_a_quiet_session_is_not(clocked):
    server = clocked()
    with Exec(server, "cat") as session, Http2(server) as watcher:
        assert watcher.status(watcher.request("/api/v1/pods?watch=1")) == 200
        with connect(server) as sock, Http2(server) as client:
            sock.sendall(head("/healthz"))
            assert client.status(client.request("/healthz")) == 200
            server.advance(limits.KEEP_ALIVE_TIMEOUT - MOMENT)
            assert not is_closed(sock) and not is_closed(client.socket)
            server.advance(2 * MOMENT)
            assert read_to_end(sock).endswith(b"ok")
            client.until(lambda: client.goaway)
        session.echoes(b"still here")
        assert watcher.status(watcher.request("/healthz")) == 200


def test_an_unauthenticated_client_cannot_stay_by_asking_again(clocked):
    server = clocked()
    with Exec(server, "cat") as session, connect(server, credentials(server, None)) as sock:
        for _ in range(20):
            server.advance((limits.UNAUTHENTICATED_TIMEOUT - MOMENT) / 20)
            sock.sendall(head("/healthz"))
            assert read_response(sock).status == 401
        server.advance(2 * MOMENT)
        assert read_to_end(sock) == b""
        session.echoes(b"still here")


def test_past_the_cap_the_oldest_unauthenticated_client_is_evicted(clocked, monkeypatch):
    monkeypatch.setattr(limits, "UNAUTHENTICATED_CONNECTIONS", 8)
    server = clocked()
    with Exec(server, "cat") as session, ExitStack() as stack:
        session.echoes(b"admitted")
        tls = credentials(server, None)
        oldest, second, *_ = [stack.enter_context(connect(server, tls)) for _ in range(8)]
        assert ask(server, "http/1.1", "/healthz") == (200, b"ok")
        assert read_to_end(oldest) == b""
        second.sendall(head("/healthz"))
        assert read_response(second).status == 401
        assert server.metric('streamsrv_refusals_total{reason="too_many_connections"}') == 1
        session.echoes(b"still here")


def test_an_answer_or_a_watch_that_is_not_read_is_cut(clocked):
    server = clocked()
    with Http2(server) as client:
        client.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 0})
        answer = client.request(run_path("cat"), "POST")
        watch = client.request("/api/v1/pods?watch=1&timeoutSeconds=1")
        assert client.status(answer) == client.status(watch) == 200
        for seconds in (1, limits.RESPONSE_TIMEOUT - 1 - MOMENT):
            server.advance(seconds)
        client.status(client.request("/healthz"))  # a reset would have come before this
        assert not client.resets
        server.advance(1 + 2 * MOMENT)
        client.until(lambda: len(client.resets) == 2)
        assert client.resets == dict.fromkeys([answer, watch], ErrorCodes.INTERNAL_ERROR)
        assert not client.ended
