"""kubectl logs, and the log routes."""

import base64
import os
import re
import signal
from datetime import UTC, datetime
from pathlib import Path

import grpc
import pytest

from tests.client.support import Cli
from tests.support.tools import RUNTIME, RUNTIME_ENDPOINT
from tests.support.waiting import wait_until
from . import host
from .targets import MAIN, ONCE, WITH_PODS, on
from .wire import Http2, Http2Stream, WebSocket

LOGGING = WITH_PODS - {"under-kubelet"}  # a kubelet reads the files itself
STAMP = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{9}Z"


def finished_pod(target, script):
    pod = target.start_pod(script)
    wait_until(lambda: target.status(pod)["phase"] == "Succeeded")
    return pod


def pod_that_logged_in_order(target, pause=0):
    """It has logged "one", "two" on stderr `pause` seconds later, and "three", and has ended.

    Stdout and stderr are separate pipes, so each line is let out only when the last is in the log.
    """
    script = f"echo one; read x; sleep {pause}; echo two >&2; read x; echo three"
    pod = target.start_pod(script, stdin=True)
    client = target.kubectl.start("attach", "-qi", pod, bufsize=0)
    for line in "one\n", "two\n":
        wait_until(lambda: target.kubectl.output("logs", pod).endswith(line))  # noqa: B023
        client.stdin.write(b"\n")
    wait_until(lambda: target.status(pod)["phase"] == "Succeeded")
    return pod


def numbers(first, last):
    return b"".join(b"%d\n" % number for number in range(first, last + 1))


@on(WITH_PODS, ONCE)
@pytest.mark.sampled
def test_the_options_of_kubectl(target):
    pod = pod_that_logged_in_order(target, pause=1)  # kubectl rounds --since-time to a second

    def logs(*flags):
        return target.kubectl.output("logs", pod, *flags)

    assert logs() == logs("--since=1h") == logs("--tail=9") == logs("-f") == "one\ntwo\nthree\n"
    assert logs("--tail=2") == "two\nthree\n"
    assert logs("--tail=0") == ""
    assert logs("--limit-bytes=6") == logs("--limit-bytes=6", "-f") == "one\ntw"
    stamped = re.fullmatch(f"{STAMP} one\n({STAMP}) two\n{STAMP} three\n", logs("--timestamps"))
    assert abs(datetime.fromisoformat(stamped[1]) - datetime.now(UTC)).total_seconds() < 600
    assert logs(f"--since-time={stamped[1]}") == "two\nthree\n"
    assert logs("--timestamps", "--limit-bytes=32") == stamped[0][:32]
    wait_until(lambda: logs("--since=1s") == "")


@on(LOGGING, ONCE)
@pytest.mark.sampled
def test_long_lines_odd_bytes_and_no_final_newline(target):
    pod = finished_pod(target, r"printf 'a\n%040000d\n\377\000\376\r\n\nend' 7")
    long, rest = b"%040000d\n" % 7, b"\xff\0\xfe\r\n\nend"
    if target.kind == "cri" and RUNTIME == "containerd":  # which itself drops it
        rest = rest.replace(b"\r", b"")
    assert target.kubectl.run("logs", pod).stdout == b"a\n" + long + rest
    assert target.kubectl.run("logs", pod, "--tail=4").stdout == long + rest
    stamped = target.kubectl.run("logs", pod, "--timestamps").stdout
    assert re.sub(b"(?m)^%s " % STAMP.encode(), b"", stamped) == b"a\n" + long + rest
    assert len(re.findall(STAMP.encode(), stamped)) == 5


@on(WITH_PODS, ONCE)
@pytest.mark.sampled
def test_following_ends_with_the_container(target):
    pod = target.start_pod("seq 3; read x; seq 4 5000", stdin=True, stdinOnce=True)
    wait_until(lambda: target.kubectl.output("logs", pod) == "1\n2\n3\n")
    follower = target.kubectl.start("logs", "-f", "--tail=1", pod)
    assert host.read_line(follower.stdout) == b"3\n"
    target.kubectl.output("attach", "-qi", pod, input=b"\n")
    assert host.finish(follower) == (0, numbers(4, 5000), b"")


def rotate_as_the_kubelet_does(target, pod, number):
    (log,) = Path("/var/log/pods").glob(f"default_{pod}_*/main/0.log")
    log.rename(f"{log}.20260101-0000{number:02}")
    container = target.status(pod)["containerStatuses"][0]["containerID"].split("/")[-1].encode()
    with grpc.insecure_channel(
        RUNTIME_ENDPOINT, [("grpc.default_authority", "localhost")]
    ) as channel:
        reopen = channel.unary_unary("/runtime.v1.RuntimeService/ReopenContainerLog")
        reopen(bytes([0x0A, len(container)]) + container, timeout=30)


@on(MAIN, ONCE)
@pytest.mark.sampled
def test_following_across_ten_rotations(target):
    if target.kind == "process":
        target.configure("--log-max-size=10000")
    pod = target.start_pod("echo ready; while read range; do seq $range; done", stdin=True)
    follower = target.kubectl.start("logs", "-f", pod)
    assert host.read_line(follower.stdout) == b"ready\n"  # or it could start after a rotation
    with open("/dev/null", "wb") as nowhere:
        writer = target.kubectl.start("attach", "-qi", pod, bufsize=0, stdout=nowhere)
    for turn in range(11):
        first, last = turn * 1000, turn * 1000 + 999
        writer.stdin.write(b"%d %d\n" % (first, last))
        if target.kind == "cri" and turn:
            rotate_as_the_kubelet_does(target, pod, turn)
        assert host.read(follower.stdout, len(numbers(first, last))) == numbers(first, last)
    assert not target.kubectl.output("logs", pod).startswith("ready\n")


@pytest.mark.parametrize("kept", [2, 3])
@pytest.mark.sampled
def test_a_burst_does_not_outrun_a_follower_and_old_files_are_deleted(target, kept):
    target.configure("--log-max-size=100000", f"--log-max-files={kept}")
    pod = target.start_pod("echo 0; read x; seq 100000", stdin=True, stdinOnce=True)
    follower = target.kubectl.start("logs", "-f", pod)
    assert host.read_line(follower.stdout) == b"0\n"
    target.kubectl.output("attach", "-qi", pod, input=b"\n")
    assert host.finish(follower) == (0, numbers(1, 100000), b"")
    assert len(list(target.server.state.glob(f"logs/default/{pod}/main/*"))) == kept


def test_a_follower_that_loses_part_of_the_log_is_failed(target):
    target.configure("--log-max-size=500000", "--log-max-files=2")
    pod = target.start_pod("echo 0; read x; yes $(printf %0999d 0)", stdin=True, stdinOnce=True)
    follower = target.kubectl.start("logs", "-f", pod)
    assert host.read_line(follower.stdout) == b"0\n"
    with open("/dev/null", "wb") as nowhere:
        target.kubectl.start("attach", "-qi", pod, stdout=nowhere).stdin.close()
    rotated = set()

    def rotations():
        rotated.update(target.server.state.glob(f"logs/default/{pod}/main/0.log.*"))
        return len(rotated)

    wait_until(lambda: rotations() > 100, host.TIMEOUT)  # more than the server holds open
    assert host.finish(follower)[0] == 1
    target.server.wait_for_log("fell behind")


@on(LOGGING, ONCE)
@pytest.mark.sampled
def test_previous(target):
    pod = target.start_pod("read word; echo $word; exit 1", policy="Always", stdin=True)
    refused = target.kubectl.run("logs", "--previous", pod)
    assert (
        f'previous terminated container "main" in pod "{pod}" not found' in refused.stderr.decode()
    )
    target.kubectl.output("attach", "-qi", pod, input=b"first\n")

    def runs_again():
        (container,) = target.status(pod)["containerStatuses"]
        return container["restartCount"] == 1 and "running" in container["state"]

    wait_until(runs_again, host.TIMEOUT)
    assert target.kubectl.output("logs", "--previous", "-f", pod) == "first\n"
    assert target.kubectl.output("logs", pod) == ""


@on(MAIN, ONCE)
@pytest.mark.sampled
def test_both_routes_over_each_transport(target):
    pod = pod_that_logged_in_order(target)
    kubelet, api = (
        f"/containerLogs/default/{pod}/main",
        f"/api/v1/namespaces/default/pods/{pod}/log",
    )
    stamp = target.server.request(f"{api}?timestamps=1").body.splitlines()[1].split()[0].decode()
    for query, text in {
        "": b"one\ntwo\nthree\n",
        "tailLines=1": b"three\n",
        "stream=Stderr": b"two\n",
        "stream=Stdout": b"one\nthree\n",
        f"sinceTime={stamp}": b"two\nthree\n",
    }.items():
        for path in (f"{kubelet}?{query}", f"{api}?{query}"):
            answer = target.server.request(path)
            assert (answer.headers["Transfer-Encoding"], answer.body) == ("chunked", text)
            assert b"".join(iter(Http2Stream(Http2(target), "GET", path).receive, b"")) == text
    assert target.server.request(f"{kubelet}?tailLines=2&tail=1").body == b"three\n"
    assert target.server.request(f"{kubelet}?tailLines=1&tail=all").body.count(b"\n") == 3

    for over in ("http1", "http2"):
        for protocol in ("", "binary.k8s.io", "base64.binary.k8s.io"):
            socket = WebSocket(target, f"{api}?follow=true", protocol, over=over)
            assert socket.message() == b""
            decode = base64.b64decode if "base64" in protocol else bytes
            assert b"".join(map(decode, iter(socket.message, None))) == b"one\ntwo\nthree\n"
            assert socket.frames.close_rcvd.code == 1000


def test_followers_that_leave_end_their_sessions(target):
    target.configure()
    path = "/api/v1/namespaces/default/pods/sleeper/log?follow=true"
    plain, socket = Http2Stream(Http2(target), "GET", path), WebSocket(target, path)
    kubectl = target.kubectl.start("logs", "-f", "sleeper")
    wait_until(lambda: target.server.metric("streamsrv_active_sessions") == 3)
    plain.close()
    socket.close()
    kubectl.kill()
    wait_until(lambda: target.server.metric("streamsrv_active_sessions") == 0)


def test_a_follower_hears_that_the_server_stopped(target):
    pod = target.start_pod("echo hi; exec sleep inf")
    follower = target.kubectl.start("logs", "-f", pod)
    assert host.read_line(follower.stdout) == b"hi\n"
    target.server.stop()
    assert follower.wait(host.TIMEOUT) == 1


@on({"process"}, ONCE)
def test_a_follower_hears_that_the_file_was_truncated(target):
    pod = target.start_pod("echo first; sleep inf")
    follower = target.kubectl.start("logs", "-f", pod)
    assert host.read_line(follower.stdout) == b"first\n"
    for log in target.server.state.glob("logs/**/*.log"):
        log.write_bytes(b"")
    assert host.finish(follower)[0] == 1


@on({"node"}, ONCE)
def test_our_client_notices_a_cut_that_an_api_server_hides(target):
    target.configure()
    pod = target.start_pod("echo first; sleep inf")
    follower = target.enter_context(Cli(target.kubeconfig)).start("logs", "-f", pod)
    assert host.read_line(follower.stdout) == b"first\n"
    os.kill(target.server.worker, signal.SIGKILL)
    code, _, errors = host.finish(follower)
    assert (code, b"cut short" in errors) == (1, True)
