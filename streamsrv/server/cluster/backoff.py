"""Exponential backoff between retries of a failed call to the API server."""

import logging
import random

import trio

from streamsrv.common.pauses import Pauses

logger = logging.getLogger(__name__)

_RESET_AFTER = 120


class Backoff:
    """The delays of one retry loop, which owns it. `task` completes "cannot ..." in the log.

    The delay doubles up to `longest`, and returns to `first` after two minutes without a failure.
    Each is lengthened by a random fraction, up to `jitter`, so that nodes do not retry in step.
    """

    def __init__(
        self, task: str, first: float = 0.8, longest: float = 30, jitter: float = 1
    ) -> None:
        self._task = task
        self._pauses = Pauses(first, longest)
        self._jitter = jitter
        self._waited_until = -float("inf")

    async def wait(self, why: object) -> None:
        """Log the failure, and sleep until it is time to retry."""
        if trio.current_time() - self._waited_until > _RESET_AFTER:
            self._pauses.reset()
        pause = self._pauses.take() * random.uniform(1, 1 + self._jitter)
        logger.warning("cannot %s: %s; trying again in %.0f s", self._task, why, pause)
        await trio.sleep(pause)
        self._waited_until = trio.current_time()
