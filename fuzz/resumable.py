"""The frames that a client sends to `streamsrv:run --resumable`."""

from streamsrv.protocols import resumable
from streamsrv.protocols.remotecommand import Stream, TerminalSize
from .splitting import decode_both_ways

SEEDS = [
    resumable.encode(resumable.Hello("writer", 60, size=TerminalSize(80, 24)))
    + resumable.encode_data(Stream.STDIN, b"input")
    + b"".join(map(resumable.encode, [resumable.Ack(1, 2), resumable.Signal(15)])),
    resumable.encode(resumable.EndOfInput()) + resumable.encode(resumable.Goodbye()),
]


def _bytewise(events: list[object]) -> list[object]:
    return [
        part
        for event in events
        for part in (
            [(event.stream, byte) for byte in event.data]
            if isinstance(event, resumable.Data)
            else [event]
        )
    ]


def check(data: bytes) -> None:
    decode_both_ways(lambda: resumable.Decoder(from_server=False), data, 16 * 1024, _bytewise)
