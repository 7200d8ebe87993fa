"""Jobs, from stock kubectl."""

import json
import os
import random
import secrets

import pytest

from tests.support.waiting import wait_until
from . import host
from .targets import EVERY, MAIN, ONCE, WITH_PODS, on


class Job:
    """A new name for a job in `pod`."""

    def __init__(self, target, pod="sleeper"):
        self.name = f"job-{secrets.token_hex(4)}"
        self._kubectl, self._pod = target.kubectl, pod

    def run_args(self, script, *flags, streams=()):
        run = ["streamsrv:run", "--job", self.name, *flags, "--", "sh", "-c", script]
        return ["exec", *streams, self._pod, "--", *run]

    def run(self, script, *flags, input=None):
        args = self.run_args(script, *flags, streams=["-i"] * (input is not None))
        return self._kubectl.run(*args, input=input or b"")

    def start(self, script, *flags, stdin=False):
        return self._kubectl.start(*self.run_args(script, *flags, streams=["-i"] * stdin))

    def args(self, verb, *flags):
        return ["exec", self._pod, "--", f"streamsrv:{verb}", *flags, self.name]

    def do(self, verb, *flags):
        return self._kubectl.run(*self.args(verb, *flags))

    @property
    def status(self):
        listed = json.loads(
            self._kubectl.output("exec", self._pod, "--", "streamsrv:jobs", "--json")
        )
        return next((job for job in listed if job["name"] == self.name), None)


@on(EVERY)
@pytest.mark.sampled
def test_a_job_outlives_its_client_and_a_retry_gets_all_of_it(target):
    job, folder = Job(target), target.scratch()
    script = f"cd {folder}; echo ran >> runs; echo one; echo err >&2"
    script += "; until [ -e go ]; do sleep 0.05; done; echo two; exit 42"
    first = job.start(script)
    assert host.read_line(first.stdout) == b"one\n"
    first.kill()
    second = job.start(script)
    assert host.read_line(second.stdout) == b"one\n"
    target.kubectl.sh(f"touch {folder}/go")
    assert host.finish(second)[:2] == (42, b"two\n")
    third = job.run(script)
    assert (third.returncode, third.stdout, third.stderr[:4]) == (42, b"one\ntwo\n", b"err\n")
    assert target.kubectl.sh(f"cat {folder}/runs") == "ran\n"
    status = job.status
    assert status["started"] < status["finished"]
    assert status | {"state": "exited", "exit_code": 42, "command": ["sh", "-c", script]} == status
    assert (status["stdout_bytes"], status["stderr_bytes"]) == (8, 4)


@on(WITH_PODS)
@pytest.mark.sampled
def test_clients_that_race_run_it_once(target):
    job = Job(target)
    clients = [job.start("cat /proc/sys/kernel/random/uuid") for _ in range(6)]
    ((code, output, _),) = set(map(host.finish, clients))
    assert (code, len(output)) == (0, 37)


@on(EVERY, ONCE, always=("gvisor", "websocket"))
@pytest.mark.sampled
def test_detach_wait_kill_and_remove(target):
    job, child = Job(target), target.sleep()
    assert job.run(f"echo out; {child}; true", "--detach").stdout == b""
    child.wait_started()
    table = target.kubectl.output("exec", "sleeper", "--", "streamsrv:jobs")
    assert table.startswith("NAME ") and [job.name, "running"] in [
        r.split()[:2] for r in table.splitlines()
    ]
    assert b"is running" in job.do("rm").stderr
    assert b"another command" in job.run("true").stderr
    waiter = target.kubectl.start(*job.args("wait"))
    assert job.do("kill").returncode == 0
    assert host.finish(waiter)[:2] == (143, b"")
    child.wait_ended()
    assert job.do("rm").returncode == 0
    assert job.run("echo anew").stdout == b"anew\n"


@on({"stream", "cri", "gvisor"}, ONCE)
@pytest.mark.sampled
def test_a_missing_program_makes_no_job_and_is_told_once(target):
    job = Job(target)
    done = target.run("streamsrv:run", f"--job={job.name}", "no-such-program")
    assert (done.returncode, b"no-such-program" in done.stderr, job.status) == (1, True, None)
    for told in done.stderr, target.run("no-such-program").stderr:
        assert told.count(b"Internal error occurred") <= 1 >= told.count(b"error executing command")


@on({"process", "under-kubelet"})
def test_watchers_start_anywhere_and_a_stalled_one_holds_up_nobody(target):
    job = Job(target)
    owner = job.start(
        "echo 0123456789; echo abc >&2; read x; head -c 30000000 /dev/zero", stdin=True
    )
    host.read_line(owner.stdout)
    wait_until(lambda: job.status["stderr_bytes"])
    stalled = target.kubectl.start(*job.args("attach"))
    watcher = target.kubectl.start(*job.args("attach", "--stdout-offset=8", "--stderr-offset=1"))
    assert (host.read_line(watcher.stdout), host.read_line(watcher.stderr)) == (b"89\n", b"bc\n")
    assert host.read(stalled.stdout, 2) == b"01"
    os.write(owner.stdin.fileno(), b"\n")
    for client in owner, watcher:
        assert len(host.read(client.stdout, 20_000_000)) == 20_000_000
    assert b"no offset" in job.do("attach", "--stderr-offset=5").stderr


@on(WITH_PODS)
@pytest.mark.sampled
def test_a_retry_with_the_same_input_goes_on_where_the_cut_was(target):
    job, data = Job(target), random.Random(1).randbytes(300_000)
    first = job.start("cat", stdin=True)
    os.write(first.stdin.fileno(), data[:1000])
    assert host.read(first.stdout, 1000) == data[:1000]
    first.kill()
    assert b"another input" in job.run("cat", input=b"other" * 1000).stderr
    done = job.run("cat", input=data)
    assert (done.returncode, done.stdout == data) == (0, True)


@on(WITH_PODS)
def test_a_shell_survives_its_terminal(target):
    job = Job(target)
    args = job.run_args("exec sh", streams=["-it"])
    first = target.kubectl.on_terminal(*args, rows=30, columns=100)
    first.type(b"kept=$((6 * 7)); echo set$kept\r")
    first.expect(b"set42")
    first.kill()

    second = target.kubectl.on_terminal(*args, rows=40, columns=120)
    second.expect(b"set42")
    second.type(b"until [ \"$(stty size)\" = '40 120' ]; do sleep 0.1; done; echo has$kept\r")
    second.expect(b"has42")
    second.type(b'sh -c \'trap "echo re""drawn; exit" WINCH; echo full$0; ')
    second.type(b"while sleep 0.01; do :; done' screen\r")
    second.expect(b"fullscreen")

    third = target.kubectl.on_terminal(*args, rows=40, columns=120)
    third.expect(b"redrawn")
    second.expect(b"taken over")
    third.type(b"exit 5\r")
    assert (second.finish(), third.finish()) == (1, 5)


@on(WITH_PODS, ONCE)
@pytest.mark.sampled
def test_a_job_belongs_to_its_container_and_ends_with_it(target):
    pod, kill = target.mortal_pod()
    job, child = Job(target, pod), target.sleep()
    client = job.start(f"{child}; true")
    child.wait_started()
    elsewhere = target.run("streamsrv:wait", job.name)
    assert (elsewhere.returncode, b"has no job" in elsewhere.stderr) == (1, True)
    kill()
    code, _, errors = host.finish(client)
    assert (code, b"has failed" in errors and b"stopped" in errors) == (1, True), errors
    child.wait_ended()


@on({"under-kubelet"}, ONCE)
def test_built_in_commands_need_nothing_in_the_image(target):
    bare = {"image": "localhost/bare:lab", "command": ["/app/sleep", "inf"]}
    exec_ = ["exec", target.start_pod("", **bare), "--"]
    assert "streamsrv:run" in target.kubectl.output(*exec_, "streamsrv:help")
    name = target.kubectl.output(*exec_, "streamsrv:run", "--detach", "--", "/app/sleep", "0")
    target.kubectl.output(*exec_, "streamsrv:wait", name.strip())


@on({"process", "under-kubelet"})
def test_a_mistake_gets_one_line_and_runs_nothing(target):
    touch = ["--", "touch", f"{(folder := target.scratch())}/ran"]
    for words, why in (
        (["streamsrv:runn", *touch], b"no command streamsrv:runn"),
        (["streamsrv:run", "--jbo=a", *touch], b"--jbo"),
        (["streamsrv:run", "--job=../a", *touch], b"--job"),
        (["streamsrv:run", "--job=a"], b"needs a command"),
        (["streamsrv:kill", "--signal=TREM", "a"], b"not a signal"),
    ):
        done = target.run(*words)
        (line,) = done.stderr.splitlines()
        assert (done.returncode, why in line, b"streamsrv:help" in line) == (1, True, True), line
    assert target.kubectl.sh(f"ls {folder}") == ""


@on(MAIN, ONCE)
def test_a_program_that_is_missing_leaves_no_job(target):
    done = target.run("streamsrv:run", "--job", (job := Job(target)).name, "--", "no-such-program")
    assert (done.returncode, b"no-such-program" in done.stderr, job.status) == (1, True, None)


@on(MAIN)
def test_run_without_a_job_is_a_plain_exec(target):
    done = target.run("streamsrv:run", "--", "sh", "-c", "cat; exit 3", input=b"hi")
    assert (done.returncode, done.stdout) == (3, b"hi")


def test_no_builtins(target):
    target.configure("--no-builtins")
    errors = target.run("streamsrv:run", "--", "true").stderr
    assert b"executable file not found" in errors and b"--builtins" in errors
