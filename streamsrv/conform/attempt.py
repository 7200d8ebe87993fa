"""Running one check once, with a timeout."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import trio

from streamsrv.common.errors import StreamError
from streamsrv.protocols.errors import ProtocolError
from .assertions import Failure, Skip, show
from .trace import Trace

Verdict = Literal["pass", "fail", "skip"]
# A check's body, bound to what it tests. The nursery holds its connections and processes.
BoundBody = Callable[[trio.Nursery, Trace], Awaitable[None]]


@dataclass(frozen=True)
class CheckAttempt:
    """How a check went on one transport. Only a failure has the last four fields."""

    verdict: Verdict
    detail: str = ""
    expected: str = ""
    seen: str = ""
    hint: str = ""
    frames: Sequence[str] = ()


async def attempt(body: BoundBody, timeout: float) -> CheckAttempt:
    """Run `body`, then close every connection that it opened.

    Any exception becomes a failure of this check alone, so that one unexpected response from the
    peer cannot abort the whole run.
    """
    trace = Trace()
    error: BaseException | None = None
    try:
        async with trio.open_nursery() as nursery:
            with trio.move_on_after(timeout) as deadline:
                await body(nursery, trace)
            if deadline.cancelled_caught:
                error = Failure(trace.awaiting, f"{trace.so_far()} when {timeout:g} s had passed")
            nursery.cancel_scope.cancel()
    except* Exception as group:
        error = group
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
    if error is None:
        return CheckAttempt("pass")
    if isinstance(error, Skip):
        return CheckAttempt("skip", str(error))
    if not isinstance(error, Failure):
        has_message = isinstance(error, ProtocolError | StreamError)
        error = Failure(trace.awaiting, show(str(error) if has_message else error))
    detail = f"{error}; likely cause: {trace.hint}" if trace.hint else str(error)
    return CheckAttempt("fail", detail, error.expected, error.seen, trace.hint, trace.lines())
