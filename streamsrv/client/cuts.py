"""Telling a cut from an error that would only come again, and pacing the next attempt."""

import math
from collections.abc import Awaitable, Callable
from typing import TypeVar

import trio

from streamsrv.common.errors import ConfigError, NoExitCode, Refused, StreamError, Unavailable
from streamsrv.common.pauses import Pauses
from streamsrv.protocols.remotecommand import MAX_RECONNECT

T = TypeVar("T")
Notice = Callable[[str], None]

FIRST_PAUSE, LONGEST_PAUSE = 0.05, 1


def is_cut(error: StreamError) -> bool:
    if isinstance(error, Refused):
        return error.status >= 500 or error.status in (408, 429)
    return isinstance(error, NoExitCode | Unavailable)


class Retries:
    """The attempts that `cp --retries` has left. One copy owns it. A negative count is endless."""

    def __init__(self, count: int = 0, notice: Notice = lambda text: None) -> None:
        self.are_allowed = count != 0
        self._left = math.inf if count < 0 else count
        self._notice = notice
        self._while_down = Pauses(first=1, longest=10)

    async def run(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Await `attempt`, and again after each cut."""
        while True:
            try:
                return await attempt()
            except StreamError as error:
                if not (self._left and is_cut(error)):
                    raise
                self._left -= 1
                self._notice(f"cut off ({error}); trying again")
                # A server that is down for a moment must not use up the attempts at once.
                if isinstance(error, Unavailable | Refused):
                    pause = self._while_down.take()
                else:
                    pause = FIRST_PAUSE
                    self._while_down.reset()
            await trio.sleep(pause)


class Patience:
    """The time that `--reconnect` gives each cut. One reader owns it."""

    def __init__(self, seconds: float, notice: Notice) -> None:
        self._seconds = seconds
        self._notice = notice
        self._cut_at: float | None = None
        self._pauses = Pauses(FIRST_PAUSE, LONGEST_PAUSE)

    def reset(self) -> None:
        """Call it when the server has been reached again."""
        self._cut_at = None
        self._pauses.reset()

    async def pause_after(self, error: StreamError) -> None:
        """Wait before the next attempt, or raise if there is to be none."""
        if not (self._seconds and is_cut(error)):
            raise error
        if self._cut_at is None:
            self._cut_at = trio.current_time()
            self._notice(f"cut off ({error}); reconnecting for up to {self._seconds:g} s")
        elif trio.current_time() > self._cut_at + self._seconds:
            raise Unavailable(f"could not reconnect within {self._seconds:g} s ({error})")
        await trio.sleep(self._pauses.take())


async def despite_cuts(request: Callable[[], Awaitable[T]], seconds: float, notice: Notice) -> T:
    """Make a request that changes nothing, again and again while the server is out of reach."""
    patience = Patience(seconds, notice)
    while True:
        try:
            return await request()
        except StreamError as error:
            await patience.pause_after(error)


def check_reconnect(seconds: float) -> None:
    if not 0 < seconds <= MAX_RECONNECT:
        raise ConfigError("the time to reconnect must be more than 0, and at most 168h")
