"""Peers that say or read nothing. Each server here has one deadline shortened, so that it is the
one that ends the wait."""

from contextlib import ExitStack, suppress

from h2.errors import ErrorCodes
from h2.settings import SettingCodes

from tests.support.waiting import wait_until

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
    with_limits,
)

RUN = "/run/default/sleeper/main"


def test_a_handshake_must_finish(start):
    server = start(program=with_limits(HANDSHAKE_TIMEOUT=0.2))
    with dial(server) as silent, dial(server) as halting:
        halting.sendall(b"\x16\3\1\2\0\1")
        assert read_to_end(silent) == read_to_end(halting) == b""


def test_a_request_must_arrive(start):
    server = start(program=with_limits(REQUEST_TIMEOUT=1))
    with ExitStack() as stack:
        late = []
        for beginning in (b"GET /hea", head(RUN, "POST", {"Content-Length": 9})):
            late.append(stack.enter_context(connect(server)))
            late[-1].sendall(beginning)
        late_body = stack.enter_context(Http2(server))
        stream = late_body.request(RUN, "POST", end=False)
        late_body.flush()
        silent, silent_h2 = map(stack.enter_context, (connect(server), Http2(server)))

        assert [read_response(sock).status for sock in late] == [408, 408]
        assert late_body.status(stream) == 408
        assert read_to_end(silent) == b""
        silent_h2.until(lambda: silent_h2.goaway)


def test_an_idle_connection_is_closed_but_a_quiet_session_is_not(start):
    server = start(program=with_limits(KEEP_ALIVE_TIMEOUT=0.3))
    with Exec(server, "cat") as session, Http2(server) as watcher:
        assert watcher.status(watcher.request("/api/v1/pods?watch=1")) == 200
        with connect(server) as sock, Http2(server) as client:
            sock.sendall(head("/healthz"))
            assert client.status(client.request("/healthz")) == 200
            assert read_to_end(sock).endswith(b"ok")
            client.until(lambda: client.goaway)
        session.echoes(b"still here")
        assert watcher.status(watcher.request("/healthz")) == 200


def test_a_stranger_cannot_stay_by_asking_again(start):
    server = start(program=with_limits(UNAUTHENTICATED_TIMEOUT=1))
    with Exec(server, "cat") as session, connect(server, credentials(server, None)) as stranger:

        def is_dropped():
            with suppress(OSError):
                stranger.sendall(head("/healthz"))
                return read_response(stranger).status != 401
            return True

        wait_until(is_dropped)
        session.echoes(b"still here")


def test_past_the_cap_the_oldest_stranger_is_evicted(start):
    server = start(program=with_limits(UNAUTHENTICATED_CONNECTIONS=8, REQUEST_TIMEOUT=60))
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


def test_an_answer_or_a_watch_that_is_not_read_is_cut(start):
    server = start(program=with_limits(RESPONSE_TIMEOUT=0.5))
    with Http2(server) as client:
        client.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 0})
        answer = client.request(run_path("seq 100000"), "POST")
        watch = client.request("/api/v1/pods?watch=1&timeoutSeconds=1")
        client.until(lambda: len(client.resets) == 2)
        assert client.resets == dict.fromkeys([answer, watch], ErrorCodes.INTERNAL_ERROR)
        assert not client.ended
