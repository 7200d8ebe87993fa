"""One of the byte streams that a connection carries."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence

import trio

from streamsrv.common import limits
from streamsrv.common.tasks import Notifier
from .budget import Account, Budget
from .link import Buffer, Outbox

# Consumes as much of the pieces as it can without waiting, and returns the number of bytes
Shortcut = Callable[[Sequence[Buffer]], int]
_SMALL_FRAME = 1 * limits.KiB


class Carrier(ABC):
    """The part of `Connection` that its channels use. None of these methods waits."""

    outbox: Outbox
    account: Account  # it is charged for what has been received
    buffered: int

    def room(self, most: int) -> int:
        """How much data to read for the next frame. See `Outbox.room`."""
        return self.outbox.room(most)

    @abstractmethod
    def write_data(self, channel: "Channel", data: Buffer) -> None: ...

    @abstractmethod
    def write_eof(self, channel: "Channel") -> None: ...

    @abstractmethod
    def write_reset(self, channel: "Channel") -> None: ...


class Channel(trio.abc.HalfCloseableStream):
    """One stream of a connection: a SPDY stream, or a numbered WebSocket channel.

    The connection creates it and fills it; one task at a time may receive from it. Receiving yields
    what has arrived and then EOF, or `BrokenResourceError` if the connection ended without a normal
    close frame. A channel that nobody receives from blocks its whole connection once it is full, so
    call `discard_input` on one that is not wanted.

    EOF alone does not show that the data is whole. `received_fin` is set if the peer has ended this
    very stream. `was_cut` is set if the link was lost before its end, or if input was discarded.

    `on_reset` is called when the peer resets the stream.
    """

    def __init__(
        self, carrier: Carrier, number: int, headers: Mapping[str, str] | None = None
    ) -> None:
        self.number = number
        self.headers = headers or {}
        self.sent_eof = False
        self.received_eof = False
        self.received_fin = False
        self.eof_at = 0.0
        self.was_reset = False
        self.was_cut = False
        self.on_reset: Callable[[], None] | None = None
        self._carrier = carrier
        self._account = carrier.account
        self._inbox: bytes | bytearray = b""  # one read's data stays `bytes`, which saves a copy
        self._borrowed: list[Buffer] = []
        self._shortcut: Shortcut | None = None
        self._link_lost = False
        self._discarding = False
        self._arrived = Notifier()
        self._taken = Notifier()

    def write(self, data: Buffer) -> None:
        """Queue one frame without waiting. It is dropped if the channel has ended."""
        if not self.sent_eof:
            self._carrier.write_data(self, data)

    def write_eof(self) -> None:
        if not self.sent_eof:
            self.sent_eof = True
            self._carrier.write_eof(self)

    def reset(self) -> None:
        """End both directions at once."""
        self.discard_input()
        if not self.was_reset:
            self.was_reset = self.sent_eof = self.received_eof = True
            self._carrier.write_reset(self)

    def discard_input(self) -> None:
        """Drop what has arrived and all that arrives later. A waiting receiver gets EOF."""
        if self._inbox or self._borrowed or not self.received_eof:
            self.was_cut = True
        self._discarding = True
        self._borrowed.clear()
        self._take(len(self._inbox))
        self._arrived.notify()

    def charge_to(self, account: Account) -> None:
        """Charge unread input to `account`. The connection's own account ends when it closes."""
        self._account.add(-len(self._inbox))
        self._account = account
        account.add(len(self._inbox))

    def charge_connection_to(self, budget: Budget | None) -> None:
        """Put a connection that the server has made, and so has no budget yet, on `budget`."""
        self._carrier.account.move_to(budget)
        self._carrier.outbox.account.move_to(budget)

    def room(self, most: int) -> int:
        """How much to `write` next, so that little of it has to be queued."""
        return self._carrier.room(most)

    async def wait_for_room(self) -> None:
        """Wait while the link is full, with no task switch if it is not. Raises as a send does."""
        if self.sent_eof:
            raise self._ended()
        if self._carrier.outbox.is_full:
            await self._carrier.outbox.wait_for_room()

    async def send_frame(self, data: Buffer) -> int | None:
        """Like `send_all` for one frame, but with no task switch unless the link is full.

        After bulk data, it returns how much to read for the next frames. A caller that keeps to
        that holds next to nothing while its peer is stalled.
        """
        outbox = self._carrier.outbox
        if is_bulk := len(data) > _SMALL_FRAME:  # asking the link would slow every keystroke
            await self.wait_for_room()
        if self.sent_eof:
            raise self._ended()
        self._carrier.write_data(self, data)
        if outbox.size or outbox.broken:
            await outbox.drain()
        return self.room(2 * limits.FRAME) if is_bulk else None

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        await trio.lowlevel.checkpoint()
        view = memoryview(data)
        for start in range(0, len(view), limits.FRAME):
            await self.send_frame(view[start : start + limits.FRAME])

    async def wait_send_all_might_not_block(self) -> None:
        await self._carrier.outbox.drain()

    async def send_eof(self) -> None:
        self.write_eof()
        await trio.lowlevel.checkpoint()

    async def receive_some(self, max_bytes: int | None = None) -> bytes | bytearray:
        if not self._must_wait():
            await trio.lowlevel.checkpoint()
        while self._must_wait():
            await self._arrived.wait()
        if self._link_lost and not self._inbox:
            raise trio.BrokenResourceError("the connection is lost")
        return self._take(max_bytes or len(self._inbox))

    async def receive_remainder(self, shortcut: Shortcut | None) -> bytes | bytearray:
        """Like `receive_some`, but data that arrives meanwhile is offered to `shortcut` first.

        The connection's reader calls `shortcut` itself, so what that consumes costs no copy and no
        task switch. Only the rest is returned.
        """
        self._shortcut = shortcut
        try:
            return await self.receive_some()
        finally:
            self._shortcut = None

    async def aclose(self) -> None:
        self.discard_input()
        await self.send_eof()

    def _ended(self) -> Exception:
        error = trio.BrokenResourceError if self.was_reset else trio.ClosedResourceError
        return error("the channel has ended")

    def _must_wait(self) -> bool:
        return not (self._inbox or self.received_eof or self._discarding)

    def _take(self, size: int) -> bytes | bytearray:
        if size >= len(self._inbox):
            data, self._inbox = self._inbox, b""
        else:
            data = self._inbox[:size]
            del self._mutable_inbox()[:size]
        self._carrier.buffered -= len(data)
        self._account.add(-len(data))
        self._taken.notify()
        return data

    def _mutable_inbox(self) -> bytearray:
        if isinstance(self._inbox, bytes):
            self._inbox = bytearray(self._inbox)
        return self._inbox

    # Only the connection calls what follows

    @property
    def is_full(self) -> bool:
        """Whether the reader must wait. Over the connection's total, any data counts as full."""
        if not self._inbox:
            return False
        over_total = self._carrier.buffered > limits.CONNECTION_BUFFER
        return over_total or len(self._inbox) > self._account.read_size(limits.CHANNEL_BUFFER)

    async def wait_taken(self) -> None:
        await self._taken.wait()

    def deliver(self, data: Buffer) -> None:
        """Borrow `data`. Call `finish_delivery` before the next `await`, which may overwrite it."""
        if not (self._discarding or self.received_eof):
            self._borrowed.append(data)

    def finish_delivery(self) -> None:
        """Offer the borrowed pieces to the shortcut, and copy what it leaves into the inbox."""
        pieces, self._borrowed = self._borrowed, []
        taken = self._shortcut(pieces) if self._shortcut and pieces and not self._inbox else 0
        if not (size := sum(map(len, pieces)) - taken):  # the usual case in an upload
            return
        first = 0
        while taken >= len(pieces[first]):
            taken, first = taken - len(pieces[first]), first + 1
        rest = [memoryview(pieces[first])[taken:], *pieces[first + 1 :]]
        if self._inbox:
            for piece in rest:
                self._mutable_inbox().extend(piece)
        else:
            self._inbox = b"".join(rest)
        self._carrier.buffered += size
        self._account.add(size)
        self._arrived.notify()

    def deliver_fin(self) -> None:
        if not self.received_eof:
            self.received_fin = True
        self.deliver_eof()

    def deliver_eof(self, *, link_lost: bool = False) -> None:
        if not self.received_eof:
            self.received_eof, self._link_lost = True, link_lost
            self.was_cut |= link_lost
            self.eof_at = trio.current_time()
            self._arrived.notify()

    def deliver_reset(self) -> None:
        self.was_reset = self.sent_eof = True
        self.deliver_eof()
        if self.on_reset:
            self.on_reset()
