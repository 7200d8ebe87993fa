"""A command is a `Process` and the one pump that copies its streams. It knows of no connection."""

import signal
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from typing import Protocol

import trio

from streamsrv.common.errors import StreamError
from streamsrv.common.options import TIMED_OUT
from streamsrv.common.process import Process
from streamsrv.common.tasks import STREAM_GONE, background
from streamsrv.protocols.remotecommand import Stream
from streamsrv.server.unix.drain import OutputDrain
from streamsrv.server.unix.groups import terminate
from streamsrv.server.unix.pipes import NowaitStream, PipeReader, PipeWriter
from streamsrv.server.unix.sink import OutputSink
from .buffers import CommandBuffers

# In seconds
_LAST_OUTPUT_TIMEOUT = 2  # after a terminal's command has exited, or a timeout has killed one
_OUTPUT_AFTER_FAILURE_TIMEOUT = 1
HANGUP_TIMEOUT = 2  # for a command to act on being hung up
_CUT_INPUT_TIMEOUT = 8  # after that, until one that still waits for cut input is killed

# Writes what it can of these pieces to stdin without waiting, and returns that number of bytes
WriteNowait = Callable[[Sequence[bytes | bytearray | memoryview]], int]


class FarEnd(Protocol):
    """Where a command's output goes and its input comes from: a client, or a job's files."""

    async def send_output(self, stream: Stream, data: bytes | bytearray) -> int | None:
        """The pump reads no more of `stream` until this returns, and then at most the result."""

    async def receive_input(self, write_nowait: WriteNowait | None) -> bytes | bytearray | None:
        """The next input that was not given to `write_nowait`.

        Empty at the end of the input, and None if it was cut before its end.
        """


@dataclass(frozen=True, kw_only=True)
class Rules:
    """What ends a command, besides its exit and the end of its output."""

    reads_input: bool
    has_terminal: bool
    ends_at_exit: bool  # as on a terminal: it does not wait for children that hold its output
    timeout: float | None = None
    drain_timeout: float = 0
    hangup_signal: int | None = None  # what it gets when its far end has gone


class Command:
    """A running command. `pumping` owns it, and yields it to the owner of the far end.

    It is finished once it has exited and its output has ended. Only the end of the input closes
    its stdin. If the input is cut, stdin stays open while the command is signalled, so that it
    cannot take a part for the whole.
    """

    def __init__(
        self, process: Process, far_end: FarEnd, rules: Rules, buffers: CommandBuffers
    ) -> None:
        self.exited = trio.Event()
        self.input_ended = trio.Event()  # the input has ended or was cut, or nothing needs it
        self._process = process
        self._far_end = far_end
        self._rules = rules
        self._buffers = buffers
        streams = {Stream.STDOUT: process.stdout, Stream.STDERR: process.stderr}
        self._outputs = {kind: OutputDrain(stream) for kind, stream in streams.items() if stream}
        self._stdin = process.stdin
        self._has_had_input = False
        self._is_overdue = False
        self._is_hung_up = False
        self._finished = trio.Event()
        self._result: int | Exception | None = None
        self._has_result = trio.Event()

    @property
    def reads_input(self) -> bool:
        """False once its stdin is closed, by either side."""
        return self._stdin is not None

    async def result(self) -> int:
        """The exit code, after all of the output. A failure is raised as soon as it is known."""
        await self._has_result.wait()
        if isinstance(self._result, Exception):
            raise self._result
        assert self._result is not None
        return self._result

    async def hang_up(self) -> None:
        """The far end has gone. Returns when there is no more reason to hold the streams."""
        if self._finished.is_set():
            return
        self._signal_hangup()
        if self._rules.hangup_signal is None:
            await self.input_ended.wait()
            if not self._has_had_input:
                await self._close_input()
            await self.exited.wait()
        with trio.move_on_after(HANGUP_TIMEOUT):
            await self._finished.wait()
        if self._awaits_cut_input():
            with trio.move_on_after(_CUT_INPUT_TIMEOUT), suppress(*STREAM_GONE):
                if isinstance(self._stdin, PipeWriter):
                    await self._stdin.wait_until_no_reader()
                else:
                    await self.exited.wait()
        if self._rules.timeout and not self._awaits_cut_input():
            await self._finished.wait()  # one that ignores SIGHUP has the rest of its time

    async def kill(self) -> None:
        """End it and its process group, whatever it ignores. SIGHUP lets a shell tell its jobs."""
        if not self._finished.is_set():
            self._is_hung_up = True
            self._signal(signal.SIGHUP)
            self._signal(signal.SIGCONT)
            with trio.move_on_after(HANGUP_TIMEOUT):
                await self._finished.wait()
            self._signal(signal.SIGKILL)

    def _signal_hangup(self) -> None:
        if self._is_hung_up:
            return
        self._is_hung_up = True
        is_input_cut = self._awaits_cut_input()
        # What a command has left running is a daemon, and as under ssh it gets no signal.
        if self._rules.hangup_signal and (is_input_cut or not self.exited.is_set()):
            self._signal(self._rules.hangup_signal)
            self._signal(signal.SIGCONT)  # or a stopped one would miss SIGHUP
        if is_input_cut and isinstance(self._stdin, PipeWriter):
            self._stdin.kill_on_close()

    def _awaits_cut_input(self) -> bool:
        """Whether closing stdin now would give EOF to a process that has had a part of its input.

        Only a pipe shows the command's children too. One that cannot be killed does not count.
        """
        if not (self._is_hung_up and self._stdin and self._has_had_input):
            return False
        if self._rules.has_terminal or not self._process.can_signal:
            return False
        if isinstance(self._stdin, PipeWriter):
            return self._stdin.has_reader()
        return not self.exited.is_set()

    def _signal(self, number: int) -> None:
        if self._process.can_signal:
            with self._failing_on_error():
                self._process.send_signal(number)

    def _set_result(self, result: int | Exception) -> None:
        if self._result is None:
            self._result = result
            self._has_result.set()

    @contextmanager
    def _failing_on_error(self) -> Iterator[None]:
        try:
            yield
        except (StreamError, OSError) as error:
            self._set_result(error)

    def _start(self, nursery: trio.Nursery) -> None:
        self._buffers.adopt(self._process, nursery)
        nursery.start_soon(self._pump_output)
        if self._rules.reads_input:
            nursery.start_soon(self._pump_input)
        else:
            self.input_ended.set()
        if self._rules.timeout:
            nursery.start_soon(self._enforce_timeout, self._rules.timeout)

    async def _release(self, sink: OutputSink) -> None:
        """Make it safe to close the streams, whether or not the command has finished."""
        is_finished = self._finished.is_set()
        if not is_finished:
            self._signal_hangup()
        is_unwatched = bool(self._rules.timeout) and not is_finished
        if self._awaits_cut_input() or self._is_overdue or is_unwatched:
            self._signal(signal.SIGKILL)
        if not self._rules.has_terminal:
            for pipe in self._pipes_with_writers():
                await sink.adopt(pipe)

    def _pipes_with_writers(self) -> list[PipeReader]:
        streams = self._process.stdout, self._process.stderr
        return [pipe for pipe in streams if isinstance(pipe, PipeReader) and pipe.has_writer()]

    async def _pump_output(self) -> None:
        result: int | Exception
        async with trio.open_nursery() as copying:
            for kind, output in self._outputs.items():
                copying.start_soon(self._copy_output, kind, output)
            try:
                result = await self._process.wait()
            except (StreamError, OSError) as error:
                result = error
                copying.cancel_scope.relative_deadline = _OUTPUT_AFTER_FAILURE_TIMEOUT
            self.exited.set()
            if self._rules.ends_at_exit:
                self._limit_output(_LAST_OUTPUT_TIMEOUT)
            elif self._rules.drain_timeout:
                self._limit_output(self._rules.drain_timeout)
        self._set_result(self._judge(result) if isinstance(result, int) else result)
        self._finished.set()
        self.input_ended.set()

    def _judge(self, code: int) -> int | StreamError:
        was_cut = any(output.was_cut for output in self._outputs.values())
        if self._is_overdue:
            return TIMED_OUT
        if not was_cut or self._rules.ends_at_exit:
            return code
        if not self._rules.drain_timeout:  # so it was the timeout that cut the output
            return TIMED_OUT
        return StreamError(
            f"the command exited with code {code}, but its children still held its output open "
            f"after the server's --drain-timeout of {self._rules.drain_timeout:g}s, which cut it"
        )

    def _limit_output(self, seconds: float) -> None:
        for output in self._outputs.values():
            output.limit(seconds)

    async def _enforce_timeout(self, seconds: float) -> None:
        with trio.move_on_after(seconds):
            await self._finished.wait()
            return
        # A command that only waits for its client to read the last output has ended in time.
        has_children = not self._rules.ends_at_exit and self._pipes_with_writers()
        if has_children or not self.exited.is_set():
            self._is_overdue = True
            await terminate(self._signal)
        self._limit_output(_LAST_OUTPUT_TIMEOUT)  # for a child that has left the process group

    async def _copy_output(self, kind: Stream, output: OutputDrain) -> None:
        size = None
        with self._failing_on_error(), suppress(*STREAM_GONE):  # `Process.wait` says why it broke
            while data := await output.receive_some(size):
                self._buffers.add(len(data))
                size = await self._far_end.send_output(kind, data) or size
                self._buffers.add(-len(data))
                del data  # so that an idle command holds no buffer

    async def _pump_input(self) -> None:
        shortcut = self._write_nowait if isinstance(self._stdin, NowaitStream) else None
        with self._failing_on_error():
            while data := await self._far_end.receive_input(shortcut):
                self._has_had_input = True
                self._buffers.add(len(data))
                try:
                    if self._stdin:
                        await self._stdin.send_all(data)
                except STREAM_GONE:
                    self._stdin = None  # the command has closed its stdin; drop further input
                self._buffers.add(-len(data))
                del data
            if data is not None:
                await self._close_input()
        self.input_ended.set()

    def _write_nowait(self, pieces: Sequence[bytes | bytearray | memoryview]) -> int:
        """Runs in the connection's reader, which saves a copy and a task switch."""
        self._has_had_input = True
        try:
            return self._stdin.send_nowait(pieces) if isinstance(self._stdin, NowaitStream) else 0
        except STREAM_GONE:
            return 0

    async def _close_input(self) -> None:
        stdin, self._stdin = self._stdin, None
        if isinstance(stdin, PipeWriter):
            stdin.unguard()
        if stdin:
            with suppress(*STREAM_GONE):
                await stdin.aclose()


@asynccontextmanager
async def pumping(
    process: Process, far_end: FarEnd, rules: Rules, buffers: CommandBuffers, sink: OutputSink
) -> AsyncIterator[Command]:
    """Copy the streams of `process` within the block. The caller closes them afterwards.

    A command that has not finished by then is hung up. Its output goes to `sink` from then on.
    """
    command = Command(process, far_end, rules, buffers)
    try:
        async with background() as nursery:
            command._start(nursery)
            yield command
    finally:
        await command._release(sink)
