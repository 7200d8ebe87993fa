"""A lifetime, written as a table that maps each state to the events which lead out of it."""

from collections.abc import Mapping
from typing import Generic, TypeVar

from streamsrv.common.tasks import Notifier

S = TypeVar("S")
E = TypeVar("E")
Table = Mapping[S, Mapping[E, S]]


class StateMachine(Generic[S, E]):
    """One object's place in its table, starting from the first row.

    Only the object that owns the machine feeds it events. Any task may wait on it.
    """

    def __init__(self, table: Table[S, E]) -> None:
        self.state = next(iter(table))
        self._table = table
        self._changed = Notifier()

    def handle(self, event: E) -> S | None:
        """Return the state that `event` leads to, or None if it was ignored."""
        if state := self._table[self.state].get(event):
            self.state = state
            self._changed.notify()
        return state

    async def wait_until(self, state: S) -> None:
        while self.state != state:
            await self._changed.wait()

    async def wait_while(self, *states: S) -> None:
        while self.state in states:
            await self._changed.wait()
