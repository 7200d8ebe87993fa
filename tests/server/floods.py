"""Input that is cheap to send and dear to handle, as raw bytes."""

import socket
import struct

import hpack
from hyperframe import frame as frames

from .wire import head

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frames.SettingsFrame().serialize()
CHUNKED = head("/healthz", headers={"Transfer-Encoding": "chunked"})
START = [(":method", "GET"), (":scheme", "https"), (":authority", "a")]


def reset(sock):
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    sock.close()


def block(path="/healthz", fields=()):
    return hpack.Encoder().encode([*START, (":path", path), *fields], huffman=False)


def request(stream, fields, end=True):
    pieces = [fields[start : start + 16384] for start in range(0, len(fields), 16384)]
    parts = [frames.HeadersFrame(stream, pieces[0], flags=["END_STREAM"] if end else [])]
    parts += [frames.ContinuationFrame(stream, piece) for piece in pieces[1:]]
    parts[-1].flags.add("END_HEADERS")
    return b"".join(part.serialize() for part in parts)


def huffman_block(size):
    """A request whose target is "/?" and `size` zeros. The code of a zero is five zero bits."""
    code = bytes([0b011000_11, 0b11111100]) + bytes(size // 8 * 5)
    length = hpack.hpack.encode_integer(len(code), 7)
    length[0] |= 0x80
    return hpack.Encoder().encode(START) + b"\x04" + length + code


def repeated_header():
    """7 KB that stand for 12 MB of headers."""
    encoder, fields = hpack.Encoder(), [*START, (":path", "/"), *[("a", "x" * 3900)] * 125]
    return b"".join(request(stream, encoder.encode(fields)) for stream in range(1, 50, 2))


def continued(stream):
    first = frames.HeadersFrame(stream, block(), flags=["END_STREAM"]).serialize()
    last = frames.ContinuationFrame(stream, flags=["END_HEADERS"]).serialize()
    return first + frames.ContinuationFrame(stream).serialize() * 60 + last


def http2(count):
    """Each flood by its name, with `count` frames or about as much work."""
    opened, streams = request(1, block(), end=False), range(1, count // 25, 2)
    return {
        "empty DATA": opened + frames.DataFrame(1).serialize() * count,
        "PRIORITY": frames.PriorityFrame(1).serialize() * count,
        "WINDOW_UPDATE": frames.WindowUpdateFrame(0, 1).serialize() * count,
        "unknown frames": b"\0\0\0\x77\0\0\0\0\0" * count,
        "PING answers": frames.PingFrame(flags=["ACK"]).serialize() * count,
        "RST_STREAM": opened + frames.RstStreamFrame(1).serialize() * count,
        "HEADERS": b"".join(request(stream, block()) for stream in streams),
        "CONTINUATION": b"".join(map(continued, streams)),
        "Huffman": b"".join(request(stream, huffman_block(2000)) for stream in streams),
    }


def http1(count):
    return {
        "pipelining": head("/healthz") * (count // 50),
        "tiny chunks": CHUNKED + b"1\r\nx\r\n" * min(count, 10_000) + b"0\r\n\r\n",
    }
