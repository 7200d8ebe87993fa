"""Sharing one local container's streams among attached clients."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import trio

from streamsrv.common.process import Process
from streamsrv.common.tasks import STREAM_GONE
from streamsrv.protocols.remotecommand import Stdio, TerminalSize
from streamsrv.server.unix.children import ChildProcess


class _OutputCopy(trio.abc.ReceiveStream):
    """One attached client's copy of the container's stdout or stderr.

    The console writes to `sender`. The queue is short, so a slow client puts back-pressure on the
    container, until the server disconnects that client for stalling.
    """

    def __init__(self) -> None:
        self.sender, self._receiver = trio.open_memory_channel[bytes](4)
        self._rest = b""

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        data = self._rest or await anext(self._receiver, b"")
        size = max_bytes or len(data)
        data, self._rest = data[:size], data[size:]
        return data

    def close(self) -> None:
        self._receiver.close()

    async def aclose(self) -> None:
        await self._receiver.aclose()


class _SharedStdin(trio.abc.SendStream):
    """One attached client's handle on the container's stdin. Clients' writes never interleave."""

    def __init__(self, console: "Console") -> None:
        self._console = console

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        async with self._console.stdin_lock:
            if stdin := self._console.child.stdin:
                await stdin.send_all(data)

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.checkpoint()

    async def aclose(self) -> None:
        self._console.release_stdin()
        await trio.lowlevel.checkpoint()


class _ConsoleProcess(Process):
    """The container's main process as one attached client sees it. It cannot be signalled."""

    def __init__(self, console: "Console") -> None:
        self._console = console

    async def resize(self, size: TerminalSize) -> None:
        with suppress(*STREAM_GONE):
            await self._console.child.resize(size)

    async def wait(self) -> int:
        await self._console.closed.wait()
        return await self._console.child.wait()


class Console:
    """Shares the streams of a container's main process among any number of attached clients.

    `LocalContainer` creates one for each run, passes it all output with `broadcast`, and calls
    `close` after the last of it. That closes the child's streams, and gives each client EOF and
    then the exit code. `attach` may be called only before `close`.
    """

    def __init__(self, child: ChildProcess, *, stdin_once: bool) -> None:
        self.child = child
        self.stdin_lock = trio.Lock()
        self.closed = trio.Event()
        self._stdin_once = stdin_once
        self._copies: dict[bytes, set[_OutputCopy]] = {b"stdout": set(), b"stderr": set()}

    @contextmanager
    def attach(self, stdio: Stdio) -> Iterator[Process]:
        process, stdout, stderr = _ConsoleProcess(self), _OutputCopy(), _OutputCopy()
        if stdio.stdin:
            process.stdin = _SharedStdin(self)
        if stdio.stdout:
            process.stdout = stdout
            self._copies[b"stdout"].add(stdout)
        if stdio.stderr:
            process.stderr = stderr
            self._copies[b"stderr"].add(stderr)
        try:
            yield process
        finally:
            for name, copy in ((b"stdout", stdout), (b"stderr", stderr)):
                self._copies[name].discard(copy)
                copy.close()
            if stdio.stdin:
                self.release_stdin()

    def release_stdin(self) -> None:
        """A client has finished with stdin. With `stdinOnce`, that is EOF for the container."""
        if self._stdin_once and self.child.stdin:
            self.child.stdin.close()

    async def broadcast(self, stream: bytes, data: bytes) -> None:
        for copy in list(self._copies[stream]):
            with suppress(*STREAM_GONE):
                await copy.sender.send(data)

    def close(self) -> None:
        for copies in self._copies.values():
            for copy in copies:
                copy.sender.close()
        self.child.close()
        self.closed.set()
