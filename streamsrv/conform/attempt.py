"""Running one check over one transport, within its deadline."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import trio

from ..client.upgrade import Transport
from ..errors import StreamError
from ..protocols.errors import ProtocolError
from .check import Body, Failure, Skip, show
from .probe import Probe, Subject
from .trace import Trace

Outcome = Literal["pass", "fail", "skip"]


@dataclass(frozen=True)
class Verdict:
    transport: Transport
    outcome: Outcome
    detail: str = ""
    expected: str = ""
    seen: str = ""
    frames: Sequence[str] = ()


async def attempt(subject: Subject, body: Body, transport: Transport, timeout: float) -> Verdict:
    trace = Trace()
    error: BaseException | None = None
    try:
        async with trio.open_nursery() as nursery:
            with trio.move_on_after(timeout) as deadline:
                await body(Probe(subject, transport, nursery, trace))
            nursery.cancel_scope.cancel()
        if deadline.cancelled_caught:
            error = Failure(trace.awaiting, f"{trace.so_far()} when {timeout:g} s had passed")
    except* Exception as group:  # no answer, however odd, may cost the other checks' results
        error = group
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
    if error is None:
        return Verdict(transport, "pass")
    if isinstance(error, Skip):
        return Verdict(transport, "skip", str(error))
    if not isinstance(error, Failure):
        is_explained = isinstance(error, ProtocolError | StreamError)
        error = Failure(trace.awaiting, show(str(error) if is_explained else error))
    return Verdict(transport, "fail", str(error), error.expected, error.seen, trace.lines())
