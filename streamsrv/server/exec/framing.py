"""How a command's streams travel to a client, and the stock way: each on a channel of its own."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial

import trio

from streamsrv.common import limits
from streamsrv.common.errors import StreamError
from streamsrv.common.tasks import STREAM_GONE
from streamsrv.protocols.errors import ProtocolError
from streamsrv.protocols.remotecommand import ResizeDecoder, Stream, TerminalSize
from streamsrv.server.session.outcomes import Disconnected, Outcome
from streamsrv.server.session.sessions import Session
from streamsrv.wire.transport.budget import Account
from streamsrv.wire.transport.channel import Channel
from streamsrv.wire.transport.link import Buffer
from streamsrv.wire.transport.turns import wait_for_turn
from .command import Command, WriteNowait

# 250 ms in all. On a busy node the size may be waiting unread when the first timeout expires.
_FIRST_SIZE_TIMEOUTS = 0.23, 0.02
# Once a client has left: how long a command may pause in reading its last input, and then take
_FLUSH_TIMEOUT_AFTER_CLOSE = 10
_FLUSH_TIMEOUT_AFTER_CUT = 2
_EXIT_TIMEOUT = 2
_DOUBT_AFTER_RESET = 1
_DOUBT_IF_TRANSLATED = 0.05  # an API server that has lost its client closes about 1 ms later
_DOUBT_FOR_A_JOB = 0.5  # it is longer, since a job's input cannot be opened again
_RESIZE_READ = 256  # parsing this takes up to a millisecond
_RESIZE_BYTES_PER_TURN = 64  # after this many, the task queues with the busy connections

# Sends one frame. It may return how much to read for the next frames.
SendFrame = Callable[[Buffer], Awaitable[int | None]]


@dataclass(frozen=True)
class ClientStreams:
    """The client's ends of an exec's streams. The connection owns the channels."""

    outputs: Mapping[Stream, SendFrame]
    stdin: Channel | None = None
    resize: Channel | None = None
    closed_cleanly: Callable[[], bool] = lambda: False


class ClientFraming(ABC):
    """Carries one command's streams over a session, and counts them. An attachment owns it.

    The other methods may be called only within `running`.
    """

    def __init__(self, session: Session, *, has_input: bool, has_terminal: bool) -> None:
        self.session = session
        self.has_input = has_input
        self.has_terminal = has_terminal  # the client's own

    @abstractmethod
    def running(self) -> AbstractAsyncContextManager[None]: ...

    @abstractmethod
    async def send_output(self, stream: Stream, data: bytes | bytearray) -> int | None:
        """See `FarEnd`."""

    @abstractmethod
    async def receive_input(self, write_nowait: WriteNowait | None) -> bytes | bytearray | None:
        """See `FarEnd`."""

    @abstractmethod
    async def first_size(self) -> TerminalSize | None:
        """The size of the client's terminal, if that is known in time for the command's start."""

    @abstractmethod
    async def receive_size(self) -> TerminalSize | None:
        """The next size, or None when there will be no more."""

    @abstractmethod
    async def notify(self, text: str) -> None:
        """Show the user a line of the server's own."""

    @abstractmethod
    async def report_gap(self, stream: Stream, size: int) -> None:
        """The next `size` bytes of `stream` are left out."""

    @abstractmethod
    async def finish(self, outcome: Outcome) -> None:
        """Tell the client the outcome, unless it has one. Returns once the session has ended."""

    @property
    def flush_timeout(self) -> float:
        return 0

    async def flush_input(self, command: Command, *, may_finish: bool) -> None:  # noqa: B027
        """Once the session has ended, pass on the input that is left, if that is to be done."""


class StockFraming(ClientFraming):
    """The framing of Kubernetes' own protocols, in which the exec's streams are the command's."""

    def __init__(self, session: Session, streams: ClientStreams) -> None:
        stdio = session.request.stdio
        super().__init__(session, has_input=bool(streams.stdin), has_terminal=stdio.tty)
        self._streams = streams
        self._outputs = dict(streams.outputs)
        self._resize_decoder = ResizeDecoder()
        self._resize_bytes = 0  # parsed since this task last queued for a turn
        self._last_input_at = 0.0

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        stdin = self._streams.stdin
        with Account(self.session.budget) as account:
            if stdin:
                stdin.charge_to(account)  # its input may outlast the connection
            try:
                yield
            finally:
                if stdin:
                    stdin.discard_input()

    async def send_output(self, stream: Stream, data: bytes | bytearray) -> int | None:
        """Once the session has ended, output is dropped, so that the command never blocks on it."""
        session, rest, room = self.session, memoryview(data), None
        while rest and not session.outcome and (send := self._outputs.get(stream)):
            frame, rest = rest[: limits.FRAME], rest[limits.FRAME :]
            session.bytes_out += len(frame)
            try:
                room = await send(frame)
            except STREAM_GONE:
                del self._outputs[stream]
        return limits.FRAME if rest else room

    async def notify(self, text: str) -> None:
        """For a client that has nowhere to show the line, it becomes the session's failure."""
        stream, newline = (Stream.STDOUT, "\r\n") if self.has_terminal else (Stream.STDERR, "\n")
        if stream not in self._streams.outputs:
            raise StreamError(text)
        start = newline if self.has_terminal else ""  # the cursor may be anywhere on a line
        await self.send_output(stream, f"{start}streamsrv: {text}{newline}".encode())

    async def report_gap(self, stream: Stream, size: int) -> None:
        await self.notify(f"a gap: {size} bytes of {stream.name.lower()} are left out")

    async def finish(self, outcome: Outcome) -> None:
        self.session.end(outcome)

    async def receive_input(self, write_nowait: WriteNowait | None) -> bytes | bytearray | None:
        stdin = self._streams.stdin
        assert stdin
        shortcut = partial(self._write_input, write_nowait) if write_nowait else None
        with suppress(*STREAM_GONE):
            if data := await stdin.receive_remainder(shortcut):
                self._count_input(len(data))
                return data
        return b"" if await self._is_whole(stdin) and not stdin.was_cut else None

    async def _is_whole(self, stdin: Channel) -> bool:
        """Some ends of stdin are in doubt, and count only if the session goes on after them.

        Kubernetes takes a reset for EOF, but client-go also resets its streams as it gives up. And
        an API server that translates WebSocket may end stdin because it has lost its client.
        """
        request = self.session.request
        if stdin.was_reset and not stdin.received_fin:
            doubt: float = _DOUBT_AFTER_RESET
        elif request.is_translated:
            doubt = _DOUBT_FOR_A_JOB if request.job else _DOUBT_IF_TRANSLATED
        else:
            return not (request.job and self.session.outcome)  # a job's client may return
        with trio.move_on_at(stdin.eof_at + doubt):
            await self.session.wait()
        return self.session.ended_at >= stdin.eof_at + doubt

    def _write_input(self, write_nowait: WriteNowait, pieces: Sequence[Buffer]) -> int:
        return self._count_input(write_nowait(pieces))

    def _count_input(self, size: int) -> int:
        self.session.bytes_in += size
        if size and self.session.outcome:
            self._last_input_at = trio.current_time()
        return size

    @property
    def flush_timeout(self) -> float:
        is_clean = self._streams.closed_cleanly()
        return _FLUSH_TIMEOUT_AFTER_CLOSE if is_clean else _FLUSH_TIMEOUT_AFTER_CUT

    async def flush_input(self, command: Command, *, may_finish: bool) -> None:
        """Let the command take what the client sent, for as long as it keeps taking some.

        With `may_finish`, one that may have all that the client meant to send gets time to exit.
        """
        if not (stdin := self._streams.stdin):
            return
        if isinstance(self.session.outcome, Disconnected):
            self._last_input_at = trio.current_time()
            while not command.input_ended.is_set():
                deadline = self._last_input_at + self.flush_timeout
                if deadline <= trio.current_time():
                    break
                with trio.move_on_at(deadline):
                    await command.input_ended.wait()
            may_have_all = self._streams.closed_cleanly() or not stdin.was_cut
            if may_finish and may_have_all and self.session.bytes_in:
                if command.input_ended.is_set():
                    with trio.move_on_after(_EXIT_TIMEOUT):
                        await command.exited.wait()
        stdin.discard_input()  # a cut, unless the command has taken all of it

    async def first_size(self) -> TerminalSize | None:
        if self.has_terminal:
            for timeout in _FIRST_SIZE_TIMEOUTS:
                with trio.move_on_after(timeout):
                    return await self.receive_size()
        return None

    async def receive_size(self) -> TerminalSize | None:
        """Of several sizes that have arrived together, only the newest is returned."""
        if not (channel := self._streams.resize):
            return None
        sizes: list[TerminalSize] = []
        try:
            while not sizes:
                if self._resize_bytes > _RESIZE_BYTES_PER_TURN:
                    await wait_for_turn()
                    self._resize_bytes = 0
                if not (data := await channel.receive_some(_RESIZE_READ)):
                    break
                self._resize_bytes += len(data)
                sizes += self._resize_decoder.receive(bytes(data))
        except (ProtocolError, trio.BrokenResourceError):
            channel.discard_input()  # a malformed size ends resizing, but not the command
        return sizes[-1] if sizes else None
