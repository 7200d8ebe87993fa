"""Running one async test with each of the three clients."""

import asyncio
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager

import trio

import streamsrv
from .support import leaking_no_socket

FLAVOURS = ["trio", "aio", "sync"]


class AsAsync:
    """Gives the blocking client, and what it yields, the spelling of the other two."""

    def __init__(self, blocking):
        self._blocking = blocking

    def __getattr__(self, name):
        found = getattr(self._blocking, "close" if name == "aclose" else name)
        if not callable(found):
            return found and AsAsync(found)
        return lambda *args, **options: _as_async(found(*args, **options))

    def __aiter__(self):
        return _as_async(iter(self._blocking))


def _as_async(result):
    @asynccontextmanager
    async def block():
        with result as value:
            yield value if isinstance(value, int) else AsAsync(value)

    async def items():
        try:
            for item in result:
                yield item
        finally:
            getattr(result, "close", int)()

    async def value():
        return result

    if isinstance(result, AbstractContextManager):
        return block()
    return items() if isinstance(result, Iterator) else value()


@contextmanager
def leaving_nothing():
    before = set(threading.enumerate())
    with leaking_no_socket():
        yield
    assert set(threading.enumerate()) <= before


def drive(flavour, test, *args, **options):
    """Run `test(client)`."""
    if flavour == "trio":
        return trio.run(test, streamsrv.Client(*args, **options))
    client = getattr(streamsrv, flavour).Client(*args, **options)
    return asyncio.run(test(AsAsync(client) if flavour == "sync" else client))
