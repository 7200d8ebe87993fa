"""Closing HTTP connections without losing a request or a response."""

from contextlib import suppress

import trio

from .. import limits
from ..tasks import STREAM_GONE
from ..transport.sockets import SocketLink

DRAIN_IDLE_TIMEOUT = 2  # a client in mid-conversation sends its next request within this time
LINGER_TIMEOUT = 2


class Drain:
    """Tells connections that their server wants them to end. An `HttpServer` owns it."""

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


async def linger(link: SocketLink) -> None:
    """Half-close, then discard input until the client closes too.

    Closing a socket with unread input sends a TCP reset, which may destroy the response before the
    client has read it. So a client that is still receiving gets more time.
    """
    link.stop_sending()
    with trio.move_on_after(limits.CLOSE_TIMEOUT), suppress(*STREAM_GONE):
        while True:
            with trio.move_on_after(LINGER_TIMEOUT):
                while await link.receive_some():
                    pass
                return
            if not link.has_undelivered():
                return
