"""What is kept of jobs: the spool, the limits, and what survives the server's own troubles."""

import os
import re
import signal
import subprocess
from bisect import bisect_left

import pytest

from tests.server.observing import json_lines
from tests.support.waiting import wait_until
from . import host
from .targets import MAIN, ONCE, on
from .test_crashes import restarted
from .test_jobs import Job

COUNT = "seq 200000"
NUMBERS = "".join(f"{number}\n" for number in range(1, 200001)).encode()


def test_a_full_spool_blocks_the_command_until_it_is_read(target):
    target.configure("--job-spool-size=100000")
    (job := Job(target)).run(COUNT, "--detach")
    status = wait_until(lambda: (now := job.status)["blocked"] and now)
    assert status["state"] == "running" and 0 <= 100000 - status["kept_bytes"] < 4096
    assert job.run(COUNT).stdout == NUMBERS
    again = job.run(COUNT, "--overflow=drop")
    gap = len(NUMBERS) - len(again.stdout)
    assert NUMBERS.endswith(again.stdout) and f"a gap: {gap} bytes".encode() in again.stderr


def test_overflow_drop_keeps_the_newest_output_and_reports_the_gap(target):
    target.configure("--job-spool-size=100000")
    (job := Job(target)).run(COUNT, "--detach", "--overflow=drop")
    assert job.do("wait").returncode == 0
    done = job.do("attach")
    assert 90000 < len(done.stdout) <= 100000 and NUMBERS.endswith(done.stdout)
    assert f"a gap: {len(NUMBERS) - len(done.stdout)} bytes".encode() in done.stderr
    assert sum(file.stat().st_size for file in target.server.state.glob("jobs/*/std*")) <= 100000


@pytest.mark.parametrize("overflow", ["block", "drop"])
@pytest.mark.sampled
def test_a_busy_spool_never_gives_a_reader_the_bytes_of_a_reused_file(target, tmp_path, overflow):
    target.configure(f"--job-spool-size={2**21}")
    (tmp_path / "data").write_bytes(data := b"".join(bytes([n]) * 2**18 for n in range(256)))
    done = Job(target).run(f"cat {tmp_path}/data", f"--overflow={overflow}")
    gaps = sum(map(int, re.findall(rb"a gap: (\d+)", done.stderr)))
    assert (done.returncode, len(done.stdout) + gaps) == (0, len(data))
    starts = [bisect_left(done.stdout, n) for n in range(257)]
    assert done.stdout == b"".join(bytes([n]) * (starts[n + 1] - starts[n]) for n in range(256))
    assert overflow == "drop" or not gaps


@pytest.mark.parametrize(
    ("flag", "binds_other_pods"),
    [
        ("--max-jobs=1", True),
        ("--max-jobs-per-pod=1", False),
        ("--job-spool-total=65536", True),
        ("--job-spool-per-pod=65536", False),
    ],
)
@pytest.mark.sampled
def test_a_limit_is_a_refusal_that_names_its_flag(target, flag, binds_other_pods):
    target.configure(flag)
    (first := Job(target)).run("head -c 65536 /dev/zero")
    second, name = Job(target), flag.partition("=")[0].encode()
    assert name + b";" in second.run("true").stderr
    assert Job(target, "shell").run("true").returncode == binds_other_pods
    first.do("rm")
    assert second.run("true").returncode == 0


@on({"cri"}, ONCE)  # in the lab, whose mounts are its own
def test_a_full_disk_fails_only_the_job_that_filled_it(target, tmp_path):
    (folder := tmp_path / "server/state/jobs").mkdir(parents=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", folder], check=True)
    target.callback(subprocess.run, ["umount", "--lazy", folder], check=True)
    target.configure()
    quiet = Job(target).start("cat", stdin=True)
    os.write(quiet.stdin.fileno(), b"before")
    assert host.read(quiet.stdout, 6) == b"before"
    (greedy := Job(target)).run("cat /dev/zero", "--detach")
    assert b"No space left" in greedy.do("wait").stderr
    assert greedy.status["state"] == "failed"
    assert quiet.communicate(b"after", host.TIMEOUT)[0] == b"after" and quiet.returncode == 0


@on(MAIN | {"crun", "runsc"}, ONCE)
@pytest.mark.sampled
def test_a_job_survives_reloads_and_killed_workers(target):
    target.configure()
    job, folder, server = Job(target), target.scratch(), target.server
    script = f"until [ -e {folder}/stop ]; do echo $((n += 1)); sleep 0.01; done; echo end; exit 9"
    for _ in range(2):
        client = job.start(script)
        host.read_line(client.stdout)
        assert server.reload()
        for worker in server.workers:
            os.kill(worker, signal.SIGKILL)
        assert client.wait(host.TIMEOUT) == 1
    holder = server.holder
    target.kubectl.sh(f"touch {folder}/stop")
    done = job.run(script)
    *numbers, end = done.stdout.split()
    assert (done.returncode, end) == (9, b"end")
    assert list(map(int, numbers)) == list(range(1, len(numbers) + 1))
    wait_until(lambda: server.holder != holder)  # once idle, it gives way to the new code
    assert job.run(script).stdout == done.stdout


@on(MAIN, ONCE)
@pytest.mark.parametrize("loss", ["holder killed", "server killed", "server stopped"])
@pytest.mark.sampled
def test_a_job_that_is_lost_has_failed_and_never_runs_again(target, loss):
    target.configure("--shutdown-grace=0")
    server, child = target.server, target.sleep()
    job, finished, script = Job(target), Job(target), f"echo partial; {child}; true"
    finished.run("echo whole; exit 3")
    host.read_line(job.start(script).stdout)
    child.wait_started()
    if loss == "holder killed":
        os.kill(server.holder, signal.SIGKILL)
    else:
        if loss == "server stopped":
            server.stop()
        target.enter_context(restarted(server))
    child.wait_ended()
    done = job.run(script)
    assert (done.returncode, done.stdout, b"has failed" in done.stderr) == (1, b"partial\n", True)
    assert (job.status["state"], child.pid) == ("failed", None)
    kept = finished.do("attach")
    assert (kept.returncode, kept.stdout) == (3, b"whole\n")


def test_a_later_format_is_left_alone(target, tmp_path):
    (folder := tmp_path / "server/state/jobs/some").mkdir(parents=True)
    folder.with_name("format").write_text("2\n")
    target.configure()
    assert b"have format '2'" in Job(target).run("true").stderr
    assert folder.exists() and target.kubectl.sh("echo plain") == "plain\n"


def test_a_job_and_each_attachment_are_audited_recorded_and_counted(target, tmp_path):
    target.configure(f"--audit-log={tmp_path}/audit", f"--record-dir={tmp_path}/casts")
    job, server = Job(target), target.server
    args = job.run_args("echo hello; read x; exit 4", streams=["-it"])
    (terminal := target.kubectl.on_terminal(*args)).expect(b"hello")
    host.read_line((watcher := target.kubectl.start(*job.args("attach"))).stdout)
    assert server.metric("streamsrv_running_jobs") == 1
    terminal.type(b"\r")
    assert (terminal.finish(), watcher.wait(host.TIMEOUT)) == (4, 4)

    def endings():
        lines = [line for line in json_lines(tmp_path / "audit") if line["outcome"] != "started"]
        return len(lines) == 3 and lines

    lines = wait_until(endings)
    assert sorted((line["verb"], line["command"][0]) for line in lines) == [
        ("exec", "streamsrv:attach"),
        ("exec", "streamsrv:run"),
        ("job", "sh"),
    ]
    for line in lines:
        assert (line["job"], line["outcome"], line["exit_code"]) == (job.name, "completed", 4)
        assert "hello" in (tmp_path / f"casts/{line['id']}.cast").read_text().partition("\n")[2]
    assert server.metric('streamsrv_jobs_total{outcome="completed"}') == 1
    wait_until(lambda: server.metric("streamsrv_job_spool_bytes") == len("hello\r\n\r\n"))
