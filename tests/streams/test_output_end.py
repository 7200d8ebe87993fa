"""A session without a terminal ends when its output does, and what outlives it can still write."""

import os
import signal
import subprocess
import time

import pytest

from tests.support.waiting import wait_until
from . import host
from .targets import DIRECT, EVERY, MAIN, ONCE, OWN_PROCESSES, on
from .test_jobs import Job

MiB = 2**20


@on(EVERY)
@pytest.mark.sampled
def test_a_childs_output_comes_however_late(target):
    script = "(sleep 3; echo late; echo error >&2) & echo early; exit 3"
    clients = [
        target.kubectl.start("exec", "sleeper", "--", "sh", "-c", script),
        Job(target).start(script),
    ]
    for code, output, errors in map(host.finish, clients):
        assert (code, output, errors[:6]) == (3, b"early\nlate\n", b"error\n")


@on(OWN_PROCESSES, ONCE)
def test_a_child_whose_output_is_redirected_lives_on_and_is_not_waited_for(target):
    child = target.sleep()
    assert target.kubectl.sh(f"{child} > /dev/null 2>&1 & echo hi") == "hi\n"
    assert child.wait_started()


@on(MAIN | {"gvisor"}, ONCE)
def test_a_terminals_session_ends_with_its_command(target):
    child = target.sleep()
    script = f"trap '' HUP; {child} & exit 4"
    assert (
        target.kubectl.on_terminal("exec", "-it", "sleeper", "--", "sh", "-c", script).finish() == 4
    )
    assert child.pid


def start_logger(target, folder, ending):
    """A server in the background. For each `go`, it logs more than a pipe holds."""
    step = "until rm go 2> /dev/null; do sleep 0.05; done; head -c 3000000 /dev/zero >&2 || exit"
    main = target.sleep()
    loop = f"for n in 1 2 3; do {step}; touch done$n; done"
    client = target.start(f"cd {folder}; trap '' HUP; ({loop}) & {ending.format(main)}")
    return client, main


def expect_logging(target, folder, number):
    target.kubectl.sh(f"touch {folder}/go")
    wait_until(lambda: f"done{number}" in target.kubectl.sh(f"ls {folder}"))


@on(OWN_PROCESSES & DIRECT)
@pytest.mark.parametrize("ending", ["exit", "exec {}"], ids=["exited", "ignores SIGHUP"])
@pytest.mark.sampled
def test_what_outlives_its_client_can_go_on_writing_and_holds_no_worker(target, ending):
    target.configure()
    server, folder = target.server, target.scratch()
    client, _ = start_logger(target, folder, ending)
    client.kill()
    wait_until(lambda: not subprocess.run(["pgrep", "-f", "sinkprocess.py"]).returncode)
    expect_logging(target, folder, 1)
    old = server.worker
    assert server.reload()
    wait_until(lambda: old not in server.workers)
    expect_logging(target, folder, 2)
    os.kill(server.worker, signal.SIGKILL)
    server.wait_for_log("was killed by signal 9")
    expect_logging(target, folder, 3)


@on(MAIN | {"gvisor"}, ONCE)
@pytest.mark.sampled
def test_the_children_of_a_command_that_has_exited_are_not_hung_up(target):
    target.configure()
    child = target.sleep()
    client = target.start(f"{child} & echo $$")
    pid = int(host.read_line(client.stdout))
    wait_until(lambda: target.run("test", "-e", f"/proc/{pid}").returncode)
    client.kill()
    old = target.server.worker
    assert target.server.reload()
    wait_until(lambda: old not in target.server.workers)
    assert child.pid


def test_a_drain_timeout_of_0_is_no_limit(target):
    target.configure("--drain-timeout=0")
    assert target.kubectl.sh("(sleep 1; echo late) & echo early") == "early\nlate\n"


@on(MAIN | {"gvisor"})
@pytest.mark.sampled
def test_a_drain_timeout_that_cuts_output_is_a_failure_that_names_it(target):
    target.configure("--drain-timeout=200ms")
    script = f"{target.sleep()} & echo early"
    for done in target.run("sh", "-c", script), Job(target).run(script):
        assert (done.returncode, done.stdout) == (1, b"early\n")
        assert b"--drain-timeout" in done.stderr
    assert target.kubectl.sh("echo whole") == "whole\n"


@on({"process"})
@pytest.mark.sampled
def test_waiting_for_the_client_does_not_count_against_the_drain_timeout(target):
    target.configure("--drain-timeout=200ms")
    process = target.start(f"head -c {24 * MiB} /dev/zero; exit 5")
    size = len(host.read(process.stdout, 20 * MiB))
    while piece := host.read(process.stdout, MiB // 2):
        size += len(piece)
        time.sleep(0.4)
    assert (size, process.wait()) == (24 * MiB, 5)


@on(MAIN | {"gvisor"}, ONCE)
def test_a_drain_timeout_holds_against_a_child_that_floods_the_streams(target):
    target.configure("--drain-timeout=200ms")
    child = target.sleep()
    with open("/dev/null", "wb") as nowhere:
        script = f"({child}; kill 0) > /dev/null 2>&1 & yes & exit 6"
        process = target.kubectl.start("exec", "sleeper", "--", "sh", "-c", script, stdout=nowhere)
    assert process.wait(host.TIMEOUT) == 1
    assert b"--drain-timeout" in process.stderr.read()


@on(MAIN | {"crun", "gvisor"}, ONCE)
@pytest.mark.parametrize("launcher", ["", "setsid"])
def test_a_timeout_holds_while_children_keep_the_output_open(target, launcher):
    child = target.sleep()
    done = target.run("streamsrv:run", "--timeout=1s", "sh", "-c", f"{launcher} {child} & echo ok")
    assert (done.returncode, done.stdout) == (124, b"ok\n")
    assert bool(child.pid) == bool(launcher)  # it has left the group that is signalled


@on(MAIN | {"gvisor"}, ONCE)
@pytest.mark.sampled
def test_a_timeout_holds_after_its_worker_is_killed(target):
    target.configure()
    child, note = target.sleep(), f"{target.scratch()}/note"
    script = (
        f"trap '' HUP; trap 'echo term > {note}' TERM; (trap '' TERM; exec {child}) & wait; wait"
    )
    run = "streamsrv:run", "--timeout=4s", "sh", "-c", script
    target.kubectl.start("exec", "sleeper", "--", *run)
    child.wait_started()
    os.kill(target.server.worker, signal.SIGKILL)
    child.wait_ended()
    assert target.kubectl.sh(f"cat {note}") == "term\n"
