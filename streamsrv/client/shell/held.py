"""One exec that runs the script of `script.py`, and the commands that pass through it."""

import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress

import trio

from streamsrv.client.sections import Sections
from streamsrv.client.wrapped import SIGKILL
from streamsrv.common.errors import NoExitCode, NoSuchProgram, StreamError, Unsupported
from streamsrv.common.limits import KiB
from streamsrv.common.process import Process
from streamsrv.common.tasks import STREAM_GONE
from streamsrv.protocols.remotecommand import Stdio
from streamsrv.wire.remote.conversation import OutputHead, copy_output, read_line
from streamsrv.wire.remote.wrapper import NotStarted, OpenCommand
from . import script

SignalPid = Callable[[str, Sequence[int]], Awaitable[bool]]

_CHUNK = 1024 * KiB
# In seconds
_CLOSE_TIMEOUT = 5
_LAST_OUTPUT_TIMEOUT = 2  # after SIGKILL, for a child that has left the process group


class HeldExec:
    """A shell's exec. Its `Shell` runs `run` in a task, and uses `command` for one at a time."""

    def __init__(self, open_command: OpenCommand, signal: SignalPid) -> None:
        self.is_usable = True
        self.signal_pid = signal
        self._open_command = open_command
        self._password, self._marker = secrets.token_hex(8), secrets.token_hex(24).encode()
        self._failure: StreamError = NoExitCode("the shell has been closed")
        self._scope = trio.CancelScope()
        self._waiting = trio.CancelScope()
        self._user = trio.CancelScope()  # around the block of `command`
        self._command: ShellProcess | None = None  # until it is known to have ended

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        """Raises only before it has started. After that, a failure goes to the command."""
        has_started = False
        try:
            with self._scope:
                argv = script.shell_command(self._password)
                async with self._open_command(argv, Stdio(stdin=True)) as process:
                    await self._greet(process)
                    has_started = self._scope.shield = True
                    task_status.started()
                    await self._hold(process)
        except NoSuchProgram:
            raise Unsupported("a shell needs sh in the image, or the node's toolbox") from None
        except StreamError as error:
            if not has_started:
                raise
            self._failure = error
        finally:
            self.is_usable = False
            self._user.cancel()

    def close(self) -> None:
        """Have `run` kill a command that has not ended, and return."""
        if self.is_usable:
            self.is_usable = False
            self._user.cancel()
            self._waiting.cancel()
            self._scope.relative_deadline = _CLOSE_TIMEOUT

    async def _greet(self, process: Process) -> None:
        assert process.stdin and process.stdout and process.stderr
        self.stdin = process.stdin
        self.stdout = Sections(process.stdout, self._marker)
        self.stderr = Sections(process.stderr, self._marker)
        with suppress(EOFError, *STREAM_GONE):
            await self.stdin.send_all(self._marker + b"\n")
            await self.stdout.next_text()
            return
        errors = OutputHead()
        await copy_output(process.stderr, errors.add, trio.Event())
        failure = errors.failure("sh", code := await process.wait())
        if code == script.LACKS_TOOLS:
            raise Unsupported(f"{failure}, which a shell needs; the node's toolbox may help")
        raise failure

    async def _hold(self, process: Process) -> None:
        with self._waiting:
            code = await process.wait()
            raise NoExitCode(f"the shell has ended with code {code} before its command did")
        if self._command:
            await self._command.kill()
        with suppress(*STREAM_GONE):
            await self.stdin.aclose()
        if not self._command:
            await process.wait()  # leaving earlier is audited as a disconnect

    @asynccontextmanager
    async def command(self, words: Sequence[str], stdio: Stdio) -> AsyncIterator["ShellProcess"]:
        """Leaving the block before the command has ended kills it, and closes this exec."""
        request = script.encode_request(self._password, words, has_input=stdio.stdin)
        process = self._command = ShellProcess(self, has_input=stdio.stdin)
        try:
            with trio.CancelScope() as self._user:
                await self.send(request)
                await process.read_pid()
                yield process
                await process.stdout.aclose()
            if self._user.cancelled_caught:
                raise self._failure
        finally:
            if process.has_ended:
                self._command = None
            if not process.is_in_step:
                self.close()

    async def send(self, data: bytes) -> None:
        with suppress(*STREAM_GONE):
            return await self.stdin.send_all(data)
        await trio.sleep_forever()  # until `run` has found out why

    async def receive(self, sections: Sections, most: int | None = None) -> bytes:
        with suppress(EOFError, *STREAM_GONE):
            return await sections.receive_some(most)
        await trio.sleep_forever()


class ShellProcess(Process):
    """One command of a shell. Its `HeldExec` owns it. `wait` returns once stderr has been read."""

    can_signal = False
    stdout: "_SectionStream"
    stderr: "_SectionStream"

    def __init__(self, held: HeldExec, *, has_input: bool) -> None:
        self.stdin = self._input = _ChunkedInput(held) if has_input else None
        self.stdout = _SectionStream(held, held.stdout)
        self.stderr = _SectionStream(held, held.stderr)
        self._held = held
        self._pid: str | None = None  # empty if it has not started
        self._code: int | None = None
        self._was_signalled = False

    @property
    def has_ended(self) -> bool:
        return self._code is not None or self._pid == ""

    @property
    def is_in_step(self) -> bool:
        """Whether the shell is sure to be at the start of the next command."""
        if self._code is None or not self.stdout.has_marker:
            return False
        # SIGKILL may have ended the feeder too, in the middle of a chunk.
        is_killed = self._was_signalled or self._code == 128 + SIGKILL
        return not self._input or (self._input.has_ended and not is_killed)

    async def read_pid(self) -> None:
        line = await read_line(self)
        self._pid = line if line.isdecimal() else ""
        if not self._pid:
            if not self._input:  # then the shell can go on
                await self.stderr.aclose()
                await self.stdout.aclose()
                await self.wait()
            raise NotStarted(line)

    async def wait(self) -> int:
        await self.stderr.ended.wait()
        if self._code is None and self.stderr.has_marker:
            text = b""
            while data := await self._held.receive(self._held.stderr):
                text += data[:8]
            self._code = int(text) if text.isdigit() else 128 + SIGKILL
        return 128 + SIGKILL if self._code is None else self._code

    async def signal(self, signals: Sequence[int]) -> bool:
        """Signal its process group. False if the command has ended."""
        if self._pid is None or (self.has_ended and not self._was_signalled):
            return False
        self._was_signalled = True
        await self._held.signal_pid(self._pid, signals)
        if SIGKILL in signals:
            for output in self.stdout, self.stderr:
                output.give_up_after(_LAST_OUTPUT_TIMEOUT)
        return True

    async def kill(self) -> None:
        with suppress(NotStarted):
            if self._pid is None:
                await self.read_pid()
            await self.signal([SIGKILL])


class _SectionStream(trio.abc.ReceiveStream):
    """A command's stdout or stderr: what comes before the next marker."""

    def __init__(self, held: HeldExec, sections: Sections) -> None:
        self.ended = trio.Event()
        self.has_marker = False
        self._held = held
        self._sections = sections
        self._reading = trio.CancelScope()

    def give_up_after(self, seconds: float) -> None:
        self._reading.deadline = trio.current_time() + seconds

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        if self.ended.is_set():
            return b""
        data = b""
        with trio.CancelScope(deadline=self._reading.deadline) as self._reading:
            data = await self._held.receive(self._sections, max_bytes)
            self.has_marker = not data
        if not data:
            self.ended.set()
        return data

    async def aclose(self) -> None:
        """Discard the rest."""
        while await self.receive_some():
            pass


class _ChunkedInput(trio.abc.SendStream):
    """A command's stdin. The command does not end before this is closed."""

    def __init__(self, held: HeldExec) -> None:
        self.has_ended = False
        self._held = held

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        view = memoryview(data)
        for start in range(0, len(view), _CHUNK):
            await self._held.send(script.encode_chunk(view[start : start + _CHUNK]))

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.checkpoint()

    async def aclose(self) -> None:
        if not self.has_ended:
            await self._held.send(script.encode_chunk(b""))
            self.has_ended = True
