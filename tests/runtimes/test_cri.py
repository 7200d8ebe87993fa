"""What is particular to `--runtime cri`. Sessions themselves are tested in `tests/streams`."""

import json
import os
import resource
import shutil
import socket
import threading
from pathlib import Path

import pytest
import trio

from streamsrv.common.errors import Unavailable
from streamsrv.protocols.remotecommand import Stdio
from streamsrv.server.runtime.cri.runtime import CriRuntime
from streamsrv.server.unix.children import process_stat
from tests.support.lab import lab
from tests.support.tools import RUNTIME_ENDPOINT
from tests.support.waiting import wait_until

REAL_SOCKET = Path(RUNTIME_ENDPOINT.removeprefix("unix://"))


def started(kubectl, pod, script):
    process = kubectl.start("exec", "-i", pod, "--", "sh", "-c", f"echo started; {script}")
    assert process.stdout.readline() == b"started\n"
    return process


def test_a_missing_socket_is_named(serve, connect, tmp_path):
    server = serve("--runtime=cri", f"--runtime-endpoint=unix://{tmp_path}/none.sock")
    done = connect(server).run("get", "pods")
    assert done.returncode == 1
    assert f"cannot reach the runtime at {tmp_path}/none.sock".encode() in done.stderr


def test_a_silent_runtime_is_named(serve, tmp_path):
    with socket.create_server(f"{tmp_path}/mute.sock", family=socket.AF_UNIX):
        server = serve("--runtime=cri", f"--runtime-endpoint=unix://{tmp_path}/mute.sock")
        answer = server.request("/api/v1/pods")
        assert answer.status == 503
        assert f"{tmp_path}/mute.sock did not answer".encode() in answer.body
        assert server.request("/healthz").status == 200


async def test_callers_that_wait_for_a_silent_runtime_share_one_timeout(tmp_path, autojump_clock):
    runtime, failed_at = CriRuntime(f"unix://{tmp_path}/mute.sock"), []

    async def list_pods(delay):
        await trio.sleep(delay)
        with pytest.raises(Unavailable, match="did not answer within 5 s"):
            await runtime.pods()
        failed_at.append(trio.current_time())

    with socket.create_server(runtime.path, family=socket.AF_UNIX):
        async with trio.open_nursery() as nursery:
            for delay in 0, 1, 4, 6:
                nursery.start_soon(list_pods, delay)
    assert failed_at == [5, 5, 5, 11]


@pytest.mark.lab
def test_a_command_runs_in_an_image_with_no_shell(serve, connect, start_pod):
    pod = start_pod({"image": "localhost/bare:lab", "command": ["/app/sleep", "inf"]})
    kubectl = connect(serve("--runtime=cri", "--exec-via=direct"))
    assert kubectl.output("exec", pod, "--", "/app/sleep", "0") == ""
    done = kubectl.run("exec", pod, "--", "/app/sleep", "soon")
    assert (done.returncode, b"invalid number 'soon'" in done.stderr) == (1, True)
    with kubectl.on_terminal("exec", "-it", pod, "--", "/app/sleep", "0") as terminal:
        assert terminal.finish() == 0
    assert b'"sh": executable file not found' in kubectl.run("exec", pod, "--", "sh").stderr


@pytest.mark.lab
def test_pods_are_shown_as_the_api_server_shows_them(serve, connect, admin, start_pod):
    setup = {"name": "setup", "command": ["echo", "set up"]}
    pod = start_pod({"name": "zebra", "stdin": True, "tty": True}, {"name": "ant"}, init=[setup])
    kubectl = connect(serve("--runtime=cri"))

    def facts(kubectl):
        (found,) = json.loads(kubectl.output("get", "pods", f"-lapp={pod}", "-ojson"))["items"]
        keys = ("name", "image", "stdin", "tty")
        lists = (found["spec"][kind] for kind in ("initContainers", "containers"))
        containers = [[[c.get(key) for key in keys] for c in listed] for listed in lists]
        metadata, status = found["metadata"], found["status"]
        return metadata["uid"], metadata["labels"], containers, status["phase"], status["podIP"]

    assert facts(kubectl) == facts(admin)
    assert kubectl.output("logs", pod, "-c", "setup") == "set up\n"


@pytest.mark.lab
@pytest.mark.containerd
def test_auto_goes_direct_only_when_certain(serve, connect, tmp_path):
    certain, doubtful = serve("--runtime=cri"), serve("--runtime=cri", f"--runtime-root={tmp_path}")
    for server, is_parent in (certain, True), (doubtful, False):
        session = started(connect(server), "sleeper", "exec cat")
        assert bool(server.children) == is_parent
        assert session.communicate(b"hi", 30)[0] == b"hi"
    certain.wait_for_log("default/sleeper/main goes direct")
    doubtful.wait_for_log(f"default/sleeper/main goes via stream: cannot read {tmp_path}")


@pytest.mark.lab
def test_auto_runs_the_shims_runc_and_not_the_one_on_our_path(serve, connect, tmp_path):
    (tmp_path / "runc").symlink_to("/bin/false")
    server = serve("--runtime=cri", env=os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    assert connect(server).sh("echo hi") == "hi\n"
    server.wait_for_log(f"goes direct: {shutil.which('runc')} ")  # containerd has the lab's PATH


@pytest.mark.lab
async def test_a_lack_of_descriptors_at_the_first_exec_is_not_remembered(nursery, caplog):
    async def run_true():
        async with runtime.exec(pod, pod.containers[0], ["true"], Stdio()) as process:
            return await process.wait()

    caplog.set_level("INFO")
    await nursery.start((runtime := CriRuntime(RUNTIME_ENDPOINT)).run)
    [pod] = [pod for pod in await runtime.pods() if pod.name == "sleeper"]
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with pytest.raises((Unavailable, OSError), match="Too many open files"):
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
            await run_true()
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert await run_true() == 0
    assert "goes direct" in caplog.text and "via stream" not in caplog.text


@pytest.mark.lab
async def test_dialling_a_pod_needs_no_thread_and_leaves_us_where_we_were(monkeypatch):
    runtime, home = CriRuntime(RUNTIME_ENDPOINT), os.readlink("/proc/thread-self/ns/net")
    [pod] = [pod for pod in await runtime.pods() if pod.name == "web"]
    monkeypatch.setattr(threading.Thread, "start", lambda _: pytest.fail("a thread was started"))
    async with runtime.dial(pod, 8080) as link:
        await link.send_all(b"GET / HTTP/1.0\r\n\r\n")
        assert bytes(await link.receive_some()).startswith(b"HTTP/1.")
    with pytest.raises(ConnectionRefusedError):
        async with runtime.dial(pod, 1):
            pass
    assert os.readlink("/proc/thread-self/ns/net") == home


@pytest.mark.lab
@pytest.mark.containerd  # CRI-O's conmon names the program, whatever --oci-binary says
def test_direct_never_falls_back(serve, connect):
    server = serve("--runtime=cri", "--exec-via=direct", "--oci-binary=no-such-runc")
    done = connect(server).run("exec", "sleeper", "--", "true")
    assert done.returncode == 1
    assert b"no-such-runc is not installed" in done.stderr


@pytest.mark.lab
@pytest.mark.parametrize("via", ["direct", "stream"])
def test_a_command_that_the_runtime_would_mangle_is_refused(serve, connect, via):
    kubectl = connect(serve("--runtime=cri", f"--exec-via={via}"))
    done = kubectl.run("exec", "sleeper", "--", "echo", b"caf\xe9")
    assert done.returncode == 1
    assert b"must be valid UTF-8" in done.stderr


@pytest.mark.lab
@pytest.mark.containerd  # CRI-O must lower the OOM score of such a pod, which a lab may not
def test_commands_end_with_a_container_that_shares_its_pid_namespace(serve, connect, start_pod):
    main = {"command": ["sh", "-c", "until [ -e /tmp/end ]; do sleep 0.1; done"]}
    pod = start_pod(main, shareProcessNamespace=True, restartPolicy="Never")
    session = started(connect(serve("--runtime=cri")), pod, "touch /tmp/end; sleep 999; true")
    assert session.wait(30) == 1
    assert b"the container stopped" in session.stderr.read()


@pytest.mark.lab
def test_orphans_in_the_host_pid_namespace_are_reaped(serve, connect, start_pod):
    server, pod = serve("--runtime=cri"), start_pod(hostPID=True)
    kubectl = connect(server)
    orphan = int(kubectl.sh("sleep 999 > /dev/null 2>&1 & echo $!", pod))
    assert server.children == {orphan}
    kubectl.sh(f"kill {orphan}", pod)
    wait_until(lambda: not process_stat(orphan))


@pytest.mark.lab
def test_it_starts_before_the_runtime_and_recovers(serve, connect, tmp_path):
    kubectl = connect(serve("--runtime=cri", f"--runtime-endpoint=unix://{tmp_path}/late.sock"))
    assert b"late.sock" in kubectl.run("exec", "sleeper", "--", "true").stderr
    (tmp_path / "late.sock").symlink_to(REAL_SOCKET)
    assert kubectl.sh("echo back") == "back\n"


@pytest.mark.lab
@pytest.mark.disruptive
def test_a_restart_of_the_runtime(serve, connect):
    direct = connect(serve("--runtime=cri"))
    stream = connect(serve("--runtime=cri", "--exec-via=stream"))
    survivor, victim = started(direct, "sleeper", "cat"), started(stream, "sleeper", "head -1")
    lab("stop", "runtime")
    try:
        assert victim.wait(30) == 1
        assert b"without a status" in victim.stderr.read()
        assert bytes(REAL_SOCKET) in direct.run("exec", "sleeper", "--", "true").stderr
    finally:
        lab("start", "runtime")
    wait_until(lambda: stream.run("exec", "sleeper", "--", "true").returncode == 0)
    assert direct.sh("echo back") == "back\n"
    assert survivor.communicate(b"still here", 30)[0] == b"still here"
    assert survivor.returncode == 0
