from contextlib import ExitStack

import pytest

from tests.support.server import ServerProcess
from tests.support.waiting import wait_until
from .clocked import ClockedServer
from .observing import json_lines

PODS = """\
kind: Pod
metadata: {name: sleeper}
spec:
  terminationGracePeriodSeconds: 1
  containers: [{name: main, command: [sh, -c, "echo hello; exec sleep inf"]}]
"""


@pytest.fixture(scope="session")
def pods(tmp_path_factory):
    path = tmp_path_factory.mktemp("pods") / "pods.yaml"
    path.write_text(PODS)
    return path


@pytest.fixture
def start(serve, pods):
    """Start a server with the pod `sleeper`, for this test alone."""
    return lambda *flags, **options: serve(f"--pods={pods}", *flags, **options)


@pytest.fixture
def clocked(tmp_path, caplog):
    """Start a server on a mock clock, with the given `Settings`."""
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(ClockedServer(tmp_path, **settings))
    assert not [record for record in caplog.get_records("call") if record.exc_info]


@pytest.fixture(scope="session")
def server(tmp_path_factory, pods):
    """Shared by the tests that leave it as they found it."""
    folder = tmp_path_factory.mktemp("server")
    flags = [f"--pods={pods}", f"--audit-log={folder}/audit.jsonl", f"--record-dir={folder}/casts"]
    flags += ["--allow-user=alice", "--allow-group=ops", "--allow-origin=https://Console.example/"]
    with ServerProcess(folder, *flags) as server:
        server.audit_log, server.casts = folder / "audit.jsonl", folder / "casts"
        wait_until(lambda: any(log.read_bytes() for log in server.state.glob("logs/**/*.log")))
        yield server


@pytest.fixture
def audit(server):
    """`audit(n)` waits for the first n lines that this test adds to the shared server's log."""
    wait_until(lambda: not server.metric("streamsrv_active_sessions"))
    before = len(json_lines(server.audit_log))

    def lines(count):
        wait_until(lambda: len(json_lines(server.audit_log)) >= before + count)
        return json_lines(server.audit_log)[before:]

    return lines
