"""With `streamsrv port-forward`, each end of a connection can tell a cut from an end."""

import os
import re
import signal
import socket

import pytest

from streamsrv.client.forward.trunks import MAX_TRUNKS
from tests.client.support import Cli
from . import host
from .targets import MAIN, WITH_PODS, on
from .tcp import abort, accept, receive


class Forward:
    def __init__(self, target, *flags, listen=True):
        self._target = target
        self._listener = target.pod_socket()
        if listen:
            self._listener.listen()
        cli = target.enter_context(Cli(target.kubeconfig, f"--transport={target.flavour}"))
        ports = f":{self._listener.getsockname()[1]}"
        self.client = cli.start("port-forward", "--address=127.0.0.1", *flags, "sleeper", ports)
        self._port = int(re.search(rb":(\d+) ->", host.read_line(self.client.stdout))[1])

    def dial(self):
        sock = socket.create_connection(("127.0.0.1", self._port), host.TIMEOUT)
        return self._target.enter_context(sock)

    def connect(self):
        """The local end and the pod's, after half a message has passed each way."""
        local, pod = self.dial(), accept(self._target, self._listener)
        for sender, receiver in (local, pod), (pod, local):
            sender.sendall(b"half")
            assert receive(receiver, 4) == b"half"
        return local, pod

    def complaint(self):
        return host.read_line(self.client.stderr)


def assert_reset(sock):
    with pytest.raises(ConnectionResetError):
        receive(sock)


@on(WITH_PODS)
def test_a_reset_passes_in_both_directions(target):
    forward = Forward(target)
    local, pod = forward.connect()
    abort(pod)
    assert_reset(local)
    assert b"reset" in forward.complaint()
    local, pod = forward.connect()
    abort(local)
    assert_reset(pod)


@on(WITH_PODS)
def test_a_refusal_is_a_reset_and_a_line(target):
    forward = Forward(target, listen=False)
    for _ in range(2):
        assert_reset(forward.dial())
        assert b"refused" in forward.complaint()


@on(MAIN, ["websocket"])
def test_a_reset_over_websocket_channels(target):
    forward = Forward(target, "--protocol=v4")
    local, pod = forward.connect()
    abort(pod)
    assert_reset(local)
    local, pod = forward.connect()
    abort(local)
    assert_reset(pod)


@on({"process", "node"})
@pytest.mark.parametrize("victim", ["client", "worker"])
@pytest.mark.sampled
def test_a_killed_process_resets_both_ends(target, victim):
    if victim == "worker":
        target.configure()
    forward = Forward(target)
    local, pod = forward.connect()
    os.kill(forward.client.pid if victim == "client" else target.server.worker, signal.SIGKILL)
    assert_reset(local)
    assert_reset(pod)


@on({"process"})
def test_the_stall_timeout_is_a_reset_and_a_line(target):
    forward = Forward(target)
    pairs = [forward.connect() for _ in range(MAX_TRUNKS + 1)]  # the last shares a trunk
    local, pod = pairs[-1]
    with pytest.raises(ConnectionError):
        while True:
            local.sendall(bytes(2**20))
    assert b"failed" in forward.complaint()
    assert_reset(pod)
