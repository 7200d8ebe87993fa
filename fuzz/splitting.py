"""What every decoder owes us: no error but `ProtocolError`, a bound, and no care for splits."""

import random
import zlib
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any

from streamsrv.protocols.errors import ProtocolError

Outcome = tuple[list[Any], bool]  # the events, and whether the input was then rejected


def cut(data: bytes) -> list[bytes]:
    """Pieces of `data`, the same for the same input."""
    chance = random.Random(zlib.crc32(data))
    points = sorted(chance.randint(0, len(data)) for _ in range(chance.randint(1, 12)))
    return [data[start:end] for start, end in pairwise([0, *points, len(data)])]


def held(decoder: object) -> int:
    return sum(len(kept) for kept in vars(decoder).values() if isinstance(kept, bytes | bytearray))


def feed(decoder: Any, pieces: Iterable[bytes], bound: int) -> Outcome:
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
) -> Outcome:
    """Decode whole and in pieces; `join` puts together events that may come in parts."""
    whole, whole_rejected = feed(new_decoder(), [data], bound)
    split, split_rejected = feed(new_decoder(), cut(data), bound)
    outcome = join(whole), whole_rejected
    assert outcome == (join(split), split_rejected), (whole, split)
    return outcome
