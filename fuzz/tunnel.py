"""A tunnel's frames, however they are split, and what a server's end makes of them."""

from contextlib import suppress

import trio

from streamsrv.common.errors import StreamError
from streamsrv.protocols.errors import ProtocolError
from streamsrv.protocols.tunnel import Decoder, Frame, Kind
from streamsrv.wire.tunnel import MAX_FLOWS, TunnelEnd

SEEDS = [
    b"".join(
        frame.encode()
        for frame in [
            Frame(Kind.OPEN, 1),
            Frame(Kind.CREDIT, 1, bytes([0, 0, 4, 0])),
            Frame(Kind.DATA, 1, b"hello"),
            Frame(Kind.END, 1),
            Frame(Kind.RESET, 1, b"why"),
            Frame(Kind.READY, 80),
        ]
    )
]


def decode(pieces: list[bytes]) -> tuple[list[Frame], bool]:
    decoder, frames = Decoder(), []
    try:
        for piece in pieces:
            for frame in decoder.receive(piece):
                frames.append(frame)
    except ProtocolError:
        return frames, True
    return frames, False


async def receive(data: bytes) -> None:
    tunnel = TunnelEnd(on_open=lambda flow: flow.accept())
    with suppress(StreamError):
        await tunnel.receive(data)
    assert len(tunnel.flows) <= MAX_FLOWS


def check(data: bytes) -> None:
    frames, _ = whole = decode([data])
    assert whole == decode([data[start : start + 7] for start in range(0, len(data), 7)])
    assert data.startswith(b"".join(frame.encode() for frame in frames))
    trio.run(receive, data)
