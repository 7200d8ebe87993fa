"""A server that fails to start in time is stopped, so that it cannot fail later tests."""

import os
import sys

import pytest

from tests.streams.targets import Process
from tests.support import server
from tests.support.server import ServerProcess


def test_a_server_that_starts_too_slowly_is_stopped(tmp_path, monkeypatch):
    started = []

    def give_up(self):
        started.append(self.pid)
        wait_ready(self)

    wait_ready = ServerProcess.wait_ready
    monkeypatch.setattr(ServerProcess, "wait_ready", give_up)
    monkeypatch.setattr(server, "START_TIMEOUT", 0)
    never_ready = [sys.executable, "-c", "import signal; signal.pause()"]
    with pytest.raises(AssertionError, match="gave up waiting for the server to start"):
        ServerProcess(tmp_path, program=never_ready)
    with pytest.raises(ProcessLookupError):
        os.kill(started[0], 0)


def test_a_target_starts_afresh_after_a_failed_start(tmp_path, monkeypatch):
    """The first server has locked the state folder and started its pods when it is given up."""
    pids = []

    def give_up_late(self):
        wait_ready(self)
        pids.extend([*self.pids, *self.children])
        raise TimeoutError

    wait_ready = ServerProcess.wait_ready
    with Process("process", tmp_path) as target:
        with monkeypatch.context() as patch, pytest.raises(TimeoutError):
            patch.setattr(ServerProcess, "wait_ready", give_up_late)
            target.server.request("/healthz")
        assert [pid for pid in pids if os.path.exists(f"/proc/{pid}")] == []
        assert target.server.request("/healthz").status == 200
