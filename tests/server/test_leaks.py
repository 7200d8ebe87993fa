"""However a connection ends, it leaves nothing behind; and however its end races with the
command's, its session is audited once."""

import logging
import os
import random
import tracemalloc
from collections import defaultdict

import pytest
import trio

from streamsrv.common import limits
from tests.support.census import free_what_is_not_leaked
from tests.support.waiting import wait_until
from .observing import json_lines
from .wire import (
    Exec,
    Http2,
    ask,
    connect,
    credentials,
    dial,
    exec_path,
    head,
    read_response,
    run_path,
)

ROUNDS = 100
RACES = 300


def completed(server):
    with Exec(server, "cat") as session:
        assert session.finish()["status"] == "Success"


def disconnected(server):
    with Exec(server, "cat") as session:
        session.echoes(b"hello")
        session.socket.close()


def no_streams_opened(server):
    assert ask(server, "spdy", exec_path("cat"))[0] == 101


def refused(server):
    assert ask(server, "websocket", exec_path("cat"), tls=credentials(server, None))[0] == 401


def left_mid_request(server):
    with dial(server), connect(server) as sock:
        sock.sendall(head(run_path("cat"), "POST") + b"GET /hea")
        assert read_response(sock).status == 200


def left_with_http2_streams_open(server):
    with Http2(server) as client:
        streams = [client.tunnel(exec_path("cat", input=1)), client.request("/api/v1/pods?watch=1")]
        assert list(map(client.status, streams)) == [200, 200]


@pytest.mark.parametrize(
    "connection",
    [
        completed,
        disconnected,
        no_streams_opened,
        refused,
        left_mid_request,
        left_with_http2_streams_open,
    ],
)
@pytest.mark.sampled
def test_no_task_descriptor_or_allocation_is_left(clocked, caplog, tmp_path, connection):
    def sessions_are_audited():
        log = (tmp_path / "audit").read_bytes()
        return log.count(b'"started"') == log.count(b'"completed"') + log.count(b'"disconnected"')

    def after(rounds):
        for _ in range(rounds):
            connection(server)
        server.advance(limits.CLOSE_TIMEOUT)
        wait_until(lambda: server.advance(limits.CLOSE_TIMEOUT) or sessions_are_audited())
        server.call(free_what_is_not_leaked)
        tasks = server.call(lambda: trio.lowlevel.current_statistics().tasks_living)
        return tasks, len(os.listdir("/proc/self/fd"))

    caplog.set_level(logging.ERROR)  # pytest keeps each record
    server = clocked(audit_log=tmp_path / "audit")
    usual = after(5)
    tracemalloc.start()
    try:
        assert after(5) == usual
        blocks = len(tracemalloc.take_snapshot().traces)
        assert after(ROUNDS) == usual
        assert len(tracemalloc.take_snapshot().traces) - blocks < ROUNDS / 2
    finally:
        tracemalloc.stop()


def test_a_reset_that_races_with_the_start_or_exit_of_a_command(start, tmp_path):
    def resources():
        return server.metric("streamsrv_tasks"), server.descriptors, server.children

    server, chance = start(f"--audit-log={tmp_path}/audit"), random.Random(0)
    with Http2(server) as client:
        client.status(client.request("/healthz"))
        usual = min(resources() for _ in range(10))  # the previous scrape may still be closing
        for _ in range(RACES):
            command = chance.choice(["true", "sleep inf"])
            if chance.randrange(2):
                stream = client.tunnel(exec_path(*command.split()))
            else:
                stream = client.request(run_path(command), "POST")
            for _ in range(chance.randrange(3)):  # each round trip gives the command more time
                client.status(client.request("/healthz"))
            if stream not in client.ended and stream not in client.resets:
                client.h2.reset_stream(stream)
        client.status(client.request("/healthz"))
        wait_until(lambda: resources() == usual)
    outcomes = defaultdict(list)
    for line in json_lines(tmp_path / "audit"):
        outcomes[line["id"]].append(line["outcome"])
    assert len(outcomes) > RACES / 2
    ends = {("started", "completed"), ("started", "disconnected")}
    assert set(map(tuple, outcomes.values())) <= ends
    assert server.metric("streamsrv_sessions_total") == len(outcomes)


def test_requests_that_race_for_the_last_sessions(clocked):
    server = clocked(max_sessions=2)
    with Http2(server) as client:
        for _ in range(RACES // 3):
            streams = [client.tunnel(exec_path("cat", input=1)) for _ in range(3)]
            assert sorted(map(client.status, streams)) == [200, 200, 429]
            for stream in streams:
                if client.status(stream) == 200:
                    client.h2.reset_stream(stream)
            client.flush()
            server.advance()
    assert server.metric("streamsrv_active_sessions") == 0
