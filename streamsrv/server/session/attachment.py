"""Joining one client's channels to a job."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import trio

from streamsrv.common import limits
from streamsrv.common.errors import StreamError
from streamsrv.common.tasks import STREAM_GONE, background
from streamsrv.protocols.errors import ProtocolError
from streamsrv.protocols.remotecommand import ResizeDecoder, Stream, TerminalSize
from streamsrv.protocols.status import Failed
from streamsrv.server.observe.recording import Recording
from streamsrv.server.settings import Settings
from streamsrv.server.statemachine import StateMachine
from streamsrv.wire.transport.budget import Account
from streamsrv.wire.transport.channel import Channel
from streamsrv.wire.transport.link import Buffer
from streamsrv.wire.transport.turns import wait_for_turn

from .buffers import JobBuffers
from .job import JobClient, WriteNowait
from .outcomes import Disconnected, Outcome
from .sessions import Session
from .states import ATTACHMENT, AttachmentEvent

# 250 ms in all. On a busy node the size may be waiting unread when the first timeout expires.
_FIRST_SIZE_TIMEOUTS = 0.23, 0.02
_FLUSH_TIMEOUT = 10  # after a clean close; after a lost connection it is `--drain-timeout`
_DOUBT_AFTER_RESET = 1
_DOUBT_IF_TRANSLATED = 0.05  # an API server that has lost its client closes about 1 ms later
_RESIZE_READ = 256  # parsing this takes up to a millisecond
_RESIZE_BYTES_PER_TURN = 64  # after this many, the task queues with the busy connections

# Sends one frame. It may return how much to read for the next frames.
SendFrame = Callable[[Buffer], Awaitable[int | None]]


@dataclass(frozen=True)
class ClientStreams:
    """The client's ends of a command's streams. The connection owns the channels."""

    outputs: Mapping[Stream, SendFrame]
    stdin: Channel | None = None
    resize: Channel | None = None
    closed_cleanly: Callable[[], bool] = lambda: False


class Attachable(Protocol):
    """What an attachment needs of a job, or of a built-in command. `Job` describes each member."""

    error_context: str
    is_shared: bool
    uses_toolbox: bool
    input_ended: trio.Event

    @property
    def has_terminal(self) -> bool: ...

    async def start(self, client: JobClient, size: TerminalSize | None) -> bool: ...

    def cancel_start(self) -> None: ...

    async def wait_exited(self) -> None: ...

    async def wait_input_read(self) -> None: ...

    async def detach(self) -> None: ...


class Attachment:
    """One client's part in a job. `states.ATTACHMENT` is its lifetime.

    It counts and records what passes, and owns the recording. `run` is called once, in a task
    that outlives the connection. The other public methods are the `JobClient` that the job calls.
    """

    def __init__(
        self, session: Session, streams: ClientStreams, job: Attachable, settings: Settings
    ) -> None:
        self._session = session
        self._streams = streams
        self._outputs = dict(streams.outputs)
        self._job = job
        self._settings = settings
        self._has_terminal = session.request.stdio.tty
        self._recording: Recording | None = None
        self._resize_decoder = ResizeDecoder()
        self._resize_bytes = 0  # parsed since this task last queued for a turn
        self._account = Account(session.budget)
        self._last_input_at = 0.0

    async def run(self) -> None:
        """Start the job, and stay attached until the session has ended and its input is flushed.

        Each state has a method that waits for that state's next event.
        """
        lifetime = StateMachine(ATTACHMENT)
        steps = {
            "starting": self._start,
            "streaming": self._stream,
            "flushing": self._flush_input,
            "awaiting exit": self._await_exit,
        }
        try:
            with self._account, self._session.failing_on_error(self._job.error_context):
                if stdin := self._streams.stdin:
                    stdin.charge_to(self._account)  # its input may outlast the connection
                try:
                    while lifetime.state != "detached":
                        lifetime.handle(await steps[lifetime.state]())
                finally:
                    if stdin:
                        stdin.discard_input()  # a cut, unless the job has taken all of it
            await self._job.detach()
        finally:
            if recording := self._recording:
                self._recording = None
                await recording.aclose()

    async def _start(self) -> AttachmentEvent:
        size = await self._first_size()
        if self._has_terminal or self._job.has_terminal:
            await self.start_recording(size)
        if isinstance(self._session.outcome, Failed):
            return "fail"
        async with background() as nursery:
            nursery.start_soon(self._cancel_late_start)
            if not await self._job.start(self, size):
                return "fail"
        self._session.uses_toolbox = self._job.uses_toolbox
        self._session.record_start()
        return "start"

    async def _cancel_late_start(self) -> None:
        """A command must not start after its client was told of a failure, or has long gone."""
        if isinstance(await self._session.wait(), Disconnected):
            if self._settings.on_disconnect == "keep":
                return
            await trio.sleep(self._flush_timeout())  # a client may send its input and close at once
        self._job.cancel_start()

    async def _stream(self) -> AttachmentEvent:
        outcome = await self._session.wait()
        return "disconnect" if isinstance(outcome, Disconnected) and self._streams.stdin else "end"

    async def _flush_input(self) -> AttachmentEvent:
        """Let the command take what the client sent, for as long as it keeps taking some."""
        self._last_input_at = trio.current_time()
        while (deadline := self._last_input_at + self._flush_timeout()) > trio.current_time():
            with trio.move_on_at(deadline):
                await self._job.input_ended.wait()
                return "flush" if self._may_finish() else "end"
        return "timeout"

    def _may_finish(self) -> bool:
        """Whether the command reads a pipe, and may have all that the client meant to send."""
        assert self._streams.stdin
        if self._has_terminal or self._job.is_shared or not self._session.bytes_in:
            return False
        return self._streams.closed_cleanly() or not self._streams.stdin.was_cut

    def _flush_timeout(self) -> float:
        timeout = _FLUSH_TIMEOUT if self._streams.closed_cleanly() else 0
        return max(timeout, self._settings.drain_timeout)

    async def _await_exit(self) -> AttachmentEvent:
        with trio.move_on_after(self._settings.drain_timeout):
            await self._job.wait_exited()
            return "exit"
        return "timeout"

    def end(self, outcome: Outcome) -> None:
        self._session.end(outcome)

    def open_buffers(self) -> JobBuffers:
        return JobBuffers(self._session.budget)

    async def start_recording(self, size: TerminalSize | None) -> None:
        settings, request = self._settings, self._session.request
        if settings.record_dir and not self._recording:
            folder, with_input = settings.record_dir, settings.record_input
            self._recording = Recording(folder, request, with_input=with_input)
            await self._recording.start(size)

    async def send_output(self, stream: Stream, data: bytes | bytearray) -> int | None:
        """Once the session has ended, output is dropped, so that the command never blocks on it."""
        session, rest, room = self._session, memoryview(data), None
        if self._recording and not session.outcome:
            await self._recording.output(data)
        while rest and not session.outcome and (send := self._outputs.get(stream)):
            frame, rest = rest[: limits.FRAME], rest[limits.FRAME :]
            session.bytes_out += len(frame)
            try:
                room = await (_send_in_time(send, frame) if self._job.is_shared else send(frame))
            except STREAM_GONE:
                del self._outputs[stream]
        return limits.FRAME if rest else room

    async def end_output(self) -> None:
        if self._recording:
            await self._recording.flush()

    async def receive_input(self, write_nowait: WriteNowait | None) -> bytes | bytearray | None:
        stdin, fast_path = self._streams.stdin, None
        assert stdin
        if write_nowait and not (self._recording and self._settings.record_input):
            fast_path = partial(self._write_input, write_nowait)
        with suppress(*STREAM_GONE):
            if data := await stdin.receive_remainder(fast_path):
                self._count_input(len(data))
                if self._recording:
                    with Account(self._session.budget, len(data)):
                        await self._recording.input(data)
                return data
        is_whole = await self._is_whole(stdin)
        if self._session.outcome:
            # The flush is not over while input is unread, and a closed pipe would hide that.
            await self._job.wait_input_read()
        return b"" if is_whole and not stdin.was_cut else None

    async def _is_whole(self, stdin: Channel) -> bool:
        """Two ends of stdin are in doubt, and count only if the session goes on after them.

        Kubernetes takes a reset for EOF, but client-go also resets its streams as it gives up. And
        an API server that translates WebSocket may end stdin because it has lost its client.
        """
        if stdin.was_reset and not stdin.received_fin:
            certain_at = stdin.eof_at + _DOUBT_AFTER_RESET
        elif self._session.request.is_translated:
            certain_at = stdin.eof_at + _DOUBT_IF_TRANSLATED
        else:
            return True
        with trio.move_on_at(certain_at):
            await self._session.wait()
        return self._session.ended_at >= certain_at

    def has_sent_input(self) -> bool:
        return bool(self._session.bytes_in)

    def _write_input(self, write_nowait: WriteNowait, pieces: Sequence[Buffer]) -> int:
        """Runs in the connection's reader, which saves a copy and a task switch."""
        try:
            return self._count_input(write_nowait(pieces))
        except STREAM_GONE:
            return 0

    def _count_input(self, size: int) -> int:
        self._session.bytes_in += size
        if size and self._session.outcome:
            self._last_input_at = trio.current_time()
        return size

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
        if sizes and self._recording:
            await self._recording.resize(sizes[-1])
        return sizes[-1] if sizes else None

    async def _first_size(self) -> TerminalSize | None:
        """Wait briefly for the client's size, since a command may ask for it as it starts."""
        if self._has_terminal and not self._job.is_shared:
            for timeout in _FIRST_SIZE_TIMEOUTS:
                with trio.move_on_after(timeout):
                    return await self.receive_size()
        return None


async def _send_in_time(send: SendFrame, frame: Buffer) -> int | None:
    """Fail an attached client that stalls, since it holds up the container and other clients."""
    with trio.move_on_after(limits.ATTACH_STALL_TIMEOUT):
        return await send(frame)
    raise StreamError(f"the client read nothing for {limits.ATTACH_STALL_TIMEOUT}s")
