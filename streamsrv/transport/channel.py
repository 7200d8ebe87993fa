"""One of the byte streams that a connection carries."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import trio

from .. import limits
from ..tasks import Notifier
from .link import Buffer, Outbox

# Takes what it can of these pieces without waiting, and says how many bytes that was
Shortcut = Callable[[Sequence[Buffer]], int]


class Carrier(Protocol):
    """What a channel needs of its connection."""

    outbox: Outbox
    buffered: int

    def write_data(self, channel: "Channel", data: Buffer) -> None: ...
    def write_eof(self, channel: "Channel") -> None: ...
    def write_reset(self, channel: "Channel") -> None: ...


class Channel(trio.abc.HalfCloseableStream):
    """Receiving yields what arrived, then EOF; or `BrokenResourceError` if the link was cut."""

    def __init__(
        self, carrier: Carrier, number: int, headers: Mapping[str, str] | None = None
    ) -> None:
        self.number = number
        self.headers = headers or {}
        self.sent_eof = False
        self.received_eof = False
        self.was_reset = False
        self.on_reset: Callable[[], None] | None = None
        self._carrier = carrier
        self._inbox = bytearray()
        self._fresh: list[Buffer] = []
        self._shortcut: Shortcut | None = None
        self._cut = False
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
        self._discarding = True
        self._fresh.clear()
        self._take(len(self._inbox))
        self._arrived.notify()

    async def send_frame(self, data: Buffer) -> None:
        """`send_all` for one frame, with no task switch unless the link pushes back."""
        if self.sent_eof:
            error = trio.BrokenResourceError if self.was_reset else trio.ClosedResourceError
            raise error("the channel has ended")
        self._carrier.write_data(self, data)
        outbox = self._carrier.outbox
        if outbox.size or outbox.broken:
            await outbox.drain()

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

    async def receive_some(self, max_bytes: int | None = None) -> bytearray:
        if not self._idle():
            await trio.lowlevel.checkpoint()
        while self._idle():
            await self._arrived.wait()
        if self._cut and not self._inbox:
            raise trio.BrokenResourceError("the connection is lost")
        return self._take(max_bytes or len(self._inbox))

    async def receive_remainder(self, shortcut: Shortcut | None) -> bytearray:
        """Receive what `shortcut` leaves. What it takes costs no copy and no task switch."""
        self._shortcut = shortcut
        try:
            return await self.receive_some()
        finally:
            self._shortcut = None

    async def aclose(self) -> None:
        self.discard_input()
        await self.send_eof()

    def _idle(self) -> bool:
        return not (self._inbox or self.received_eof or self._discarding)

    def _take(self, size: int) -> bytearray:
        if size >= len(self._inbox):
            data, self._inbox = self._inbox, bytearray()
        else:
            data = self._inbox[:size]
            del self._inbox[:size]
        self._carrier.buffered -= len(data)
        self._taken.notify()
        return data

    # The connection's side

    @property
    def is_full(self) -> bool:
        crowded = self._carrier.buffered > limits.CONNECTION_BUFFER
        return len(self._inbox) > (0 if crowded else limits.CHANNEL_BUFFER)

    async def wait_taken(self) -> None:
        await self._taken.wait()

    def deliver(self, data: Buffer) -> None:
        """`data` is borrowed until `settle`, which must come before the next `await`."""
        if not (self._discarding or self.received_eof):
            self._fresh.append(data)

    def settle(self) -> None:
        pieces, self._fresh = self._fresh, []
        taken = self._shortcut(pieces) if self._shortcut and pieces and not self._inbox else 0
        if taken == sum(map(len, pieces)):  # as is usual in an upload, which is spared the loop
            return
        for piece in pieces:
            if taken < len(piece):
                self._inbox += memoryview(piece)[taken:]
                self._carrier.buffered += len(piece) - taken
                self._arrived.notify()
                taken = 0
            else:
                taken -= len(piece)

    def deliver_eof(self, *, cut: bool = False) -> None:
        if not self.received_eof:
            self.received_eof, self._cut = True, cut
            self._arrived.notify()

    def deliver_reset(self) -> None:
        self.was_reset = self.sent_eof = True
        self.deliver_eof()
        if self.on_reset:
            self.on_reset()
