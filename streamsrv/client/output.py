"""A command's streams and result, as the library's user gets them."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import trio

from streamsrv.common import limits
from streamsrv.common.errors import StreamError
from streamsrv.common.process import Process, ProxyProcess
from streamsrv.common.tasks import STREAM_GONE, Notifier, background
from streamsrv.wire.remote.conversation import CheckedOutput, converse
from .lines import Unread, as_bytes, as_text

T = TypeVar("T")

MAX_OUTPUT = 64 * limits.MiB
_STDERR_BUFFER = 16 * limits.MiB


class OutputTooLong(StreamError):
    """There is more output than the caller has allowed."""


@dataclass(frozen=True, slots=True)
class Result:
    """The exit code and the complete output of a finished command."""

    exit_code: int
    stdout: bytes
    stderr: bytes
    timed_out: bool = field(default=False, compare=False)  # whether its `timeout` has ended it


async def collect(process: Process, stdin: bytes | str | None, max_output: int) -> Result:
    """Give the process all its input, and gather its output until it exits."""
    stdout, stderr = bytearray(), bytearray()

    async def gather(output: bytearray, data: bytes | bytearray) -> None:
        if len(stdout) + len(stderr) + len(data) > max_output:
            raise OutputTooLong(f"the output is over max_output, {max_output} bytes")
        output += data

    async def feed(stream: trio.abc.SendStream) -> None:
        with suppress(*STREAM_GONE):  # the command may exit without reading all its input
            await stream.send_all(as_bytes(stdin))
            await stream.aclose()

    code = await converse(process, feed, partial(gather, stdout), partial(gather, stderr))
    return Result(code, bytes(stdout), bytes(stderr))


def append_within(limit: int, name: str, whole: bytearray, data: bytes | bytearray) -> None:
    if len(whole) + len(data) > limit:
        raise OutputTooLong(f"the output is over {name}, {limit} bytes")
    whole += data


class AsyncReader(ABC):
    """The ways to read an output, under trio and asyncio alike. One task at a time may read.

    They can be mixed. At a cut they raise `StreamError`, so an unfinished line is never given out.
    """

    def __init__(self) -> None:
        self._unread = Unread()

    @abstractmethod
    async def _fetch(self) -> bytes:
        """The next bytes, or b"" at the end. Cancelling it loses nothing."""

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        """Whatever has arrived, or b"" at the end."""
        return await self._take(partial(self._unread.take, max_bytes))

    async def read(self, max_bytes: int = MAX_OUTPUT) -> bytes:
        """All the rest. Raises `StreamError` if that is over `max_bytes`."""
        whole = bytearray()
        while data := await self.receive_some():
            append_within(max_bytes, "max_bytes", whole, data)
        return bytes(whole)

    async def readline(self) -> str:
        """One line with its line ending, or "" at the end."""
        return (await self._take(self._unread.take_line)).decode(errors="replace")

    def lines(self) -> AsyncIterator[str]:
        """Each line, without its line ending."""
        return _UntilEmpty(partial(self._take, self._unread.take_line), as_text)

    def text(self) -> AsyncIterator[str]:
        """The text as it arrives, in whole characters."""
        return _UntilEmpty(partial(self._take, self._unread.take_text), str)

    async def _take(self, take: Callable[[], T | None]) -> T:
        while (taken := take()) is None:
            self._unread.add(await self._fetch())
        return taken


class _UntilEmpty(AsyncIterator[str]):
    """An iterator that, unlike a generator, survives a cancellation and needs no closing."""

    def __init__(self, take: Callable[[], Awaitable[T]], convert: Callable[[T], str]) -> None:
        self._take = take
        self._convert = convert

    async def __anext__(self) -> str:
        if taken := await self._take():
            return self._convert(taken)
        raise StopAsyncIteration


class Output(AsyncReader, trio.abc.ReceiveStream):
    """A command's stdout or stderr: a trio stream that can also be read as lines and text."""

    def __init__(self, stream: trio.abc.ReceiveStream) -> None:
        super().__init__()
        self._stream = stream

    async def _fetch(self) -> bytes:
        return bytes(await self._stream.receive_some())

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        """Whatever has arrived, or b"" at the end."""
        await trio.lowlevel.checkpoint_if_cancelled()
        if (data := self._unread.take(max_bytes)) is None:
            return await super().receive_some(max_bytes)
        await trio.lowlevel.cancel_shielded_checkpoint()
        return data

    async def aclose(self) -> None:
        """Discard the rest of this output."""
        await self._stream.aclose()


class _ReadAhead(trio.abc.ReceiveStream):
    """Holds stderr, so that a caller who reads stdout first does not block the command.

    `open_pod_process` owns it, and runs `run` in a task.
    """

    def __init__(self, stream: trio.abc.ReceiveStream) -> None:
        self._stream = stream
        self._held = bytearray()
        self._has_ended = False
        self._changed = Notifier()

    async def run(self) -> None:
        with suppress(*STREAM_GONE):
            async for data in self._stream:
                self._held += data
                self._changed.notify()
                while len(self._held) >= _STDERR_BUFFER:
                    await self._changed.wait()
        self._has_ended = True
        self._changed.notify()

    async def receive_some(self, max_bytes: int | None = None) -> bytes | bytearray:
        await trio.lowlevel.checkpoint()
        while not (self._held or self._has_ended):
            await self._changed.wait()
        if not self._held:
            return await self._stream.receive_some()  # the same EOF or error again
        data = self._held[: max_bytes or limits.MiB]
        del self._held[: len(data)]
        self._changed.notify()
        return data

    async def aclose(self) -> None:
        self._held.clear()
        self._changed.notify()
        await self._stream.aclose()


class PodProcess(ProxyProcess):
    """A command that runs in a pod. It is usable inside the block that yields it."""

    stdout: Output | None
    stderr: Output | None

    def __init__(self, process: Process, stderr: trio.abc.ReceiveStream | None) -> None:
        super().__init__(process)
        self.stdout = Output(CheckedOutput(process.stdout, process)) if process.stdout else None
        self.stderr = Output(CheckedOutput(stderr, process)) if stderr else None
        self.can_signal = process.can_signal


@asynccontextmanager
async def open_pod_process(
    opening: AbstractAsyncContextManager[Process],
) -> AsyncIterator[PodProcess]:
    async with opening as process, background() as nursery:
        stderr = None
        if process.stderr:
            stderr = _ReadAhead(process.stderr)
            nursery.start_soon(stderr.run)
        yield PodProcess(process, stderr)
