"""Signals for a command that is not our child, where sending one takes a round trip."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager

import trio

from .tasks import Notifier, background

# Sends these signals in their order. It must limit its own time, and handle its own errors.
Deliver = Callable[[Sequence[int]], Awaitable[object]]


@asynccontextmanager
async def signalling(deliver: Deliver) -> AsyncIterator[Callable[[int], None]]:
    """Yield a `send_signal` that does not wait. The block ends only once all are delivered.

    So a command whose input was cut has its SIGKILL before its stdin closes. As in the kernel, a
    signal that is still pending is not queued a second time.
    """
    pending: list[int] = []
    added = Notifier()

    def send_signal(number: int) -> None:
        if number not in pending:
            pending.append(number)
            added.notify()

    async def flush() -> None:
        with trio.CancelScope(shield=True):
            while batch := pending.copy():
                pending.clear()
                await deliver(batch)

    async def keep_flushing() -> None:
        while True:
            await flush()
            await added.wait()

    try:
        async with background() as nursery:
            nursery.start_soon(keep_flushing)
            yield send_signal
    finally:
        await flush()
