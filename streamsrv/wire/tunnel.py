"""Either end of a tunnel, whose flows cannot stall each other. See `protocols/tunnel.py`."""

import itertools
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Self

import trio

from streamsrv.common.errors import StreamError, describe
from streamsrv.common.limits import KiB, MiB
from streamsrv.common.tasks import STREAM_GONE, Notifier
from streamsrv.protocols.errors import ProtocolError
from streamsrv.protocols.tunnel import MAX_PAYLOAD, OVERHEAD, Decoder, Frame, Kind
from .transport.budget import Account, Budget
from .transport.forwardedend import ForwardedEnd
from .transport.turns import wait_for_turn

MAX_FLOWS = 128
# A window doubles each time that a quarter of it has been passed on. A datagram must fit the rest.
_FIRST_WINDOW, _DATAGRAM_WINDOW, _LARGEST_WINDOW = 16 * KiB, 96 * KiB, 2 * MiB
_FULL = f"the tunnel has no room for another connection; it takes at most {MAX_FLOWS}"
_UNSENT = 256 * KiB
_FRAMES_PER_TURN = 64
_MAX_REASON = 500
_LAST_DATA_TIMEOUT = 2  # once one direction has failed, for what the other still holds


class FlowReset(StreamError):
    """One flow of a tunnel has failed. The others go on."""


class TunnelEnd:
    """The flows at one end of a tunnel.

    Its owner gives the peer's bytes to `receive`, sends those of `next_frames`, and calls `close`.
    With `on_open`, the peer opens the flows, and the callee owns each.
    """

    def __init__(
        self,
        budget: Budget | None = None,
        *,
        has_datagrams: bool = False,
        on_open: "Callable[[Flow], None] | None" = None,
    ) -> None:
        self.account = Account(budget)
        self.flows: dict[int, Flow] = {}
        self.changed = Notifier()  # for `ready_port`, the number of flows, and room to send
        self.ready_port: int | None = None
        self.first_window = _DATAGRAM_WINDOW if has_datagrams else _FIRST_WINDOW
        self._on_open = on_open
        self._decoder = Decoder()
        self._numbers = itertools.count(1)
        self._unsent = bytearray()
        self._filled = Notifier()

    @property
    def has_room(self) -> bool:
        """Whether there may be one more flow. A budget's last quarter is for other sessions."""
        budget = self.account.budget
        is_affordable = not budget or budget.used + self.first_window <= budget.limit * 3 // 4
        return len(self.flows) < MAX_FLOWS and is_affordable

    def open(self) -> "Flow":
        if not self.has_room:
            raise FlowReset(_FULL)
        number = next(self._numbers) % 2**32
        flow = self.flows[number] = Flow(self, number)
        self.send(Frame(Kind.OPEN, number))
        flow.accept()
        return flow

    def close(self) -> None:
        self.account.close()

    def send(self, frame: Frame) -> None:
        self._unsent += (data := frame.encode())
        self.account.add(len(data))
        self._filled.notify()

    async def wait_until_sent(self) -> None:
        while len(self._unsent) > self.account.read_size(_UNSENT):
            await self.changed.wait()

    async def flush(self) -> None:
        while self._unsent:
            await self.changed.wait()

    async def next_frames(self, most: int | None = None) -> bytearray:
        await trio.lowlevel.checkpoint()
        while not self._unsent:
            await self._filled.wait()
        data = self._unsent[: most or _UNSENT]
        del self._unsent[: len(data)]
        self.account.add(-len(data))
        self.changed.notify()
        return data

    async def receive(self, data: bytes | bytearray | memoryview) -> None:
        """Raises `StreamError` if the peer breaks the protocol."""
        try:
            for count, frame in enumerate(self._decoder.receive(data), 1):
                self._take(frame)
                if frame.kind is Kind.OPEN and self.account.budget:
                    await self.wait_until_sent()  # a client that reads nothing gets no more replies
                if count % _FRAMES_PER_TURN == 0 and self.account.budget:
                    await wait_for_turn()
        except ProtocolError as error:
            raise StreamError(str(error)) from None

    def _take(self, frame: Frame) -> None:
        if frame.kind is Kind.READY:
            self.ready_port = frame.flow
            self.changed.notify()
        elif frame.kind is not Kind.OPEN:
            if flow := self.flows.get(frame.flow):
                flow.take(frame)
        elif not self._on_open or frame.flow in self.flows:
            raise ProtocolError("a tunnel's flow was opened out of turn")
        elif not self.has_room:
            self.send(Frame(Kind.RESET, frame.flow, _FULL.encode()))
        else:
            flow = self.flows[frame.flow] = Flow(self, frame.flow)
            self._on_open(flow)


class Flow:
    """One TCP connection in a tunnel, or one socket's datagrams. Its owner uses it in `with`.

    Leaving that block resets it, unless both directions have ended. The whole of its window is
    charged to the budget, since the peer may fill that at any time.
    """

    def __init__(self, tunnel: TunnelEnd, number: int) -> None:
        self.on_reset: Callable[[], None] = lambda: None
        self._tunnel = tunnel
        self._number = number
        self._changed = Notifier()
        self._inbox: deque[bytes] = deque()
        self._credit: int | None = None  # what we may send; None until the peer has accepted
        self._window = 0
        self._peers_credit = 0
        self._passed_on = 0  # of the window, and not yet given back
        self._has_sent_end = self._has_received_end = False
        self._why_reset: str | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._why_reset is None and not (self._has_sent_end and self._has_received_end):
            why = describe(error) if isinstance(error, Exception) else "it was closed"
            self._send(Kind.RESET, why[:_MAX_REASON].encode(errors="replace"))
        self._tunnel.account.add(-self._window)
        del self._tunnel.flows[self._number]
        self._tunnel.changed.notify()

    def accept(self) -> None:
        self._grant(self._tunnel.first_window)

    async def wait_for_credit(self, least: int = 1) -> int:
        """How much may be sent now. Returning also shows that the peer has accepted the flow."""
        await self._tunnel.wait_until_sent()
        while self._why_reset is None and (self._credit or 0) < least + OVERHEAD:
            await self._changed.wait()
        self.raise_if_reset()
        return self._tunnel.account.read_size(min((self._credit or 0) - OVERHEAD, MAX_PAYLOAD))

    def send(self, data: bytes | bytearray) -> None:
        """Call it only after `wait_for_credit`."""
        self._credit = (self._credit or 0) - len(data) - OVERHEAD
        self._send(Kind.DATA, bytes(data))

    async def send_datagram(self, data: bytes) -> None:
        await self.wait_for_credit(len(data))
        self.send(data)

    def end(self) -> None:
        self._has_sent_end = True
        self._send(Kind.END)

    async def receive(self) -> bytes | None:
        """The next data, or None at its end. Calling it says that the last has been passed on."""
        if self._passed_on >= self._window // 4:
            budget = self._tunnel.account.budget
            has_spare = not budget or budget.used < budget.limit // 4
            self._grant(min(self._window, _LARGEST_WINDOW - self._window) if has_spare else 0)
        while not (self._inbox or self._has_received_end):
            self.raise_if_reset()
            await self._changed.wait()
        if not self._inbox:
            return None
        self._passed_on += len(data := self._inbox.popleft()) + OVERHEAD
        return data

    def take(self, frame: Frame) -> None:
        if frame.kind is Kind.CREDIT:
            self._credit = (self._credit or 0) + int.from_bytes(frame.payload)
        elif frame.kind is Kind.END:
            self._has_received_end = True
        elif frame.kind is Kind.RESET:
            if self._why_reset is None:
                self._why_reset = frame.payload[:_MAX_REASON].decode(errors="replace")
                self.on_reset()
        else:
            self._peers_credit -= len(frame.payload) + OVERHEAD
            if self._peers_credit < 0 or self._has_received_end:
                raise ProtocolError("a tunnel's flow has sent more than it was allowed to")
            self._inbox.append(frame.payload)
        self._changed.notify()

    def _grant(self, growth: int) -> None:
        credit, self._passed_on = self._passed_on + growth, 0
        self._window += growth
        self._peers_credit += credit
        self._tunnel.account.add(growth)
        self._send(Kind.CREDIT, credit.to_bytes(4))

    def _send(self, kind: Kind, payload: bytes = b"") -> None:
        self._tunnel.send(Frame(kind, self._number, payload))

    def raise_if_reset(self) -> None:
        if self._why_reset is not None:
            raise FlowReset(self._why_reset)


async def join(flow: Flow, end: ForwardedEnd) -> None:
    """Copy both ways between an accepted flow and a TCP connection. Raises `FlowReset` at a cut.

    Each side gets EOF only if the other has sent it.
    """
    failures: list[str] = []

    def fail(why: str) -> None:
        failures.append(why)
        scope = nursery.cancel_scope
        scope.deadline = min(scope.deadline, trio.current_time() + _LAST_DATA_TIMEOUT)

    async def from_socket() -> None:
        try:
            while data := await end.stream.receive_some(await flow.wait_for_credit()):
                flow.send(data)
            end.check_eof()
            flow.end()
        except FlowReset:
            pass  # `to_socket` hears of it too, once it has passed on what came before
        except STREAM_GONE as error:
            failures.append(describe(error))
            nursery.cancel_scope.cancel()

    async def to_socket() -> None:
        try:
            while (data := await flow.receive()) is not None:
                await end.send_all(data)
            await end.send_eof()
        except FlowReset:
            await end.wait_delivered()
            nursery.cancel_scope.cancel()
        except STREAM_GONE as error:
            fail(describe(error))

    async with trio.open_nursery() as nursery:
        flow.on_reset = partial(fail, "it was reset at its other end")
        nursery.start_soon(from_socket)
        nursery.start_soon(to_socket)
    flow.raise_if_reset()
    if failures:
        raise FlowReset(failures[0])
