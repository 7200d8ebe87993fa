"""The deadlines of idle connections, and how a drain brings them forward."""

import trio

from streamsrv.common import limits

DRAIN_IDLE_TIMEOUT = 2  # a client in mid-conversation sends its next request within this time


class Drain:
    """Tells connections that their server wants them to end. A `Doorway` owns it."""

    def __init__(self) -> None:
        self.started = False
        self._idle: set[trio.CancelScope] = set()

    def start(self) -> None:
        self.started = True
        for scope in self._idle:
            self._shorten(scope)

    def set_idle(self, scope: trio.CancelScope) -> None:
        """Give an idle connection its deadline. `set_busy` must follow, even at the end."""
        self._idle.add(scope)
        scope.relative_deadline = limits.KEEP_ALIVE_TIMEOUT
        if self.started:
            self._shorten(scope)

    def set_busy(self, scope: trio.CancelScope) -> None:
        self._idle.discard(scope)
        scope.relative_deadline = float("inf")

    def _shorten(self, scope: trio.CancelScope) -> None:
        scope.deadline = min(scope.deadline, trio.current_time() + DRAIN_IDLE_TIMEOUT)
