"""Carrying out a built-in command for an ordinary Kubernetes client."""

import re
import signal
from contextlib import suppress
from dataclasses import replace

import trio

from streamsrv.common.errors import StreamError
from streamsrv.common.tasks import background, first_error
from streamsrv.protocols.remotecommand import Stream, TerminalSize
from streamsrv.protocols.status import Exited
from streamsrv.server.jobs import calls
from streamsrv.server.jobs.spool import OUTPUTS
from streamsrv.server.session.job import JobClient, WriteNowait

from . import listing, verbs
from .streams import InputWriter, JobHandle, taken_over
from .target import JobTarget

# An API server that translates WebSocket ends stdin when it loses its client, and disconnects just
# after. A job's input cannot be opened again, so it allows longer for that than a plain exec.
_END_OF_INPUT_DELAY = 0.5
_CTRL_C = b"\x03"
# A terminal would answer these again in a replay, and the answers would be typed into the job.
_TERMINAL_QUERIES = re.compile(rb"\x1b\[[0-9>?=]*[cn]|\x1b\][0-9;]+\?(?:\x07|\x1b\\)")


class BuiltinCommand:
    """One built-in command. To its `Attachment` it stands in for a job, and is used as one is.

    It ends with its session. Any job that it has started or joined goes on.
    """

    is_shared = uses_toolbox = False
    has_terminal = False  # it calls `start_recording` once it knows that its job has one

    def __init__(self, target: JobTarget, verb: verbs.Verb, nursery: trio.Nursery) -> None:
        self.error_context = target.session.request.command[0][:40]
        self.input_ended = trio.Event()
        self._target = target
        self._session = target.session
        self._stdio = target.session.request.stdio
        self._verb = verb
        self._nursery = nursery
        self._started = trio.Event()

    async def start(self, client: JobClient, size: TerminalSize | None) -> bool:
        self._client = client
        self._nursery.start_soon(self._run, size)
        await self._started.wait()
        return True

    def cancel_start(self) -> None:
        pass

    async def wait_exited(self) -> None:
        pass

    async def wait_input_read(self) -> None:
        pass

    async def detach(self) -> None:
        pass

    async def _run(self, size: TerminalSize | None) -> None:
        session = self._session
        with session.while_active(), session.failing_on_error(self.error_context), first_error():
            async with background() as self._tasks:
                code = await self._carry_out(size)
                await self._client.end_output()
                session.end(Exited(code))
        self._started.set()
        self.input_ended.set()

    async def _carry_out(self, size: TerminalSize | None) -> int:
        verb, target = self._verb, self._target
        if isinstance(verb, verbs.RunVerb):
            return await self._run_job(verb, size)
        self._started.set()
        self._ignore_input()
        match verb:
            case verbs.Mistake(message=message):
                self._session.fail(message)
            case verbs.HelpVerb():
                await self._print(verbs.HELP)
            case verbs.JobsVerb(json=json):
                await self._print(
                    (listing.as_json if json else listing.as_table)(await target.list())
                )
            case verbs.AttachVerb():
                return await self._watch(await target.find(verb.job), verb)
            case verbs.WaitVerb():
                return await (await target.find(verb.job)).exit_code()
            case verbs.KillVerb(signal=number):
                job = await target.find(verb.job)
                await job.jobs.call(calls.SignalJob(job.status.id, number))
            case verbs.RemoveVerb():
                job = await target.find(verb.job)
                await job.jobs.call(calls.RemoveJob(job.status.id))
        return 0

    async def _run_job(self, verb: verbs.RunVerb, size: TerminalSize | None) -> int:
        job = await self._target.start(verb, replace(self._stdio, size=size))
        self._started.set()
        if verb.detach:
            if self._stdio.stdin and not job.status.tty:
                await self._copy_input(job, verb)
            if job.status.state == "failed":
                await job.exit_code()
            if verb.has_made_up_name:
                await self._print(f"{verb.job}\n")
            return 0
        await self._prepare_output(job, size)
        if self._stdio.stdin:
            self._tasks.start_soon(self._copy_input, job, verb)
        if self._stdio.tty and job.status.tty:
            self._tasks.start_soon(self._copy_sizes, job, size)
        offsets = dict.fromkeys(OUTPUTS, 0)
        if self._stdio.tty and job.recent_offset:
            offsets[Stream.STDOUT] = job.recent_offset
            await self._notify(f"{job.recent_offset} bytes of earlier output are not shown")
        return await job.copy_outputs(offsets, "owner", self._send_output, self._report_gap)

    async def _watch(self, job: JobHandle, verb: verbs.AttachVerb) -> int:
        offsets = {Stream.STDOUT: verb.stdout_offset, Stream.STDERR: verb.stderr_offset}
        for stream, offset in offsets.items():
            if offset > (length := job.status.output_bytes(stream)):
                raise StreamError(
                    f"job {verb.job} has written {length} bytes to {stream.name.lower()}, "
                    f"so there is no offset {offset}"
                )
        await self._prepare_output(job, None)
        wanted = {stream: offset for stream, offset in offsets.items() if self._is_wanted(stream)}
        return await job.copy_outputs(wanted, "watcher", self._send_output, self._report_gap)

    async def _prepare_output(self, job: JobHandle, size: TerminalSize | None) -> None:
        self._job = job
        if job.status.tty:
            await self._client.start_recording(size)

    def _is_wanted(self, stream: Stream) -> bool:
        stdio = self._stdio
        return stdio.stdout if stream is Stream.STDOUT or stdio.tty else stdio.stderr

    async def _send_output(
        self, stream: Stream, offset: int, data: bytes | bytearray
    ) -> int | None:
        job = self._job
        if self._stdio.tty and job.status.tty:
            replayed = max(0, job.status.stdout_bytes - offset) if job.is_rejoined else 0
            data = _TERMINAL_QUERIES.sub(b"", data[:replayed]) + data[replayed:]
            return await self._client.send_output(stream, data)
        return await self._send(stream, data)

    async def _send(self, stream: Stream, data: bytes | bytearray) -> int | None:
        """A client with a terminal has one output, and expects the newlines of a terminal."""
        if self._stdio.tty:
            stream, data = Stream.STDOUT, data.replace(b"\n", b"\r\n")
        return await self._client.send_output(stream, data)

    async def _print(self, text: str) -> None:
        await self._send(Stream.STDOUT, text.encode())

    async def _notify(self, text: str) -> None:
        if not self._is_wanted(Stream.STDERR):
            raise StreamError(text)
        await self._send(Stream.STDERR, f"streamsrv: {text}\n".encode())

    async def _report_gap(self, stream: Stream, size: int) -> None:
        if self._is_wanted(stream):
            await self._notify(f"a gap: {size} bytes of {stream.name.lower()} are no longer kept")

    def _ignore_input(self) -> None:
        if self._stdio.stdin:
            self._tasks.start_soon(self._drop_input)

    async def _drop_input(self) -> None:
        """A raw terminal makes no signal of Ctrl-C, and its user would have no way to leave."""
        while data := await self._receive_input():
            if self._stdio.tty and _CTRL_C in data:
                self._session.end(Exited(128 + signal.SIGINT))

    async def _receive_input(self, write_nowait: WriteNowait | None = None) -> bytes | bytearray:
        if (data := await self._client.receive_input(write_nowait)) is None:
            await trio.sleep_forever()  # a cut is no end of the input; it ends the session instead
        return data

    async def _copy_input(self, job: JobHandle, verb: verbs.RunVerb) -> None:
        if not job.status.stdin:
            await self._notify(f"job {verb.job} was started without -i, so it reads no input")
            return await self._drop_input()
        # What is typed is new, where a file or a pipe is sent again from its start.
        append = verb.append_stdin or self._stdio.tty or job.status.tty
        # Input that is sent again takes over only once it comes, which spares a short job a call.
        data = None if append else await self._receive_input()
        writing = job.writing(self._session.request.id, 0, append=append)
        async with writing as writer, background() as nursery:
            if append:
                nursery.start_soon(self._end_at_takeover, job, writer)
                data = await self._receive_input(writer.send_nowait)
            while data:
                with self._client.open_buffers() as buffers:
                    buffers.add(len(data))
                    await writer.send(data)
                del data  # so that an idle session holds no buffer
                data = await self._receive_input(writer.send_nowait)
            if not (job.status.tty or self._stdio.tty):
                await trio.sleep(_END_OF_INPUT_DELAY * self._session.request.is_translated)
                await writer.end()

    async def _end_at_takeover(self, job: JobHandle, writer: InputWriter) -> None:
        while not writer.is_over:
            await writer.wait_for_change(in_taken=False)
        if not writer.state.ended:
            raise taken_over(job.status)

    async def _copy_sizes(self, job: JobHandle, size: TerminalSize | None) -> None:
        redraw = job.is_rejoined
        while size := size or await self._client.receive_size():
            with suppress(StreamError):  # the output's task reports what has become of the job
                await job.jobs.call(calls.ResizeJob(job.status.id, size, redraw))
            size, redraw = None, False
