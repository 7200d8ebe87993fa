"""What `FakeCluster` can script besides a command's fixed output, as stock kubectl sees it."""

import re
import socket
import time

import pytest

from streamsrv import ExecOptions, Result, StreamError, sync
from streamsrv.testing import Call
from tests.streams.tcp import receive
from tests.support.kubectl import Kubectl
from tests.support.waiting import wait_until


@pytest.fixture(params=["websocket", "spdy"])
def kubectl(fake_cluster, request):
    with Kubectl(fake_cluster.kubeconfig, request.param) as kubectl:
        yield kubectl


def test_a_function_is_the_command(fake_cluster, kubectl):
    fake_cluster.script(function=lambda call: Result(3, call.stdin.upper(), b"err"))
    fake_cluster.script(["echo", "hi"], function=lambda call: call.command[1])
    fake_cluster.script(["bug"], function=lambda call: 1 / 0)
    done = kubectl.run("exec", "-i", "demo", "--", "upper", input=b"rows")
    assert (done.returncode, done.stdout, done.stderr[:3]) == (3, b"ROWS", b"err")
    assert kubectl.output("exec", "demo", "--", "echo", "hi") == "hi"
    assert b"ZeroDivisionError" in kubectl.run("exec", "demo", "--", "bug").stderr


def test_delays_and_options(fake_cluster):
    client, began = sync.Client(fake_cluster.kubeconfig), time.monotonic()
    fake_cluster.script(["slow"], stdout="late", delay=0.3)
    fake_cluster.script(["hung"], stdout="never", delay=1000)
    assert client.run("demo", ["slow"]).stdout == b"late"
    assert time.monotonic() - began >= 0.3
    options = ExecOptions(workdir="/app", env={"A": "b"}, user="root", timeout=0.1, toolbox=True)
    assert client.run("demo", ["hung"], options=options) == Result(124, b"", b"")
    assert [call.options for call in fake_cluster.calls] == [ExecOptions(), options]


def test_attach(fake_cluster, kubectl):
    assert b"no script for attaching to demo" in kubectl.run("attach", "demo").stderr
    fake_cluster.script_attach(stdout="banner")
    assert kubectl.output("attach", "demo") == "banner"
    fake_cluster.script_attach(stdout="prompt", wait_for_stdin=True)
    assert kubectl.output("attach", "-i", "demo", input=b"keys") == "prompt"
    assert fake_cluster.calls[-1] == Call("default", "demo", "main", [], b"keys", kind="attach")


def test_logs(fake_cluster, kubectl):
    assert kubectl.output("logs", "demo") == ""
    fake_cluster.script_logs("one\ntwo\n")
    fake_cluster.script_logs("before\n", previous=True)
    assert kubectl.output("logs", "-p", "demo") == "before\n"
    follower = kubectl.start("logs", "-f", "--tail=1", "demo")
    assert follower.stdout.readline() == b"two\n"
    fake_cluster.script_logs("three\n")
    fake_cluster.stop_pod()
    assert (follower.stdout.read(), follower.wait(30)) == (b"three\n", 0)
    with pytest.raises(ValueError, match="no pod nobody"):
        fake_cluster.script_logs("", pod="nobody")


def test_ports(fake_cluster, kubectl):
    fake_cluster.script_port(80, response="page")
    fake_cluster.script_port(81, function=lambda sock: sock.sendall(receive(sock).upper()))
    forward = kubectl.start("port-forward", "--address=127.0.0.1", "demo", ":80", ":81")
    page, upper = (int(re.search(rb":(\d+) ->", forward.stdout.readline())[1]) for _ in "ab")
    for port, answer in (page, b"page"), (upper, b"GET"):
        with socket.create_connection(("127.0.0.1", port), 30) as sock:
            sock.sendall(b"get")
            sock.shutdown(socket.SHUT_WR)
            assert receive(sock) == answer
    expected = Call("default", "demo", "", [], b"get", kind="forward", port=80)
    wait_until(lambda: fake_cluster.calls[0] == expected)


def test_a_dropped_or_unscripted_port_is_a_failure(fake_cluster, fake_cli):
    fake_cluster.script_port(80, response="pa", drop=True)
    assert "port 80 failed" in fake_cli.error("port-forward", "--stdio", "demo", "80")
    assert "port 81" in fake_cli.error("port-forward", "--stdio", "demo", "81")
    fake_cluster.script_attach(drop=True)
    with sync.Client(fake_cluster.kubeconfig).attach("demo") as process, pytest.raises(StreamError):
        process.wait()
