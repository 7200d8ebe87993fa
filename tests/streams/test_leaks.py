"""Sessions leave nothing in the server: no descriptor, task, child process or Python object."""

import socket
from contextlib import closing
from itertools import pairwise

import pytest

from streamsrv import sync
from tests.support import census
from tests.support.tools import ROOT
from tests.support.waiting import wait_until
from . import spdy
from .rounds import exec_over_spdy, exec_over_websocket
from .targets import ONCE, TRANSPORTS, on, scaled
from .tcp import Forward
from .wire import V5, WebSocket, command_path

MiB = 2**20


def targets(kinds, flavours):
    """A CRI server also holds objects for the pods of other tests, so those cases run alone."""
    return on(kinds, flavours, alone={"cri", "stream"})


@pytest.fixture
def counted(target):
    target.configure(program=census.PROGRAM, cwd=ROOT)
    return target


def assert_no_leak(server, one_round, rounds):
    """Fail if `one_round` leaves so much as one thing behind each time.

    The rounds run in four batches, after a warm-up. A leak adds at least one object for each
    round of every batch, whereas a cache that fills or a pod that goes away shows in only some.
    """

    def resources():
        return {
            "tasks": server.metric("streamsrv_tasks"),
            "descriptors": server.descriptors,
            "children": len(server.children),
        }

    def lowest():
        """The server's periodic work holds a task or a descriptor for a moment."""
        samples = [resources() for _ in range(5)]
        return {name: min(sample[name] for sample in samples) for name in samples[0]}

    def objects_after(count):
        for _ in range(count):
            one_round()
        held = {}

        def released():
            held.update(resources())
            return all(held[name] <= idle[name] for name in idle)

        try:
            wait_until(released)
        except AssertionError:
            pytest.fail(f"the server holds {held}, and held {idle} when idle")
        return census.live_objects(server)

    census.live_objects(server)  # which waits for the work of start-up to end
    idle, batch = lowest(), rounds // 4
    objects = [objects_after(batch // 2)]
    idle = {name: min(count, idle[name]) for name, count in lowest().items()}
    memory = server.memory
    objects += [objects_after(batch) for _ in range(4)]
    # Some caches fill for the first fifty rounds or so. They stop, and a leak does not.
    while sorted(after - before for before, after in pairwise(objects[-5:]))[1] >= batch / 2:
        assert len(objects) < 12, f"objects after each {batch} rounds: {objects}"
        objects.append(objects_after(batch))
    assert server.memory - memory < 4 * MiB  # what C libraries hold is not counted above


@targets({"process", "cri", "stream", "runc", "runsc"}, ONCE)
@pytest.mark.sampled
def test_execs(counted):
    def one_round():
        script = "cat; echo err >&2; exit 3"
        assert exec_over_spdy(counted, "sh", "-c", script, stdin=b"in") == (3, b"in", b"err\n")
        assert exec_over_websocket(counted, "echo", "hi", tty=True) == (0, b"hi\r\n", b"")

        path = command_path("cat", streams="stdin stdout")
        with closing(WebSocket(counted, path, V5)) as vanishing:
            vanishing.write(0, b"in")
            vanishing.read_until(1, b"in")
        for refused in WebSocket(counted, path, "v9").link, spdy.upgrade(counted, path, "v9"):
            with closing(refused):
                assert refused.status == 403

    assert_no_leak(counted.server, one_round, scaled(40, 2000))


def test_attach_logs_run_and_failed_starts(counted):
    pod, server = counted.start_pod("echo ready; exec cat", stdin=True), counted.server

    def one_round():
        path = command_path(verb="attach", pod=pod, streams="stdin stdout")
        with closing(WebSocket(counted, path, V5)) as attached:
            attached.write(0, b"in\n")
            attached.read_until(1, b"in\n")
        path = f"/api/v1/namespaces/default/pods/{pod}/log?follow=true"
        with closing(WebSocket(counted, path)) as follower:
            assert follower.receive().startswith(b"ready\n")
        answer = server.request("/run/default/sleeper/main?cmd=echo+hi", "POST", tls=counted.tls())
        assert answer.body == b"hi\n"
        failed = WebSocket(counted, command_path("no-such-program"), V5, over="http2")
        with failed.link.socket:
            assert b"no-such-program" in failed.read_to_end()[3]

    assert_no_leak(server, one_round, scaled(40, 2000))


def test_handoffs_and_tunnels(target):
    target.configure("--handoff", program=census.PROGRAM, cwd=ROOT)
    client = sync.Client(target.kubeconfig, handoff=True)

    def one_round():
        assert client.run("sleeper", ["cat"], stdin=b"in").stdout == b"in"
        with (
            socket.create_server(("127.0.0.1", 0)) as listener,
            client.reverse_forward("sleeper", listener.getsockname()[1]) as port,
            socket.create_connection(("127.0.0.1", port), 30) as near,
            listener.accept()[0] as far,
        ):
            near.sendall(b"x")
            assert far.recv(1) == b"x"

    assert_no_leak(target.server, one_round, scaled(40, 2000))
    assert b'verb="ticket"' in target.server.request("/metrics").body


@targets({"process", "cri"}, TRANSPORTS)
@pytest.mark.sampled
def test_forwarded_connections(counted):
    forward = Forward(counted)
    assert_no_leak(counted.server, forward.fetch_page, scaled(300, 20_000))
