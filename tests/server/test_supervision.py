"""What the supervisor notices of its workers, and what it tells systemd."""

import fcntl
import os
import signal
import socket
import subprocess

import pytest

from tests.support.tools import STREAMSRV
from tests.support.waiting import wait_until
from .observing import is_alive, json_lines
from .wire import Exec, ask, run_path


@pytest.mark.slow
def test_frozen_workers_are_replaced_and_idle_ones_are_not(start, tmp_path):
    server = start(f"--audit-log={tmp_path}/audit")
    with Exec(server, "cat") as on_idle_worker:
        assert server.reload()
        idle, frozen = server.workers
        with Exec(server, "sh", "-c", "echo $$; exec sleep inf") as session:
            session.expect(b"\n")
            os.kill(frozen, signal.SIGSTOP)
            assert ask(server, "http/1.1", run_path("echo new"), "POST") == (200, b"new\n")
        wait_until(lambda: not is_alive(int(session.output)))
        assert (is_alive(idle), is_alive(frozen)) == (True, False)
        on_idle_worker.echoes(b"still here")
    (failed,) = [line for line in json_lines(tmp_path / "audit") if line["outcome"] == "failed"]
    assert failed["message"] == "the worker did not answer for 10 s"
    assert server.metric('streamsrv_worker_restarts_total{cause="frozen"}') == 1


def test_a_worker_takes_orders_only_from_the_supervisor(start):
    server = start()
    with Exec(server, "cat") as session:
        for number in signal.SIGHUP, signal.SIGINT, signal.SIGTERM:
            os.kill(server.worker, number)
            session.echoes(number.name.encode())
    by_hand = subprocess.run([*STREAMSRV, "worker"], input=b"", capture_output=True, timeout=60)
    assert (by_hand.returncode, b"not by hand" in by_hand.stderr) == (1, True)


@pytest.mark.parametrize("abstract", [False, True])
@pytest.mark.sampled
def test_systemd_hears_of_each_step(start, tmp_path, abstract):
    def expect(assignment):
        while assignment not in (lines := systemd.recv(4096).decode().split("\n")):
            assert lines == ["WATCHDOG=1"]
        return lines

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind("\0" * abstract + f"{tmp_path}/notify")
        systemd.settimeout(60)
        variables = {"NOTIFY_SOCKET": "@" * abstract + f"{tmp_path}/notify"}
        server = start(wait=False, env=os.environ | variables | {"WATCHDOG_USEC": "4000000"})
        expect("READY=1")
        assert server.kubeconfig.exists()
        expect("WATCHDOG=1")
        with open(f"/proc/{server.worker}/environ") as environment:  # runc would use it
            assert "NOTIFY_SOCKET" not in environment.read()
        server.process.send_signal(signal.SIGHUP)
        expect("RELOADING=1")
        assert "STATUS=reloaded" in expect("READY=1")
        server.process.terminate()
        expect("STOPPING=1")


@pytest.mark.full_size
def test_a_log_that_nobody_reads_loses_lines_and_stops_nothing(start):
    unread, stderr = os.pipe()
    with open(unread, "rb"), open(stderr, "wb") as stderr:
        fcntl.fcntl(stderr, fcntl.F_SETPIPE_SZ, 4096)
        server = start(stderr=stderr)
        program = "x" * 3000  # each failure to start it is logged

        def has_dropped_lines():
            for _ in range(50):
                assert ask(server, "h2", run_path(program), "POST")[0] == 500
            return server.metric("streamsrv_dropped_log_lines_total")

        wait_until(has_dropped_lines, 120)
        assert ask(server, "h2", run_path("echo hi"), "POST") == (200, b"hi\n")
        server.stop()
