"""kubectl attach."""

import itertools
import json
import os
import re
import signal

import pytest

from tests.support.waiting import wait_until
from . import host
from .targets import EVERY_KUBECTL, MAIN, ONCE, WITH_PODS, on
from .wire import SUCCESS, V5, WebSocket, command_path

ECHO = 'while read line; do echo "out $line"; echo "err $line" >&2; done; echo eof; exit 3'
NUMBERS = itertools.count()


def attach(target, pod):
    """A kubectl whose stdin is known to reach the container, which echoes it."""
    process = target.kubectl.start("attach", "-qi", pod, bufsize=0)
    word = b"hello%d\n" % next(NUMBERS)
    process.stdin.write(word)
    assert host.read(process.stdout, 2**20, until=word).endswith(word), process.stderr.read()
    return process


@on(WITH_PODS | {"gvisor"}, EVERY_KUBECTL)
@pytest.mark.sampled
def test_clients_share_the_streams_and_leave_the_container_running(target):
    pod = target.start_pod(ECHO, stdin=True)
    first, second = attach(target, pod), attach(target, pod)
    first.stdin.write(b"all\n")
    for client in (first, second):
        assert host.read(client.stdout, 1000, until=b"all\n").endswith(b"out all\n")
        assert host.read(client.stderr, 1000, until=b"all\n").endswith(b"err all\n")

    first.stdin.close()
    assert first.wait(host.TIMEOUT) == 0
    second.kill()
    attach(target, pod)
    assert "out all\n" in target.kubectl.output("logs", pod)


@on(WITH_PODS)
@pytest.mark.sampled
def test_stdin_once_passes_on_eof_and_the_last_output(target):
    pod = target.start_pod(ECHO, stdin=True, stdinOnce=True)
    client = attach(target, pod)
    client.stdin.close()
    assert host.finish(client)[:2] == (0, b"eof\n")
    wait_until(lambda: target.status(pod)["phase"] == "Failed")


@on(WITH_PODS, ONCE)
@pytest.mark.sampled
def test_stdin_once_ends_with_a_client_that_vanishes(target):
    pod = target.start_pod(ECHO, stdin=True, stdinOnce=True)
    attach(target, pod).kill()
    wait_until(lambda: "eof\n" in target.kubectl.output("logs", pod))


@on(WITH_PODS)
@pytest.mark.sampled
def test_a_terminal(target):
    pod, job = target.start_pod("PS1='ready>' exec sh", stdin=True, tty=True), target.sleep()
    terminal = target.kubectl.on_terminal("attach", "-it", pod, rows=40, columns=132)
    terminal.expect(b"pressing enter")
    for rows, columns in [(40, 132), (50, 100)]:
        terminal.resize(rows, columns)
        script = f"until [ \"$(stty size)\" = '{rows} {columns}' ]; do sleep 0.1; done"
        terminal.type(f"{script}; echo $((6 * 7))!\r".encode())
        terminal.expect(b"42!")
    terminal.type(f"{job}\r".encode())
    job.wait_started()
    terminal.type(b"\x03")
    job.wait_ended()

    terminal.kill()
    terminal = target.kubectl.on_terminal("attach", "-it", pod)
    terminal.expect(b"pressing enter")
    terminal.type(b"echo $((6 * 8))!; exit\r")
    terminal.expect(b"48!")
    assert terminal.finish() == 0


@on(WITH_PODS - {"node"}, without=[("cri", "spdy")])
@pytest.mark.sampled
def test_a_client_that_stops_reading_is_dropped_and_the_rest_go_on(target):
    burst = (b"0" * 1023 + b"\n") * 2048
    flood = f"yes $(printf %01023d 0) | head -c {len(burst)}"
    pod = target.start_pod(
        f'while read line; do [ $line = go ] && {flood}; echo "$line"; done', stdin=True
    )
    stalled, healthy = attach(target, pod), attach(target, pod)
    # The server sees no stall until every socket on the way is full, and the kernel sizes those as
    # it likes, up to tens of MiB for each hop. So the flood lasts until the client is dropped.
    size, dropped = 0, None
    while not dropped:
        dropped = re.search(f"{pod} .*read nothing", target.server.log)  # then one burst more
        healthy.stdin.write(b"go\n")
        assert host.read(healthy.stdout, len(burst) + 3) == burst + b"go\n"
        size += len(burst)
        assert size < 2**30, "the client was never dropped"
    code, output, errors = host.finish(stalled)
    assert (code, len(output) < size) == (1, True)
    assert b"read nothing" in errors or target.kind not in MAIN


@on(MAIN, ONCE)
def test_attach_reports_no_exit_code_and_follows_the_terminal_of_the_container(target):
    pod = target.start_pod("read line; echo err >&2; exit 3", stdin=True, tty=True)
    path = command_path(verb="attach", pod=pod, streams="stdin stdout stderr")
    socket = WebSocket(target, path, V5)
    socket.write(0, b"hi\n")
    channels = socket.read_to_end()
    assert (json.loads(channels.pop(3)), channels) == (SUCCESS, {1: b"hi\r\nerr\r\n"})


@on(WITH_PODS)
@pytest.mark.sampled
def test_a_container_that_is_killed_fails_its_clients(target):
    main = target.sleep()
    pod = target.start_pod(f'read line; echo "$line"; exec {main}', stdin=True)
    client = attach(target, pod)
    os.kill(main.wait_started(), signal.SIGKILL)
    code, _, errors = host.finish(client)
    assert code == 1
    assert b"the container was killed (exit code 137)" in errors


@on(MAIN)
@pytest.mark.sampled
def test_a_terminal_is_recorded_even_if_the_client_asks_for_none(target, tmp_path):
    target.configure(f"--record-dir={tmp_path}/casts")
    pod = target.start_pod("while echo tick; do sleep 0.1; done", stdin=True, tty=True)
    client = target.kubectl.start("attach", pod)
    assert host.read(client.stdout, 4096, until=b"tick").endswith(b"tick")
    (cast,) = tmp_path.glob("casts/*.cast")
    assert "tick" in cast.read_text()
