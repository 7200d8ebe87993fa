"""Calls that may wait on a disk, made off the event loop."""

from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

import trio

from streamsrv.common import limits

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class DiskThreads:
    """The threads for one use of the disk, so that a hung disk holds up no other use of threads.

    Keep computation out of them: a thread that holds the GIL delays the loop too.
    """

    def __init__(self, count: int, *, abandon_on_cancel: bool = False) -> None:
        self.count = count
        self._abandon_on_cancel = abandon_on_cancel
        self._limiter = trio.lowlevel.RunVar[trio.CapacityLimiter | None]("disk threads", None)

    async def __call__(self, function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """Without `abandon_on_cancel`, a cancellation waits for a call that has begun."""
        limiter = self._limiter.get()
        if limiter is None:
            limiter = trio.CapacityLimiter(self.count)
            self._limiter.set(limiter)
        return await trio.to_thread.run_sync(
            function, *arguments, abandon_on_cancel=self._abandon_on_cancel, limiter=limiter
        )


on_log_disk = DiskThreads(4)
on_job_disk = DiskThreads(8)
on_recording_disk = DiskThreads(limits.RECORDING_THREADS, abandon_on_cancel=True)
