"""The byte stream under a connection, and the queue through which everything is written."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import trio

from streamsrv.common import limits
from streamsrv.common.tasks import STREAM_GONE, Notifier
from .budget import MIN_READ, Account, Budget

Buffer = bytes | bytearray | memoryview
_CHUNK = 64 * limits.KiB  # queued frames are joined until they are this long
_FRAMING = 4 * limits.FRAME_HEAD  # what the frames around one read may add to it
_PROOF_OF_READING = 4 * limits.MiB  # more than sockets take for a peer that reads nothing


class Link(trio.abc.Stream):
    """A byte stream under a connection: a socket, or one HTTP/2 stream.

    It is a trio stream with a few more methods, which a socket can implement well. Their defaults
    suit any stream. One task may send while another receives; whoever holds the link closes it.
    """

    budget: Budget | None = None  # a worker sets it on the links that it accepts
    # If set, a socket asks this for the most that it may read, once there is something to read.
    read_size: Callable[[], int] | None = None

    def send_nowait(self, head: bytes, body: Buffer = b"") -> int:
        """Send as much of `head + body` as fits without waiting; return the number of bytes."""
        return 0

    def send_room(self, most: int) -> int:
        """An estimate of how many of `most` bytes the link would take now without waiting.

        A link that can return less also implements `wait_send_all_might_not_block`.
        """
        return most

    async def receive_view(self) -> Buffer:
        """Like `receive_some`, but the result is only valid until the next `await`."""
        return bytes(await self.receive_some())

    async def wait_for_batch(self) -> None:
        """Let bulk data gather for a moment, so that the next read gets much of it at once."""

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


@dataclass(slots=True)
class _Chunk:
    """Queued frames that are sent together. An empty chunk only waits until the link has room."""

    data: bytearray = field(default_factory=bytearray)
    done: trio.Event = field(default_factory=trio.Event)


class Outbox:
    """The queue of frames for one link. Writing never waits, so cancellation cannot split a frame.

    Its owner runs `run` in a task, and sends on the link in no other way. Any task may `write`;
    what the link does not take at once is queued, counted in `size` and charged to the link's
    budget. Writers of bulk data keep the queue bounded by calling `drain`, and keep it nearly empty
    by writing no more than `room`.

    After a failed send, `abandon` or the end of `run`, the outbox is `broken` for good: `on_broken`
    is called once, writes are dropped and `drain` raises `BrokenResourceError`.
    """

    def __init__(self, link: Link, on_broken: Callable[[], None] = lambda: None) -> None:
        self.size = 0
        self.broken = False
        self.account = Account(link.budget)
        self._link = link
        self._on_broken = on_broken
        self._backlog: deque[_Chunk] = deque()  # `run` is sending the first
        self._filled = Notifier()
        self._written = 0

    def room(self, most: int) -> int:
        """How much to read for the next frame, so that little of it is queued. Never 0."""
        if self._may_run_ahead():
            return self.account.read_size(most)
        taken = self.size + _FRAMING
        room = self._link.send_room(most + taken) - taken
        return self.account.read_size(room) if room > MIN_READ else min(most, MIN_READ)

    @property
    def is_full(self) -> bool:
        """Whether a writer of bulk data should call `wait_for_room`."""
        if self.size or self.broken:
            return True
        return not self._may_run_ahead() and self._link.send_room(MIN_READ) < MIN_READ

    def _may_run_ahead(self) -> bool:
        """Frames that are longer than the link's room cost less CPU, but have to be queued.

        They are for a peer that is known to read, while under a quarter of the budget is in use.
        """
        budget = self.account.budget
        return not budget or (self._written > _PROOF_OF_READING and budget.used < budget.limit // 4)

    def write(self, head: bytes, body: Buffer = b"") -> None:
        """Send or queue one frame. `body` is copied only if the link cannot take it all now."""
        if self.broken:
            return
        try:
            sent = 0 if self.size else self._link.send_nowait(head, body)
        except STREAM_GONE:
            self.abandon()
            return
        size = len(head) + len(body)
        self._written += size
        if unsent := size - sent:
            if len(self._backlog) < 2 or len(self._backlog[-1].data) >= _CHUNK:
                self._add_chunk()
            chunk = self._backlog[-1]
            chunk.data += head[sent:]
            chunk.data += memoryview(body)[max(0, sent - len(head)) :]
            self.size += unsent
            self.account.add(unsent)

    async def drain(self) -> None:
        """Wait until the link has taken all that was written so far."""
        if self.size:
            await self._backlog[-1].done.wait()
        else:
            await trio.lowlevel.checkpoint_if_cancelled()
        if self.broken:
            raise trio.BrokenResourceError("the connection is lost")

    async def wait_for_room(self) -> None:
        """Like `drain`, but if nothing is queued, wait until the link can take more."""
        if self.size or self.broken:
            await self.drain()
            return
        if not self._backlog:
            self._add_chunk()
        await self._backlog[-1].done.wait()

    def abandon(self) -> None:
        if not self.broken:
            self.broken, self.size = True, 0
            self.account.close()
            while self._backlog:
                self._backlog.pop().done.set()
            self._on_broken()

    async def run(self) -> None:
        try:
            while not self.broken:
                await (self._send(self._backlog[0]) if self._backlog else self._filled.wait())
        except STREAM_GONE:
            pass
        finally:
            self.abandon()

    def _add_chunk(self) -> None:
        self._backlog.append(_Chunk())
        self._filled.notify()

    async def _send(self, chunk: _Chunk) -> None:
        if chunk.data:
            await self._link.send_all(chunk.data)
        else:
            await self._link.wait_send_all_might_not_block()
        if not self.broken:
            self._backlog.popleft()
            self.size -= len(chunk.data)
            self.account.add(-len(chunk.data))
            chunk.done.set()
