"""Neither a client nor a slow disk can make the audit log hurt the node."""

import re
import threading

import pytest
from websockets import InvalidStatus

from streamsrv.server.observe import auditqueue, refusals
from streamsrv.server.observe.audit import AuditLog
from streamsrv.server.request import Request
from tests.support.waiting import wait_until
from .observing import json_lines
from .wire import Exec, Http2, ask, credentials, exec_path


@pytest.fixture
def server(clocked, tmp_path):
    server = clocked(audit_log=tmp_path / "audit")
    server.lines = lambda: json_lines(tmp_path / "audit")
    return server


@pytest.mark.parametrize("way", ["spdy", "websocket"])
@pytest.mark.parametrize("command", [["\x01" * 150_000], [""] * 3000], ids=["long", "many"])
def test_a_refused_command_is_cut(server, tmp_path, way, command):
    assert ask(server, way, exec_path("sh", *command, pod="missing"))[0] == 404
    (line,) = server.lines()
    assert line["command"][0] == "sh"
    assert re.fullmatch(r"\[cut: the command had \d+ characters\]", line["command"][-1])
    assert (tmp_path / "audit").stat().st_size < 4096


def test_a_worker_and_the_supervisor_may_both_cut():
    once = refusals.cut(Request(command=["word"] * 1000))
    assert refusals.cut(once) == once


def test_an_admitted_command_is_never_cut(server):
    with Exec(server, "cat", "x" * 150_000):
        assert server.lines()[0]["command"] == ["cat", "x" * 150_000]


def test_a_flood_of_refusals_is_summarised_and_hides_no_other(server):
    with Http2(server, credentials(server, None)) as stranger:
        for _ in range(refusals.LINES_PER_WINDOW + 30):
            assert stranger.status(stranger.request("/pods")) == 401
    assert ask(server, "spdy", exec_path("id", pod="missing"))[0] == 404
    server.advance(refusals.WINDOW)
    wait_until(lambda: len(server.lines()) == refusals.LINES_PER_WINDOW + 2)
    *_, other, summary = server.lines()
    assert (other["reason"], other["pod"]) == ("not_found", "missing")
    assert summary["reason"] == "unauthenticated"
    assert summary["message"] == "[summary: 30 more refusals]"
    assert server.metric("streamsrv_refusals_total") == refusals.LINES_PER_WINDOW + 31
    assert ask(server, "h2", "/pods", tls=credentials(server, None))[0] == 401
    assert server.lines()[-1]["message"] == "Unauthorized"


def test_a_stuck_disk_refuses_new_sessions_and_lets_open_ones_go_on(server, monkeypatch):
    def append(log, line, append=AuditLog.append):
        is_stuck.set()
        assert recovered.wait(60)
        append(log, line)

    def attempt():
        with pytest.raises(InvalidStatus) as refused:
            Exec(server, "refused")
        answers.append(refused.value.response)

    is_stuck, recovered, answers = threading.Event(), threading.Event(), []
    with Exec(server, "cat") as session:
        monkeypatch.setattr(AuditLog, "append", append)
        threading.Thread(target=attempt).start()
        assert is_stuck.wait(60)
        session.echoes(b"the loop runs")
        server.advance(auditqueue.WRITE_TIMEOUT)
        wait_until(lambda: server.advance(auditqueue.FLUSH_TIMEOUT) or answers)
        assert answers[0].status_code == 503
        assert b"the disk did not answer" in answers[0].body
        recovered.set()
        assert session.finish()["status"] == "Success"
    outcomes = [(line["command"][0], line["outcome"]) for line in server.lines()]
    assert outcomes[1:] == [("refused", "started"), ("refused", "refused"), ("cat", "completed")]


def test_a_finished_session_counts_until_its_connection_is_closed(clocked):
    server = clocked(max_sessions=1)
    with Exec(server, "echo", input=0):
        wait_until(lambda: server.metric("streamsrv_sessions_total") == 1)
        assert ask(server, "websocket", exec_path("cat"))[0] == 429
    wait_until(lambda: ask(server, "websocket", exec_path("cat"))[0] == 101)
