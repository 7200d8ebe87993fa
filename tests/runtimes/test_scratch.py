"""What is left of direct execs when their start fails, or the process that made them is killed."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
import trio

from streamsrv.common.errors import Unavailable
from streamsrv.protocols.remotecommand import Stdio
from streamsrv.server.runtime.oci import scratch as scratch_module
from streamsrv.server.runtime.oci.plan import START_TIMEOUT
from streamsrv.server.runtime.oci.runtime import OciRuntime
from streamsrv.server.runtime.oci.scratch import StartFolder, clean_up, make_scratch
from streamsrv.server.unix.children import own_children, process_stat
from tests.support.oci import SLEEPER, bare_container
from tests.support.waiting import wait_until
from .bare import Bare

# Runs each line of its stdin as a script in the container, and says when that has started.
WORKER = """
import sys, trio
from pathlib import Path
from streamsrv.protocols.remotecommand import Stdio
from streamsrv.server.runtime.oci.runtime import OciRuntime

async def main(root, binary, scratch):
    async def run(script):
        stdio = Stdio(stdout=False, stderr=False)
        async with runtime.exec(pod, pod.containers[0], ["sh", "-c", script], stdio):
            print("started", flush=True)
            await trio.sleep_forever()

    runtime = OciRuntime(Path(root), binary, scratch=Path(scratch))
    async with trio.open_nursery() as nursery:
        await nursery.start(runtime.run)
        [pod] = await runtime.pods()
        async for script in trio.wrap_file(sys.stdin):
            nursery.start_soon(run, script)

trio.run(main, *sys.argv[1:])
"""
TRAPS = "trap 'echo > /tmp/hung-up; exit' HUP; echo > /tmp/ran; "


@pytest.fixture(params=["runc", "crun"])
def bare(request, tmp_path):
    with bare_container(request.param, tmp_path, SLEEPER) as name:
        yield Bare(request.param, tmp_path, name)


@pytest.fixture
def scratch():
    yield (folder := make_scratch())
    trio.run(clean_up, folder, None)


@pytest.fixture
def worker(bare, scratch):
    argv = [sys.executable, "-c", WORKER, bare.root, bare.binary, scratch]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as worker:
        yield worker
        worker.kill()


def run(worker, script):
    worker.stdin.write(script.encode() + b"\n")
    assert worker.stdout.readline() == b"started\n"


def kill(worker):
    worker.kill()
    worker.wait()


@pytest.mark.lab
def test_commands_are_hung_up_but_not_the_daemons_that_they_left(bare, worker, scratch):
    run(worker, "sleep 999 &")
    wait_until(lambda: not any(scratch.iterdir()))
    [daemon] = bare.commands()
    run(worker, TRAPS + "sleep 999 & kill -STOP $$; wait")
    wait_until(lambda: any(process_stat(pid).state == "T" for pid in bare.commands()))
    kill(worker)
    trio.run(clean_up, scratch, signal.SIGHUP)
    assert not scratch.exists()
    wait_until(lambda: bare.commands() <= {daemon})
    assert (bare.has("hung-up"), bare.commands()) == (True, {daemon})


@pytest.mark.lab
@pytest.mark.parametrize("goes_on", [True, False], ids=["slow", "stuck"])
async def test_a_start_that_was_in_progress(bare, worker, scratch, monkeypatch, goes_on):
    monkeypatch.setattr(scratch_module, "_START_WAIT", 60 if goes_on else 0)
    run(worker, TRAPS + "sleep 999 & wait")
    wait_until(lambda: bare.has("ran"))
    bare.hold_starts()
    worker.stdin.write(b"sleep 999\n")
    with bare.wait_until_held() as hold:
        kill(worker)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(clean_up, scratch, signal.SIGHUP)
            await trio.to_thread.run_sync(wait_until, lambda: bare.has("hung-up"))
            if goes_on:
                hold.close()
        wait_until(lambda: not bare.commands())
    assert not scratch.exists()


@pytest.mark.lab
@pytest.mark.parametrize("ends_by", ["timeout", "cancellation"])
async def test_a_start_that_is_given_up_never_runs(bare, nursery, mock_clock, ends_by):
    await nursery.start((runtime := OciRuntime(bare.root, bare.binary)).run)
    [pod], scope = await runtime.pods(), trio.CancelScope()
    before = own_children()
    bare.hold_starts()

    async def give_up():
        stack.enter_context(await trio.to_thread.run_sync(bare.wait_until_held))
        assert bare.commands()
        scope.cancel() if ends_by == "cancellation" else mock_clock.jump(START_TIMEOUT)

    with ExitStack() as stack:
        nursery.start_soon(give_up)
        with scope, pytest.raises(Unavailable, match="did not answer"):
            async with runtime.exec(pod, pod.containers[0], ["touch", "/tmp/ran"], Stdio()):
                pass
        mock_clock.rate = 10  # for the sweep, which reaps what was killed
        await trio.to_thread.run_sync(wait_until, lambda: own_children() <= before)
        assert not bare.commands()
    assert not bare.has("ran")


@pytest.fixture
def bystander():
    with subprocess.Popen(["sleep", "999"], start_new_session=True) as process:
        yield process
        process.kill()


def was_hung_up(process):
    process.terminate()
    return process.wait() == -signal.SIGHUP


@pytest.mark.parametrize(
    "case", ["the command", "reused pid", "older process", "no signal", "not private"]
)
async def test_only_the_recorded_process_is_signalled(scratch, bystander, case):
    began = process_stat(bystander.pid).start_time
    began += {"reused pid": -1, "older process": 1}.get(case, 0)
    (scratch / f"command_{bystander.pid}_{began}_{began}").touch()
    scratch.chmod(0o777 if case == "not private" else 0o700)
    await clean_up(scratch, None if case == "no signal" else signal.SIGHUP)
    assert was_hung_up(bystander) == (case == "the command")
    assert scratch.exists() == (case == "not private")
    with suppress(FileNotFoundError):
        scratch.chmod(0o700)


@pytest.mark.parametrize("reused", [False, True])
async def test_a_pid_file_that_is_older_than_the_process_is_ignored(scratch, request, reused):
    start = StartFolder.create(scratch)
    bystander = request.getfixturevalue("bystander")
    Path(start.pid_file).write_text(str(bystander.pid))
    if reused:
        os.utime(start.pid_file, (0, os.stat(start.path).st_mtime - 60))
    await clean_up(scratch, signal.SIGHUP)
    assert was_hung_up(bystander) != reused
