"""Running many checks concurrently."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import trio

from streamsrv.wire.remote.upgrade import Transport
from .attempt import BoundBody, CheckAttempt, Verdict, attempt
from .check import Body, Check, Subject

_MAX_ACTIVE = 6
_MAX_WAITING = 40  # checks that are mostly idle, and so put little load on the server


@dataclass(frozen=True)
class Finding:
    """How a check went on all its transports. `seconds` is the time of the slowest attempt."""

    check: Check[Any]
    attempts: Mapping[Transport, CheckAttempt]
    seconds: float

    @property
    def verdict(self) -> Verdict:
        verdicts = {each.verdict for each in self.attempts.values()}
        if "fail" in verdicts:
            return "fail"
        return "pass" if "pass" in verdicts else "skip"

    @property
    def detail(self) -> str:
        """Why the check failed or was skipped. For a pass, any transport that was skipped."""
        details = {each.detail for each in self.attempts.values()}
        if len(details) == 1:
            return details.pop()
        return "; ".join(
            f"over {over}: {a.detail}" for over, a in self.attempts.items() if a.detail
        )


OnFinding = Callable[[Finding], None]


async def run_checks(
    checks: Sequence[Check[Subject]],
    bind: Callable[[Body[Subject], Transport], BoundBody],
    timeout: float,
    on_finding: OnFinding,
) -> list[Finding]:
    """Return the findings in the order of `checks`, and pass each on as soon as it is ready.

    The time that a check spends queued for a slot does not count towards its timeout.
    """
    findings: dict[str, Finding] = {}
    active, waiting = trio.Semaphore(_MAX_ACTIVE), trio.Semaphore(_MAX_WAITING)
    exclusive = trio.Semaphore(1)

    async def run(check: Check[Subject]) -> None:
        attempts: dict[Transport, CheckAttempt] = {}
        durations = []
        slots = waiting if check.waits else active
        if check.exclusive:
            slots = exclusive

        async def run_over(transport: Transport) -> None:
            async with slots:
                began, allowed = trio.current_time(), timeout + check.waits
                attempts[transport] = await attempt(bind(check.body, transport), allowed)
                durations.append(trio.current_time() - began)

        async with trio.open_nursery() as nursery:
            for transport in check.over:
                nursery.start_soon(run_over, transport)
        findings[check.name] = Finding(check, {t: attempts[t] for t in check.over}, max(durations))
        on_finding(findings[check.name])

    async with trio.open_nursery() as nursery:
        # The longest waits begin first, as they set the length of the run.
        for check in sorted(checks, key=lambda check: 0 if check.exclusive else -check.waits):
            nursery.start_soon(run, check)
            await trio.lowlevel.checkpoint()  # lets the check queue for its slot before the next
    return [findings[check.name] for check in checks]
