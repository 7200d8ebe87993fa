"""A bounded cache whose values expire."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

import trio

SIZE = 4096

Value = TypeVar("Value")


class LruCache(Generic[Value]):
    """Holds at most `SIZE` values, each until it expires or is the least recently used."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, tuple[Value, float]] = OrderedDict()

    def get(self, key: Hashable) -> Value | None:
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        value, expiry = self._entries[key]
        return value if trio.current_time() < expiry else None

    def put(self, key: Hashable, value: Value, seconds: float = float("inf")) -> None:
        entries, now = self._entries, trio.current_time()
        entries[key] = value, now + seconds
        entries.move_to_end(key)
        while len(entries) > SIZE or next(iter(entries.values()))[1] < now:
            entries.popitem(last=False)
