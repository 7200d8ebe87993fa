"""Timeouts and races of direct exec, mostly with a shell script in the place of runc."""

import json
import os
import subprocess
from contextlib import ExitStack

import pytest
import trio

from streamsrv.common.errors import Unavailable
from streamsrv.common.pods import Container, Pod
from streamsrv.common.tasks import background
from streamsrv.protocols.remotecommand import Stdio
from streamsrv.server.runtime.oci import launcher, reaper, runc
from streamsrv.server.runtime.oci.runtime import OciRuntime
from streamsrv.server.unix.children import own_children, start_process, wait_for_exit
from tests.support.oci import SLEEPER, bare_container
from tests.support.waiting import wait_until
from .bare import Bare

POD = Pod("c", [Container("c", id="c")])


@pytest.fixture
def start_runtime(tmp_path, nursery):
    """Start an `OciRuntime` with one container, whose main process is `pid`."""

    async def start(on_exec="", pid=None):
        (tmp_path / "root/c").mkdir(parents=True)
        (tmp_path / "config.json").write_text("{}")
        state = {"id": "c", "pid": pid or os.getpid(), "status": "running", "bundle": str(tmp_path)}
        state["created"] = "2024-01-02T03:04:05Z"
        (program := tmp_path / "runc").write_text(
            f'#!/bin/sh\n[ "$4" = stuck ] && touch {tmp_path}/asked && exec sleep 999\n'
            f"[ $2 = state ] && exec echo '{json.dumps(state)}'\n"
            f"pid_file=${{6#--pid-file=}}\n{on_exec}\n"
        )
        program.chmod(0o755)
        await nursery.start((runtime := OciRuntime(tmp_path / "root", str(program))).run)
        return runtime, await runtime.pods()

    return start


@pytest.mark.parametrize("is_fork_slow", [False, True])
async def test_a_runc_that_hangs_is_killed_at_the_start_timeout(
    start_runtime, mock_clock, nursery, tmp_path, monkeypatch, is_fork_slow
):
    runtime, _ = await start_runtime(f"touch {tmp_path}/running; sleep 999")
    before = own_children()

    def start_slowly(*args, **options):
        pid = start_process(*args, **options)
        wait_until(lambda: mock_clock.current_time() >= 30)
        return pid

    async def pass_time():
        await trio.to_thread.run_sync(wait_until, (tmp_path / "running").exists)
        mock_clock.jump(30)

    if is_fork_slow:
        monkeypatch.setattr(runc, "start_process", start_slowly)
    nursery.start_soon(pass_time)
    with pytest.raises(Unavailable, match="runc did not answer within 30 s"):
        async with runtime.exec(POD, POD.containers[0], ["true"], Stdio()):
            pass
    mock_clock.rate = 10
    with trio.fail_after(300):
        while own_children() - before:  # killed and reaped
            await trio.lowlevel.checkpoint()


async def test_the_sweep_never_takes_the_exit_code_of_a_quick_command(start_runtime, monkeypatch):
    monkeypatch.setattr(reaper, "SWEEP_INTERVAL", 0)
    # The command is our zombie before runc has said which pid it has.
    runtime, _ = await start_runtime("echo $(setsid -f sh -c 'echo $$; exit 7') > $pid_file")
    codes = []

    async def run_commands():
        for _ in range(50):
            async with runtime.exec(POD, POD.containers[0], ["true"], Stdio()) as process:
                codes.append(await process.wait())

    async with trio.open_nursery() as nursery:
        for _ in range(4):
            nursery.start_soon(run_commands)
    assert codes == [7] * 200


async def test_a_container_that_exits_while_it_is_inspected_is_stopped(start_runtime, mock_clock):
    with subprocess.Popen(["true"]) as main:
        await wait_for_exit(main.pid)
        _, [pod] = await start_runtime(pid=main.pid)
    assert [(c.state, c.reason) for c in pod.containers] == [("waiting", "Stopped")]


async def test_a_container_whose_state_hangs_is_left_out(
    start_runtime, mock_clock, nursery, tmp_path
):
    async def pass_time():
        await trio.to_thread.run_sync(wait_until, (tmp_path / "asked").exists)
        mock_clock.jump(5)

    runtime, _ = await start_runtime()
    (tmp_path / "root/stuck").mkdir()
    nursery.start_soon(pass_time)
    for _ in range(2):  # the clock stands still for the second listing, which must not ask again
        assert [pod.name for pod in await runtime.pods()] == ["c"]


async def test_a_slow_start_does_not_keep_orphans_unreaped(start_runtime, monkeypatch):
    monkeypatch.setattr(reaper, "SWEEP_INTERVAL", 0.01)
    runtime, _ = await start_runtime(
        "pid=$(setsid -f sh -c 'echo $$; exit 7')\n"
        "while [ -e /proc/$pid ]; do sleep 0.01; done; echo $pid > $pid_file"
    )
    async with runtime.exec(POD, POD.containers[0], ["true"], Stdio()) as process:
        assert await process.wait() == 7


@pytest.mark.lab
async def test_containers_whose_starts_are_stuck_hold_up_no_other(tmp_path, mock_clock):
    async def run_true(pod):
        async with runtime.exec(pod, pod.containers[0], ["true"], Stdio()) as process:
            return await process.wait()

    def all_are_stuck():
        return all(len(bare.commands()) >= launcher._STARTS_PER_CONTAINER for bare in stuck)

    before = own_children()
    with ExitStack() as stack:
        names = [stack.enter_context(bare_container("crun", tmp_path, {})) for _ in range(5)]
        stack.enter_context(bare_container("crun", tmp_path, SLEEPER))
        stuck = [Bare("crun", tmp_path, name) for name in names]
        for bare in stuck:
            bare.hold_starts()
        async with background() as outer:
            await outer.start((runtime := OciRuntime(tmp_path / "root", "crun")).run)
            *others, healthy = await runtime.pods()
            async with background() as nursery:  # the clock stands still, so no start times out
                for pod in others * 20:
                    nursery.start_soon(run_true, pod)
                await trio.to_thread.run_sync(wait_until, all_are_stuck)
                assert await run_true(healthy) == 0
            mock_clock.rate = 10
            await trio.to_thread.run_sync(wait_until, lambda: own_children() <= before)
