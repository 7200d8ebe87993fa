"""The channel protocols of exec and attach: their versions, streams and terminal sizes."""

import json
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from .channels import Framing
from .errors import LimitExceeded, ProtocolError

V1 = "channel.k8s.io"
V2 = "v2.channel.k8s.io"
V3 = "v3.channel.k8s.io"
V4 = "v4.channel.k8s.io"
V5 = "v5.channel.k8s.io"
V1_BASE64 = "base64.channel.k8s.io"
V4_BASE64 = "v4.base64.channel.k8s.io"

MAX_RESIZE_MESSAGE = 1024
MAX_RECONNECT = 7 * 24 * 3600  # seconds for which a resumable command waits for its client
_JSON = json.JSONDecoder()


class Stream(IntEnum):
    """A stream of an exec or attach.

    The value is its WebSocket channel. The name, in lower case, is its SPDY `streamtype` header.
    """

    STDIN = 0
    STDOUT = 1
    STDERR = 2
    ERROR = 3
    RESIZE = 4


class TerminalSize(NamedTuple):
    """A terminal's size in characters."""

    width: int
    height: int


@dataclass(frozen=True, slots=True)
class Stdio:
    """Which streams a client asked for. With `tty`, stderr is part of stdout."""

    stdin: bool = False
    stdout: bool = True
    stderr: bool = True
    tty: bool = False
    size: TerminalSize | None = None


@dataclass(frozen=True, slots=True)
class Version:
    """What one version of the protocol supports."""

    resize: bool = True
    status: bool = False  # the error stream carries a JSON Status, not plain text
    framing: Framing = Framing()  # noqa: RUF009

    def streams(self, stdio: Stdio) -> list[Stream]:
        """The streams of a session, in the order in which Go clients open them."""
        wanted = {
            Stream.ERROR: True,
            Stream.STDIN: stdio.stdin,
            Stream.STDOUT: stdio.stdout,
            Stream.STDERR: stdio.stderr and not stdio.tty,
            Stream.RESIZE: stdio.tty and self.resize,
        }
        return [stream for stream, is_wanted in wanted.items() if is_wanted]


SPDY_VERSIONS = {
    V5: Version(status=True),
    V4: Version(status=True),
    V3: Version(),
    V2: Version(resize=False),
    V1: Version(resize=False),
}
WEBSOCKET_VERSIONS = {
    V5: Version(status=True, framing=Framing(close_signal=True)),
    V4: Version(status=True),
    V4_BASE64: Version(status=True, framing=Framing(base64=True)),
    V1: Version(),
    V1_BASE64: Version(framing=Framing(base64=True)),
    "": Version(),
}


def negotiate(offered: Iterable[str], supported: Collection[str]) -> str | None:
    """The first protocol in the client's list that the server supports."""
    return next((name for name in offered if name in supported), None)


def encode_resize(size: TerminalSize) -> bytes:
    return b'{"Width":%d,"Height":%d}\n' % size


class ResizeDecoder:
    """Reads terminal sizes from a resize stream: JSON objects, split or joined anywhere."""

    def __init__(self) -> None:
        self._buffer = b""

    def receive(self, data: bytes) -> Iterator[TerminalSize]:
        self._buffer += data
        while buffer := self._buffer.lstrip():
            self._buffer = buffer
            if not buffer.startswith(b"{"):
                raise ProtocolError("a resize message must be a JSON object")
            try:
                # Latin-1 keeps offsets in bytes; the keys that matter are ASCII.
                text = buffer[:MAX_RESIZE_MESSAGE].decode("latin-1")
                message, end = _JSON.raw_decode(text)
            except (ValueError, RecursionError):
                if len(buffer) >= MAX_RESIZE_MESSAGE:
                    raise LimitExceeded(f"resize message over {MAX_RESIZE_MESSAGE} bytes") from None
                return
            self._buffer = buffer[end:]
            fields = {key.lower(): value for key, value in message.items()}
            size = TerminalSize(fields.get("width", 0), fields.get("height", 0))
            if not all(type(side) is int and 0 <= side <= 0xFFFF for side in size):
                raise ProtocolError("a terminal's width and height must be 0 to 65535")
            yield size
        self._buffer = b""
