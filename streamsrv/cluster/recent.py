"""A cache that cannot grow past its size."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

import trio

SIZE = 4096

Value = TypeVar("Value")


class Recent(Generic[Value]):
    """Forgets a value when its time is up, and the least recently used one when full."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, tuple[Value, float]] = OrderedDict()

    def get(self, key: Hashable) -> Value | None:
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        value, expiry = self._entries[key]
        return value if trio.current_time() < expiry else None

    def put(self, key: Hashable, value: Value, seconds: float = float("inf")) -> None:
        self._entries[key] = value, trio.current_time() + seconds
        self._entries.move_to_end(key)
        if len(self._entries) > SIZE:
            self._entries.popitem(last=False)
