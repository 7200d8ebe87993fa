"""Both ends of forwarded connections."""

import re
import socket
import struct
from contextlib import suppress

from . import host


class Forward:
    """`kubectl port-forward` to a socket that the test holds inside the pod."""

    def __init__(self, target, family=socket.AF_INET, listen=True, pod="sleeper"):
        self._target = target
        self.listener = target.pod_socket(family)
        if listen:
            self.listener.listen()
        ports = f":{self.listener.getsockname()[1]}"
        self.kubectl = target.kubectl.start("port-forward", "--address=127.0.0.1", pod, ports)
        line = host.read_line(self.kubectl.stdout)
        assert line, self.kubectl.stderr.read()
        self._port = int(re.search(rb":(\d+) ->", line)[1])

    def dial(self):
        client = socket.create_connection(("127.0.0.1", self._port), host.TIMEOUT)
        host.read_line(self.kubectl.stdout)  # it prints a line each time, and must not block
        return self._target.enter_context(client)

    def connect(self):
        """The client's end, and the pod's."""
        return self.dial(), accept(self._target, self.listener)

    def fetch_page(self):
        client, pod = self.connect()
        with client, pod:
            client.sendall(b"GET")
            assert receive(pod, 3) == b"GET"
            pod.sendall(b"page")
            pod.close()
            assert receive(client) == b"page"


def abort(sock):
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    sock.close()


def accept(target, listener):
    sock = target.enter_context(listener.accept()[0])
    sock.settimeout(host.TIMEOUT)
    return sock


def receive(sock, size=2**40):
    """`size` bytes, or fewer at EOF."""
    data = bytearray()
    while len(data) < size and (piece := sock.recv(min(size - len(data), 2**20))):
        data += piece
    return bytes(data)


def fill(sock):
    """Send zeros until no more are taken, and say how many were."""
    size = 0
    sock.settimeout(1)
    with suppress(TimeoutError):
        while True:
            size += sock.send(bytes(2**18))
            assert size < 2**29, "nothing pushes back"
    sock.settimeout(host.TIMEOUT)
    return size


def send_and_end(sock, data):
    sock.sendall(data)
    sock.shutdown(socket.SHUT_WR)
