"""Which sockets count as a pod's own. The pods here are plain processes."""

import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest

from streamsrv.common.errors import StreamError
from streamsrv.server.cluster.ownership import POD_VARIABLE, PodSockets, kill_daemons
from streamsrv.server.unix.listeners import can_find_listeners
from tests.support.node import unique

IPS = ["127.0.0.1", "::1", "127.0.0.2"]
# Each runs until its stdin ends. It holds the listener, which it inherited, in the manner named.
HOLDERS = {
    "main process": "pass",
    "child with another session and environment": "if os.fork(): os.close(fd); os.wait(); exit()\n"
    "os.setsid(); os.execve('/bin/sh', ['sh', '-c', 'echo; read line'], {})",
    "daemon": "if os.fork(): exit()\nos.setsid()",
}


@contextmanager
def pod_with(listener, holder="main process"):
    """Hand the listener over to a new pod."""
    uid, fd = unique("uid"), listener.fileno()
    code = f"import os\nfd = {fd}\n{HOLDERS[holder]}\nprint(flush=True); os.read(0, 1)"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    options = {"env": {POD_VARIABLE: uid}, "pass_fds": [fd], "start_new_session": True}
    with listener, subprocess.Popen([sys.executable, "-Sc", code], **pipes, **options) as main:
        main.stdout.readline()
        if holder == "daemon":
            main.wait()
        main.uid, main.sockets = uid, PodSockets(uid, lambda: {main.pid})
        yield main


async def reaches(pod, listener):
    """Whether a probe's connection arrives at that listener."""
    port = listener.getsockname()[1]
    with await pod.sockets.bind_client(IPS, port) as client:
        client.connect((client.getsockname()[0], port))
        listener.settimeout(30)
        accepted, peer = listener.accept()
        accepted.close()
        return peer[1] == client.getsockname()[1]


def test_this_kernel_can_tell():
    assert can_find_listeners()


@pytest.mark.parametrize("holder", HOLDERS)
async def test_any_process_of_the_pod_may_hold_the_socket(holder):
    with pod_with(listener := socket.create_server(("127.0.0.1", 0)), holder) as pod:
        assert await reaches(pod, listener)


@pytest.mark.parametrize("ip", ["0.0.0.0", "127.0.0.2", "::", "::1", "both families"])
async def test_the_pod_may_listen_on_any_of_its_addresses(ip):
    both = ip == "both families"
    family = socket.AF_INET if "." in ip else socket.AF_INET6
    listener = socket.create_server(("::" if both else ip, 0), family=family, dualstack_ipv6=both)
    with pod_with(listener) as pod:
        assert await reaches(pod, listener)


async def test_pods_that_share_a_port_are_told_apart(port):
    first, second = (socket.create_server(("127.0.0.1", port), reuse_port=True) for _ in range(2))
    with pod_with(first) as one, pod_with(second) as other:
        for _ in range(100):
            assert await reaches(one, first) and await reaches(other, second)


async def test_a_socket_that_another_hides_does_not_count(port):
    own, other = (socket.create_server((ip, port), reuse_port=True) for ip in ("0.0.0.0", IPS[0]))
    with other, pod_with(own) as pod, pytest.raises(StreamError, match="not by a process of this"):
        await pod.sockets.bind_client(IPS[:1], port)


async def test_a_port_that_the_pod_gave_up_is_no_longer_its_own(port):
    with pod_with(listener := socket.create_server(("127.0.0.1", port))) as pod:
        assert await reaches(pod, listener)
    with pytest.raises(StreamError, match=f"nothing listens on port {port}"):
        await pod.sockets.bind_client(IPS[:1], port)
    with socket.create_server(("127.0.0.1", port)), pytest.raises(StreamError, match="not by a"):
        await pod.sockets.bind_client(IPS[:1], port)


async def test_only_the_pods_own_daemons_are_killed():
    first, second = (socket.create_server(("127.0.0.1", 0)) for _ in range(2))
    with pod_with(first, "daemon") as stopped, pod_with(second, "daemon") as other:
        await kill_daemons(stopped.uid)
        assert stopped.stdout.read() == b""
        assert await reaches(other, second)
