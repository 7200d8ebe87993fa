"""A bounded share of each turn of the event loop, for work that peers can ask for in bulk."""

import heapq
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from itertools import count

import trio

from streamsrv.common.tasks import Notifier

PER_TURN = 1.0

Pace = Callable[[float], Awaitable[None]]  # `Share.take`, or a function that leads to one


class Share:
    """Admits about `PER_TURN` of work in each turn of the loop, from all its callers together.

    A cost is an estimate in milliseconds of CPU, made from counts and never from a clock. Work
    that costs more than a turn's worth is admitted whole, and then the share sits out as many
    turns. The loop does not sleep in those turns, so an idle server loses almost nothing.

    Cheap work overtakes costly work, but cannot starve it: this is self-clocked fair queueing.
    The share has no task. The caller that has waited longest counts the turns for all.
    """

    def __init__(self) -> None:
        self._credit = PER_TURN
        self._tickets = count()
        self._waiting: OrderedDict[int, Notifier] = OrderedDict()  # by ticket, oldest first
        self._queue: list[tuple[float, int, float]] = []  # a heap of (rank, ticket, cost)
        self._last_rank = 0.0

    async def take(self, cost: float) -> None:
        """Wait until there is room for work of this cost. If there is now, do not even yield."""
        if self._credit > 0 and not self._waiting:
            self._credit -= cost
            return
        ticket = next(self._tickets)
        called = self._waiting[ticket] = Notifier()
        heapq.heappush(self._queue, (self._last_rank + cost, ticket, cost))
        try:
            while ticket in self._waiting:
                if ticket == next(iter(self._waiting)):
                    await trio.lowlevel.checkpoint()
                    if ticket in self._waiting:
                        self._begin_turn()
                else:
                    await called.wait()
        finally:
            self._waiting.pop(ticket, None)
            if self._waiting:
                next(iter(self._waiting.values())).notify()
            else:
                self._queue.clear()  # only cancelled callers are left in it

    def _begin_turn(self) -> None:
        self._credit = min(self._credit + PER_TURN, PER_TURN)
        while self._credit > 0 and self._queue:
            self._last_rank, ticket, cost = heapq.heappop(self._queue)
            if called := self._waiting.pop(ticket, None):
                self._credit -= cost
                called.notify()
