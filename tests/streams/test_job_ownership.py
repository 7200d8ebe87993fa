"""A client that exits with a job's code has had all of its output, and has sent all its input."""

import hashlib
import os
import random

import pytest

from streamsrv import Client
from tests.support.waiting import wait_until
from . import host
from .targets import MAIN, on
from .test_crashes import restarted
from .test_jobs import Job
from .test_reconnect import cli_for

SMALL_SPOOL = "--job-spool-size=1000000"
SIZE = 40_000_000  # more than the spool and all buffers on the way hold
ZEROS = f"head -c {SIZE} /dev/zero"


def expect_failure(done, *causes):
    assert done.returncode == 1, done.stderr
    for cause in causes:
        assert cause in done.stderr.decode()


def after_go(folder, script):
    return f"until [ -e {folder}/go ]; do sleep 0.05; done; {script}"


@on({"process"})
@pytest.mark.sampled
def test_a_retry_that_cannot_have_the_beginning_fails_before_any_byte(target):
    target.configure(SMALL_SPOOL)
    first = (job := Job(target)).start(ZEROS)
    host.read(first.stdout, SIZE // 4)
    first.kill()
    resuming = "exec", "--reconnect=1m", f"--job={job.name}", "sleeper", "--", "sh", "-c", ZEROS
    for done in job.run(ZEROS), job.do("attach"), cli_for(target).run(*resuming):
        expect_failure(done, "no longer kept")
        assert done.stdout == b""
    rest = job.run(ZEROS, "--overflow=drop")
    assert (rest.returncode, b"a gap" in rest.stderr) == (0, True)


@on({"process"})
@pytest.mark.sampled
def test_a_watcher_frees_nothing(target):
    target.configure(SMALL_SPOOL)
    job, folder = Job(target), target.scratch()
    owner = job.start(f"echo up; {after_go(folder, ZEROS)}")
    assert host.read_line(owner.stdout) == b"up\n"
    with open("/dev/null", "wb") as nowhere:
        target.kubectl.start(*job.args("attach"), stdout=nowhere)
    wait_until(lambda: target.server.metric("streamsrv_active_sessions") == 2)
    target.kubectl.sh(f"touch {folder}/go")
    host.wait_until_still(lambda: job.status["stdout_bytes"])
    code, output, _ = host.finish(owner)
    assert (code, len(output)) == (0, SIZE)


@on({"process"})
@pytest.mark.sampled
def test_a_finished_job_takes_only_the_input_that_it_had(target):
    target.configure()
    job = Job(target)
    assert job.run("cat", input=b"one two").stdout == b"one two"
    with restarted(target.server):
        for other in b"ONE TWO", b"one", b"one two three", b"":
            expect_failure(job.run("cat", input=other), "another input")
        expect_failure(job.run("cat", "--append-stdin", input=b"more"), "input has ended")
        again = job.run("cat", input=b"one two")
        assert (again.returncode, again.stdout) == (0, b"one two")


def test_a_job_without_stdin_refuses_input(target):
    job = Job(target)
    assert job.run("echo hi").returncode == job.run("echo hi", input=b"").returncode == 0
    expect_failure(job.run("echo hi", input=b"lost"), "input")


@on(MAIN)
@pytest.mark.sampled
def test_input_that_was_acknowledged_is_delivered(target):
    job, folder, data = Job(target), target.scratch(), random.Random(1).randbytes(150_000)
    script = after_go(folder, "md5sum")
    assert job.run(script, "--detach", input=data).returncode == 0
    expect_failure(job.run(script, "--detach", "--append-stdin", input=b"more"), "input has ended")
    expect_failure(job.run(script, "--detach", input=b"other"), "another input")
    assert job.run(script, "--detach", input=data).returncode == 0
    target.kubectl.sh(f"touch {folder}/go")
    assert job.do("attach").stdout.split()[0].decode() == hashlib.md5(data).hexdigest()


@on({"process"})
def test_a_wrong_retry_does_not_disturb_a_live_upload(target):
    first = (job := Job(target)).start("cat", stdin=True)
    os.write(first.stdin.fileno(), b"first half, ")
    host.read(first.stdout, 12)
    for wrong in b"something else altogether", b"first", b"":
        expect_failure(job.run("cat", input=wrong), "another input")
    assert first.communicate(b"second half", host.TIMEOUT)[0] == b"second half"
    assert first.returncode == 0


@on({"process"})
def test_a_client_that_is_taken_over_fails(target):
    first = (job := Job(target)).start("cat", stdin=True)
    os.write(first.stdin.fileno(), b"one ")
    host.read(first.stdout, 4)
    second = job.run("cat", input=b"one two")
    assert (second.returncode, second.stdout) == (0, b"one two")
    assert first.wait(host.TIMEOUT) == 1
    assert b"taken over" in first.stderr.read()


def test_a_result_that_was_told_never_changes(target):
    target.configure("--job-spool-size=100000")
    (job := Job(target)).run("head -c 130000 /dev/zero", "--detach")
    assert job.do("wait").returncode == 0
    target.server.stop()
    with restarted(target.server):
        done = job.do("attach")
        assert (done.returncode, len(done.stdout)) == (0, 130_000)


async def test_waiting_for_a_job_that_nobody_reads_fails_with_the_ways_out(target):
    target.configure(SMALL_SPOOL)
    (job := Job(target)).run(ZEROS, "--detach")
    for verb in "wait", "attach":
        expect_failure(job.do(verb), "spool is full", "streamsrv:run", "--overflow drop")
    target.server.wait_for_log(f"job {job.name} of default/sleeper is blocked")
    (info,) = await Client(target.kubeconfig).list_jobs("sleeper")
    assert (info.state, info.blocked) == ("running", True)
    done = job.run(ZEROS)
    assert (done.returncode, len(done.stdout)) == (0, SIZE)


@on(MAIN, ["websocket"])
@pytest.mark.parametrize(("launcher", "code"), [("", 0), ("setsid", 1)])
@pytest.mark.sampled
def test_kill_ends_a_job_whose_children_keep_its_output_open(target, launcher, code):
    job, child = Job(target), target.sleep()
    job.run(f"{launcher} {child} &", "--detach")
    child.wait_started()
    assert job.do("kill").returncode == 0
    assert job.do("wait").returncode == code


@on(MAIN)
@pytest.mark.sampled
def test_a_shell_can_be_left_killed_and_started_anew(target):
    job = Job(target)
    args = job.run_args("exec sh -i", streams=["-it"])
    first = target.kubectl.on_terminal(*args)
    first.type(b"echo a$((6 * 7))\r")
    first.expect(b"a42")
    first.type(b"\x10\x11")
    first.expect(b"detached")
    assert (first.finish(), job.status["state"]) == (0, "running")
    assert job.do("kill").returncode == 0
    assert job.do("wait").returncode == 129
    again = target.kubectl.on_terminal(*args)
    again.expect(f"has ended; to start it anew, remove it with streamsrv:rm {job.name}".encode())
    assert again.finish() == 129


def test_our_own_client_detaches_from_a_job_that_it_would_reconnect_to(target):
    job = Job(target)
    args = "exec", "-it", "--reconnect=1m", f"--job={job.name}", "sleeper", "--", "sh"
    terminal = cli_for(target).on_terminal(*args)
    terminal.type(b"echo a$((6 * 7))\r")
    terminal.expect(b"a42")
    terminal.type(b"\x10\x11")
    terminal.expect(b"detached")
    assert (terminal.finish(), job.status["state"]) == (0, "running")
    job.do("kill")
