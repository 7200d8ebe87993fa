"""Blocking WebSocket clients, over HTTP/1.1 and HTTP/2, that share no code with the server."""

import base64
import http.client
import json
import os
import socket
from collections import deque
from urllib.parse import urlencode

import h2.connection
import h2.events
from websockets.frames import Opcode
from websockets.protocol import CLIENT, Protocol

from .host import TIMEOUT

DIALECTS = ["kubelet", "apiserver"]
V4, V5 = "v4.channel.k8s.io", "v5.channel.k8s.io"
SUCCESS = {"metadata": {}, "status": "Success"}


def command_path(*command, dialect="kubelet", verb="exec", pod="sleeper", streams="stdout stderr"):
    query = [("command", word) for word in command]
    if dialect == "apiserver":
        query += [(name, "true") for name in streams.split()]
        return f"/api/v1/namespaces/default/pods/{pod}/{verb}?{urlencode(query)}"
    names = {"stdin": "input", "stdout": "output", "stderr": "error", "tty": "tty"}
    query += [(names[name], "1") for name in streams.split()]
    return f"/{verb}/default/{pod}/main?{urlencode(query)}"


def forward_path(dialect, *ports):
    path, name = {
        "kubelet": ("/portForward/default/sleeper", "port"),
        "apiserver": ("/api/v1/namespaces/default/pods/sleeper/portforward", "ports"),
    }[dialect]
    return f"{path}?{urlencode([(name, port) for port in ports])}"


def exit_code(status):
    status = json.loads(status)
    if status == SUCCESS:
        return 0
    assert (status["status"], status["reason"]) == ("Failure", "NonZeroExitCode"), status
    (cause,) = status["details"]["causes"]
    assert cause["reason"] == "ExitCode"
    return int(cause["message"])


def connect(target, alpn):
    sock = socket.create_connection(("127.0.0.1", target.server.port), TIMEOUT)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return target.enter_context(target.tls(alpn).wrap_socket(sock, server_hostname="127.0.0.1"))


class Upgrade:
    """An HTTP/1.1 upgrade request and its answer; then a byte stream."""

    def __init__(self, target, method, path, upgrade, headers, early=b""):
        self.socket = connect(target, "http/1.1")
        lines = [f"{method} {path} HTTP/1.1", "Host: 127.0.0.1", "Connection: Upgrade"]
        lines += [f"Upgrade: {upgrade}", *(f"{name}: {value}" for name, value in headers)]
        self.socket.sendall("\r\n".join([*lines, "", ""]).encode() + early)
        self._file = target.enter_context(self.socket.makefile("rb"))
        self.status = int(self._file.readline().split()[1])
        self.headers = http.client.parse_headers(self._file)
        self.body = self._file.read(int(self.headers.get("content-length", 0)))

    def send(self, data):
        self.socket.sendall(data)

    def receive(self):
        return self._file.read1(65536)

    def close(self):
        self._file.close()
        self.socket.close()


class Http2:
    """An HTTP/2 connection, which its streams read from as they need to."""

    def __init__(self, target):
        self.socket = connect(target, "h2")
        self.h2 = h2.connection.H2Connection()
        self.h2.initiate_connection()
        self.h2.increment_flow_control_window(2**30)
        self.streams = {}
        while not self.h2.remote_settings.enable_connect_protocol:
            self.pump()

    def pump(self):
        self.flush()
        data = self.socket.recv(65536)
        assert data, "the server closed the HTTP/2 connection"
        for event in self.h2.receive_data(data):
            if stream := self.streams.get(getattr(event, "stream_id", None)):
                stream.handle(event)

    def flush(self):
        self.socket.sendall(self.h2.data_to_send())


class Http2Stream:
    """A request and its answer; then a byte stream. Window is returned as data is taken."""

    def __init__(self, connection, method, path, headers=()):
        self._connection, self._h2 = connection, connection.h2
        self.socket = connection.socket
        self._id = self._h2.get_next_available_stream_id()
        self._inbox, self._ended = deque(), False
        self.headers = None
        connection.streams[self._id] = self
        fields = {":method": method, ":scheme": "https", ":authority": "127.0.0.1", ":path": path}
        self._h2.send_headers(self._id, [*fields.items(), *headers], end_stream=method == "GET")
        while self.headers is None:
            connection.pump()
        self.status = int(self.headers[":status"])

    def handle(self, event):
        match event:
            case h2.events.ResponseReceived():
                self.headers = {name.decode(): value.decode() for name, value in event.headers}
            case h2.events.DataReceived() if event.data:
                self._inbox.append(event.data)
            case h2.events.StreamEnded() | h2.events.StreamReset():
                self._ended = True

    def send(self, data):
        while data and not self._ended:
            size = min(self._h2.local_flow_control_window(self._id), 16384)
            if size:
                self._h2.send_data(self._id, data[:size])
                data = data[size:]
            else:
                self._connection.pump()
        self._connection.flush()

    def receive(self):
        while not (self._inbox or self._ended):
            self._connection.pump()
        data = self._inbox.popleft() if self._inbox else b""
        self._h2.acknowledge_received_data(len(data), self._id)
        return data

    def close(self):
        self._h2.reset_stream(self._id)
        self._connection.flush()


class WebSocket:
    """A WebSocket client. `over` is "http1", "http2", or an `Http2` connection to share.

    On HTTP/1.1, `early` is a message to send in the same write as the request.
    """

    def __init__(self, target, path, *protocols, over="http1", early=None):
        self.frames = Protocol(CLIENT, max_size=None)
        if early:
            self.frames.send_binary(early)
        headers = [("sec-websocket-version", "13")]
        if offers := ", ".join(filter(None, protocols)):
            headers.append(("sec-websocket-protocol", offers))
        if over == "http1":
            headers.append(("sec-websocket-key", base64.b64encode(os.urandom(16)).decode()))
            frames = b"".join(self.frames.data_to_send())
            self.link = Upgrade(target, "GET", path, "websocket", headers, frames)
        else:
            connection = Http2(target) if over == "http2" else over
            headers.insert(0, (":protocol", "websocket"))
            self.link = Http2Stream(connection, "CONNECT", path, headers)
        self.accepted = self.link.status == (101 if over == "http1" else 200)
        self.protocol = self.link.headers.get("sec-websocket-protocol")
        self.controls = []
        self._base64 = "base64" in (self.protocol or "")
        self._messages = deque()

    def flush(self):
        self.link.send(b"".join(self.frames.data_to_send()))

    def send(self, data):
        self.frames.send_binary(data)
        self.flush()

    def write(self, channel, data):
        if self._base64:
            self.frames.send_text(b"%d" % channel + base64.b64encode(data))
            self.flush()
        else:
            self.send(bytes([channel]) + data)

    def message(self):
        """The next message, or None once the server has sent its close frame."""
        assert self.accepted, self.link.status
        while not (self._messages or self.frames.close_rcvd):
            self.pump()
        return self._messages.popleft() if self._messages else None

    def pump(self):
        data = self.link.receive()
        assert data, "the connection ended without a close frame"
        self.frames.receive_data(data)
        assert not self.frames.parser_exc
        for frame in self.frames.events_received():
            if frame.opcode in (Opcode.PING, Opcode.PONG, Opcode.CLOSE):
                self.controls.append((frame.opcode.name, bytes(frame.data)))
            else:
                assert frame.fin
                assert frame.opcode == (Opcode.TEXT if self._base64 else Opcode.BINARY)
                self._messages.append(bytes(frame.data))
        self.flush()

    def receive(self):
        """As a byte stream, for a tunnel."""
        while (message := self.message()) == b"":
            pass
        return message or b""

    def read(self):
        """The channel and the data of the next message."""
        if (message := self.message()) is None:
            return None
        if self._base64:
            return message[0] - ord("0"), base64.b64decode(message[1:], validate=True)
        return message[0], message[1:]

    def read_until(self, channel, text):
        data = b""
        while text not in data:
            number, piece = self.read()
            assert number == channel or not piece, (number, piece)
            data += piece
        return data

    def read_to_end(self):
        """All that each channel carried, after checking for a normal close."""
        channels = {}
        for channel, data in iter(self.read, None):
            if data:
                channels.setdefault(channel, bytearray()).extend(data)
        assert self.frames.close_rcvd.code == 1000
        return channels

    def send_close_frame(self):
        self.frames.send_close(1000)
        self.flush()

    def close(self):
        self.link.close()
