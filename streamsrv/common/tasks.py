"""Small helpers on top of trio."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import trio

from .errors import StreamError

STREAM_GONE = (trio.BrokenResourceError, trio.ClosedResourceError)


@asynccontextmanager
async def background() -> AsyncIterator[trio.Nursery]:
    """A nursery whose tasks are cancelled when the block ends.

    A single error is raised as itself, not inside an `ExceptionGroup`.
    """
    try:
        async with trio.open_nursery() as nursery:
            yield nursery
            nursery.cancel_scope.cancel()
        return
    except BaseExceptionGroup as group:
        # A cancellation beside the error can be dropped: the next checkpoint raises it again.
        errors = [each for each in group.exceptions if not _is_cancellation(each)]
        if len(errors := errors or [*group.exceptions]) > 1:
            raise
        error = errors.pop()
    try:
        raise error  # outside the handler, or the group would replace the error's own context
    finally:
        del error  # this breaks the reference cycle of the exception and its traceback


def _is_cancellation(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return not error.split(trio.Cancelled)[1]
    return isinstance(error, trio.Cancelled)


@contextmanager
def first_error() -> Iterator[None]:
    """Raise one of a group of `StreamError`s. Often one cause fails several tasks at once."""
    try:
        yield
    except ExceptionGroup as group:
        if group.split((StreamError, OSError))[1]:
            raise
        error: Exception = group
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        raise error from None


class Notifier:
    """Wakes the tasks that are waiting now. Whoever owns the condition calls `notify`.

    Unlike `trio.Event` it keeps no state, so wait for it in a loop that checks the condition.
    """

    __slots__ = ("_lot",)

    def __init__(self) -> None:
        self._lot = trio.lowlevel.ParkingLot()

    def notify(self) -> None:
        if self._lot:
            self._lot.unpark_all()

    async def wait(self) -> None:
        await self._lot.park()
