"""What is particular to gVisor. In `tests/streams`, `gvisor` and `runsc` are targets."""

import hashlib
import os
import random
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from streamsrv.server.runtime.cri.runtime import CriRuntime
from streamsrv.server.runtime.oci.gvisor import find_waiter
from streamsrv.server.unix.children import process_ids, process_stat, process_words
from streamsrv.testing.contract import check_runtime
from tests.client.support import Cli
from tests.streams import host
from tests.streams.targets import scaled
from tests.streams.tcp import receive
from tests.support.gvisor import SHIM_ROOT, Sandbox
from tests.support.tools import LAB, RUNTIME_ENDPOINT
from tests.support.waiting import wait_until
from .test_confinement import RESTRICTED, unusual_circumstances

pytestmark = [pytest.mark.lab, pytest.mark.containerd]

GVISOR = {"runtimeClassName": "gvisor"}
BARE = {"image": "localhost/bare:lab", "command": ["/app/sleep", "inf"]}
REPORT = """
dmesg | head -1; id; pwd; umask; env | sort; ls /proc/$$/fd; cat /proc/self/limits /proc/self/mounts
cat /proc/self/cgroup /proc/self/oom_score_adj
grep -E '^(Uid|Gid|Groups|Cap|Seccomp)' /proc/self/status
for namespace in ipc mnt net pid uts; do readlink /proc/self/ns/$namespace; done
"""
ECHO = {"command": ["nc", "-ll", "-p", "7", "-e", "cat"]}


def report(kubectl, pod, tty):
    if not tty:
        return kubectl.sh(REPORT, pod)
    terminal = kubectl.on_terminal(
        "exec", "-it", pod, "--", "sh", "-c", REPORT + "echo end; read _"
    )
    terminal.expect(b"\nend")
    terminal.type(b"\n")
    assert terminal.finish() == 0
    return terminal.screen.decode().strip()


@pytest.mark.parametrize("restricted", scaled([True], [False, True]))
def test_a_command_is_confined_as_by_the_shim(serve, connect, admin, start_pod, restricted):
    groups = {"securityContext": {"supplementalGroups": [42]}}
    pod = start_pod(RESTRICTED, **GVISOR, **groups) if restricted else start_pod(**GVISOR)
    env = os.environ | {"SERVER_SECRET": "hidden"}
    flags = "--runtime=cri", "--exec-via=direct"
    ours = connect(server := serve(*flags, env=env, preexec_fn=unusual_circumstances))
    for tty in False, True:
        seen = report(ours, pod, tty)
        assert seen.splitlines() == report(admin, pod, tty).splitlines()
        assert "Starting gVisor" in seen
        facts = ["uid=1234", "42", "CapBnd:\t0000000000000400"]
        assert all(fact in seen for fact in facts) == restricted, seen
    server.wait_for_log(f"/runsc --root {SHIM_ROOT}")


def test_another_user_is_looked_up_in_the_sandbox_and_has_no_capabilities(
    serve, connect, start_pod
):
    pod = start_pod(**GVISOR, securityContext={"fsGroup": 42})
    kubectl = connect(serve("--runtime=cri", "--allow-exec-as=non-root"))
    kubectl.sh("echo new:x:77:78::/home/new:/bin/sh >> /etc/passwd; umask 77; echo > /secret", pod)
    run = "exec", pod, "--", "streamsrv:run", "--user=new", "--"
    assert (
        kubectl.output(*run, "sh", "-c", "echo $(id -u) $(id -G) $HOME") == "77 78 42 /home/new\n"
    )
    assert b"Permission denied" in kubectl.run(*run, "cat", "/secret").stderr
    kubectl.sh("head -c 2000000 /dev/zero | tr '\\0' x >> /etc/passwd", pod)
    assert b"over 1 MiB" in kubectl.run(*run, "true").stderr
    kubectl.sh("rm /etc/passwd; mkfifo /etc/passwd", pod)
    assert b"cannot read the container's /etc/passwd" in kubectl.run(*run, "true").stderr


def test_an_image_with_nothing_has_options_signals_and_the_toolbox(
    serve, connect, start_pod, tmp_path
):
    pod = start_pod(BARE | {"securityContext": {"readOnlyRootFilesystem": True}}, **GVISOR)
    plain = connect(serve("--runtime=cri", "--allow-exec-as=any"))
    flags = "--timeout=1s", "--workdir=/app", "--user=5"
    done = plain.run("exec", pod, "--", "streamsrv:run", *flags, "./sleep", "inf")
    assert done.returncode == 124
    assert b'executable "sh"' in plain.run("exec", pod, "--", "sh").stderr
    for _ in range(2):  # the second server finds the toolbox there
        kubectl = connect(serve("--runtime=cri", "--toolbox=/bin/busybox"))
        assert kubectl.output("exec", pod, "--", "/bin/sh", "-c", "env ls /app") == "sleep\n"
    kubectl.output("cp", f"{pod}:/app/sleep", tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == (LAB / "bare/app/sleep").read_bytes()


def test_a_runsc_that_dies_gives_no_exit_code_and_leaves_no_command(serve, connect, start_pod):
    pod, server = start_pod(**GVISOR), serve("--runtime=cri")
    kubectl, command = connect(server), host.SandboxedSleep(lambda: [Sandbox.of_pod(pod)])
    assert kubectl.run("exec", pod, "--", "sh", "-c", "echo no >&2; exit 128").returncode == 128
    client = kubectl.start("exec", pod, "--", "sh", "-c", f"{command}; true")
    command.wait_started()
    waiting = (
        p for p in process_ids() if process_stat(p) and process_stat(p).parent in server.pids
    )
    (runsc,) = (pid for pid in waiting if "exec" in process_words(pid, "cmdline"))
    os.kill(runsc, signal.SIGTERM)
    code, _, errors = host.finish(client)
    assert (code, b"runsc was killed by signal 15" in errors) == (1, True)
    command.wait_ended()


def test_only_the_shims_own_runsc_is_believed(start_pod):
    start_pod(**GVISOR)
    sandboxes = (p for p in process_ids() if process_words(p, "cmdline")[:1] == ["runsc-sandbox"])
    argv = ["/bin/false", "-c", "input()", "wait", "an-id"]
    with subprocess.Popen(argv, executable=sys.executable, stdin=subprocess.PIPE) as impostor:
        assert process_words(impostor.pid, "cmdline") == argv
        assert find_waiter("an-id", process_stat(max(sandboxes))) is None


async def test_the_contract_of_a_runtime(start_pod):
    await check_runtime(CriRuntime(RUNTIME_ENDPOINT, "direct"), start_pod(**GVISOR))


def forward(kubectl, pod, port):
    client = kubectl.start("port-forward", "--address=127.0.0.1", pod, f":{port}")
    address = "127.0.0.1", int(re.search(rb":(\d+) ->", host.read_line(client.stdout))[1])
    return client, lambda: socket.create_connection(address, host.TIMEOUT)


def check_echo(connect_to, size, ends=True):
    data = random.Random(size).randbytes(size)
    with connect_to() as sock, ThreadPoolExecutor() as threads:
        echo = threads.submit(receive, sock, size + ends)
        sock.sendall(data)
        if ends:
            sock.shutdown(socket.SHUT_WR)
        assert hashlib.md5(echo.result()).digest() == hashlib.md5(data).digest()


CASES = [("gvisor", "--exec-via=auto"), ("gvisor", "--exec-via=stream")]
MORE_CASES = [("gvisor-hostnet", "--exec-via=auto"), ("gvisor", "--toolbox=/bin/busybox")]


@pytest.mark.parametrize(("runtime", "flag"), CASES + scaled([], MORE_CASES))
@pytest.mark.sampled
def test_port_forward_reaches_the_sandboxes_own_loopback(serve, connect, start_pod, runtime, flag):
    pod = start_pod(ECHO, runtimeClassName=runtime)
    kubectl, sandbox = connect(serve("--runtime=cri", flag), "spdy"), Sandbox.of_pod(pod)
    wait_until(lambda: ":7 " in sandbox.sh("netstat -tln") or runtime != "gvisor")
    client, connect_to = forward(kubectl, pod, 7)
    if flag == "--exec-via=stream":  # where busybox alone cannot half-close
        check_echo(connect_to, 70_000, ends=False)
    else:
        with ThreadPoolExecutor() as threads:
            list(threads.map(check_echo, [connect_to] * 4, [0, 1, 70_000, scaled(4, 64) * 2**20]))
    with connect_to() as idle:
        idle.sendall(b"up")
        assert receive(idle, 2) == b"up"
        client.kill()
        wait_until(lambda: len(sandbox.processes()) == 1, what="the helpers to end")


def test_a_cut_resets_the_socket_in_the_sandbox(serve, connect, start_pod):
    script = "echo ready; dd of=/dev/null 2> /dev/null; echo $? > /tmp/code"
    pod = start_pod({"command": ["nc", "-ll", "-p", "7", "-e", "sh", "-c", script]}, **GVISOR)
    kubectl = connect(serve("--runtime=cri"))
    wait_until(lambda: ":7 " in kubectl.sh("netstat -tln", pod))
    client, connect_to = forward(kubectl, pod, 7)
    with connect_to() as sock:
        assert receive(sock, 6) == b"ready\n"
        client.kill()
        assert wait_until(lambda: kubectl.sh("cat /tmp/code; true", pod)) == "1\n"


def test_port_forward_to_an_image_with_nothing_asks_for_the_toolbox(serve, connect, start_pod):
    pod = start_pod(BARE, **GVISOR)
    client, connect_to = forward(connect(serve("--runtime=cri")), pod, 7)
    with connect_to():
        assert b"serve --toolbox" in host.finish(client)[2]
    kubectl = connect(serve("--runtime=cri", "--toolbox=/bin/busybox"))
    kubectl.start("exec", pod, "--", *ECHO["command"])
    wait_until(lambda: ":7 " in kubectl.sh("netstat -tln", pod))
    check_echo(forward(kubectl, pod, 7)[1], 70_000)


def test_the_shims_folder_with_no_daemon(serve, connect, start_pod):
    pod = start_pod(ECHO, **GVISOR)
    kubectl = connect(serve("--runtime=oci", f"--runtime-root={SHIM_ROOT}", "--oci-binary=runsc"))
    wait_until(lambda: ":7 " in kubectl.sh("netstat -tln", pod))
    check_echo(forward(kubectl, pod, 7)[1], 70_000)


def test_our_client_on_a_stock_node(start_pod):
    pod = start_pod(**GVISOR)
    with Cli(LAB / "admin.kubeconfig") as cli:
        done = cli.run("exec", "-w/tmp", "--timeout=2s", pod, "--", "sh", "-c", "pwd; sleep inf")
        assert (done.returncode, done.stdout) == (124, b"/tmp\n")
        assert "does not run streamsrv" in cli.error("exec", "--job=a", pod, "--", "true")
