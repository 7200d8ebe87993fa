"""What SPDY and WebSocket connections share: the reader, back-pressure, pings and the close."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Self

import trio

from .. import limits
from ..protocols.errors import ProtocolError
from ..tasks import STREAM_GONE, background
from .channel import Channel
from .link import Buffer, Link, Outbox

_PROBE_INTERVAL = 1
_BRIEF_CLOSE_TIMEOUT = 2
_KEYSTROKE = 64  # bytes, with the framing
_ECHO_TIME = 150e-6


class Connection(ABC):
    """Owns `link`, from the start of `running()`."""

    def __init__(self, link: Link, *, client: bool) -> None:
        self.client = client
        self.channels: dict[int, Channel] = {}
        self.outbox = Outbox(link, self._end)
        self.buffered = 0
        self.ended = trio.Event()  # the peer has left, or has broken the protocol
        self.closed_cleanly = False  # it said goodbye
        self.violation: ProtocolError | None = None
        self.on_end: Callable[[], None] | None = None
        # Told how long a full channel has been holding up the reader with nothing taken from it
        self.on_stall: Callable[[Channel, float], None] | None = None
        self._link = link
        self._pings = limits.Rate("pings")
        self._touched: set[Channel] = set()
        self._heard_at = 0.0
        self._heard_lately = False
        self._replied = False
        self._said_goodbye = False
        self._heard_goodbye = False
        self._reading = trio.CancelScope()
        self._reader_done = trio.Event()

    @asynccontextmanager
    async def running(self, *, ping: bool = True) -> AsyncIterator[Self]:
        async with self._link, background() as nursery:
            nursery.start_soon(self.outbox.run)
            nursery.start_soon(self._read)
            if ping:
                nursery.start_soon(self._keep_alive)
            yield self

    async def close(self, timeout: float = limits.CLOSE_TIMEOUT) -> None:
        """Say goodbye, and wait for the peer to leave or be silent for `timeout`.

        Closing a socket any earlier lets one late ping reset it, which wipes out what the
        peer has not read yet. The wait does not run out while data is still on its way.
        """
        self._link.prepare_to_close()
        if not self._said_goodbye:
            self._say_goodbye()
            self._said_goodbye = True
        self._heard_at = trio.current_time()
        with trio.move_on_after(_BRIEF_CLOSE_TIMEOUT if self.violation else float("inf")):
            while not self._reader_done.is_set():
                if self.outbox.size or self._link.has_undelivered():
                    self._heard_at = trio.current_time()
                elif trio.current_time() - self._heard_at > timeout:
                    return
                with trio.move_on_after(min(timeout, _PROBE_INTERVAL)):
                    await self._reader_done.wait()
        with trio.move_on_after(_BRIEF_CLOSE_TIMEOUT), suppress(*STREAM_GONE):
            await self.outbox.drain()

    @abstractmethod
    def write_data(self, channel: Channel, data: Buffer) -> None: ...

    @abstractmethod
    def write_eof(self, channel: Channel) -> None: ...

    @abstractmethod
    def write_reset(self, channel: Channel) -> None: ...

    @abstractmethod
    def _receive(self, data: Buffer) -> None: ...

    @abstractmethod
    def _ping(self) -> None: ...

    @abstractmethod
    def _say_goodbye(self) -> None: ...

    def _write(self, head: bytes, body: Buffer = b"") -> None:
        if not self._said_goodbye:
            self.outbox.write(head, body)
            self._replied = True

    def _deliver(self, channel: Channel, data: Buffer) -> None:
        channel.deliver(data)
        self._touched.add(channel)

    def _hear_goodbye(self, *, closed_cleanly: bool) -> None:
        self._heard_goodbye, self.closed_cleanly = True, closed_cleanly

    def _end(self) -> None:
        if not self.ended.is_set():
            self.ended.set()
            if self.on_end:
                self.on_end()

    def _end_channels(self) -> None:
        for channel in self.channels.values():
            channel.deliver_eof(cut=not self.closed_cleanly)
        self._end()

    async def _read(self) -> None:
        try:
            with self._reading, suppress(*STREAM_GONE):
                while not self._heard_goodbye and (data := await self._link.receive_view()):
                    self._heard_lately = True
                    if self._said_goodbye:
                        self._heard_at = trio.current_time()
                    if not self.violation:
                        self._receive_or_give_up(data)
                    if len(data) < _KEYSTROKE and self._touched and not self.client:
                        await self._stay_awake_for_echo()
                    del data  # an idle connection holds no buffer
                    while self._touched and not self._heard_goodbye:
                        if (channel := self._touched.pop()).is_full:
                            await self._wait_for_room(channel)
                    if self.outbox.size > limits.SEND_BACKLOG and not self.client:
                        await self.outbox.drain()
        finally:
            self._end_channels()
            self._reader_done.set()

    def _receive_or_give_up(self, data: Buffer) -> None:
        try:
            self._receive(data)
        except ProtocolError as error:
            self.violation = error.with_traceback(None)
        for channel in self._touched:
            channel.settle()
        if self.violation:
            self._end_channels()

    async def _stay_awake_for_echo(self) -> None:
        """Waking a core that has gone idle takes about as long as the echo itself."""
        self._replied, until = False, time.monotonic() + _ECHO_TIME
        while not self._replied and time.monotonic() < until:
            await trio.lowlevel.cancel_shielded_checkpoint()  # other sessions go on

    async def _wait_for_room(self, channel: Channel) -> None:
        """There is no flow control but TCP's: while a channel is full, nothing is read."""
        since = trio.current_time()
        while channel.is_full:
            with trio.move_on_after(_PROBE_INTERVAL / 4) as waiting:
                await channel.wait_taken()
            if not waiting.cancelled_caught:
                since = trio.current_time()
                continue
            # Only a write can reveal that the peer has gone while we are not reading.
            if not self.client and not self.outbox.size:
                self._ping()
            if self.on_stall:
                self.on_stall(channel, trio.current_time() - since)

    async def _keep_alive(self) -> None:
        while not self.outbox.broken:
            await trio.sleep(limits.PING_INTERVAL)
            # A ping that finds the server's socket closed resets it, and wipes what is unread.
            behind = self.client and (self.buffered or self._heard_lately)
            self._heard_lately = False
            if self._link.is_dead():
                self.outbox.abandon()
                self._reading.cancel()
            elif not (self.outbox.size or behind):
                self._ping()
