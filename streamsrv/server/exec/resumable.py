"""The framing of `streamsrv:run --resumable`. `protocols/resumable.py` has the frames."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import trio

from streamsrv.common import limits
from streamsrv.common.errors import StreamError
from streamsrv.common.tasks import STREAM_GONE, Notifier, background
from streamsrv.protocols import resumable
from streamsrv.protocols.errors import ProtocolError
from streamsrv.protocols.remotecommand import Stream, TerminalSize
from streamsrv.protocols.status import Exited, Failed
from streamsrv.server.session.outcomes import Disconnected, Interrupted, Outcome
from streamsrv.server.session.sessions import Session
from streamsrv.wire.transport.budget import Account
from streamsrv.wire.transport.turns import wait_for_turn
from .command import WriteNowait
from .framing import ClientFraming, ClientStreams

_READS_IN_WINDOW = 4  # so the input's window is 1 MiB, and shrinks as the buffer budget fills
_EVENTS_PER_TURN = 32
_MAX_DATA = limits.FRAME - resumable.HEAD_SIZE
_MAX_FAILURE = 2000  # characters


class ResumableFraming(ClientFraming):
    """One connection of a client that will come back after a cut.

    Only a `Result` frame is final. Any other end of the session makes the client connect again,
    so that is also how a shutdown, or an outage of the job holder, is passed on.
    """

    def __init__(
        self,
        session: Session,
        streams: ClientStreams,
        *,
        has_input: bool,
        has_terminal: bool,
        hello_timeout: float,
        on_goodbye: Callable[[str], Awaitable[None]],  # it gets the client's id
    ) -> None:
        super().__init__(session, has_input=has_input, has_terminal=has_terminal)
        self.changed = Notifier()  # for all of the state below
        self.acked = {Stream.STDOUT: 0, Stream.STDERR: 0}
        self.acks = 0
        self.signals: set[int] = set()  # not yet sent on
        self._streams = streams
        self._hello_timeout = hello_timeout
        self._on_goodbye = on_goodbye
        self._hello: resumable.Hello | None = None
        self._heard_at = trio.current_time()
        self._size: TerminalSize | None = None
        self._sent = dict(self.acked)
        self._notice = ""
        self._outcome: Outcome | None = None
        self._has_said_goodbye = False
        # Input that has arrived and is not yet passed on, and the offsets around it
        self._input = bytearray()
        self._input_ended = False
        self._received = 0
        self._credit = resumable.Credit(0, 0)
        self._account = Account(session.budget)

    @property
    def hello(self) -> resumable.Hello:
        assert self._hello
        return self._hello

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """The block begins once the client has said hello."""
        stdin, has_stdout = self._streams.stdin, Stream.STDOUT in self._streams.outputs
        if not stdin or not has_stdout or self.session.request.stdio.tty:
            raise StreamError("--resumable needs stdin and stdout, and no terminal")
        try:
            async with background() as nursery:
                nursery.start_soon(self._receive_frames, stdin)
                with self.session.while_active(), trio.move_on_after(self._hello_timeout):
                    await self._send(resumable.GREETING)
                    while not self._hello:
                        await self.changed.wait()
                if not self._hello:
                    raise StreamError("timed out waiting for the client's first frame")
                interval = resumable.heartbeat_interval(self._hello.reconnect)
                nursery.start_soon(self._send_heartbeats, interval)
                nursery.start_soon(self._end_after_silence, interval)
                self.session.tell_dismissal = self.finish  # or the client would connect again
                yield
        finally:
            stdin.discard_input()
            self._account.close()

    async def confirm_start(self) -> None:
        await self._send(resumable.encode(resumable.Started()))

    async def confirm_input(self, taken: int, checksum: int | None) -> None:
        """The client need not keep its input up to `taken`, and may send a window beyond it."""
        if taken != self._credit.taken or taken == self._credit.limit:
            window = _READS_IN_WINDOW * self.session.budget.read_size(limits.FRAME)
            limit = max(self._credit.limit, taken + window)
            self._credit = resumable.Credit(taken, limit, checksum)
            await self._send(resumable.encode(self._credit))

    async def send_output(self, stream: Stream, data: bytes | bytearray) -> int | None:
        while self._sent[stream] > self.acked[stream] + resumable.OUTPUT_WINDOW:
            await self.changed.wait()
        self._sent[stream] += len(data)
        view, room = memoryview(data), None
        for start in range(0, len(view), _MAX_DATA):
            piece = view[start : start + _MAX_DATA]
            self.session.bytes_out += len(piece)
            room = await self._send(resumable.encode_data(stream, piece))
        return room

    async def receive_input(self, write_nowait: WriteNowait | None) -> bytearray:
        while not (self._input or self._input_ended):
            await self.changed.wait()
        data, self._input = self._input, bytearray()
        self._account.add(-len(data))
        return data

    async def first_size(self) -> TerminalSize | None:
        return self.hello.size

    async def receive_size(self) -> TerminalSize:
        while not self._size:
            await self.changed.wait()
        size, self._size = self._size, None
        return size

    async def notify(self, text: str) -> None:
        self._notice = text  # it goes with the result, since it has no offset in any stream

    async def report_gap(self, stream: Stream, size: int) -> None:
        self._sent[stream] += size
        await self._send(resumable.encode(resumable.Gap(stream, size)))

    async def finish(self, outcome: Outcome) -> None:
        """The session goes on until the client confirms the result with its goodbye."""
        if isinstance(outcome, Interrupted):
            self.session.end(outcome)
        elif not (self._outcome or self._has_said_goodbye):
            self._outcome = outcome
            with self.session.while_active():
                await self._send(resumable.encode(self._as_result(outcome)))
        await self.session.wait()

    def _as_result(self, outcome: Outcome) -> resumable.Result:
        if isinstance(outcome, Exited):
            return resumable.Result(exit_code=outcome.code, notice=self._notice)
        assert isinstance(outcome, Failed)
        text = outcome.message[:_MAX_FAILURE].encode(errors="replace").decode()
        return resumable.Result(failure=text)

    async def _send(self, frame: bytes) -> int | None:
        try:
            return await self._streams.outputs[Stream.STDOUT](frame)
        except STREAM_GONE:
            self.session.end(Disconnected())
            return None

    async def _receive_frames(self, stdin: trio.abc.ReceiveStream) -> None:
        """Nothing here waits on the job, so a heartbeat is never stuck behind unread input."""
        decoder, events = resumable.Decoder(from_server=False), 0
        try:
            while not self._has_said_goodbye and (data := await stdin.receive_some()):
                self._heard_at = trio.current_time()
                with Account(self.session.budget, len(data)):
                    for event in decoder.receive(data):
                        self._take_event(event)
                        events += 1
                        if events % _EVENTS_PER_TURN == 0:
                            await wait_for_turn()
                self.changed.notify()
        except ProtocolError as error:
            raise StreamError(str(error)) from None
        except STREAM_GONE:
            pass
        if self._has_said_goodbye:
            await self._on_goodbye(self.hello.writer)
            self.session.end(self._outcome or Disconnected())
        self.session.end(Disconnected())

    def _take_event(self, event: resumable.Data | resumable.Message) -> None:
        match event:
            case resumable.Hello() if not self._hello:
                self._hello, self._received = event, event.stdin
                self._credit = resumable.Credit(event.stdin, event.stdin, event.checksum)
                self._sent = {Stream.STDOUT: event.stdout, Stream.STDERR: event.stderr}
            case _ if not self._hello:
                raise ProtocolError("the first resumable frame must be Hello")
            case resumable.Data(Stream.STDIN, data):
                self._received += len(data)
                if self._received > self._credit.limit or self._input_ended:
                    raise ProtocolError("the client has sent more input than it was allowed to")
                self.session.bytes_in += len(data)
                self._input += data
                self._account.add(len(data))
            case resumable.Ack(stdout, stderr):
                self.acked = {Stream.STDOUT: stdout, Stream.STDERR: stderr}
                self.acks += 1
            case resumable.EndOfInput():
                self._input_ended = True
            case resumable.Resize(size):
                self._size = size
            case resumable.Signal(number):
                self.signals.add(number)
            case resumable.Goodbye():
                self._has_said_goodbye = True
            case _:
                raise ProtocolError("the client has sent a resumable frame out of place")

    async def _send_heartbeats(self, interval: float) -> None:
        while True:
            await trio.sleep(interval)
            await self._send(resumable.encode(self._credit))

    async def _end_after_silence(self, interval: float) -> None:
        """Counting intervals makes a pause of this process count as one, not as silence."""
        silent = 0
        while silent <= resumable.SILENT_BEATS:
            heard_at = self._heard_at
            await trio.sleep(interval)
            silent = silent + 1 if heard_at == self._heard_at else 0
        self.session.end(Disconnected())
