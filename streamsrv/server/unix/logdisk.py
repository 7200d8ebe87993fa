"""Calls that may wait on the disk under containers' logs, made off the event loop."""

from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

import trio

THREADS = 4

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

# A limiter of their own, so that a hung disk holds up no other use of threads.
_limiter = trio.lowlevel.RunVar[trio.CapacityLimiter | None]("log threads", None)


async def on_log_disk(function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """Call `function` in a thread. Once it has begun, a cancellation waits for its result.

    Keep computation out of it: a thread that holds the GIL delays the loop too.
    """
    if not (limiter := _limiter.get()):
        _limiter.set(limiter := trio.CapacityLimiter(THREADS))
    return await trio.to_thread.run_sync(function, *arguments, limiter=limiter)
