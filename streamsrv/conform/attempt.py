"""Running one check over one transport, with a timeout."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import trio

from ..client.upgrade import Transport
from ..errors import StreamError
from ..protocols.errors import ProtocolError
from .assertions import Failure, Skip, show
from .check import Body
from .probe import Probe, Testbed
from .trace import Trace

Verdict = Literal["pass", "fail", "skip"]


@dataclass(frozen=True)
class CheckAttempt:
    """How a check went on one transport. Only a failure has the last three fields."""

    transport: Transport
    verdict: Verdict
    detail: str = ""
    expected: str = ""
    seen: str = ""
    frames: Sequence[str] = ()


async def attempt(testbed: Testbed, body: Body, over: Transport, timeout: float) -> CheckAttempt:
    """Run `body`, then close every connection that it opened.

    Any exception becomes a failure of this check alone, so that one unexpected response from the
    server cannot abort the whole run.
    """
    trace = Trace()
    error: BaseException | None = None
    try:
        async with trio.open_nursery() as nursery:
            with trio.move_on_after(timeout) as deadline:
                await body(Probe(testbed, over, nursery, trace))
            nursery.cancel_scope.cancel()
        if deadline.cancelled_caught:
            error = Failure(trace.awaiting, f"{trace.so_far()} when {timeout:g} s had passed")
    except* Exception as group:
        error = group
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
    if error is None:
        return CheckAttempt(over, "pass")
    if isinstance(error, Skip):
        return CheckAttempt(over, "skip", str(error))
    if not isinstance(error, Failure):
        has_message = isinstance(error, ProtocolError | StreamError)
        error = Failure(trace.awaiting, show(str(error) if has_message else error))
    return CheckAttempt(over, "fail", str(error), error.expected, error.seen, trace.lines())
