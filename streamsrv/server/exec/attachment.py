"""Joining one client to a command, in either framing."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from dataclasses import dataclass
from typing import Literal

import trio

from streamsrv.common import limits
from streamsrv.common.errors import StreamError
from streamsrv.common.process import Process
from streamsrv.common.tasks import STREAM_GONE, background, first_error
from streamsrv.protocols.remotecommand import Stream, TerminalSize
from streamsrv.protocols.status import Exited, Failed
from streamsrv.server.observe.recording import Recording, open_recording
from streamsrv.server.session.outcomes import (
    Completed,
    Disconnected,
    Dismissed,
    Outcome,
    failure_of,
)
from streamsrv.server.settings import Settings
from streamsrv.server.unix.pipes import PipeWriter
from streamsrv.server.unix.sink import OutputSink
from streamsrv.wire.transport.budget import Account
from .buffers import CommandBuffers
from .command import Command, Rules, WriteNowait, pumping
from .framing import ClientFraming


@dataclass(frozen=True, kw_only=True)
class Attachable:
    """A command that a client can be joined to. Nothing is started until `open` is entered.

    | `kind`    | The process is          | When the client leaves               |
    |-----------|-------------------------|--------------------------------------|
    | exec      | the client's own        | it gets the last input, and a signal |
    | container | a container's main one  | it gets the last input, and goes on  |
    | built-in  | a job's handle, or text | nothing happens                      |
    """

    kind: Literal["exec", "container", "built-in"]
    open: Callable[[], AbstractAsyncContextManager[Process]]
    has_terminal: bool = False
    size: TerminalSize | None = None
    timeout: float | None = None


class ClientLeaves(StreamError):
    """The user has typed the keys that leave a job. The text, if any, is for that user."""

    def __init__(self, code: int, text: str = "") -> None:
        super().__init__(text)
        self.code = code


class Attachment:
    """One client's part in a command, and that command's `FarEnd`. It owns the recording.

    Call `run` once, in a task that outlives the connection. `context` begins the message of a
    failure. `on_keep` is called if the command is left to run, which may take any time.
    """

    def __init__(
        self,
        framing: ClientFraming,
        context: str,
        settings: Settings,
        sink: OutputSink,
        on_keep: Callable[[], None],
    ) -> None:
        self._framing = framing
        self._session = framing.session
        self._context = context
        self._settings = settings
        self._sink = sink
        self._on_keep = on_keep
        self._recording: Recording | None = None

    async def run(self, find: Callable[[], Awaitable[Attachable]]) -> None:
        with self._session.failing_on_error(self._context), first_error():
            async with self._framing.running():
                try:
                    with first_error():
                        await self._serve(find)
                except (StreamError, OSError) as error:
                    await self._framing.finish(failure_of(error, f"{self._context}: "))

    async def _serve(self, find: Callable[[], Awaitable[Attachable]]) -> None:
        session = self._session
        self._target = target = await find()
        has_terminal = target.has_terminal or session.request.stdio.tty
        with trio.CancelScope() as starting, CommandBuffers(session.budget) as buffers:
            async with AsyncExitStack() as stack:
                self._recording = await stack.enter_async_context(
                    open_recording(
                        self._settings, session.request, target.size, has_terminal=has_terminal
                    )
                )
                if isinstance(session.outcome, Failed):
                    return
                nursery, has_started = await stack.enter_async_context(background()), trio.Event()
                nursery.start_soon(self._cancel_late_start, starting, has_started)
                self._process = process = await stack.enter_async_context(target.open())
                has_started.set()
                session.record_start(uses_toolbox=process.uses_toolbox)
                async with pumping(process, self, self._rules(), buffers, self._sink) as command:
                    if self._framing.has_terminal:
                        nursery.start_soon(self._copy_sizes)
                    with session.while_active():
                        await self._framing.finish(await self._outcome_of(command))
                    await self._leave(command)

    def _rules(self) -> Rules:
        target, settings = self._target, self._settings
        return Rules(
            reads_input=self._framing.has_input,
            has_terminal=target.has_terminal,
            ends_at_exit=target.has_terminal or target.kind == "container",
            timeout=target.timeout,
            drain_timeout=settings.drain_timeout if target.kind == "exec" else 0,
            hangup_signal=settings.disconnect_signal,
        )

    async def _cancel_late_start(self, starting: trio.CancelScope, has_started: trio.Event) -> None:
        """A command must not start after its client was told of a failure, or has long gone."""
        with self._session.while_active():
            await has_started.wait()
            return
        if isinstance(self._session.outcome, Disconnected) and self._target.kind != "built-in":
            if self._settings.on_disconnect == "keep":
                return
            await trio.sleep(self._framing.flush_timeout)  # it may send its input and close at once
        if not has_started.is_set():
            starting.cancel()

    async def _outcome_of(self, command: Command) -> Outcome:
        outcome: Outcome
        try:
            code = await command.result()
            outcome = Completed() if self._target.kind == "container" else Exited(code)
        except ClientLeaves as leaving:
            outcome = Exited(leaving.code)
            if str(leaving):
                await self._framing.notify(str(leaving))
        except (StreamError, OSError) as error:
            return failure_of(error, f"{self._context}: ")
        if self._recording:
            await self._recording.flush()
        return outcome

    async def _leave(self, command: Command) -> None:
        target = self._target
        if target.kind == "exec" and isinstance(self._session.outcome, Dismissed):
            await self._framing.flush_input(command, may_finish=False)
            return await command.kill()
        if target.kind != "built-in":
            may_finish = target.kind == "exec" and not target.has_terminal
            await self._framing.flush_input(command, may_finish=may_finish)
        if target.kind == "exec":
            if self._settings.on_disconnect == "keep":
                self._on_keep()
            await command.hang_up()

    async def send_output(self, stream: Stream, data: bytes | bytearray) -> int | None:
        framing, target = self._framing, self._target
        if self._recording and not self._session.outcome:
            await self._recording.add(stream, data)
        self._session.followers.send(data)
        if target.kind == "container":
            with trio.move_on_after(limits.ATTACH_STALL_TIMEOUT):
                return await framing.send_output(stream, data)
            # This client is holding up the container, and its other clients.
            raise StreamError(f"the client read nothing for {limits.ATTACH_STALL_TIMEOUT}s")
        if self._session.request.stdio.tty and not target.has_terminal:
            # The client's terminal is in raw mode, and has one output.
            stream, data = Stream.STDOUT, data.replace(b"\n", b"\r\n")
        return await framing.send_output(stream, data)

    async def receive_input(self, write_nowait: WriteNowait | None) -> bytes | bytearray | None:
        recording = (
            self._recording if self._recording and self._recording.takes(Stream.STDIN) else None
        )
        data = await self._framing.receive_input(None if recording else write_nowait)
        if data:
            if recording:
                with Account(self._session.budget, len(data)):
                    await recording.add(Stream.STDIN, data)
            return data
        stdin = self._process.stdin
        if self._session.outcome and isinstance(stdin, PipeWriter):
            if not self._target.has_terminal:
                # The flush is not over while input is unread, and a closed pipe would hide that.
                await stdin.wait_until_empty()
        # A container has no signal to wait for, and `stdinOnce` means until the client leaves.
        return b"" if self._target.kind == "container" else data

    async def _copy_sizes(self) -> None:
        with self._session.failing_on_error(self._context), suppress(*STREAM_GONE):
            while size := await self._framing.receive_size():
                if self._recording:
                    await self._recording.resize(size)
                await self._process.resize(size)
