"""The one bound on the memory that all of a server's sessions may hold in buffers.

Nothing ever waits for the budget, so sessions that have spent it cannot block the others. Instead,
reads get smaller as it fills, down to `MIN_READ`. A task that carries data does three things:

1. It reads at most `read_size(most)` bytes. It asks just before the read, and not before a wait.
2. It charges what it holds across a wait to an `Account`. An `Outbox` charges its own queue.
3. It reads no more until it has passed that on.

A buffer that can only grow, such as the output of `/run`, asks `fits` and fails if it does not.
"""

from typing import Self

from streamsrv.common import limits

MIN_READ = 8 * limits.KiB
_READS_IN_SPARE = 32  # one read may take this fraction of what is spare


class Budget:
    """The bytes that buffers hold now, and the most that they may hold. A worker owns it.

    The worker lowers `limit` by what other workers use, so it can change at any time. Only an
    `Account` changes `used`.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0

    def read_size(self, most: int) -> int:
        """How much to read now, of the `most` that the caller would like."""
        # The last quarter is left for reads of the smallest size, which are never refused.
        share = (self.limit * 3 // 4 - self.used) // _READS_IN_SPARE
        return most if most <= share else min(most, max(share, MIN_READ))

    def fits(self, size: int) -> bool:
        return self.used + size <= self.limit


class Account:
    """What one owner holds of a budget. With no budget, as in a client, it only counts.

    The owner calls `close`, or uses `with`. That gives back all that is still held, and later
    charges are not passed on, so no way of ending can leave anything charged.
    """

    __slots__ = ("_closed", "budget", "held")

    def __init__(self, budget: Budget | None, held: int = 0) -> None:
        self.budget = budget
        self.held = 0
        self._closed = False
        self.add(held)

    def add(self, size: int) -> None:
        """Charge `size` bytes, or give them back if it is negative."""
        self.held += size
        if self.budget:
            self.budget.used += size

    def set(self, size: int) -> None:
        """Charge or give back the difference between `size` and what is held."""
        self.add(size - self.held)

    def read_size(self, most: int) -> int:
        return self.budget.read_size(most) if self.budget else most

    def move_to(self, budget: Budget | None) -> None:
        if self.budget:
            self.budget.used -= self.held
        self.budget = None if self._closed else budget
        if self.budget:
            self.budget.used += self.held

    def close(self) -> None:
        self._closed = True
        self.move_to(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
