"""Blocking clients that share no code with the server: raw sockets, h2 and websockets."""

import http.client
import json
import socket
import ssl
from collections import defaultdict
from contextlib import suppress
from functools import partial
from urllib.parse import urlencode

import h2.config
import h2.connection
import h2.events
from websockets.client import ClientProtocol
from websockets.frames import Opcode
from websockets.protocol import State
from websockets.uri import parse_uri

TIMEOUT = 30
V5 = "v5.channel.k8s.io"
UPGRADES = {
    "spdy": {"Connection": "Upgrade", "Upgrade": "SPDY/3.1", "X-Stream-Protocol-Version": V5},
    "websocket": {
        "Connection": "Upgrade",
        "Upgrade": "websocket",
        "Sec-WebSocket-Version": "13",
        "Sec-WebSocket-Key": "dGhlIHNhbXBsZSBub25jZQ==",
        "Sec-WebSocket-Protocol": V5,
    },
}
WAYS = ["http/1.1", "h2", "spdy", "websocket", "tunnel"]


def exec_path(*argv, pod="sleeper", **flags):
    query = urlencode({"command": argv, "output": 1, **flags}, doseq=True)
    return f"/exec/default/{pod}/main?{query}"


def run_path(line):
    return "/run/default/sleeper/main?" + urlencode({"cmd": line})


def credentials(server, stem="client", folder=None, ca=None):
    """A strict TLS context with the certificate `stem`, or with none."""
    context = ssl.create_default_context(cafile=ca or server.state / "ca.crt")
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    if stem:
        folder = folder or server.state
        context.load_cert_chain(folder / f"{stem}.crt", folder / f"{stem}.key")
    return context


def dial(server):
    sock = socket.create_connection(("127.0.0.1", server.port), TIMEOUT)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock


def connect(server, tls=None, alpn="http/1.1", name="127.0.0.1"):
    tls = tls or credentials(server)
    tls.set_alpn_protocols([alpn])
    return tls.wrap_socket(dial(server), server_hostname=name)


def head(path, method="GET", headers=None):
    fields = {"Host": "node", **(headers or {})}
    lines = [f"{method} {path} HTTP/1.1", *(f"{name}: {value}" for name, value in fields.items())]
    return "\r\n".join([*lines, "", ""]).encode()


def read_response(sock):
    """Reads not a byte past the answer."""
    response = http.client.HTTPResponse(sock)
    response.fp.close()
    response.fp = sock.makefile("rb", buffering=0)
    response.begin()
    response.body = response.read()
    return response


def read_to_end(sock):
    data = b""
    with suppress(ConnectionResetError):
        while piece := sock.recv(65536):
            data += piece
    return data


def ask(server, way, path, method="GET", headers=None, tls=None):
    """The status and body of one request. An accepted upgrade is 101 on every transport."""
    if way in ("h2", "tunnel"):
        with Http2(server, tls) as client:
            if way == "h2":
                return client.response(client.request(path, method, headers))
            stream = client.tunnel(path, headers)
            return (101, b"") if client.status(stream) == 200 else client.response(stream)
    with connect(server, tls) as sock:
        sock.sendall(head(path, method, UPGRADES.get(way, {}) | (headers or {})))
        response = read_response(sock)
        return response.status, response.body


class Http2:
    def __init__(self, server, tls=None):
        self.socket = connect(server, tls, "h2")
        config = h2.config.H2Configuration(validate_outbound_headers=False)
        self.h2 = h2.connection.H2Connection(config)
        # hpack's Huffman coder takes seconds for a long command.
        self.h2.encoder.encode = partial(self.h2.encoder.encode, huffman=False)
        self.h2.initiate_connection()
        self.h2.increment_flow_control_window(2**30)
        self.headers, self.bodies, self.resets = {}, defaultdict(bytearray), {}
        self.ended, self.stalled = set(), set()
        self.goaway = None

    def request(self, path, method="GET", headers=None, end=True):
        stream = self.h2.get_next_available_stream_id()
        fields = {":method": method, ":scheme": "https", ":authority": "node", ":path": path}
        self.h2.send_headers(stream, list((fields | (headers or {})).items()), end_stream=end)
        return stream

    def tunnel(self, path, headers=None):
        offer = {":protocol": "websocket", "sec-websocket-version": "13"}
        offer["sec-websocket-protocol"] = V5
        return self.request(path, "CONNECT", offer | (headers or {}), end=False)

    def send(self, stream, data):
        for start in range(0, len(data), 16384):
            self.until(lambda: self.h2.local_flow_control_window(stream) >= 16384)
            self.h2.send_data(stream, data[start : start + 16384])

    def status(self, stream):
        self.until(lambda: stream in self.headers)
        return int(self.headers[stream][b":status"])

    def response(self, stream):
        self.until(lambda: stream in self.ended)
        return self.status(stream), bytes(self.bodies[stream])

    def flush(self):
        self.socket.sendall(self.h2.data_to_send())

    def until(self, condition):
        while not condition():
            with suppress(ConnectionError, ssl.SSLEOFError):  # a GOAWAY may still be unread
                self.flush()
            data = self.socket.recv(65536)
            assert data, f"the connection ended: {self.goaway}"
            for event in self.h2.receive_data(data):
                self._handle(event)

    def _handle(self, event):
        match event:
            case h2.events.ResponseReceived():
                self.headers[event.stream_id] = dict(event.headers)
            case h2.events.DataReceived():
                self.bodies[event.stream_id] += event.data
                if event.stream_id not in self.stalled:
                    self.h2.acknowledge_received_data(len(event.data), event.stream_id)
            case h2.events.StreamEnded():
                self.ended.add(event.stream_id)
            case h2.events.StreamReset():
                self.resets[event.stream_id] = event.error_code
            case h2.events.ConnectionTerminated():
                self.goaway = event

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()


class Exec:
    """A command over a v5 WebSocket.

    It does its own I/O. The library's blocking client reads in a second thread, and a TLS socket
    is not safe for two threads.
    """

    def __init__(self, server, *argv, tls=None, **flags):
        url = f"wss://127.0.0.1:{server.port}{exec_path(*argv, **{'input': 1, **flags})}"
        self.websocket = ClientProtocol(parse_uri(url), subprotocols=[V5], max_size=None)
        self.socket = connect(server, tls)
        self.received = defaultdict(bytes)
        self.websocket.send_request(self.websocket.connect())
        while self.websocket.state is State.CONNECTING and not self.websocket.handshake_exc:
            self._receive()
        if self.websocket.handshake_exc:
            self.socket.close()
            raise self.websocket.handshake_exc

    @property
    def output(self):
        return self.received[1]

    def send(self, data, channel=0):
        self.websocket.send_binary(bytes([channel]) + data)
        self._flush()

    def resize(self, width, height):
        self.send(json.dumps({"Width": width, "Height": height}).encode(), 4)

    def expect(self, text):
        while text not in self.output:
            assert not self.received[3], self.received
            self._receive()

    def echoes(self, text):
        self.send(text)
        self.expect(text)

    def finish(self):
        """Send EOF, and return the Status."""
        if self.websocket.state is State.OPEN:
            self.send(b"\0", 255)
        return self.status()

    def status(self):
        while not self.received[3]:
            self._receive()
        self.close()
        return json.loads(self.received[3])

    def close(self):
        """Exchange close frames, unless the connection has broken."""
        with self.socket, suppress(OSError):
            if self.websocket.state is State.OPEN:
                self.websocket.send_close(1000)
            while not self.websocket.close_rcvd:
                self._receive()
            self._flush()

    def _flush(self):
        if data := b"".join(self.websocket.data_to_send()):
            self.socket.sendall(data)

    def _receive(self):
        self._flush()
        if not (data := self.socket.recv(65536)):
            raise ConnectionError(f"the connection ended after {dict(self.received)}")
        self.websocket.receive_data(data)
        for event in self.websocket.events_received():
            if getattr(event, "opcode", None) is Opcode.BINARY:
                assert event.fin
                self.received[event.data[0]] += event.data[1:]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
