"""One end of the socket between the supervisor and a worker."""

import logging
import os
import socket
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from errno import EMFILE
from itertools import count
from typing import Any, NamedTuple

import trio

from streamsrv.common import limits
from streamsrv.common.errors import StreamError, Unavailable, Unsupported
from streamsrv.common.tasks import Notifier, background
from .encoding import Envelope, RaisedError
from .messages import Message

logger = logging.getLogger(__name__)

CALL_TIMEOUT = 10
_READ_SIZE = 16 * limits.KiB  # little, since the kubelet's calls share the supervisor's loop
_MAX_DESCRIPTORS = 8
_CALL_BACKLOG = 1 * limits.MiB  # with more than this unsent, calls and replies wait
_MAX_BACKLOG = 64 * limits.MiB  # with more, the peer counts as gone

Handler = Callable[[Message], Awaitable[object]]


class WithDescriptors(NamedTuple):
    """A reply and the descriptors that go with it. Whoever receives this owns them."""

    value: Any
    descriptors: list[int]

    @classmethod
    def copying(cls, value: object, originals: Iterable[int]) -> "WithDescriptors":
        reply = cls(value, [])
        try:
            for original in originals:
                reply.descriptors.append(os.dup(original))
        except OSError:
            _close_all(reply.descriptors)
            raise
        return reply


@dataclass
class _PendingCall:
    """A call that waits for its reply. `done` is also set if none can come."""

    done: trio.Event = field(default_factory=trio.Event)
    reply: Envelope | None = None
    descriptors: list[int] = field(default_factory=list)


async def _refuse(message: Message) -> None:
    raise Unsupported("this end of the socket takes no calls")


class ControlSocket:
    """Carries calls and notices both ways. It owns `sock`; its owner runs `run` in a task.

    `on_message` gets the peer's messages in the order sent. For a notice it must not wait. A call
    has a task of its own, but runs up to its first wait before the next message is handled. Its
    result is the reply, and a `StreamError` or `OSError` is raised in the caller.

    Once `closed` is set, notices are dropped and calls raise `Unavailable`.
    """

    def __init__(self, sock: socket.socket, peer_name: str, on_message: Handler = _refuse) -> None:
        sock.setblocking(False)
        self.on_message = on_message
        self.closed = trio.Event()
        self._socket = sock
        self._peer_name = peer_name
        self._running = trio.CancelScope()
        self._is_call_starting = False  # the task for the peer's last call has not run yet
        self._ids = count(1)
        self._calls: dict[int, _PendingCall] = {}
        self._unsent: deque[tuple[memoryview, Sequence[int]]] = deque()
        self._unsent_size = 0
        self._backlog_changed = Notifier()
        self._batches: deque[list[int]] = deque()  # descriptors whose line is not yet complete

    async def run(self) -> None:
        """Returns when the peer has closed its end."""
        try:
            with self._running, suppress(OSError):
                async with background() as nursery:
                    nursery.start_soon(self._send_backlog)
                    await self._receive(nursery)
        finally:
            self.closed.set()
            self._socket.close()
            for descriptors in (*self._batches, *(fds for _, fds in self._unsent)):
                _close_all(descriptors)
            self._unsent.clear()
            self._unsent_size = 0
            self._backlog_changed.notify()
            for call in self._calls.values():
                call.done.set()

    def notify(self, notice: Message) -> None:
        self._send(Envelope(type(notice).__name__, body=notice))

    async def call(self, call: Message, reply: Any = None, timeout: float = CALL_TIMEOUT) -> Any:
        """Return the peer's reply, converted to the type `reply`."""
        return (await self.call_for_descriptors(call, reply, timeout)).value

    async def call_for_descriptors(
        self, call: Message, reply: Any = None, timeout: float = CALL_TIMEOUT
    ) -> WithDescriptors:
        number = next(self._ids)
        pending = self._calls[number] = _PendingCall()
        try:
            with trio.move_on_after(timeout):
                await self.drain(_CALL_BACKLOG)
                if not self.closed.is_set():
                    self._send(Envelope(type(call).__name__, number, call))
                    await pending.done.wait()
            if not (answer := pending.reply):
                what = "has stopped" if self.closed.is_set() else "does not answer"
                raise Unavailable(f"{self._peer_name} {what}")
            if answer.failure:
                raise answer.failure.as_error()
            if len(pending.descriptors) < answer.descriptors:  # the kernel has dropped the rest
                raise OSError(EMFILE, os.strerror(EMFILE))
            result = WithDescriptors(answer.body_as(reply), pending.descriptors)
            pending.descriptors = []
            return result
        finally:
            del self._calls[number]
            _close_all(pending.descriptors)

    async def drain(self, leaving: int = 0) -> None:
        """Wait until at most `leaving` bytes are unsent."""
        while self._unsent_size > leaving:
            await self._backlog_changed.wait()

    def _send(self, envelope: Envelope, descriptors: Sequence[int] = ()) -> None:
        if self.closed.is_set():
            return _close_all(descriptors)
        line = envelope.encode()
        self._unsent.append((memoryview(line), descriptors))
        self._unsent_size += len(line)
        if len(self._unsent) == 1:
            self._send_what_fits()
        if self._unsent_size > _MAX_BACKLOG:
            self._running.cancel()
        elif self._unsent:
            self._backlog_changed.notify()

    def _send_what_fits(self) -> None:
        while self._unsent:
            data, descriptors = self._unsent[0]
            try:
                if descriptors:
                    sent = socket.send_fds(self._socket, [data], descriptors)
                else:
                    sent = self._socket.send(data)
            except (BrokenPipeError, ConnectionResetError):
                sent = len(data)  # the peer is gone, but its last messages may still be unread
            except OSError:  # no room, or too many descriptors in flight
                return
            _close_all(descriptors)
            self._unsent_size -= sent
            self._unsent.popleft()
            if sent < len(data):
                self._unsent.appendleft((data[sent:], ()))

    async def _send_backlog(self) -> None:
        while True:
            while not self._unsent:
                await self._backlog_changed.wait()
            await trio.lowlevel.wait_writable(self._socket)
            self._send_what_fits()
            self._backlog_changed.notify()

    async def _receive(self, calls: trio.Nursery) -> None:
        unfinished = bytearray()
        while True:
            await trio.lowlevel.wait_readable(self._socket)
            data, descriptors, flags, _ = socket.recv_fds(
                self._socket, _READ_SIZE, _MAX_DESCRIPTORS
            )
            if not data:
                return
            # The kernel ends a read after the bytes that came with descriptors.
            if descriptors or flags & socket.MSG_CTRUNC:
                self._batches.append(descriptors)
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
            unfinished += data
            if b"\n" in data:
                *lines, unfinished = unfinished.split(b"\n")
                for line in lines:
                    await self._dispatch(Envelope.decode(line), calls)

    async def _dispatch(self, envelope: Envelope, calls: trio.Nursery) -> None:
        while self._is_call_starting:  # `Nursery.start` would cost every call two more turns
            await trio.lowlevel.checkpoint()
        if envelope.type and envelope.id:
            self._is_call_starting = True
            calls.start_soon(self._answer, envelope)
        elif envelope.type:
            await self._handle(envelope)
        else:
            descriptors = self._batches.popleft() if envelope.descriptors else []
            if pending := self._calls.get(envelope.id):
                pending.reply, pending.descriptors = envelope, descriptors
                pending.done.set()
            else:  # the caller has given up
                _close_all(descriptors)

    async def _answer(self, call: Envelope) -> None:
        self._is_call_starting = False
        result = await self._handle(call)
        descriptors: list[int] = []
        if isinstance(result, RaisedError):
            return self._send(Envelope(id=call.id, failure=result))
        if isinstance(result, WithDescriptors):
            result, descriptors = result
        else:
            await self.drain(_CALL_BACKLOG)
        self._send(Envelope(id=call.id, body=result, descriptors=len(descriptors)), descriptors)

    async def _handle(self, envelope: Envelope) -> object:
        """The result of `on_message`, or a `RaisedError`. A bug must not end other calls."""
        try:
            if not (message := envelope.message):
                raise Unsupported(f"restart the server: one of its parts lacks {envelope.type}")
            return await self.on_message(message)
        except (StreamError, OSError) as error:
            return RaisedError.of(error)
        except Exception:
            logger.exception("%s from %s hit a bug", envelope.type, self._peer_name)
            return RaisedError.of(StreamError("unexpected error; see the server's log"))


def _close_all(descriptors: Iterable[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
