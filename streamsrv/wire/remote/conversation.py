"""Copying a remote command's stdin, stdout and stderr concurrently, until it ends."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from os import fsdecode

import trio

from streamsrv.common.errors import StreamError
from streamsrv.common.process import Process
from streamsrv.common.tasks import background

Feeder = Callable[[trio.abc.SendStream], Awaitable[None]]
Sink = Callable[[bytes | bytearray], Awaitable[None]]

_MAX_MESSAGE = 2048
_MAX_LINE = 8192


class OutputHead(bytearray):
    """The first bytes of a command's stdout or stderr. The rest is read and discarded."""

    def __init__(self, limit: int = _MAX_MESSAGE) -> None:
        self.limit = limit

    async def add(self, data: bytes | bytearray) -> None:
        self.extend(data[: self.limit - len(self)])

    @property
    def lines(self) -> list[str]:
        return [fsdecode(line) for line in bytes(self).splitlines() if line]

    def failure(self, program: str, code: int) -> StreamError:
        text = "; ".join(self.lines)[:_MAX_MESSAGE]
        return StreamError(text or f"{program} exited with code {code} in the container")


class CheckedOutput(trio.abc.ReceiveStream):
    """Wraps an output of `process`, so that a lost connection raises the `StreamError` of `wait`.

    Closing the wrapper closes the output.
    """

    def __init__(self, stream: trio.abc.ReceiveStream, process: Process) -> None:
        self._stream = stream
        self._process = process

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        try:
            return bytes(await self._stream.receive_some(max_bytes))
        except trio.BrokenResourceError:
            await self._process.wait()  # if a status arrived, so did all the output before it
            return b""

    async def aclose(self) -> None:
        await self._stream.aclose()


async def read_line(process: Process) -> str:
    """The first line of stdout, and not a byte more. Empty if the output ends with none."""
    line = b""
    while process.stdout and len(line) < _MAX_LINE and not line.endswith(b"\n"):
        if not (byte := await _receive(process.stdout, 1)):
            break
        line += byte
    return line.decode(errors="replace").strip()


async def converse(process: Process, feed: Feeder | None, stdout: Sink, stderr: Sink) -> int:
    """Let `feed` write the input, pass the outputs to their sinks, and return the exit code.

    It returns, or raises the session's `StreamError`, only after the sinks have all the output.
    """

    copied = trio.Event(), trio.Event()
    async with background() as nursery:
        if feed and process.stdin:
            nursery.start_soon(feed, process.stdin)
        nursery.start_soon(copy_output, process.stdout, stdout, copied[0])
        nursery.start_soon(copy_output, process.stderr, stderr, copied[1])
        with suppress(StreamError):
            await process.wait()
        for done in copied:
            await done.wait()
    return await process.wait()


async def copy_output(stream: trio.abc.ReceiveStream | None, sink: Sink, done: trio.Event) -> None:
    """Pass `stream` to `sink` until it ends or its connection is lost, and then set `done`."""
    while stream and (data := await _receive(stream)):
        await sink(data)
    done.set()


async def _receive(stream: trio.abc.ReceiveStream, size: int | None = None) -> bytes | bytearray:
    try:
        return await stream.receive_some(size)
    except (trio.BrokenResourceError, StreamError):
        return b""  # `Process.wait` reports the failure
