"""`--workers`: several processes that act as one server."""

import json
import os
import signal
from collections import Counter
from contextlib import ExitStack

from streamsrv.server.unix.children import process_stat
from tests.support.kubectl import Kubectl
from tests.support.waiting import wait_until
from .observing import json_lines
from .wire import Exec


def sockets_of(pid):
    return sum(
        "socket" in os.path.realpath(f"/proc/{pid}/fd/{fd}") for fd in os.listdir(f"/proc/{pid}/fd")
    )


def open_cats(stack, server, count):
    sessions = [stack.enter_context(Exec(server, "cat")) for _ in range(count)]
    for session in sessions:
        session.echoes(b"up")
    return sessions


def test_sessions_are_spread_and_counted_as_one_servers(start, tmp_path):
    server = start("--workers=3", "--max-sessions=30", f"--audit-log={tmp_path}/audit.jsonl")
    idle = {pid: sockets_of(pid) for pid in server.workers}
    with ExitStack() as stack:
        open_cats(stack, server, 30)
        assert len(idle) == 3 and all(sockets_of(pid) > count for pid, count in idle.items())
        assert server.metric("streamsrv_active_sessions") == 30
        refused = Kubectl(server.kubeconfig, "spdy").run("exec", "sleeper", "--", "true")
        assert (refused.returncode, b"30" in refused.stderr) == (1, True), refused.stderr
    wait_until(lambda: len(json_lines(tmp_path / "audit.jsonl")) == 61)
    outcomes = Counter(line["outcome"] for line in json_lines(tmp_path / "audit.jsonl"))
    assert outcomes == {"started": 30, "disconnected": 30, "refused": 1}


def test_a_job_runs_once_whichever_worker_is_asked(start):
    server = start("--workers=2")
    job = "exec", "sleeper", "--", "streamsrv:run", "--job=once", "--", "sh", "-c", "echo $$"
    first = Kubectl(server.kubeconfig).output(*job)
    for frozen in server.workers:
        with ExitStack() as stack:
            freeze(stack, frozen)
            assert Kubectl(server.kubeconfig).output(*job) == first


def freeze(stack, pid):
    os.kill(pid, signal.SIGSTOP)
    stack.callback(os.kill, pid, signal.SIGCONT)
    wait_until(lambda: process_stat(pid).state == "T")


def test_a_list_from_one_worker_can_be_watched_at_another(start):
    server = start("--workers=2")
    for lister, watcher in server.workers, server.workers[::-1]:
        with ExitStack() as stack:
            freeze(stack, watcher)
            version = json.loads(server.request("/api/v1/pods").body)["metadata"]["resourceVersion"]
        with ExitStack() as stack:
            freeze(stack, lister)
            watch = server.request(
                f"/api/v1/pods?watch=1&timeoutSeconds=1&resourceVersion={version}"
            )
        assert (watch.status, b'"ERROR"' in watch.body) == (200, False)


def test_a_dead_worker_is_replaced_and_a_reload_replaces_all(start):
    server = start("--workers=2")
    dead, living = server.workers
    os.kill(dead, signal.SIGKILL)
    wait_until(lambda: dead not in server.workers)
    with ExitStack() as stack:
        sessions = open_cats(stack, server, 4)
        wait_until(lambda: server.log.count("is ready") == 3)
        before = set(server.workers)
        assert len(before) == 2 and living in before
        assert server.reload()
        for session in sessions + open_cats(stack, server, 2):
            session.echoes(b"still")
    wait_until(lambda: not before & set(server.workers))
    assert len(server.workers) == 2
