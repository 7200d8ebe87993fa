"""The byte stream under a connection, and the queue through which everything is written."""

from collections import deque
from collections.abc import Callable

import trio

from ..tasks import STREAM_GONE, Notifier

Buffer = bytes | bytearray | memoryview


class Link(trio.abc.Stream):
    """A trio stream, with what a socket can offer beyond that. The defaults suit any stream."""

    def send_nowait(self, head: bytes, body: Buffer = b"") -> int:
        """Send as much of the two as can go at once, and say how much that was."""
        return 0

    async def receive_view(self) -> Buffer:
        """Like `receive_some`, but the result is only valid until the next `await`."""
        return bytes(await self.receive_some())

    def has_undelivered(self) -> bool:
        """Whether some of what was sent has yet to reach the peer."""
        return False

    def is_dead(self) -> bool:
        """Whether the peer's host has stopped answering."""
        return False

    def prepare_to_close(self) -> None:
        """Take as much as possible from now on: the last words must not wait for the peer."""

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.checkpoint()


class Outbox:
    """Writing never waits, so no cancellation can leave half a frame on the wire.

    What the link does not take at once is sent by `run`. Writers of bulk data keep the
    backlog bounded by calling `drain`.
    """

    def __init__(self, link: Link, on_broken: Callable[[], None] = lambda: None) -> None:
        self.size = 0
        self.broken = False
        self._link = link
        self._on_broken = on_broken
        self._backlog: deque[bytes] = deque()
        self._sent = 0  # through the backlog, ever
        self._filled = Notifier()
        self._moved = Notifier()

    def write(self, head: bytes, body: Buffer = b"") -> None:
        """`body` is only borrowed, and is not copied unless the link pushes back."""
        if self.broken:
            return
        try:
            sent = 0 if self.size else self._link.send_nowait(head, body)
        except STREAM_GONE:
            return self.abandon()
        if sent < len(head) + len(body):
            rest = head[sent:] + memoryview(body)[max(0, sent - len(head)) :]
            self._backlog.append(rest)
            self.size += len(rest)
            self._filled.notify()

    async def drain(self) -> None:
        """Wait until the link has taken all that was written so far."""
        if not self.size:
            await trio.lowlevel.checkpoint_if_cancelled()
        target = self._sent + self.size
        while self._sent < target and not self.broken:
            await self._moved.wait()
        if self.broken:
            raise trio.BrokenResourceError("the connection is lost")

    def abandon(self) -> None:
        if not self.broken:
            self.broken, self.size = True, 0
            self._backlog.clear()
            self._moved.notify()
            self._on_broken()

    async def run(self) -> None:
        try:
            while not self.broken:
                await (self._send_next() if self._backlog else self._filled.wait())
        except STREAM_GONE:
            pass
        finally:
            self.abandon()

    async def _send_next(self) -> None:
        data = self._backlog.popleft()
        await self._link.send_all(data)
        if not self.broken:
            self.size -= len(data)
            self._sent += len(data)
            self._moved.notify()
