"""The server's side of `streamsrv:run --resumable`. `protocols/resumable.py` has the frames."""

from contextlib import AsyncExitStack, suppress
from dataclasses import replace

import trio

from streamsrv.common import limits
from streamsrv.common.errors import NotFound, StreamError, Unavailable
from streamsrv.common.tasks import STREAM_GONE, Notifier, background, first_error
from streamsrv.protocols import resumable
from streamsrv.protocols.errors import ProtocolError
from streamsrv.protocols.remotecommand import Stdio, Stream, TerminalSize
from streamsrv.protocols.status import Exited
from streamsrv.server.jobs import calls
from streamsrv.server.jobs.spool import OUTPUTS
from streamsrv.server.observe.recording import Recording
from streamsrv.server.session.attachment import ClientStreams
from streamsrv.server.session.outcomes import Disconnected, Outcome, failure_of
from streamsrv.wire.transport.budget import Account
from streamsrv.wire.transport.turns import wait_for_turn

from .streams import InputWriter, JobHandle, taken_over
from .target import JobTarget
from .verbs import RunVerb

_READS_IN_WINDOW = 4  # so the input's window is 1 MiB, and shrinks as the buffer budget fills
_EVENTS_PER_TURN = 32
_MAX_DATA = limits.FRAME - resumable.HEAD_SIZE
_MAX_FAILURE = 2000  # characters


class ResumableAttachment:
    """One connection of a client that will come back after a cut. Call `run` once.

    Only a `Result` frame is final. Any other end of the session makes the client connect again,
    so that is also how a shutdown, or an outage of the job holder, is passed on.
    """

    def __init__(self, target: JobTarget, verb: RunVerb, streams: ClientStreams) -> None:
        self._target = target
        self._session = target.session
        self._verb = verb
        self._streams = streams
        self._changed = Notifier()  # for all of the state below
        self._hello: resumable.Hello | None = None
        self._job: JobHandle | None = None
        self._recording: Recording | None = None
        self._result: Outcome | None = None
        self._has_said_goodbye = False
        self._heard_at = trio.current_time()
        self._acked = dict.fromkeys(OUTPUTS, 0)
        self._acks = 0
        self._size: TerminalSize | None = None
        self._signals: set[int] = set()
        # Input that has arrived and is not yet passed on, and the offsets around it
        self._input = bytearray()
        self._input_ended = False
        self._received = self._taken = self._limit = 0
        self._account = Account(self._session.budget)

    async def run(self) -> None:
        session, stdin = self._session, self._streams.stdin
        with self._account, session.failing_on_error("streamsrv:run"):
            if not stdin or Stream.STDOUT not in self._streams.outputs or session.request.stdio.tty:
                raise StreamError("--resumable needs stdin and stdout, and no terminal")
            async with AsyncExitStack() as self._resources:
                self._resources.callback(stdin.discard_input)
                with session.while_active(), first_error():
                    async with background() as nursery:
                        await self._send(resumable.GREETING)
                        nursery.start_soon(self._receive_frames, stdin)
                        await self._serve(nursery)

    async def _serve(self, nursery: trio.Nursery) -> None:
        with trio.move_on_after(self._target.settings.stream_creation_timeout):
            while not self._hello:
                await self._changed.wait()
        if not (hello := self._hello):
            raise StreamError("timed out waiting for the client's first frame")
        interval = resumable.heartbeat_interval(hello.reconnect)
        nursery.start_soon(self._keep_beating, interval)
        async with background() as attached:
            attached.start_soon(self._attach, hello, hello.reconnect + 2 * interval)
            while not self._has_said_goodbye:
                await self._changed.wait()
        if self._verb.temporary:
            with suppress(NotFound):
                job = self._job or await self._target.find(self._verb.job)
                await job.jobs.call(calls.RemoveJob(job.status.id, hang_up=True))
        self._session.end(self._result or Disconnected())

    async def _attach(self, hello: resumable.Hello, lease: float) -> None:
        """Serve the job to its end. The session goes on until the client confirms the result."""
        try:
            with first_error():
                code = await self._serve_job(hello, lease)
            self._result = Exited(code)
            result = resumable.Result(exit_code=code)
        except Unavailable:
            raise
        except StreamError as error:
            self._result = failure_of(error)
            failure = str(error)[:_MAX_FAILURE].encode(errors="replace").decode()
            result = resumable.Result(failure=failure)
        await self._send(resumable.encode(result))

    async def _serve_job(self, hello: resumable.Hello, lease: float) -> int:
        verb, settings = self._verb, self._target.settings
        stdio = Stdio(stdin=verb.stdin, tty=verb.tty, size=hello.size)
        self._job = job = await self._target.start(
            verb, stdio, lease=lease if verb.temporary else 0, must_exist=hello.resuming
        )
        self._session.record_start()
        if job.status.tty and settings.record_dir:
            request = replace(self._session.request, stdio=stdio)
            recording = Recording(settings.record_dir, request, with_input=settings.record_input)
            self._resources.push_async_callback(recording.aclose)
            await recording.start(hello.size)
            self._recording = recording
        await self._send(resumable.encode(resumable.Started()))
        offsets = {Stream.STDOUT: hello.stdout, Stream.STDERR: hello.stderr}
        if verb.tty and not (hello.resuming or verb.temporary) and job.recent_offset:
            offsets[Stream.STDOUT] = job.recent_offset
            await self._report_gap(Stream.STDOUT, job.recent_offset)
        async with background() as nursery:
            nursery.start_soon(self._keep_renewing, job, lease)
            nursery.start_soon(self._apply_controls, job, hello)
            if verb.stdin:
                nursery.start_soon(self._copy_input, job, hello)
            return await job.copy_outputs(
                offsets, "unconfirmed", self._send_output, self._report_gap
            )

    async def _send(self, frame: bytes) -> int | None:
        try:
            return await self._streams.outputs[Stream.STDOUT](frame)
        except STREAM_GONE:
            self._session.end(Disconnected())
            await trio.sleep_forever()  # the session's end cancels this

    async def _receive_frames(self, stdin: trio.abc.ReceiveStream) -> None:
        """Nothing here waits on the job, so a heartbeat is never stuck behind unread input."""
        decoder, events = resumable.Decoder(from_server=False), 0
        try:
            while data := await stdin.receive_some():
                self._heard_at = trio.current_time()
                with Account(self._session.budget, len(data)):
                    for event in decoder.receive(data):
                        self._take_event(event)
                        if not (events := (events + 1) % _EVENTS_PER_TURN):
                            await wait_for_turn()
                self._changed.notify()
        except ProtocolError as error:
            raise StreamError(str(error)) from None
        except STREAM_GONE:
            pass
        if not self._has_said_goodbye:
            self._session.end(Disconnected())

    def _take_event(self, event: resumable.Data | resumable.Message) -> None:
        match event:
            case resumable.Hello() if not self._hello:
                self._hello = event
                self._received = self._taken = self._limit = event.stdin
            case _ if not self._hello:
                raise ProtocolError("the first resumable frame must be Hello")
            case resumable.Data(Stream.STDIN, data):
                self._received += len(data)
                if self._received > self._limit or self._input_ended:
                    raise ProtocolError("the client has sent more input than it was allowed to")
                self._session.bytes_in += len(data)
                self._input += data
                self._account.add(len(data))
            case resumable.Ack(stdout, stderr):
                self._acked = {Stream.STDOUT: stdout, Stream.STDERR: stderr}
                self._acks += 1
            case resumable.EndOfInput():
                self._input_ended = True
            case resumable.Resize(size):
                self._size = size
            case resumable.Signal(number):
                self._signals.add(number)
            case resumable.Goodbye():
                self._has_said_goodbye = True
            case _:
                raise ProtocolError("the client has sent a resumable frame out of place")

    async def _keep_beating(self, interval: float) -> None:
        async with background() as nursery:
            nursery.start_soon(self._send_heartbeats, interval)
            # Counting intervals makes a pause of this process count as one, not as silence.
            silent = 0
            while silent <= resumable.SILENT_BEATS:
                heard_at = self._heard_at
                await trio.sleep(interval)
                silent = silent + 1 if heard_at == self._heard_at else 0
        self._session.end(Disconnected())

    async def _send_heartbeats(self, interval: float) -> None:
        while True:
            await trio.sleep(interval)
            await self._send(resumable.encode(resumable.Credit(self._taken, self._limit)))

    async def _keep_renewing(self, job: JobHandle, lease: float) -> None:
        while True:
            acks, (stdout, stderr) = self._acks, self._acked.values()
            await job.jobs.call(calls.Renew(job.status.id, stdout, stderr, lease))
            while acks == self._acks:
                await self._changed.wait()

    async def _apply_controls(self, job: JobHandle, hello: resumable.Hello) -> None:
        if hello.size and job.status.tty:
            redraw = job.is_rejoined and not hello.resuming
            await job.jobs.call(calls.ResizeJob(job.status.id, hello.size, redraw))
        while True:
            if size := self._size:
                self._size = None
                if self._recording:
                    await self._recording.resize(size)
                await job.jobs.call(calls.ResizeJob(job.status.id, size))
            elif self._signals:
                await job.jobs.call(calls.SignalJob(job.status.id, self._signals.pop()))
            else:
                await self._changed.wait()

    async def _send_output(
        self, stream: Stream, offset: int, data: bytes | bytearray
    ) -> int | None:
        while offset > self._acked[stream] + resumable.OUTPUT_WINDOW:
            await self._changed.wait()
        if self._recording:
            await self._recording.output(data)
        view, room = memoryview(data), None
        for start in range(0, len(view), _MAX_DATA):
            piece = view[start : start + _MAX_DATA]
            self._session.bytes_out += len(piece)
            room = await self._send(resumable.encode_data(stream, piece))
        return room

    async def _report_gap(self, stream: Stream, size: int) -> None:
        await self._send(resumable.encode(resumable.Gap(stream, size)))

    async def _copy_input(self, job: JobHandle, hello: resumable.Hello) -> None:
        append = job.status.tty or self._verb.append_stdin
        writing = job.writing(hello.writer, hello.stdin, append=append)
        async with writing as writer, background() as nursery:
            nursery.start_soon(self._follow_turn, job, writer, hello)
            offset = hello.stdin
            while True:
                # Once the turn is over, the input is dropped and confirmed, so the client goes on.
                await self._grant(offset if writer.is_over else min(offset, writer.state.taken))
                if data := self._input:
                    self._input = bytearray()
                    if self._recording:
                        await self._recording.input(data)
                    await writer.send(data)
                    self._account.add(-len(data))
                    offset += len(data)
                    del data
                elif self._input_ended and not (job.status.tty or writer.has_ended):
                    await writer.end()
                elif self._taken == (offset if writer.is_over else min(offset, writer.state.taken)):
                    await self._changed.wait()

    async def _follow_turn(
        self, job: JobHandle, writer: InputWriter, hello: resumable.Hello
    ) -> None:
        while not writer.is_over:
            await writer.wait_for_change(in_taken=True)
            if writer.is_over and not writer.state.ended:
                if writer.state.writer == hello.writer:  # one of the two connections is a dead one
                    raise Unavailable("the client has connected again")
                if job.status.tty or self._verb.append_stdin:
                    raise taken_over(job.status)
            self._changed.notify()

    async def _grant(self, taken: int) -> None:
        if taken != self._taken or taken == self._limit:
            window = _READS_IN_WINDOW * self._session.budget.read_size(limits.FRAME)
            self._taken, self._limit = taken, max(self._limit, taken + window)
            await self._send(resumable.encode(resumable.Credit(taken, self._limit)))
