"""The byte stream under a connection, and the queue through which everything is written."""

from collections import deque
from collections.abc import Callable

import trio

from ..tasks import STREAM_GONE, Notifier
from .budget import Budget

Buffer = bytes | bytearray | memoryview


class Link(trio.abc.Stream):
    """A byte stream under a connection: a socket, or one HTTP/2 stream.

    It is a trio stream with a few more methods, which a socket can implement well. Their defaults
    suit any stream. One task may send while another receives; whoever holds the link closes it.
    """

    budget: Budget | None = None  # a worker sets it on the links that it accepts

    def send_nowait(self, head: bytes, body: Buffer = b"") -> int:
        """Send as much of `head + body` as fits without waiting; return the number of bytes."""
        return 0

    async def receive_view(self) -> Buffer:
        """Like `receive_some`, but the result is only valid until the next `await`."""
        return bytes(await self.receive_some())

    def has_undelivered(self) -> bool:
        """Whether some of what was sent has not been acknowledged by the peer's host yet."""
        return False

    def is_dead(self) -> bool:
        """Whether the peer's host has stopped answering."""
        return False

    def prepare_to_close(self) -> None:
        """Buffer as much as possible, so that the final frames need not wait for a slow peer."""

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.checkpoint()


class Outbox:
    """The queue of frames for one link. Writing never waits, so cancellation cannot split a frame.

    Its owner runs `run` in a task, and sends on the link in no other way. Any task may `write`;
    what the link does not take at once is queued, and counted in `size`. Writers of bulk data keep
    the queue bounded by calling `drain`.

    After a failed send, `abandon` or the end of `run`, the outbox is `broken` for good: `on_broken`
    is called once, writes are dropped and `drain` raises `BrokenResourceError`.
    """

    def __init__(self, link: Link, on_broken: Callable[[], None] = lambda: None) -> None:
        self.size = 0
        self.broken = False
        self._link = link
        self._on_broken = on_broken
        self._backlog: deque[bytes] = deque()
        self._total_sent = 0  # bytes sent from the backlog since the start
        self._filled = Notifier()
        self._progress = Notifier()

    def write(self, head: bytes, body: Buffer = b"") -> None:
        """Send or queue one frame. `body` is copied only if the link cannot take it all now."""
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
        target = self._total_sent + self.size
        while self._total_sent < target and not self.broken:
            await self._progress.wait()
        if self.broken:
            raise trio.BrokenResourceError("the connection is lost")

    def abandon(self) -> None:
        if not self.broken:
            self.broken, self.size = True, 0
            self._backlog.clear()
            self._progress.notify()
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
            self._total_sent += len(data)
            self._progress.notify()
