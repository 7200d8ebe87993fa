"""Restarts and clean-up in `--runtime process`."""

import os
import signal
import subprocess
from contextlib import suppress

import trio

from streamsrv.runtime.local.manifests import parse_manifest
from streamsrv.runtime.local.runtime import ProcessRuntime
from streamsrv.unix.orphans import kill_unix_sessions


async def test_the_back_off_doubles_up_to_five_minutes(tmp_path, nursery, autojump_clock):
    containers = [{"name": "main", "command": ["no-such-program"]}]
    manifest = parse_manifest({"metadata": {"name": "a"}, "spec": {"containers": containers}})
    await nursery.start((runtime := ProcessRuntime(tmp_path, [manifest])).run)
    pauses = []
    for restarts in range(11):
        [status], began = runtime.pod("default", "a").containers, trio.current_time()
        assert (status.state, status.reason) == ("waiting", "CrashLoopBackOff")
        assert status.restart_count == restarts
        await runtime.wait_for_change()
        pauses.append(trio.current_time() - began)
    assert pauses == [1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300]

    await runtime.stop_pod("default", "a", 30)
    pod = runtime.pod("default", "a")
    [status] = pod.containers
    assert (pod.phase, status.state, status.reason) == ("Failed", "terminated", "StartError")
    assert trio.current_time() == sum(pauses)


async def test_a_shell_that_is_forking_leaves_no_survivor():
    script = f"echo; for _ in {'x ' * 20}; do sleep 99 & done; wait"
    for _ in range(200):
        options = {"stdout": subprocess.PIPE, "start_new_session": True}
        with subprocess.Popen(["sh", "-c", script], bufsize=0, **options) as shell:
            try:
                assert shell.stdout.read(1) == b"\n"
                await kill_unix_sessions({shell.pid})
                os.set_blocking(shell.stdout.fileno(), False)
                assert shell.stdout.read(1) == b""  # None while any process holds the pipe
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(shell.pid, signal.SIGKILL)
