"""Restarts and clean-up in `--runtime process`."""

import os
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import trio

from streamsrv.server.runtime.local.manifests import parse_manifest
from streamsrv.server.runtime.local.runtime import ProcessRuntime
from streamsrv.server.unix import orphans
from streamsrv.server.unix.children import oom_score, process_stat, signal_process
from streamsrv.server.unix.orphans import kill_marked, kill_unix_sessions, write_marker
from tests.support.server import PODS
from tests.support.waiting import wait_until


async def test_the_back_off_doubles_up_to_five_minutes(
    tmp_path, nursery, autojump_clock, monkeypatch
):
    async def without_a_thread(function, *arguments):  # which the mock clock would not wait for
        return function(*arguments)

    monkeypatch.setattr("streamsrv.server.runtime.local.container.on_log_disk", without_a_thread)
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


@contextmanager
def unix_session(folder):
    """Yield a leader that exits when its stdin is closed, its marker, and its child's pid."""
    # As on a terminal, the process calls `setsid` only after the marker has been written.
    argv = ["sh", "-c", "read _; exec setsid sh -c 'sleep 99 & echo $!; read _'"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as leader:
        marker = write_marker(folder, leader.pid)
        leader.stdin.write(b"\n")
        child = process_stat(int(leader.stdout.readline()))
        try:
            wait_until(marker.read_text)
            yield leader, marker, child.pid
        finally:
            signal_process(child, signal.SIGKILL)


@pytest.mark.parametrize(
    ("leader_lives", "change", "killed"),
    [
        (True, None, True),
        (False, None, True),
        (True, "format 1", True),
        (False, "format 1", False),
        (True, "reused", False),
        (False, "reused", False),
    ],
)
async def test_leftovers_are_killed_only_if_they_are_ours(tmp_path, leader_lives, change, killed):
    with unix_session(tmp_path) as (leader, marker, child):
        if change == "format 1":
            marker.write_text("")
        elif change == "reused":  # the marker is of an earlier session that had the same number
            with unix_session(tmp_path) as (_, other, _):
                pid, start_time, boot_id = marker.name.split("_")
                other.rename(tmp_path / f"{pid}_{int(start_time) - 1}_{boot_id}")
                marker.unlink()
        if not leader_lives:
            leader.stdin.close()
            leader.wait()
        await kill_marked(tmp_path)
        assert (not (stat := process_stat(child)) or stat.state == "Z") == killed
    assert not any(tmp_path.iterdir())


async def test_leftovers_are_found_by_a_server_that_is_in_no_autogroup(tmp_path, monkeypatch):
    """Such a server, started by a bare init, reads its own autogroup as empty."""
    read, own = orphans._autogroup, orphans._autogroup("self")
    monkeypatch.setattr(orphans, "_autogroup", lambda pid: "" if read(pid) == own else read(pid))
    with unix_session(tmp_path) as (leader, _, child):
        leader.stdin.close()
        leader.wait()
        await kill_marked(tmp_path)
        assert not (stat := process_stat(child)) or stat.state == "Z"


def test_a_local_pod_does_not_inherit_the_servers_oom_score(serve, connect):
    def raise_score():
        Path("/proc/self/oom_score_adj").write_text("777")

    server = serve(f"--pods={PODS}", preexec_fn=raise_score)
    kubectl = connect(server)
    scores = set(kubectl.sh("cat /proc/self/oom_score_adj; true").split())
    with kubectl.on_terminal(
        "exec", "-it", "sleeper", "--", "cat", "/proc/self/oom_score_adj"
    ) as t:
        assert t.finish() == 0
    assert scores | {t.screen.decode().strip()} == {"0"}
    assert oom_score(server.pid) == 777
