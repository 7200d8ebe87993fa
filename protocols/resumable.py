"""The frames that `streamsrv:run --resumable` carries in an exec's stdin and stdout.

Kubernetes' protocols end at each proxy: a ping tests one hop, and a proxy may end stdin or report
success when it has lost a peer. These frames pass from end to end, so only a frame ends the input
or gives the result, and anything else is a cut.

A frame is one byte for its kind, four for the length of its payload, and the payload. The kinds 0
to 2 carry the data of that stream. Kind 3 carries one of the messages below as JSON; a field that
the receiver does not know is ignored. The server's frames are preceded by `GREETING`.

All offsets count from the first byte of a stream. Each side keeps what it has sent until the other
confirms it, and sends no further than a window beyond that. So both can always read their link,
and silence means a cut and nothing else.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

import msgspec

from .errors import ProtocolError
from .remotecommand import MAX_RECONNECT, Stream, TerminalSize

GREETING = b"streamsrv:resumable 1\n"
OUTPUT_WINDOW = 8 * 1024 * 1024  # for each stream; the server names the input's in `Credit`
SILENT_BEATS = 4  # a side that hears nothing for this many heartbeats takes the link for cut

_HEAD = struct.Struct(">BI")
HEAD_SIZE = _HEAD.size
_MESSAGE = 3
_MAX_MESSAGE = 16 * 1024
_Offset = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
_Checksum = Annotated[int, msgspec.Meta(ge=0, lt=2**32)] | None


@dataclass(frozen=True, slots=True)
class Data:
    """A piece of a data frame."""

    stream: Stream
    data: memoryview


class Message(msgspec.Struct, frozen=True, tag=True):
    """The payload of a frame of kind 3. Its `type` is the name of its class."""


class Hello(Message, frozen=True):
    """The client's first frame. Nothing is started before it.

    `writer` is the same on each of one client's connections. With `resuming`, the client has seen
    the job run, so it must not be started. The client's input continues at the offset `stdin`,
    and `checksum` is that of the `Credit` which confirmed so much.
    """

    writer: Annotated[str, msgspec.Meta(min_length=1, max_length=64)]
    reconnect: Annotated[float, msgspec.Meta(gt=0, le=MAX_RECONNECT)]  # seconds, after a cut
    resuming: bool = False
    stdin: _Offset = 0
    stdout: _Offset = 0
    stderr: _Offset = 0
    size: TerminalSize | None = None
    checksum: _Checksum = None


class Ack(Message, frozen=True):
    """The client has passed this much output on. It is also the client's heartbeat."""

    stdout: _Offset
    stderr: _Offset


class EndOfInput(Message, frozen=True):
    """From the client, after its last byte of input. It is sent again on each connection."""


class Resize(Message, frozen=True):
    """From the client."""

    size: TerminalSize


class Signal(Message, frozen=True):
    """From the client."""

    number: Annotated[int, msgspec.Meta(ge=1, le=64)]


class Goodbye(Message, frozen=True):
    """The client will not return, so a temporary job can be hung up and removed."""


class Started(Message, frozen=True):
    """From the server: the job exists."""


class Credit(Message, frozen=True):
    """The job has this much input, and the client may send up to `limit`. Also a heartbeat."""

    taken: _Offset
    limit: _Offset
    checksum: _Checksum = None  # of a retry's input so far, while it is compared with the job's


class Gap(Message, frozen=True):
    """From the server: the next `size` bytes of a stream are no longer kept."""

    stream: Stream
    size: _Offset


class Result(Message, frozen=True):
    """From the server, after all output: the exit code, or else why there will never be one."""

    exit_code: int | None = None
    failure: str = ""
    notice: str = ""  # a line for the user


_decoder = msgspec.json.Decoder(
    Hello | Ack | EndOfInput | Resize | Signal | Goodbye | Started | Credit | Gap | Result
)


def heartbeat_interval(reconnect: float) -> float:
    """Short enough that most of `reconnect` is left once silence has been noticed."""
    return min(2, max(0.5, reconnect / 12))


def encode(message: Message) -> bytes:
    payload = msgspec.json.encode(message)
    return _HEAD.pack(_MESSAGE, len(payload)) + payload


def encode_data(stream: Stream, data: bytes | bytearray | memoryview) -> bytes:
    return _HEAD.pack(stream, len(data)) + data


class Decoder:
    """Parses one direction of one connection. It never buffers the payload of a data frame."""

    def __init__(self, *, from_server: bool) -> None:
        self.is_greeted = not from_server
        self._partial = b""  # the start of the greeting, of a head or of a message
        self._kind: int | None = None
        self._remaining = 0

    def receive(self, data: bytes | bytearray) -> Iterator[Data | Message]:
        """Raises `ProtocolError`. The pieces refer to `data`."""
        rest = memoryview(data)
        while rest:
            if self._kind is not None and self._kind != _MESSAGE:
                piece, rest = rest[: self._remaining], rest[self._remaining :]
                stream = Stream(self._kind)
                self._remaining -= len(piece)
                self._kind = self._kind if self._remaining else None
                yield Data(stream, piece)
                continue
            size = self._remaining or (HEAD_SIZE if self.is_greeted else len(GREETING))
            missing = size - len(self._partial)
            self._partial, rest = self._partial + rest[:missing], rest[missing:]
            if len(self._partial) == size:
                whole, self._partial = self._partial, b""
                if message := self._parse(whole):
                    yield message

    def _parse(self, whole: bytes) -> Message | None:
        if not self.is_greeted:
            if whole != GREETING:
                raise ProtocolError("the output does not begin with streamsrv's greeting")
            self.is_greeted = True
        elif self._kind is None:
            self._kind, self._remaining = kind, length = _HEAD.unpack(whole)
            if kind > _MESSAGE or not length or (kind == _MESSAGE and length > _MAX_MESSAGE):
                raise ProtocolError(f"a resumable frame has the kind {kind} and {length} bytes")
        else:
            self._kind, self._remaining = None, 0
            try:
                message: Message = _decoder.decode(whole)
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                raise ProtocolError(f"a resumable frame cannot be read: {error}") from None
            size = message.size if isinstance(message, Hello | Resize) else None
            if size and not all(0 <= side <= 0xFFFF for side in size):
                raise ProtocolError("a terminal's size is out of range")
            return message
        return None
