"""SIGHUP: a fresh worker takes the new sessions, and the old one finishes its own."""

import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.kubectl import Kubectl
from tests.support.tools import ROOT
from tests.support.waiting import wait_until
from .observing import is_alive, json_lines
from .wire import Exec, ask, exec_path, run_path


@pytest.mark.parametrize("flavour", ["websocket", "spdy"])
def test_the_old_worker_stays_until_its_last_session_ends(start, flavour):
    server = start()
    old, pods = server.worker, server.children
    with Kubectl(server.kubeconfig, flavour) as kubectl:
        shell = kubectl.on_terminal("exec", "-it", "sleeper", "--", "sh")
        shell.type(b"x=kept; echo $((6 * 7))\n")
        shell.expect(b"42")
        assert server.reload()
        with Exec(server, "cat") as session:
            shell.type(b"echo $x-$x; exit 3\n")
            shell.expect(b"kept-kept")
            assert shell.finish() == 3
            wait_until(lambda: old not in server.workers)
            session.echoes(b"on the new worker")
    wait_until(lambda: server.children == pods)
    assert server.metric("streamsrv_worker_restarts_total") == 0


def test_the_new_worker_runs_the_code_that_is_installed_now(start, installed):
    edit, options = installed
    server = start(**options)
    edit("server/api/kubelet.py", 'b"ok"', 'b"upgraded"')
    assert server.request("/healthz").body == b"ok"
    assert server.reload()
    wait_until(lambda: len(server.workers) == 1)
    assert server.request("/healthz").body == b"upgraded"


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("server/api/app.py", "import trio", "import missing", "No module named 'missing'"),
        ("server/control/messages.py", "VERSION = 2", "VERSION = 99", "restart the server"),
    ],
)
@pytest.mark.sampled
def test_the_old_worker_goes_on_if_the_new_cannot_start(start, installed, name, old, new, cause):
    edit, options = installed
    server = start(**options)
    worker = server.worker
    edit(name, old, new)
    assert not server.reload()
    assert cause in next(line for line in server.log.splitlines() if "cannot reload" in line)
    assert ask(server, "http/1.1", run_path("echo hi"), "POST") == (200, b"hi\n")
    assert server.worker == worker
    assert server.metric('streamsrv_reloads_total{outcome="failed"}') == 1

    os.kill(worker, signal.SIGKILL)  # with none to fall back on, the supervisor keeps trying
    server.wait_for_log("no worker is serving")
    edit(name, new, old)
    assert ask(server, "http/1.1", run_path("echo hi"), "POST") == (200, b"hi\n")


@pytest.mark.parametrize(
    "program",
    [
        [Path(sys.executable).with_name("streamsrv")],
        ["env", f"PYTHONPATH={ROOT}", sys.executable, "-P", "-m", "streamsrv"],
    ],
    ids=["installed", "PYTHONPATH"],
)
def test_a_worker_takes_no_module_from_the_current_folder(start, tmp_path, program):
    (tmp_path / "trio.py").write_text("raise SystemExit('planted')")
    server = start(program=program, cwd=tmp_path)
    assert server.request("/healthz").status == 200


def test_no_request_is_refused(start):
    server, done = start(), threading.Event()

    def keep_asking(way, path, method):
        count = 0
        while not done.is_set():
            assert ask(server, way, path, method)[0] in (200, 101)
            count += 1
        return count

    with ThreadPoolExecutor() as pool:
        loops = [
            pool.submit(keep_asking, "h2", run_path("true"), "POST"),
            pool.submit(keep_asking, "websocket", exec_path("true"), "GET"),
        ]
        try:
            assert all(server.reload() for _ in range(3))
        finally:
            done.set()
    assert all(loop.result() > 3 for loop in loops)
    wait_until(lambda: len(server.workers) == 1)
    assert server.metric("streamsrv_refusals_total") == 0


def test_limits_metrics_and_the_audit_log_are_those_of_one_server(start, tmp_path):
    server = start("--max-sessions=2", f"--audit-log={tmp_path}/audit")
    with Exec(server, "cat") as first:
        first.echoes(b"123")
        assert server.reload()
        with Exec(server, "cat") as second:
            second.echoes(b"45")
            assert ask(server, "websocket", exec_path("true"))[0] == 429
            assert server.metric("streamsrv_active_sessions") == 2
            assert server.metric("streamsrv_workers") == 2
            assert server.metric("process_open_fds") >= server.descriptors - 4
            assert first.finish()["status"] == second.finish()["status"] == "Success"
    assert server.metric("streamsrv_sessions_total") == 2
    assert server.metric("streamsrv_bytes_total") == 10
    outcomes = [line["outcome"] for line in json_lines(tmp_path / "audit")]
    assert outcomes == ["started", "started", "refused", "completed", "completed"]


def test_a_kept_command_keeps_its_output_open(start, tmp_path):
    server = start("--on-disconnect=keep")
    os.mkfifo(fifo := tmp_path / "go")
    with Exec(server, "sh", "-c", f"echo $$; read a <{fifo}; echo a && echo >{fifo}.done") as job:
        job.expect(b"\n")
    old = server.worker
    assert server.reload()
    assert server.reload()  # the worker in between has nothing to finish, and shows how soon
    wait_until(lambda: len(server.workers) == 2)
    fifo.write_text("\n")
    wait_until(lambda: not is_alive(old))
    assert (tmp_path / "go.done").exists()


def test_shutdown_reaches_old_workers_too(start):
    server = start("--shutdown-grace=0")
    with Exec(server, "cat") as session:
        assert server.reload()
        workers = server.workers
        server.process.terminate()
        assert "shutting down" in session.status()["message"]
    assert server.process.wait(30) == 0
    assert not any(map(is_alive, workers))
