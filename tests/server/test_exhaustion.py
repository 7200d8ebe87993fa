"""Running out of something fails the one request, with its cause. Only the test's own server is
made short: by its rlimits, or by mounts in a namespace of its own."""

import os
import resource
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
from websockets import InvalidStatus

from tests.support.tools import STREAMSRV, need
from tests.support.waiting import wait_until
from .observing import json_lines, settled
from .wire import Exec, ask, exec_path, run_path


def with_mounts(script):
    unshare = [need("unshare"), "--map-root-user", "--mount", "--propagation=private"]
    return [*unshare, "sh", "-ec", f'{script}; exec "$@"', "sh", *STREAMSRV]


@contextmanager
def limited(pid, kind, most):
    soft, hard = resource.prlimit(pid, kind)
    resource.prlimit(pid, kind, (most, hard))
    try:
        yield
    finally:
        resource.prlimit(pid, kind, (soft, hard))


def descriptors_of(pid):
    return settled(lambda: len(os.listdir(f"/proc/{pid}/fd")))


def attempt(server, **flags):
    """Run a command; give "Success", or why not."""
    try:
        with Exec(server, "true", **flags) as session:
            if flags.get("tty"):
                session.resize(80, 24)
            status = session.status()
    except InvalidStatus as refusal:
        return refusal.response.body.decode()
    return status.get("message", status["status"])


def test_descriptors_of_the_supervisor(start, tmp_path):
    server = start(f"--audit-log={tmp_path}/audit")
    with Exec(server, "cat") as session:
        session.echoes(b"before")
        usual, in_all = descriptors_of(server.pid), server.descriptors
        # Each step runs out at another point: a pipe, the terminal, the fork.
        for tty in (0, 1):
            results = []
            for spare in range(12):
                with limited(server.pid, resource.RLIMIT_NOFILE, usual + spare):
                    results.append(attempt(server, tty=tty))
                    session.echoes(b"%d%d" % (tty, spare))
                wait_until(lambda: len(server.children) == 2)
            assert "Too many open files" in results[0]
            assert all("Too many open files" in result for result in set(results) - {"Success"})
        assert attempt(server) == "Success"
        wait_until(lambda: server.descriptors <= in_all)
    ids = [line["id"] for line in json_lines(tmp_path / "audit") if line["command"] == ["true"]]
    assert len(ids) == 2 * len(set(ids)) == 2 * 25


def test_a_worker_refuses_sessions_before_they_use_up_its_descriptors(start):
    server = start()
    with limited(server.worker, resource.RLIMIT_NOFILE, 80), ExitStack() as stack:
        sessions = []
        with pytest.raises(InvalidStatus) as refused:
            for _ in range(80):
                sessions.append(stack.enter_context(Exec(server, "cat")))
                sessions[-1].echoes(b"started")
        response = refused.value.response
        assert (response.status_code, b"Too many open files" in response.body) == (503, True)
        assert server.metric("streamsrv_active_sessions") == len(sessions) > 5
        assert all(session.finish()["status"] == "Success" for session in sessions)
    with limited(server.worker, resource.RLIMIT_NOFILE, descriptors_of(server.worker)):
        assert "Too many open files" in attempt(server)
    assert attempt(server) == "Success"


def test_a_certificate_that_changed_while_descriptors_were_out_is_loaded_later(start):
    server = start()
    usual = descriptors_of(server.worker)
    (server.state / "ca.crt").touch()
    with limited(server.worker, resource.RLIMIT_NOFILE, usual + 1):
        assert ask(server, "http/1.1", "/healthz")[0] == 200
    server.wait_for_log("keeping the old certificates")
    assert ask(server, "http/1.1", "/healthz")[0] == 200
    server.wait_for_log("reloaded the certificates")


def test_terminals(start):
    own_terminals = "mount -t devpts -o newinstance,max=1,ptmxmode=666 devpts /dev/pts"
    server = start(program=with_mounts(f"{own_terminals}; mount --bind /dev/pts/ptmx /dev/ptmx"))
    with Exec(server, "cat", tty=1) as session:
        session.echoes(b"before")
        assert "cannot open a terminal" in attempt(server, tty=1)
        assert attempt(server) == "Success"
        session.echoes(b"after")
    wait_until(lambda: attempt(server, tty=1) == "Success")


def test_processes(start):
    def allow(processes):  # as the server's own user, which takes no privilege
        limit = [need("prlimit"), f"--pid={server.pid}", f"--nproc={processes}:"]
        subprocess.run([*ordinary, *limit], check=True)

    ordinary = []
    if os.geteuid() == 0:  # the limit does not bind root
        reading = ["--inh-caps=+dac_override", "--ambient-caps=+dac_override"]
        ordinary = [need("setpriv"), "--reuid=65534", *reading]
    server = start(program=[*ordinary, *STREAMSRV])
    with Exec(server, "cat") as session:
        session.echoes(b"before")
        allow(1)
        for tty in (0, 1):
            assert "Resource temporarily unavailable" in attempt(server, tty=tty)
        session.echoes(b"during")
    allow(resource.getrlimit(resource.RLIMIT_NPROC)[0])
    assert attempt(server) == "Success"


@pytest.fixture
def on_small_disk(start, tmp_path):
    """Start a server with a small disk at `./disk`; also gives the test's own path to that."""

    def start_there(*flags):
        (tmp_path / "disk").mkdir()
        mount = "mount -t tmpfs -o size=64k tmpfs disk"
        server = start(*flags, program=with_mounts(mount), cwd=tmp_path)
        return server, Path(f"/proc/{server.pid}/cwd/disk")

    return start_there


@contextmanager
def full(disk):
    with open(disk / "ballast", "wb", buffering=0) as ballast, suppress(OSError):
        while ballast.write(bytes(4096)):
            pass
    yield
    (disk / "ballast").unlink()


def test_disk_under_the_audit_log(on_small_disk):
    server, disk = on_small_disk("--audit-log=disk/audit")
    with Exec(server, "cat") as session:
        with full(disk):
            status, body = ask(server, "websocket", exec_path("echo", "x" * 5000))
            assert (status, body) == (
                503,
                b"the audit log cannot be written: No space left on device",
            )
            session.echoes(b"during")
        assert ask(server, "http/1.1", run_path("true"), "POST")[0] == 200
    lines = json_lines(disk / "audit")  # each parses: the one that did not fit left nothing
    assert [line["command"] for line in lines if line["outcome"] == "started"] == [
        ["cat"],
        ["true"],
    ]


def test_disk_under_a_recording(on_small_disk):
    server, disk = on_small_disk("--record-dir=disk")
    cause = "the session cannot be recorded: No space left on device"
    with Exec(server, "sh", "-c", "echo ready; read a; yes", tty=1) as session:
        session.expect(b"ready")
        (cast,) = disk.iterdir()
        with full(disk):
            session.send(b"\n")
            assert session.status()["message"].endswith(cause)
            assert attempt(server, tty=1).endswith(cause)
            assert attempt(server).endswith(cause)
    assert cast.read_bytes().endswith(b"]\n")
    assert "".join(text for *_, text in json_lines(cast)[1:]).encode() == session.output
    assert list(disk.iterdir()) == [cast]
    assert attempt(server, tty=1) == "Success"


def test_disk_under_the_state_folder(start, tmp_path):
    (tmp_path / "disk").mkdir()
    mount = "mount -t tmpfs -o size=4k tmpfs disk; echo >disk/ballast"
    server = start("--state-dir=disk", program=with_mounts(mount), cwd=tmp_path, wait=False)
    assert server.process.wait(30) == 1
    server.wait_for_log("disk: No space left on device")
