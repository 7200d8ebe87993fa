"""How much a decoder may do in one call."""

import math


class Work:
    """An allowance that decoders spend. A unit is what the cheapest frame costs: about 4 µs.

    The caller sets `left` before each call. A decoder stops between two frames once nothing is
    left, and keeps a copy of the rest of its input in `unparsed`. Its next call goes on from there.
    """

    def __init__(self) -> None:
        self.left: float = math.inf
