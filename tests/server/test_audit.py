"""The audit log is a stored format: fields may be added, but none of these may change."""

import json
import os
import uuid
from contextlib import closing
from datetime import UTC, datetime

import pytest

from streamsrv.server.observe.audit import AuditLog, audit_line
from streamsrv.server.request import Request
from tests.support.kubectl import Kubectl
from .observing import json_lines
from .wire import V5, Exec, ask, connect, credentials, exec_path, read_response, run_path


def pick(line, *fields):
    return tuple(line[field] for field in fields)


@pytest.mark.parametrize("flavour", ["websocket", "spdy"])
def test_every_field_of_a_session(server, audit, flavour):
    command, began = ["sh", "-c", "cat; echo é >&2\nexit 3"], datetime.now(UTC)
    Kubectl(server.kubeconfig, flavour).run("exec", "-i", "sleeper", "--", *command, input=b"12345")
    start, end = audit(2)
    assert began <= datetime.fromisoformat(start["time"]) <= datetime.fromisoformat(end["time"])
    assert uuid.UUID(start["id"]) != uuid.UUID(start["pod_uid"])
    assert start["peer"].startswith("127.0.0.1:")
    assert start == {
        **{field: start[field] for field in ("time", "id", "peer", "pod_uid")},
        "identity": "certificate",
        "node": os.uname().nodename.lower(),
        "user": "streamsrv-client",
        "groups": [],
        "verb": "exec",
        "namespace": "default",
        "pod": "sleeper",
        "container": "main",
        "command": command,
        "ports": [],
        "transport": flavour,
        "protocol": V5,
        "outcome": "started",
        "exit_code": None,
        "bytes_in": 0,
        "bytes_out": 0,
        "duration": 0,
        "reason": "",
        "message": "",
    }
    assert 0 < end["duration"] < (datetime.now(UTC) - began).total_seconds()
    changes = {"outcome": "completed", "exit_code": 3, "bytes_in": 5, "bytes_out": 8}
    assert end == start | changes | {field: end[field] for field in ("time", "duration")}


def test_a_client_that_leaves_is_disconnected(server, audit):
    with Exec(server, "sleep", "999"):
        assert pick(audit(1)[0], "outcome") == ("started",)
    assert pick(audit(2)[1], "outcome", "exit_code") == ("disconnected", None)


def test_a_command_that_cannot_start_has_failed(server, audit):
    with Exec(server, "no-such-program") as session:
        session.status()
    assert pick(audit(2)[1], "outcome", "exit_code") == ("failed", None)
    assert "no-such-program" in audit(2)[1]["message"]


@pytest.mark.parametrize(
    ("way", "path", "expected"),
    [
        ("h2", run_path("echo a"), ("run", "http", ["echo", "a"])),
        ("http/1.1", "/containerLogs/default/sleeper/main", ("logs", "http", [])),
        ("tunnel", "/attach/default/sleeper/main?output=1", ("attach", "h2", [])),
        ("websocket", "/portForward/default/sleeper?port={port}", ("portforward", "websocket", [])),
    ],
)
def test_every_verb_has_a_start_and_an_end(server, audit, way, path, expected):
    path = path.format(port=server.port)
    expected = (*expected, [server.port] if expected[0] == "portforward" else [])
    method = "POST" if path.startswith("/run") else "GET"
    offer = {"Sec-WebSocket-Protocol": "v4.channel.k8s.io"} if way == "websocket" else {}
    assert ask(server, way, path, method, offer)[0] in (101, 200)
    start, end = audit(2)
    assert pick(end, "verb", "transport", "command", "ports") == expected
    assert start["id"] == end["id"]
    assert start["outcome"] == "started" != end["outcome"]


def test_a_refusal_is_one_line_with_its_reason(server, audit):
    ask(server, "spdy", exec_path("id", pod="missing"))
    ask(server, "spdy", exec_path("x" * 5000, pod="p" * 5000), tls=credentials(server, None))
    with connect(server) as sock:
        sock.sendall(b"nonsense\r\n\r\n")
        read_response(sock)
    assert [pick(line, "outcome", "reason", "user", "pod", "command") for line in audit(3)] == [
        ("refused", "not_found", "streamsrv-client", "missing", ["id"]),
        ("refused", "unauthenticated", "", "p" * 253, []),
        ("refused", "bad_request", "streamsrv-client", "", []),
    ]


def test_any_bytes_in_a_command_stay_on_their_line(server, audit):
    word = b'\xff"\n\x1b[2J\xe2\x80\xa8'
    with Exec(server, "echo", word) as session:
        session.status()
    assert audit(2)[0]["command"][1].encode(errors="surrogateescape") == word
    assert server.audit_log.read_bytes().isascii()


def test_it_follows_rotation_and_refuses_sessions_while_it_cannot(start, tmp_path):
    def outcomes(path):
        return [line["outcome"] for line in json_lines(path)]

    def run():
        return ask(server, "http/1.1", run_path(f"mkdir {tmp_path}/ran"), "POST")

    server = start(f"--audit-log={(log := tmp_path / 'audit')}")
    with Exec(server, "cat") as session:
        rotated = log.rename(tmp_path / "audit.1")
        session.finish()
    assert (outcomes(rotated), outcomes(log)) == (["started"], ["completed"])
    assert log.stat().st_mode & 0o777 == 0o600

    os.truncate(log, 0)
    with Exec(server, "cat") as session:
        (started,) = json_lines(log)
        log.unlink()
        log.mkdir()
        assert run() == (503, b"the audit log cannot be written: Is a directory")
        assert not (tmp_path / "ran").exists()
        assert session.finish()["status"] == "Success"
    server.wait_for_log(f"completed line of {started['id']}")

    log.rmdir()
    assert run() == (200, b"")
    assert outcomes(log) == ["started", "completed"]


def test_half_a_line_left_by_a_crash_does_not_spoil_the_next(tmp_path):
    (path := tmp_path / "audit").write_bytes(b'{"time": "20')
    with closing(AuditLog(path)) as log:
        log.append(audit_line(Request("peer"), "started"))
    assert json.loads(path.read_bytes().splitlines()[1])["peer"] == "peer"


def test_a_full_pipe_is_an_error_and_does_not_spoil_the_next_line(tmp_path):
    os.mkfifo(path := tmp_path / "audit")
    with closing(AuditLog(path)) as log, open(path, "rb", buffering=0) as reader:
        with pytest.raises(BlockingIOError):
            log.append(audit_line(Request("peer", command=["x" * 2**21]), "started"))
        received = reader.read(2**21)
        log.append(audit_line(Request("next"), "started"))
        received += reader.read(2**21)
    assert json.loads(received.splitlines()[1])["peer"] == "next"
