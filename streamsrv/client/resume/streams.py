"""The streams of a command that outlives its connections. Each keeps what a cut could lose."""

from collections import deque

import trio

from streamsrv.common import limits
from streamsrv.common.tasks import Notifier
from streamsrv.protocols import resumable
from streamsrv.protocols.errors import ProtocolError

_MAX_UNCONFIRMED = 2 * limits.MiB


class KeptInput(trio.abc.SendStream):
    """Holds what is written until the server confirms it. Its `ResumingProcess` owns it."""

    def __init__(self, changed: Notifier) -> None:
        self.confirmed = 0
        self.checksum: int | None = None  # the server's own, which it needs back after a cut
        self.has_ended = False
        self.is_refused = False  # the command is over
        self._unconfirmed = bytearray()
        self._changed = changed

    @property
    def length(self) -> int:
        return self.confirmed + len(self._unconfirmed)

    def piece(self, start: int, end: int) -> bytearray:
        return self._unconfirmed[start - self.confirmed : end - self.confirmed]

    def confirm(self, offset: int, checksum: int | None) -> None:
        if offset > self.length:
            raise ProtocolError("the server has confirmed input that was never sent")
        if offset > self.confirmed:
            del self._unconfirmed[: offset - self.confirmed]
            self.confirmed, self.checksum = offset, checksum

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        view = memoryview(data)
        for start in range(0, len(view) or 1, limits.FRAME):
            await self.wait_send_all_might_not_block()
            self._unconfirmed += view[start : start + limits.FRAME]
            self._changed.notify()

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.checkpoint()
        while len(self._unconfirmed) >= _MAX_UNCONFIRMED and not self.is_refused:
            await self._changed.wait()
        if self.has_ended:
            raise trio.ClosedResourceError("stdin is closed")
        if self.is_refused:
            raise trio.BrokenResourceError("the command has ended")

    async def aclose(self) -> None:
        self.has_ended = True
        self._changed.notify()
        await trio.lowlevel.checkpoint()


class CountedOutput(trio.abc.ReceiveStream):
    """Holds output until it is read, and knows the offsets. Its `ResumingProcess` owns it.

    After `finish`, it yields the rest and then EOF, or `BrokenResourceError` if that is not all.
    """

    def __init__(self, changed: Notifier, *, is_wanted: bool) -> None:
        self.received = 0
        self._pieces: deque[bytes] = deque()
        self._unread = 0
        self._is_wanted = is_wanted
        self._is_whole: bool | None = None
        self._changed = changed

    @property
    def passed_on(self) -> int:
        return self.received - self._unread

    def add(self, data: memoryview) -> None:
        if self._unread > 2 * resumable.OUTPUT_WINDOW:
            raise ProtocolError("the server has sent more output than it was allowed to")
        self.received += len(data)
        if self._is_wanted:
            self._pieces.append(bytes(data))
            self._unread += len(data)

    def finish(self, *, is_whole: bool) -> None:
        self._is_whole = is_whole

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        await trio.lowlevel.checkpoint()
        while not self._pieces and self._is_whole is None and self._is_wanted:
            await self._changed.wait()
        if not self._pieces and self._is_whole is False:
            raise trio.BrokenResourceError("the command's output was cut short")
        taken, room = [], max_bytes or limits.MiB
        while self._pieces and room:
            piece = self._pieces.popleft()
            if len(piece) > room:
                self._pieces.appendleft(piece[room:])
            taken.append(piece[:room])
            room -= len(taken[-1])
        data = b"".join(taken)
        self._unread -= len(data)
        self._changed.notify()
        return data

    async def aclose(self) -> None:
        self._is_wanted, self._unread = False, 0
        self._pieces.clear()
        self._changed.notify()
        await trio.lowlevel.checkpoint()
