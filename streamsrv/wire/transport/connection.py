"""What SPDY and WebSocket connections share: the reader, back-pressure, pings and closing."""

import time
from abc import abstractmethod
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Literal, Self

import trio

from streamsrv.common import limits
from streamsrv.common.tasks import STREAM_GONE, background
from streamsrv.protocols.errors import ProtocolError
from .budget import MIN_READ, Account
from .channel import Carrier, Channel
from .link import Buffer, Link, Outbox
from .turns import Allowance, wait_for_turn

_DELIVERY_POLL_INTERVAL = 1
_BRIEF_POLL_INTERVAL = 0.005  # for a close that waits for delivery and nothing more
_STALL_PROBE_INTERVAL = 0.25
_BRIEF_CLOSE_TIMEOUT = 2
_KEYSTROKE_SIZE = 64  # a read of fewer bytes, framing included, is taken for typing
_ECHO_SPIN_TIME = 150e-6
# A peer that sends this much with no answer awaits none, so its data may be read in batches.
# That spares both ends a wake-up for each frame.
_ONE_WAY_SIZE = 8 * limits.MiB


class Connection(Carrier):
    """A link that carries several channels. Subclasses supply the framing: SPDY or WebSocket.

    Whoever enters `running()` owns the connection, which from then on owns `link`. Set the
    callbacks before that. Inside the block, any task may use the channels, and the owner calls
    `close()` last, to send a close frame (for SPDY, a GOAWAY). Leaving the block closes the link,
    whether or not `close()` was called.

    The two directions end independently, and neither goes back to an earlier state:

        Sending     On                               Becomes
        open        `close()`                        close sent (`_close_sent`)
        any         a failed write, or a dead peer   broken (`outbox.broken`)

        Receiving   On                               Becomes
        open        a `ProtocolError`                discarding (`violation`)
        open        the peer's close frame           done (`_close_received`, `_reader_done`)
        any         EOF, a reset, or a dead peer     done (`_reader_done`)

    Once sending is not open, new frames are dropped. Once receiving is not open, each channel
    yields what it holds, and then EOF if `closed_cleanly` or `BrokenResourceError` if not. While
    discarding, the link is still read, so that the peer gets our close frame and not a TCP reset.

    `ended` is set, and `on_end` is called once, as soon as sending is broken or receiving is not
    open: the peer is gone or unusable. Our own `close()` does not set it.

    While a full channel blocks the reader, `on_stall` is called four times a second with that
    channel and the seconds since anything was taken from it.

    What it buffers is charged to the link's budget, and its reader shares each turn of the event
    loop with the other connections: see `budget` and `turns`.
    """

    _largest_read = 1 * limits.MiB

    def __init__(self, link: Link, *, client: bool) -> None:
        self.client = client
        self.channels: dict[int, Channel] = {}
        self.outbox = Outbox(link, self._end)
        self.account = Account(link.budget)
        self.buffered = 0  # bytes that the channels have received and nobody has taken yet
        self.ended = trio.Event()
        self.violation: ProtocolError | None = None
        self.on_end: Callable[[], None] | None = None
        self.on_stall: Callable[[Channel, float], None] | None = None
        self._link = link
        self._work = Allowance()
        self._next_read = MIN_READ
        self._held = 0  # what the decoders hold, as last charged
        self._queued_replies = 0  # bytes that the peer's own frames have added to the outbox
        self._close_sent = False
        self._close_received: Literal["normal", "error"] | None = None
        self._reading = trio.CancelScope()
        self._reader_done = trio.Event()
        self._ping_rate = limits.Rate("pings")
        self._delivered_to: set[Channel] = set()  # the channels that got data in this read
        self._active_at = 0.0  # while closing: when data last arrived, or ours was in flight
        self._received_in_interval = False  # whether data came since `_keep_alive` last woke
        self._one_way = 0  # bytes read since the last write, or the last lull
        self._wrote = False  # whether we wrote since `_spin_until_echo` began

    @property
    def closed_cleanly(self) -> bool:
        """Whether the peer has sent a close frame that reports no error."""
        return self._close_received == "normal"

    @asynccontextmanager
    async def running(self, *, ping: bool = True) -> AsyncIterator[Self]:
        """Run the connection's tasks. `ping` turns on pings and the check for a dead peer."""
        with self.account:
            async with self._link, background() as nursery:
                nursery.start_soon(self.outbox.run)
                nursery.start_soon(self._read)
                if ping:
                    nursery.start_soon(self._keep_alive)
                yield self

    async def close(self, timeout: float = limits.CLOSE_TIMEOUT) -> None:
        """Send the close frame, then wait until the peer closes or is silent for `timeout`.

        If the socket were closed any earlier, a late ping from the peer would cause a TCP reset,
        which destroys the output that the peer has not read yet. So `timeout` does not start while
        our data is still in flight. That is polled, because the kernel has no event for "all was
        acknowledged". A peer that broke the protocol is waited for only briefly.
        """
        self._link.prepare_to_close()
        if not self._close_sent:
            self._send_close()
            self._close_sent = True
        self._active_at = trio.current_time()
        with trio.move_on_after(_BRIEF_CLOSE_TIMEOUT if self.violation else float("inf")):
            while not self._reader_done.is_set():
                if self.outbox.size or self._link.has_undelivered():
                    self._active_at = trio.current_time()
                    wait = min(timeout or _BRIEF_POLL_INTERVAL, _DELIVERY_POLL_INTERVAL)
                elif (wait := self._active_at + timeout - trio.current_time()) <= 0:
                    return
                with trio.move_on_after(wait):
                    await self._reader_done.wait()
        with trio.move_on_after(_BRIEF_CLOSE_TIMEOUT), suppress(*STREAM_GONE):
            await self.outbox.drain()

    @abstractmethod
    def _receive(self, data: Buffer) -> None:
        """Parse one read and act on its frames, as far as `_work` allows.

        `data` is empty when there is only earlier input to go on with. Raises `ProtocolError`.
        """

    @abstractmethod
    def _has_unparsed(self) -> bool:
        """Whether `_receive` stopped before the end of its input."""

    @abstractmethod
    def _decoders_hold(self) -> int:
        """The bytes of input that the decoders have kept."""

    @abstractmethod
    def _ping(self) -> None: ...

    @abstractmethod
    def _send_close(self) -> None:
        """Write the close frame, which reports `violation` if there is one."""

    def _write(self, head: bytes, body: Buffer = b"") -> None:
        if not self._close_sent:
            self.outbox.write(head, body)
            self._wrote, self._one_way = True, 0

    def _deliver(self, channel: Channel, data: Buffer) -> None:
        channel.deliver(data)
        self._delivered_to.add(channel)

    def _receive_close(self, *, normal: bool) -> None:
        self._close_received = "normal" if normal else "error"

    def _count_ping(self) -> None:
        """Only servers limit pings: a slow client may read a backlog of them in one burst."""
        if not self.client:
            self._ping_rate.count()

    def _end(self) -> None:
        if not self.ended.is_set():
            self.ended.set()
            if self.on_end:
                self.on_end()

    def _end_channels(self) -> None:
        for channel in self.channels.values():
            channel.deliver_eof(link_lost=not self.closed_cleanly)
        self._end()

    async def _read(self) -> None:
        """The task that reads the link, until the receiving direction is done."""
        self._link.read_size = self._read_size
        unparsed = False
        try:
            with self._reading, suppress(*STREAM_GONE):
                while not self._close_received:
                    if is_batch := self._one_way > _ONE_WAY_SIZE and not unparsed:
                        await self._link.wait_for_batch()
                    data = b"" if unparsed else await self._link.receive_view()
                    if not (data or unparsed):
                        break
                    self._received_in_interval = True
                    if self._close_sent:
                        self._active_at = trio.current_time()
                    size = len(data)
                    self._one_way = 0 if is_batch and size < MIN_READ else self._one_way + size
                    if is_keystroke := 0 < size < _KEYSTROKE_SIZE:
                        self._work.left, self._next_read = limits.LEAST_WORK, MIN_READ
                    else:
                        self._work.begin()
                    unparsed = not self.violation and self._process(data)
                    must_queue = self._work.left <= 0 if is_keystroke else self._work.end(size)
                    del data  # an idle connection holds no buffer
                    if is_keystroke and self._delivered_to and not self.client:
                        await self._spin_until_echo()
                    while self._delivered_to and not self._close_received:
                        channel = self._delivered_to.pop()
                        if channel.is_full:
                            await self._wait_for_room(channel)
                    if self.outbox.size and not self.client:
                        await self._wait_for_replies()
                    if (must_queue or unparsed) and not self._close_received:
                        await wait_for_turn()
        finally:
            self._link.read_size = None
            self._end_channels()
            self._reader_done.set()

    def _read_size(self) -> int:
        if self._next_read == MIN_READ:  # always allowed, and asking would slow every keystroke
            return MIN_READ
        return self.account.read_size(min(self._next_read, self._work.read_size()))

    def _process(self, data: Buffer) -> bool:
        """Hand frames to their channels, before the read buffer is reused. True if some are left.

        Reads start small and double while they are parsed whole, so that little is left to keep.
        """
        queued = self.outbox.size
        try:
            self._receive(data)
        except ProtocolError as error:
            self.violation = error.with_traceback(None)
        for channel in self._delivered_to:
            channel.finish_delivery()
        self._queued_replies = (self._queued_replies if queued else 0) + self.outbox.size - queued
        is_keystroke = len(data) < _KEYSTROKE_SIZE and self._delivered_to and self._work.left > 0
        if is_keystroke and not (self._held or self.violation):
            return False  # nothing is left over to account for
        if (held := self._decoders_hold()) != self._held:
            self.account.add(held - self._held)
            self._held = held
        if self.violation:
            self._end_channels()
        elif held and self._has_unparsed():
            self._next_read = max(self._next_read // 2, MIN_READ)
            return True
        elif len(data) >= self._next_read:
            self._next_read = min(self._next_read * 2, self._largest_read)
        return False

    async def _wait_for_replies(self) -> None:
        """Keep a client that does not read from making us queue replies without bound."""
        most = limits.SEND_BACKLOG
        if self.outbox.size > most or self._queued_replies > self.account.read_size(most):
            await self.outbox.drain()
            self._queued_replies = 0

    async def _spin_until_echo(self) -> None:
        """After a keystroke, keep the event loop from sleeping until its echo is written.

        This spins on purpose, and briefly: waking a core that has gone idle takes about as long as
        the echo itself.
        """
        self._wrote, until = False, time.monotonic() + _ECHO_SPIN_TIME
        while not self._wrote and time.monotonic() < until:
            await trio.lowlevel.cancel_shielded_checkpoint()  # other tasks keep running

    async def _wait_for_room(self, channel: Channel) -> None:
        """Read nothing while `channel` is full, which leaves back-pressure to TCP.

        Room is an event, but a disconnect is not: the peer's FIN waits behind the data that we are
        not reading. Only a write reveals it, so a server pings on a timer. The same timer drives
        `on_stall`.
        """
        since = trio.current_time()
        while channel.is_full:
            with trio.move_on_after(_STALL_PROBE_INTERVAL) as waiting:
                await channel.wait_taken()
            if not waiting.cancelled_caught:
                since = trio.current_time()
                continue
            if not self.client and not self.outbox.size:
                self._ping()
            if self.on_stall:
                self.on_stall(channel, trio.current_time() - since)

    async def _keep_alive(self) -> None:
        """Ping on an interval, and give up on a peer whose host has stopped answering.

        A client does not ping while it is still receiving. The server may have sent everything and
        closed its socket, and a ping would then cause a TCP reset that destroys the unread output.
        """
        while not self.outbox.broken:
            await trio.sleep(limits.PING_INTERVAL)
            still_receiving = self.client and (self.buffered or self._received_in_interval)
            self._received_in_interval = False
            if self._link.is_dead():
                self.outbox.abandon()
                self._reading.cancel()
            elif not (self.outbox.size or still_receiving):
                self._ping()
