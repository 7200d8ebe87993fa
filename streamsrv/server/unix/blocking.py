"""Calls that a container can hold up, and that the event loop therefore must not make itself.

A process that has used up its CPU quota may be paused while it holds a lock in the kernel. Until it
runs again, reading some of its files in /proc blocks, and so may any fork on the machine.
"""

from collections.abc import Callable
from typing import TypeVar

import trio

from streamsrv.common.errors import Unavailable

T = TypeVar("T")


async def run_blocking(function: Callable[[], T], *, abandon_on_cancel: bool = False) -> T:
    """Call `function` in a thread, without queueing behind the calls of other containers.

    The caller must bound how many calls it makes at once for one container.
    """
    try:
        return await trio.to_thread.run_sync(
            function, abandon_on_cancel=abandon_on_cancel, limiter=trio.CapacityLimiter(1)
        )
    except RuntimeError as error:
        raise Unavailable("the server cannot start another thread") from error
