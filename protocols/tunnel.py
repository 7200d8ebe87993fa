"""The frames that `streamsrv:connect` and `streamsrv:listen` carry on an exec's stdin and stdout.

A tunnel carries many flows: TCP connections, or the datagrams of one local UDP socket. A frame is a
kind (1 byte), a flow's number (4), a length (4) and that much payload. Numbers are big-endian.

| Kind   | Says                                                                                    |
|--------|-----------------------------------------------------------------------------------------|
| READY  | The server's first frame. In place of a flow's number it has its listening port   |
| OPEN   | A new flow: from the client with `connect`, from the server with `listen`               |
| CREDIT | The peer may send this much more (4 bytes). The first one accepts a flow                |
| DATA   | Bytes, or one datagram. It takes its length and `OVERHEAD` of the credit                |
| END    | No more data in this direction                                                          |
| RESET  | The flow has failed, and why. Frames for a flow that is gone are ignored                |
"""

import struct
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from .errors import ProtocolError

MAX_PAYLOAD = 64 * 1024
OVERHEAD = 64  # so that a window also bounds how many frames are held
_HEAD = struct.Struct("!BII")


class Kind(IntEnum):
    """What a frame says."""

    READY = 1
    OPEN = 2
    CREDIT = 3
    DATA = 4
    END = 5
    RESET = 6


class Frame(NamedTuple):
    """One frame of a tunnel."""

    kind: Kind
    flow: int
    payload: bytes = b""

    def encode(self) -> bytes:
        return _HEAD.pack(self.kind, self.flow, len(self.payload)) + self.payload


class Decoder:
    """Parses one direction of a tunnel."""

    def __init__(self) -> None:
        self._unparsed = bytearray()

    def receive(self, data: bytes | bytearray | memoryview) -> Iterator[Frame]:
        """Raises `ProtocolError`."""
        unparsed = self._unparsed
        unparsed += data
        while len(unparsed) >= _HEAD.size:
            kind, flow, length = _HEAD.unpack_from(unparsed)
            is_sized = length == 4 if kind == Kind.CREDIT else length <= MAX_PAYLOAD
            if not (Kind.READY <= kind <= Kind.RESET and is_sized):
                raise ProtocolError("this is not a tunnel's frame; use streamsrv port-forward")
            if len(unparsed) < (end := _HEAD.size + length):
                return
            frame = Frame(Kind(kind), flow, bytes(unparsed[_HEAD.size : end]))
            del unparsed[:end]
            yield frame
