"""The client's side of `streamsrv:run --resumable`. `protocols/resumable.py` has the frames."""

import secrets
from collections.abc import Callable
from contextlib import suppress

import trio

from streamsrv.common import limits
from streamsrv.common.errors import StreamError, Unavailable
from streamsrv.common.process import Process
from streamsrv.common.tasks import STREAM_GONE, Notifier, background
from streamsrv.protocols import resumable
from streamsrv.protocols.errors import ProtocolError
from streamsrv.protocols.remotecommand import Stdio, Stream, TerminalSize
from streamsrv.wire.remote.command import Explain
from .streams import CountedOutput, KeptInput

_ACK_EVERY = 128 * limits.KiB  # less than the lead that the server lets a terminal's output have
_MAX_DATA = limits.FRAME - resumable.HEAD_SIZE


class NotGreeted(StreamError):
    """Something other than streamsrv has answered, or has tried to run the built-in command."""


class ResumingProcess(Process):
    """A command whose streams go on over one connection after another.

    `reconnecting.open_resuming` owns it, and calls `carry` for each connection, one at a time.
    `notice` is told of each gap in the output.
    """

    def __init__(
        self, stdio: Stdio, reconnect: float, notice: Callable[[str], None], explain: Explain
    ) -> None:
        self.changed = Notifier()  # for all of the state below
        self.starts = 0  # on how many connections the server has confirmed that the job exists
        self.result: resumable.Result | None = None
        self.was_greeted = False
        self.is_leaving = False
        self.heard_at = trio.current_time()
        self._input = KeptInput(self.changed)
        self._outputs = {
            Stream.STDOUT: CountedOutput(self.changed, is_wanted=stdio.stdout),
            Stream.STDERR: CountedOutput(self.changed, is_wanted=stdio.stderr and not stdio.tty),
        }
        self.stdin = self._input if stdio.stdin else None
        self.stdout = self._outputs[Stream.STDOUT] if stdio.stdout else None
        self.stderr = self._outputs[Stream.STDERR] if stdio.stderr and not stdio.tty else None
        self._reconnect = reconnect
        self._interval = resumable.heartbeat_interval(reconnect)
        self._notice = notice
        self._explain = explain
        self._writer = secrets.token_hex(16)
        self._size = stdio.size
        self._messages: list[resumable.Message] = []  # not yet sent
        self._input_limit = 0

    async def wait(self) -> int:
        await trio.lowlevel.checkpoint()
        while not self.result:
            await self.changed.wait()
        if self.result.exit_code is None:
            raise self._explain(self.result.failure)
        return self.result.exit_code

    async def resize(self, size: TerminalSize) -> None:
        self._size = size
        self.changed.notify()
        await trio.lowlevel.checkpoint()

    def send_signal(self, signal: int) -> None:
        """A signal is sent once, so a cut at that very moment can lose it."""
        if (message := resumable.Signal(int(signal))) not in self._messages:
            self._messages.append(message)
        self.changed.notify()

    def leave(self) -> None:
        self.is_leaving = True
        self.changed.notify()

    def finish(self, result: resumable.Result) -> None:
        if not self.result:
            self.result, self._input.is_refused = result, True
            for output in self._outputs.values():
                output.finish(is_whole=result.exit_code is not None)
            self.changed.notify()

    async def carry(self, exec_: Process) -> None:
        """Use an exec of `streamsrv:run --resumable`. Raises unless it brings the result."""
        assert exec_.stdin and exec_.stdout
        self._input_limit = 0
        async with background() as nursery:
            nursery.start_soon(self._send_frames, exec_.stdin)
            nursery.start_soon(self._watch_for_silence)
            is_greeted = await self._receive_frames(exec_.stdout)
            if self.result or self.is_leaving:
                return
            code = await exec_.wait()
        if code and not is_greeted:
            raise NotGreeted(f"it exited with code {code}")
        raise Unavailable("the connection was closed")

    async def _receive_frames(self, stream: trio.abc.ReceiveStream) -> bool:
        decoder = resumable.Decoder(from_server=True)
        try:
            with suppress(*STREAM_GONE):
                async for data in stream:
                    self.heard_at = trio.current_time()
                    for event in decoder.receive(data):
                        self._take(event)
                    self.was_greeted |= decoder.is_greeted
                    self.changed.notify()
        except ProtocolError as error:
            if not decoder.is_greeted:
                raise NotGreeted(str(error)) from None
            self.finish(resumable.Result(failure=str(error)))
        return decoder.is_greeted

    def _take(self, event: resumable.Data | resumable.Message) -> None:
        match event:
            case resumable.Data(stream, data) if stream in self._outputs:
                self._outputs[stream].add(data)
            case resumable.Gap(stream, size) if stream in self._outputs:
                self._outputs[stream].received += size
                self._notice(f"a gap: {size} bytes of {stream.name.lower()} are left out")
            case resumable.Credit(taken, limit, checksum):
                self._input.confirm(taken, checksum)
                self._input_limit = limit
            case resumable.Started():
                self.starts += 1
            case resumable.Result():
                if event.notice:
                    self._notice(event.notice)
                self.finish(event)
            case _:
                raise ProtocolError("the server has sent a resumable frame out of place")

    async def _watch_for_silence(self) -> None:
        """Counting intervals makes a pause of this process count as one, not as silence."""
        silent = 0
        while silent < resumable.SILENT_BEATS:
            heard_at = self.heard_at
            await trio.sleep(self._interval)
            silent = silent + 1 if heard_at == self.heard_at else 0
        raise Unavailable(f"the server was silent for {silent * self._interval:.3g} s")

    async def _send_frames(self, link: trio.abc.SendStream) -> None:
        async def send(message: resumable.Message) -> None:
            await link.send_all(resumable.encode(message))

        kept, outputs = self._input, self._outputs.values()
        sent, size, has_sent_end = kept.confirmed, self._size, False
        acked, ack_at = 0, 0.0
        stdout, stderr = (output.received for output in outputs)
        resuming = bool(self.starts)
        with suppress(*STREAM_GONE):  # `_receive_frames` sees that too
            await send(
                resumable.Hello(
                    self._writer,
                    self._reconnect,
                    resuming,
                    sent,
                    stdout,
                    stderr,
                    size,
                    kept.checksum,
                )
            )
            while not (self.result or self.is_leaving):
                passed_on = [output.passed_on for output in outputs]
                if sum(passed_on) - acked >= _ACK_EVERY or trio.current_time() >= ack_at:
                    acked, ack_at = sum(passed_on), trio.current_time() + self._interval
                    await send(resumable.Ack(*passed_on))
                elif self._size and self._size != size:
                    size = self._size
                    await send(resumable.Resize(size))
                elif self._messages and self.starts:
                    await send(self._messages.pop(0))
                elif (end := min(kept.length, self._input_limit, sent + _MAX_DATA)) > sent:
                    piece, sent = kept.piece(sent, end), end
                    await link.send_all(resumable.encode_data(Stream.STDIN, piece))
                elif kept.has_ended and sent == kept.length and not has_sent_end:
                    has_sent_end = True
                    await send(resumable.EndOfInput())
                else:
                    with trio.move_on_at(ack_at):
                        await self.changed.wait()
            await send(resumable.Goodbye())
