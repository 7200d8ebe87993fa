"""A blocking SPDY/3.1 client that shares only the zlib dictionary with the server."""

import struct
import zlib
from collections import defaultdict

from tests.support.tools import ROOT
from .wire import Upgrade

DICTIONARY = (ROOT / "protocols/spdy3-dictionary.bin").read_bytes()
VERSION = "X-Stream-Protocol-Version"
SYN_STREAM, SYN_REPLY, RST_STREAM, PING, GOAWAY = 1, 2, 3, 6, 7


def upgrade(target, path, *versions, method="POST", early=b""):
    headers = [(VERSION, version) for version in versions]
    return Upgrade(target, method, path, "SPDY/3.1", headers, early)


class Spdy:
    """A SPDY connection over an `Upgrade` or a `WebSocket`. It reads only while it waits."""

    def __init__(self, link):
        self.link = link
        self.data = defaultdict(bytearray)
        self.replied, self.finished, self.was_reset = set(), set(), set()
        self.pings = []
        self.gone_away = False
        self._last_id = -1
        self._buffer = b""
        self._deflate = zlib.compressobj(zdict=DICTIONARY)
        self._inflate = zlib.decompressobj(zdict=DICTIONARY)

    def control(self, kind, payload, then=b""):
        self.link.send(struct.pack("!HHI", 0x8003, kind, len(payload)) + payload + then)

    def open(self, streamtype, early=b"", **headers):
        """Like the Go client, wait for the answer. `early` is data to send in the same write."""
        self._last_id = stream = self._last_id + 2
        headers["streamtype"] = streamtype
        texts = [str(text).encode() for header in headers.items() for text in header]
        block = len(headers).to_bytes(4) + b"".join(len(t).to_bytes(4) + t for t in texts)
        block = self._deflate.compress(block) + self._deflate.flush(zlib.Z_SYNC_FLUSH)
        data = early and struct.pack("!II", stream, len(early)) + early
        self.control(SYN_STREAM, struct.pack("!IIH", stream, 0, 0) + block, data)
        self.wait(lambda: stream in self.replied or stream in self.was_reset)
        return stream

    def write(self, stream, data=b"", fin=False):
        self.link.send(struct.pack("!II", stream, fin << 24 | len(data)) + data)

    def reset(self, stream):
        self.control(RST_STREAM, struct.pack("!II", stream, 5))

    def wait(self, condition):
        while not condition():
            assert not self.gone_away, self.data
            self._receive_frame()

    def read_to_end(self, stream):
        self.wait(lambda: stream in self.finished)
        return bytes(self.data[stream])

    def wait_for_goaway(self):
        self.wait(lambda: self.gone_away)
        assert self.finished >= self.replied - self.was_reset

    def _take(self, size):
        while len(self._buffer) < size:
            data = self.link.receive()
            assert data, "the connection ended without GOAWAY"
            self._buffer += data
        data, self._buffer = self._buffer[:size], self._buffer[size:]
        return data

    def _receive_frame(self):
        first, second = struct.unpack("!II", self._take(8))
        payload = self._take(second & 0xFFFFFF)
        if first >> 16 != 0x8003:
            assert first in self.replied - self.finished
            self.data[first] += payload
            if second >> 24:
                self.finished.add(first)
            return
        kind, number = first & 0xFFFF, int.from_bytes(payload[:4])
        if kind == SYN_REPLY:
            assert self._inflate.decompress(payload[4:]) == bytes(4)
            self.replied.add(number)
        elif kind == RST_STREAM:
            self.was_reset.add(number)
        elif kind == PING:
            self.pings.append(number)
        else:
            assert kind == GOAWAY  # anything else would block or end a Go client
            self.gone_away = True
