"""Sharing each turn of the event loop among the connections that have frames to parse.

In one turn, trio runs every task that is ready. A keystroke needs a few turns, so a turn has to be
short however many peers are flooding. All connections therefore draw on one allowance of work for
each turn. One that finds it spent may still do a little, which is enough for typing. If it has more
to do, it joins a queue, from which one connection goes on in each turn.
"""

import trio

from streamsrv.common import limits
from streamsrv.protocols.work import Work

_BYTES_PER_UNIT = 4 * limits.KiB  # reading, decrypting and passing these on is one unit of work


class _Turns:
    """What the connections of one event loop share."""

    def __init__(self) -> None:
        self.number = 0
        self.left: float = limits.TURN_WORK
        self.queue = trio.Lock()

    def begin_next(self) -> None:
        self.number += 1
        self.left = limits.TURN_WORK


_turns = trio.lowlevel.RunVar[_Turns]("turns")


def _current_turns() -> _Turns:
    try:
        return _turns.get()
    except LookupError:
        turns = _Turns()
        _turns.set(turns)
        return turns


async def wait_for_turn() -> None:
    """Queue behind the other busy tasks. The caller may then work for about a millisecond."""
    turns = _current_turns()
    async with turns.queue:  # a lock passes to one waiter in each turn, in order
        turns.begin_next()


class Allowance(Work):
    """One connection's share of the work. Its reader owns it.

    At most once in a turn, the reader calls `begin`, lets its decoders work, and calls `end`.
    """

    def __init__(self) -> None:
        super().__init__()
        self._turns = _current_turns()
        self._worked_in = -1
        self._allowed: float = 0

    def read_size(self) -> int:
        """The most that may be read now."""
        return int(self._available()) * _BYTES_PER_UNIT

    def begin(self) -> None:
        self.left = self._allowed = self._available()

    def end(self, bytes_read: int) -> bool:
        """Return whether the reader must call `wait_for_turn`, because others are busy too."""
        spent = self._allowed - self.left + bytes_read // _BYTES_PER_UNIT
        self._turns.left -= spent
        self._worked_in = self._turns.number
        has_spent_all = spent >= self._allowed
        others_have_worked = self._allowed < limits.TURN_WORK
        return has_spent_all and others_have_worked

    def _available(self) -> float:
        # trio does not number its turns, but a reader that comes back shows that one has passed.
        if self._worked_in == self._turns.number:
            self._turns.begin_next()
        return max(self._turns.left, limits.LEAST_WORK)
