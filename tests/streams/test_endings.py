"""Sessions that end early: the client, the container or the server goes away."""

import signal
from pathlib import Path

import pytest

from tests.support.waiting import wait_until
from . import host
from .targets import DIRECT, EVERY, GVISOR, OWN_PROCESSES, on

POLICIES = OWN_PROCESSES & DIRECT - {"crun"}


def wait_reaped(pid):
    wait_until(lambda: not Path(f"/proc/{pid}").exists(), what=f"{pid} to be reaped")


@on(OWN_PROCESSES, always=("gvisor", "websocket"))
@pytest.mark.parametrize("tty", [False, True], ids=["pipes", "terminal"])
@pytest.mark.sampled
def test_killing_kubectl_hangs_up_the_process_group(target, tty):
    job = target.sleep()
    start = target.kubectl.on_terminal if tty else target.kubectl.start
    kubectl = start("exec", *["-it"] * tty, "sleeper", "--", "sh", "-c", f"{job}; true")
    pid = job.wait_started()
    shell = None if target.kind in GVISOR else host.parent_of(pid)
    kubectl.kill()
    job.wait_ended()
    if shell:
        wait_reaped(shell)
    wait_until(lambda: not target.shells_with(str(job)))


@on(POLICIES)
def test_a_hangup_handler_gets_to_run(target):
    note, job = f"{target.scratch()}/note", target.sleep()
    process = target.start(f"trap 'echo bye; echo hup > {note}; exit' HUP; {job} & wait")
    job.wait_started()
    process.kill()
    wait_until(lambda: target.run("cat", note).stdout == b"hup\n")


@on(POLICIES)
@pytest.mark.sampled
def test_a_client_is_missed_even_behind_input_that_nobody_reads(target):
    job = target.sleep()
    with open("/dev/zero") as endless:
        process = target.kubectl.start(
            "exec", "-i", "sleeper", "--", *str(job).split(), stdin=endless
        )
    job.wait_started()
    host.wait_until_still(lambda: host.bytes_read_by(process.pid))
    process.kill()
    job.wait_ended()


@on(POLICIES)
@pytest.mark.sampled
def test_on_disconnect_kill(target):
    target.configure("--on-disconnect=kill")
    job = target.sleep()
    process = target.start(f"trap '' HUP TERM; {job}; true")
    job.wait_started()
    process.kill()
    job.wait_ended()


@on(POLICIES)
@pytest.mark.sampled
def test_on_disconnect_keep(target):
    target.configure("--on-disconnect=keep")
    job = target.sleep()
    # It goes on only after the client has left, and writes more than any pipe holds.
    process = target.start(f"cat; head -c 4000000 /dev/zero && {job}; true", stdin=True)
    process.kill()
    job.wait_started()
    assert target.server.metric("streamsrv_active_sessions") == 0


@on(EVERY, always=("gvisor", "spdy"))
@pytest.mark.sampled
def test_a_container_that_dies_ends_its_sessions_with_a_failure(target):
    pod, kill = target.mortal_pod()
    process = target.start(f"{target.sleep()}; true", pod)
    kill()
    code, _, errors = host.finish(process)
    assert code != 0
    assert b"container" in errors or b"137" in errors


@on(DIRECT)
@pytest.mark.sampled
def test_a_server_that_stops_says_so(target):
    target.configure("--shutdown-grace=0")
    process = target.start(f"{target.sleep()}; true")
    target.server.process.send_signal(signal.SIGTERM)
    code, _, errors = host.finish(process)
    assert code == 1
    assert b"shutting down" in errors
    assert target.server.process.wait(30) == 0


@on({"process"})
@pytest.mark.sampled
def test_idle_timeout_counts_data_and_not_pings(target):
    target.configure("--idle-timeout=6s")  # each side pings every 5 s
    job = target.sleep()
    process = target.start(f"for i in 1 2 3 4; do sleep 2; echo $i; done; {job}")
    code, output, errors = host.finish(process)
    assert (code, output) == (1, b"1\n2\n3\n4\n")
    assert b"idle" in errors
    job.wait_ended()
