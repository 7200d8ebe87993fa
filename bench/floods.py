"""Generators of frames and of TLS handshakes, which cost a server work and carry next to no data.

Each kind of frame is a function that connects, and returns the socket and an endless series of
batches to send on it. A batch is a list of frames.
"""

import itertools
import select
import ssl
import struct
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial

import hpack
from hyperframe import frame as http2

from streamsrv.protocols import spdy, websocket
from streamsrv.protocols.remotecommand import Stream
from .client import check
from .load import WOULD_BLOCK, reset_on_close

HANDSHAKES_AT_ONCE = 200
_BATCH = 2000  # frames
_SINK = ("sh", "-c", "cat > /dev/null; true")  # the kubelet disconnects if stdout is closed
_SPDY_STDIN = 3  # the second stream that the client opens
_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + http2.SettingsFrame().serialize()
_codec = websocket.Codec(client=True)


def _repeat(frames):
    return itertools.repeat(frames * (_BATCH // len(frames)))


def _websocket(frames, target, tty=False, first=b""):
    session = replace(target, transport="websocket").exec(*_SINK, tty=tty)
    session.sock.sendall(first)
    return session.sock, _repeat(frames)


def _message(stream, data=b""):
    return _codec.message(bytes([stream]), data)


def _spdy(frames, target):
    return target.exec(*_SINK).sock, _repeat(frames)


def _spdy_headers(target):
    session = target.exec(*_SINK)
    # They continue the connection's zlib stream. A block that refers only to itself and to copies
    # of itself can be repeated, and every block soon is one.
    headers = [session.encoder.encode(spdy.Headers(_SPDY_STDIN, {"a": "b"})) for _ in range(_BATCH)]
    return session.sock, itertools.chain([headers], _repeat(headers[-1:]))


def _anonymous(*protocols):
    """The TLS context of a client that has no credentials."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(protocols)
    return context


def _connect_http2(target):
    sock = replace(target, tls=_anonymous("h2")).connect()
    check(sock.selected_alpn_protocol(), "h2")
    sock.sendall(_HTTP2_PREFACE)
    return sock


def _http2(frames, target):
    return _connect_http2(target), _repeat([frame.serialize() for frame in frames])


def _http2_repeated_header(target):
    """Requests of about 130 bytes, each of which expands to 360 KB of headers."""
    encoder, header = hpack.Encoder(), ("x-filler", "x" * 3000)
    head = [(":method", "GET"), (":scheme", "https"), (":authority", "node"), (":path", "/healthz")]
    first, later = (encoder.encode(head + [header] * 120, huffman=False) for _ in range(2))

    def request(stream_id):
        block = first if stream_id == 1 else later
        return http2.HeadersFrame(stream_id, block, flags=["END_HEADERS", "END_STREAM"]).serialize()

    batches = ([request(n) for n in range(at, at + 50, 2)] for at in itertools.count(1, 50))
    return _connect_http2(target), batches


_SIZES = [b'{"Width":80,"Height":24}', b'{"Width":81,"Height":25}']
_SPDY_SETTINGS = spdy.encode_control(4, struct.pack("!III", 1, 7, 65536))  # SPDY/3 section 2.6.4
_SPDY_WINDOW_UPDATE = spdy.encode_control(9, struct.pack("!II", _SPDY_STDIN, 1))  # section 2.6.8
# RFC 6455 section 5.2, with a masking key of zero: a binary message's start, and a continuation.
_FIRST_FRAGMENT, _EMPTY_FRAGMENT = b"\x02\x81" + bytes(5), b"\x00\x80" + bytes(4)
_UNANSWERED = [
    http2.WindowUpdateFrame(0, 1),
    http2.PriorityFrame(1),
    http2.ExtensionFrame(0xF0, 0),
]

_KINDS = {
    "WebSocket pongs": partial(_websocket, [_codec.control(websocket.Pong())]),
    "WebSocket empty messages": partial(
        _websocket, [_codec.message(b"", b""), _message(Stream.STDIN)]
    ),
    "WebSocket one-byte messages": partial(_websocket, [_message(Stream.STDIN, b"x")]),
    "WebSocket empty fragments": partial(_websocket, [_EMPTY_FRAGMENT], first=_FIRST_FRAGMENT),
    "WebSocket resizes": partial(
        _websocket, [_message(Stream.RESIZE, size) for size in _SIZES], tty=True
    ),
    "SPDY empty data": partial(_spdy, [spdy.encode_data(_SPDY_STDIN, b"")]),
    "SPDY SETTINGS and WINDOW_UPDATE": partial(_spdy, [_SPDY_SETTINGS, _SPDY_WINDOW_UPDATE]),
    "SPDY HEADERS": _spdy_headers,
    "HTTP/2 WINDOW_UPDATE, PRIORITY and unknown": partial(_http2, _UNANSWERED),
    "HTTP/2 PING and SETTINGS": partial(_http2, [http2.PingFrame(), http2.SettingsFrame()]),
    "HTTP/2 repeated header": _http2_repeated_header,
}


def _flood(kind, target, tally):
    """Send frames as fast as the server takes them, and connect again whenever it disconnects."""
    while True:
        sock, batches = kind(target)
        tally.connections += 1
        tally.started = True
        with reset_on_close(sock), suppress(OSError, EOFError):
            sock.setblocking(False)
            for batch in batches:
                _send(sock, b"".join(batch))
                tally.done += len(batch)


def _send(sock, data):
    """Send it all, and discard any answers: a server may stop reading while they are unread."""
    while data:
        readable, writable, _ = select.select([sock], [sock], [])
        with suppress(*WOULD_BLOCK):
            if readable and not sock.recv(64 * 1024):
                raise EOFError
        with suppress(*WOULD_BLOCK):
            if writable:
                data = data[sock.send(data) :]


def _abandoned_handshakes(target, tally):
    """Replay one ClientHello, and leave at the answer. The server does nearly all of the work."""
    outgoing = ssl.MemoryBIO()
    with suppress(ssl.SSLWantReadError):
        _anonymous().wrap_bio(ssl.MemoryBIO(), outgoing).do_handshake()
    hello = outgoing.read()

    def begin(sock):
        sock.sendall(hello)
        return sock

    def finish(sock):
        return sock.recv(1) == b"\x16"  # a handshake record, and not an alert

    _in_waves(target, tally, begin, finish)


def _complete_handshakes(target, tally):
    context = _anonymous()

    def begin(sock):
        sock.setblocking(False)
        sock = context.wrap_socket(sock, do_handshake_on_connect=False)
        with suppress(ssl.SSLWantReadError):
            sock.do_handshake()
        return sock

    def finish(sock):
        sock.do_handshake(block=True)
        return True

    _in_waves(target, tally, begin, finish)


def _in_waves(target, tally, begin, finish):
    """Begin many handshakes, then finish them. `done` counts those that the server answered.

    A wave connects ahead of its turn. So the server has accepted all of it by then, and its
    ClientHellos arrive together instead of at the pace of the accept loop.
    """

    def connect():
        tally.connections += HANDSHAKES_AT_ONCE
        return [reset_on_close(target.dial()) for _ in range(HANDSHAKES_AT_ONCE)]

    waiting = connect()
    tally.started = True
    while True:
        with ExitStack() as stack:
            wave = []
            for sock in waiting:
                with suppress(OSError):  # a server may shed connections
                    wave.append(stack.enter_context(begin(stack.enter_context(sock))))
            waiting = connect()
            for sock in wave:
                with suppress(OSError):
                    tally.done += finish(sock)


FRAMES = {name: partial(_flood, kind) for name, kind in _KINDS.items()}
HANDSHAKES = {"Complete": _complete_handshakes, "Abandoned": _abandoned_handshakes}
