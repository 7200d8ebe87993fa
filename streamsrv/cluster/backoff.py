"""Trying again after a failed call."""

import logging
import random

import trio

logger = logging.getLogger(__name__)

_START_OVER_AFTER = 120


class Backoff:
    """Waits that double, with a random part so that a cluster's nodes do not retry as one."""

    def __init__(
        self, task: str, first: float = 0.8, longest: float = 30, jitter: float = 1
    ) -> None:
        self._task = task
        self._first = self._delay = first
        self._longest = longest
        self._jitter = jitter
        self._waited_until = -float("inf")

    async def wait(self, why: object) -> None:
        if trio.current_time() - self._waited_until > _START_OVER_AFTER:
            self._delay = self._first
        pause = self._delay * random.uniform(1, 1 + self._jitter)
        self._delay = min(2 * self._delay, self._longest)
        logger.warning("cannot %s: %s; trying again in %.0f s", self._task, why, pause)
        await trio.sleep(pause)
        self._waited_until = trio.current_time()
