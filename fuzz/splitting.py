"""The invariants of every decoder.

It raises nothing but `ProtocolError`, buffers a bounded number of bytes, and gives the same events
however its input is split.
"""

import random
import zlib
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any

from streamsrv.protocols.errors import ProtocolError

Decoded = tuple[list[Any], bool]  # the events, and whether the input was then rejected


def cut(data: bytes) -> list[bytes]:
    """Split `data` at random points, which are always the same for the same input."""
    chance = random.Random(zlib.crc32(data))
    points = sorted(chance.randint(0, len(data)) for _ in range(chance.randint(1, 12)))
    return [data[start:end] for start, end in pairwise([0, *points, len(data)])]


def held(decoder: object) -> int:
    """The number of bytes that `decoder` has buffered."""
    return sum(len(kept) for kept in vars(decoder).values() if isinstance(kept, bytes | bytearray))


def feed(decoder: Any, pieces: Iterable[bytes], bound: int) -> Decoded:
    events = []
    try:
        for piece in pieces:
            for event in decoder.receive(piece):
                events.append(event)
            assert held(decoder) <= bound, f"{held(decoder)} bytes are held"
    except ProtocolError:
        return events, True
    return events, False


def decode_both_ways(
    new_decoder: Callable[[], Any],
    data: bytes,
    bound: int,
    join: Callable[[list[Any]], list[Any]] = list,
) -> Decoded:
    """Decode whole and in pieces; `join` puts together events that may come in parts."""
    whole, whole_rejected = feed(new_decoder(), [data], bound)
    split, split_rejected = feed(new_decoder(), cut(data), bound)
    decoded = join(whole), whole_rejected
    assert decoded == (join(split), split_rejected), (whole, split)
    return decoded
