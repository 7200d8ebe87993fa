"""The official JavaScript client, driven through tests/js/client.mjs."""

import random
import subprocess

import pytest

from tests.support.terminal import Terminal
from tests.support.tools import ROOT, TOOLS, need
from . import host
from .targets import DIRECT, MAIN, ONCE, on
from .tcp import accept, receive


def argv(target, *arguments):
    need("the JavaScript client", TOOLS / "js/node_modules/@kubernetes/client-node")
    node = need("Node.js", TOOLS / "node/bin/node")
    return [node, ROOT / "tests/js/client.mjs", TOOLS / "js", target.kubeconfig, *arguments]


def start(target, *arguments):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    process = target.enter_context(subprocess.Popen(argv(target, *arguments), bufsize=0, **pipes))
    target.callback(process.kill)
    return process


@on(DIRECT, ONCE)
@pytest.mark.sampled
def test_exec(target):
    data = random.Random(0).randbytes(200_000)
    process = start(target, "exec", "sleeper", "sh", "-c", "cat; echo err >&2; exit 3")
    output, errors = process.communicate(data, host.TIMEOUT)
    assert (process.returncode, errors, output == data) == (3, b"err\n", True)


@on(MAIN, ONCE)
def test_exec_on_a_terminal(target):
    script = "until [ \"$(stty size 2>&1)\" = '5 9' ]; do sleep 0.05; done; echo sized"
    with Terminal(argv(target, "exec", "sleeper", "sh", "-c", script), 5, 9) as terminal:
        target.callback(terminal.kill)
        assert (terminal.finish(), terminal.screen.strip()) == (0, b"sized")


@on(MAIN, ONCE)
@pytest.mark.full_size
def test_attach_logs_and_watch(target):
    pod = target.start_pod("echo ready; cat", stdin=True, stdinOnce=True)
    logs, watcher = start(target, "logs", pod), start(target, "watch", pod)
    assert host.read_line(logs.stdout) == b"ready\n"
    assert host.read_line(watcher.stdout) == b"ADDED Running\n"
    assert start(target, "attach", pod).communicate(b"hi\n", host.TIMEOUT) == (b"hi\n", b"")
    assert host.finish(logs) == (0, b"hi\n", b"")
    assert host.read(watcher.stdout, 1000, until=b"Succeeded\n").endswith(b"MODIFIED Succeeded\n")


@on(MAIN, ONCE)
@pytest.mark.sampled
def test_port_forward(target):
    listener = target.pod_socket()
    listener.listen()
    process = start(target, "forward", "sleeper", str(listener.getsockname()[1]))
    process.stdin.write(b"ask")
    with accept(target, listener) as pod:
        assert receive(pod, 3) == b"ask"
        pod.sendall(b"answer")
    assert host.finish(process) == (0, b"answer", b"")
