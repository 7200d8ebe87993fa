"""Running many checks at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import trio

from ..client.upgrade import Transport
from .attempt import Outcome, Verdict, attempt
from .check import Check
from .probe import Subject

_AT_ONCE = 6
_WAITING_AT_ONCE = 32


@dataclass(frozen=True)
class Result:
    check: Check
    verdicts: Sequence[Verdict]
    seconds: float

    @property
    def outcome(self) -> Outcome:
        outcomes = {verdict.outcome for verdict in self.verdicts}
        return "fail" if "fail" in outcomes else "pass" if "pass" in outcomes else "skip"

    @property
    def detail(self) -> str:
        """Why it failed or was skipped; with a pass, which transport was skipped."""
        details = {verdict.detail for verdict in self.verdicts}
        if len(details) == 1:
            return details.pop()
        return "; ".join(f"over {v.transport}: {v.detail}" for v in self.verdicts if v.detail)


async def run_checks(
    subject: Subject, checks: Sequence[Check], timeout: float, on_result: Callable[[Result], None]
) -> list[Result]:
    """Results come back in the order of `checks`. A deadline starts when its check does."""
    results: dict[str, Result] = {}
    busy, waiting = trio.Semaphore(_AT_ONCE), trio.Semaphore(_WAITING_AT_ONCE)
    console = trio.Semaphore(1)

    async def run(check: Check) -> None:
        verdicts: dict[Transport, Verdict] = {}
        durations = []

        async def run_over(transport: Transport) -> None:
            async with console if check.console else waiting if check.waits else busy:
                began, deadline = trio.current_time(), timeout + check.waits
                verdicts[transport] = await attempt(subject, check.body, transport, deadline)
                durations.append(trio.current_time() - began)

        async with trio.open_nursery() as nursery:
            for transport in check.over:
                nursery.start_soon(run_over, transport)
        results[check.name] = Result(check, [verdicts[t] for t in check.over], max(durations))
        on_result(results[check.name])

    async with trio.open_nursery() as nursery:
        for check in checks:
            nursery.start_soon(run, check)
            await trio.lowlevel.checkpoint()  # so that they queue in this order
    return [results[check.name] for check in checks]
