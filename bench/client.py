"""The one client that every server is measured with.

It blocks, and does as little as it can for each byte, since it shares the cores with the server.
"""

import base64
import json
import os
import socket
import ssl
import struct
from dataclasses import dataclass
from urllib.parse import urlencode

from streamsrv.protocols import portforward, remotecommand, spdy, websocket
from streamsrv.protocols.remotecommand import Stream

_scratch = memoryview(bytearray(64 * 1024))


class Truncated(Exception):
    """A run lost bytes or failed, so its time must not be counted."""


def check(seen, expected):
    if seen != expected:
        raise Truncated(f"expected {expected!r}, and got {seen!r}")


@dataclass(frozen=True)
class Target:
    """One container, as reached through one server's kubelet routes over one transport."""

    port: int
    tls: ssl.SSLContext | None
    transport: str
    pod: str

    def dial(self):
        # With no timeout, which would add a poll to every read: see `workloads.deadline`.
        sock = socket.create_connection(("127.0.0.1", self.port))
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return sock

    def connect(self):
        sock = self.dial()
        return self.tls.wrap_socket(sock, server_hostname="127.0.0.1") if self.tls else sock

    def exec(self, *command, tty=False):
        flags = {"input": 1, "output": 1, "tty" if tty else "error": 1}
        query = urlencode({"command": command, **flags}, doseq=True)
        return self.exec_at(f"/exec/default/{self.pod}/main?{query}", tty)

    def exec_at(self, path, tty=False):
        if self.transport == "websocket":  # the kubelet has only v4, which cannot close stdin
            return WebSocket(self._upgrade(path, f"{remotecommand.V5}, {remotecommand.V4}"))
        kinds = [Stream.ERROR, Stream.STDIN, Stream.STDOUT, Stream.RESIZE if tty else Stream.STDERR]
        streams = {kind: {"streamtype": kind.name.lower()} for kind in kinds}
        return Spdy(self._upgrade(path, remotecommand.V4), streams)

    def forward(self, port):
        """One connection to the pod's port, whose data travels as `Stream.STDOUT`."""
        path = f"/portForward/default/{self.pod}"
        if self.transport == "websocket":
            sock = _Tunnel(self._upgrade(path, portforward.TUNNEL))
        else:
            sock = self._upgrade(path, portforward.SPDY_VERSION)
        pair = {"port": str(port), "requestid": "0"}
        kinds = {Stream.ERROR: "error", Stream.STDOUT: "data"}
        return Spdy(sock, {kind: {"streamtype": name, **pair} for kind, name in kinds.items()})

    def _upgrade(self, path, protocol):
        lines = [f"GET {path} HTTP/1.1", "Host: 127.0.0.1", "Connection: Upgrade"]
        if self.transport == "spdy":
            lines += [f"Upgrade: {spdy.UPGRADE}", f"{spdy.VERSION_HEADER}: {protocol}"]
        else:
            lines += ["Upgrade: websocket", f"Sec-WebSocket-Protocol: {protocol}"]
            key = base64.b64encode(os.urandom(16)).decode()
            lines += ["Sec-WebSocket-Version: 13", f"Sec-WebSocket-Key: {key}"]
        sock, head = self.connect(), b""
        sock.sendall("\r\n".join([*lines, "", ""]).encode())
        while not head.endswith(b"\r\n\r\n"):
            head += read(sock, 1)
        check(head.partition(b"\r")[0], b"HTTP/1.1 101 Switching Protocols")
        return sock


def read(sock, size):
    data = b""
    while len(data) < size:
        data += sock.recv(size - len(data)) or check("the end", "more")
    return data


def skip(sock, size):
    while size:
        size -= sock.recv_into(_scratch, min(size, len(_scratch))) or check("the end", "more")


class _Session:
    def __init__(self, sock):
        self.sock = sock

    def send(self, stream, data):
        self.sock.sendall(self.frame(stream, data))

    def receive(self, wanted):
        """The next data, which must be on this stream."""
        stream, size = self.next_frame()
        data = read(self.sock, size)
        check((stream, data), (wanted, data))
        return data

    def discard(self, total):
        """Read and discard exactly this many bytes of stdout."""
        while total > 0:
            stream, size = self.next_frame()
            check(stream, Stream.STDOUT)
            skip(self.sock, size)
            total -= size
        check(total, 0)

    def finish(self):
        """Close stdin, and check that the command succeeds. Returns the rest of stderr."""
        self.sock.sendall(self.end_of(Stream.STDIN))
        return self.wait()

    def wait(self):
        stderr = b""
        while (frame := self.next_frame())[0] == Stream.STDERR:
            stderr += read(self.sock, frame[1])
        check(frame[0], Stream.ERROR)
        status = json.loads(read(self.sock, frame[1]))
        check(status.get("message") or status["status"], "Success")
        return stderr

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.sock.close()


class Spdy(_Session):
    def __init__(self, sock, streams):
        super().__init__(sock)
        self._ids = {kind: 2 * index + 1 for index, kind in enumerate(streams)}
        self._kinds = {number: kind for kind, number in self._ids.items()}
        self.encoder = spdy.Encoder()
        for kind, headers in streams.items():  # one at a time, as Go clients do
            sock.sendall(self.encoder.encode(spdy.SynStream(self._ids[kind], headers)))
            word = 0
            while word != 0x8003_0000 | spdy.FrameType.SYN_REPLY:
                word, size = self._head()
                skip(sock, size)

    def frame(self, stream, data):
        return spdy.encode_data(self._ids[stream], data)

    def end_of(self, stream):
        return spdy.encode_data(self._ids[stream], b"", fin=True)

    def next_frame(self):
        while True:
            word, size = self._head()
            if size and word in self._kinds:
                return self._kinds[word], size
            skip(self.sock, size)

    def _head(self):
        word, size = struct.unpack("!II", read(self.sock, 8))
        return word, size & spdy.MAX_DATA_FRAME


class WebSocket(_Session):
    def __init__(self, sock):
        super().__init__(sock)
        self._codec = websocket.Codec(client=True)

    def frame(self, stream, data):
        return self._codec.message(bytes([stream]), data)

    def end_of(self, stream):
        return self._codec.message(b"\xff", bytes([stream]))

    def next_frame(self):
        while True:
            size, stream = _next_message(self.sock) - 1, read(self.sock, 1)[0]
            if size:
                return stream, size


class _Tunnel:
    """A socket-like object whose bytes travel inside WebSocket messages."""

    def __init__(self, sock):
        self.close = sock.close
        self._sock = sock
        self._codec = websocket.Codec(client=True)
        self._left = 0

    def sendall(self, data):
        self._sock.sendall(self._codec.message(b"", data))

    def recv(self, size):
        buffer = bytearray(size)
        return bytes(buffer[: self.recv_into(buffer, size)])

    def recv_into(self, buffer, size):
        self._left = self._left or _next_message(self._sock)
        count = self._sock.recv_into(buffer, min(size, self._left))
        self._left -= count
        return count


def _next_message(sock):
    """The size of the next binary message, whose payload is next on the socket."""
    while True:
        first, size = read(sock, 2)
        if size >= 126:
            size = int.from_bytes(read(sock, 2 if size == 126 else 8))
        if first == 0x82:
            return size
        skip(sock, size)
