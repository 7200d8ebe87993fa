"""A worker, or the whole server, is killed in the middle of a session."""

import os
import signal

import pytest

from tests.server.observing import is_alive, json_lines
from tests.support.server import ServerProcess
from tests.support.waiting import wait_until
from . import host, spdy
from .targets import DIRECT, ONCE, OWN_PROCESSES, on
from .wire import V4, command_path

CASES = DIRECT & OWN_PROCESSES


def scratch_of(server):
    """Where the workers record their commands. Local pods need no such folder."""
    return [link.readlink() for link in server.state.glob("scratch")]


@on(CASES, always=("runsc", "websocket"))
@pytest.mark.sampled
def test_a_killed_worker_is_cleaned_up_after(target, tmp_path):
    target.configure(f"--audit-log={tmp_path}/audit")
    server, command = target.server, target.sleep()
    idle = server.children
    client = target.start(f"{command}; true")
    command.wait_started()
    os.kill(server.worker, signal.SIGKILL)
    assert client.wait(host.TIMEOUT) == 1
    command.wait_ended()
    assert target.kubectl.sh("echo next") == "next\n"
    started, failed, *_ = json_lines(tmp_path / "audit")
    assert (failed["id"], failed["outcome"]) == (started["id"], "failed")
    assert failed["message"] == "the worker was killed by signal 9"
    assert server.metric('streamsrv_worker_restarts_total{cause="died"}') == 1
    assert server.metric("streamsrv_active_sessions") == 0
    wait_until(lambda: server.children == idle)
    wait_until(lambda: all(len(list(root.rglob("*"))) == 1 for root in scratch_of(server)))


@on({"process", "runc", "runsc"}, ONCE)
@pytest.mark.parametrize(("policy", "survives"), [("kill", False), ("keep", True)])
@pytest.mark.sampled
def test_the_disconnect_policy_applies_after_a_crash(target, policy, survives):
    target.configure(f"--on-disconnect={policy}")
    command = target.sleep()
    target.start(f"trap '' HUP; exec {command}")
    command.wait_started()
    os.kill(target.server.worker, signal.SIGKILL)
    target.server.wait_for_log("was killed by signal 9")
    assert target.kubectl.sh("echo next") == "next\n"
    wait_until(lambda: bool(command.pid) == survives)


@on({"node"})
def test_an_api_server_does_not_turn_a_crash_into_success(target):
    target.configure()
    client = target.start("sleep inf")
    os.kill(target.server.worker, signal.SIGKILL)
    assert client.wait(host.TIMEOUT) == 1


@on({"node"}, ONCE)
def test_a_node_and_its_pods_survive_a_reload(target):
    target.configure()
    before, pods = target.status("sleeper")["containerStatuses"], target.server.children
    client = target.start("cat", stdin=True)
    assert target.server.reload()
    assert target.kubectl.sh("echo new") == "new\n"
    assert client.communicate(b"old", host.TIMEOUT)[0] == b"old"
    wait_until(lambda: len(target.server.workers) == 1 and target.server.children == pods)
    assert target.status("sleeper")["containerStatuses"] == before
    assert target.status(target.start_pod("sleep inf"))["phase"] == "Running"


@on({"process", "cri", "gvisor"}, ONCE)
@pytest.mark.parametrize("worker_gets", [0, signal.SIGSTOP])
@pytest.mark.sampled
def test_a_worker_ends_its_sessions_when_the_server_is_killed(target, tmp_path, worker_gets):
    target.configure(f"--audit-log={tmp_path}/audit")
    first, command = target.server, target.sleep()
    client = target.start(f"exec {command}")
    command.wait_started()
    worker, scratch = first.worker, scratch_of(first)
    os.kill(worker, worker_gets)
    with restarted(first) as second:
        assert client.wait(host.TIMEOUT) == 1
        command.wait_ended()
        wait_until(lambda: not is_alive(worker))
        assert [line["outcome"] for line in json_lines(tmp_path / "audit")] == ["started", "failed"]
        assert target.kubectl.sh("echo again") == "again\n"
        scratch += scratch_of(second)
    assert not any(root.exists() for root in scratch)


@on({"cri", "gvisor"}, ONCE)
def test_the_next_server_hangs_up_what_a_killed_one_and_its_worker_left(target):
    target.configure()
    first, command = target.server, target.sleep()
    target.start(f"exec {command}")
    command.wait_started()
    first.process.send_signal(signal.SIGSTOP)
    os.kill(first.worker, signal.SIGKILL)
    [scratch] = scratch_of(first)
    with restarted(first):
        command.wait_ended()
        wait_until(lambda: not scratch.exists())


def restarted(server):
    """Kill a server, and at once start another on the same folder and port."""
    flags = server.process.args[server.process.args.index("serve") + 1 :]
    server.process.kill()
    server.process.wait()
    return ServerProcess(server.state.parent, *flags, f"--listen=127.0.0.1:{server.port}")


@on({"process"}, ONCE)
def test_a_start_that_timed_out_does_not_run_later(target, tmp_path):
    """The supervisor starts a local pod's commands. It freezes after it has admitted this one."""
    target.configure()
    path = command_path("touch", tmp_path / "ran", streams="stdout")
    client = spdy.Spdy(spdy.upgrade(target, path, V4))
    target.server.process.send_signal(signal.SIGSTOP)
    try:
        error, _ = map(client.open, ["error", "stdout"])
        assert b"Failure" in client.read_to_end(error)
    finally:
        target.server.process.send_signal(signal.SIGCONT)
    assert target.kubectl.sh(f"ls {tmp_path}") == "server\n"
