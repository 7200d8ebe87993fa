"""Carrying all the streams of a remote command at once."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

import trio

from ..errors import StreamError
from ..process import Process
from ..tasks import background

Feeder = Callable[[trio.abc.SendStream], Awaitable[None]]
Sink = Callable[[bytes | bytearray], Awaitable[None]]


class Reporting(trio.abc.ReceiveStream):
    """An output that, if it is cut off, raises the `StreamError` of its session."""

    def __init__(self, stream: trio.abc.ReceiveStream, process: Process) -> None:
        self._stream = stream
        self._process = process

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        try:
            return bytes(await self._stream.receive_some(max_bytes))
        except trio.BrokenResourceError:
            await self._process.wait()  # a status comes after all the output
            return b""

    async def aclose(self) -> None:
        await self._stream.aclose()


async def converse(process: Process, feed: Feeder | None, stdout: Sink, stderr: Sink) -> int:
    """The exit code or the failure, but only once all the output has been passed on."""

    async def copy(stream: trio.abc.ReceiveStream | None, sink: Sink, done: trio.Event) -> None:
        while stream and (data := await _receive(stream)):
            await sink(data)
        done.set()

    copied = trio.Event(), trio.Event()
    async with background() as nursery:
        if feed and process.stdin:
            nursery.start_soon(feed, process.stdin)
        nursery.start_soon(copy, process.stdout, stdout, copied[0])
        nursery.start_soon(copy, process.stderr, stderr, copied[1])
        with suppress(StreamError):
            await process.wait()
        for done in copied:
            await done.wait()
    return await process.wait()


async def _receive(stream: trio.abc.ReceiveStream) -> bytes | bytearray:
    try:
        return await stream.receive_some()
    except (trio.BrokenResourceError, StreamError):
        return b""  # `wait` tells of it
