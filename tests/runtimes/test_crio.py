"""`--runtime cri` beside a stand-in for CRI-O. `LAB_RUNTIME=crio` tests a real one."""

import re
import shutil
import socket
import subprocess
from contextlib import ExitStack

import pytest

from streamsrv.server.runtime.cri.direct import _by_conmon
from streamsrv.server.unix.children import process_stat
from tests.streams import host
from .conmonrs import websocket_only_server
from .crio import POD, fake_crio

pytestmark = pytest.mark.lab


@pytest.fixture
def beside_crio(serve, connect, tmp_path):
    """A server, and kubectl for it."""

    def start(*flags, program=None, **options):
        faking = fake_crio(tmp_path, program or shutil.which("crun"), **options)
        server = serve("--runtime=cri", f"--runtime-endpoint={stack.enter_context(faking)}", *flags)
        return server, connect(server)

    with ExitStack() as stack:
        yield start


def spec_in(answers, method):
    return answers[method]["info"]["info"]["runtimeSpec"]


@pytest.mark.parametrize("binary", ["runc", "crun"])
def test_the_program_that_made_the_container_enters_it(beside_crio, tmp_path, binary):
    def name_another(answers):  # as a pod's own annotations can
        for method in "PodSandboxStatus", "ContainerStatus":
            spec_in(answers, method)["annotations"] |= {
                "io.kubernetes.cri-o.RuntimeHandler": "other",
                "io.kubernetes.cri-o.PlatformRuntimePath": "/bin/false",
                "platform-runtime-path.crio.io": "/bin/false",
            }

    server, kubectl = beside_crio(program=shutil.which(binary), change=name_another)
    assert kubectl.sh("cat /proc/1/comm", POD) == "sleep\n"
    server.wait_for_log(f"goes direct: {shutil.which(binary)} --root {tmp_path}/root")
    terminal = kubectl.on_terminal("exec", "-it", POD, "--", "sh", "-c", "echo $TERM")
    assert (terminal.finish(), terminal.screen.strip()) == (0, b"dumb")


@pytest.mark.parametrize("doubt", ["krun", "execCPUAffinity", "sched_core"])
@pytest.mark.sampled
def test_a_container_in_doubt_is_never_entered_directly(beside_crio, tmp_path, doubt):
    def pin(answers):
        spec_in(answers, "ContainerStatus")["process"]["execCPUAffinity"] = {"initial": "0"}

    (krun := tmp_path / "krun").write_text('#!/bin/sh\nexec crun "$@"\n')  # it shares crun's folder
    krun.chmod(0o755)
    options = {
        "krun": {"program": krun},
        "execCPUAffinity": {"change": pin},
        "sched_core": {"env": {"SCHED_CORE": "1"}},
    }
    flags = "--oci-binary=crun", f"--runtime-root={tmp_path}/root"
    server, kubectl = beside_crio(*flags, **options[doubt])
    assert b"the test has no streaming server" in kubectl.run("exec", POD, "--", "true").stderr
    server.wait_for_log("goes via stream")
    assert re.search(f"goes via stream: .*{doubt}", server.log)


def test_conmon_rs_names_the_runtime_too():
    words = "--runtime", "/bin/crun", "--runtime-dir", "/x", "--runtime-root", "/run/crun"
    argv = ["/usr/bin/conmonrs", "-c", "sleep inf & echo $!; read _; kill $!", *words]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(argv, executable="/bin/sh", **pipes) as monitor:
        program, root = _by_conmon("id", process_stat(int(monitor.stdout.readline())))
    assert (program, str(root)) == ("/bin/crun", "/run/crun")


def test_a_streaming_url_that_takes_only_websocket(beside_crio):
    def with_stdin(answers):
        spec_in(answers, "ContainerStatus")["annotations"]["io.kubernetes.cri-o.Stdin"] = "true"

    with websocket_only_server() as url:
        _, kubectl = beside_crio("--exec-via=stream", url=url, change=with_stdin)
        for words, code in (["exec", "-i", POD, "--", "x"], 0), (["exec", "-i", POD, "--", "x"], 3):
            client = kubectl.start(*words, bufsize=0)
            client.stdin.write(b"%d" % code)
            assert host.finish(client)[:2] == (code, b"%d" % code)
        client = kubectl.start("attach", "-qi", POD, bufsize=0)
        client.stdin.write(b"0")
        assert host.finish(client)[:2] == (0, b"0")
        done = kubectl.run("exec", "-i", POD, "--", "x")  # which would look like the exit code 0
        assert (done.returncode, b"once a command's input has ended" in done.stderr) == (1, True)


def test_a_pod_whose_spec_has_no_network_never_gets_the_nodes_loopback(beside_crio):
    def remove_network(answers):
        spec_in(answers, "PodSandboxStatus")["linux"]["namespaces"] = [{"type": "mount"}]

    _, kubectl = beside_crio(change=remove_network)
    with socket.create_server(("127.0.0.1", 0)) as secret:
        secret.setblocking(False)
        client = kubectl.start("port-forward", POD, f":{secret.getsockname()[1]}")
        port = int(re.search(rb":(\d+) ->", host.read_line(client.stdout))[1])
        with socket.create_connection(("127.0.0.1", port)):
            assert b"names no network namespace" in host.finish(client)[2]
        with pytest.raises(BlockingIOError):
            secret.accept()
