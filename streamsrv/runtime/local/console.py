"""Sharing one local container's streams among attached clients."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import trio

from ...process import Process
from ...protocols.remotecommand import Stdio, TerminalSize
from ...tasks import STREAM_GONE
from ...unix.children import ChildProcess


class _Tap(trio.abc.ReceiveStream):
    """One client's copy of one output. It pushes back; the session drops a client that stalls."""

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
    def __init__(self, console: "Console") -> None:
        self._console = console

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        async with self._console.stdin_turn:
            if stdin := self._console.child.stdin:
                await stdin.send_all(data)

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.checkpoint()

    async def aclose(self) -> None:
        self._console.stdin_client_left()
        await trio.lowlevel.checkpoint()


class _Attachment(Process):
    def __init__(self, console: "Console") -> None:
        self._console = console

    async def resize(self, size: TerminalSize) -> None:
        with suppress(*STREAM_GONE):
            await self._console.child.resize(size)

    async def wait(self) -> int:
        await self._console.closed.wait()
        return await self._console.child.wait()


class Console:
    """The streams of one run of a container."""

    def __init__(self, child: ChildProcess, *, stdin_once: bool) -> None:
        self.child = child
        self.stdin_turn = trio.Lock()
        self.closed = trio.Event()
        self._stdin_once = stdin_once
        self._taps: dict[bytes, set[_Tap]] = {b"stdout": set(), b"stderr": set()}

    @contextmanager
    def attach(self, stdio: Stdio) -> Iterator[Process]:
        attachment, stdout, stderr = _Attachment(self), _Tap(), _Tap()
        if stdio.stdin:
            attachment.stdin = _SharedStdin(self)
        if stdio.stdout:
            attachment.stdout = stdout
            self._taps[b"stdout"].add(stdout)
        if stdio.stderr:
            attachment.stderr = stderr
            self._taps[b"stderr"].add(stderr)
        try:
            yield attachment
        finally:
            for name, tap in ((b"stdout", stdout), (b"stderr", stderr)):
                self._taps[name].discard(tap)
                tap.close()
            if stdio.stdin:
                self.stdin_client_left()

    def stdin_client_left(self) -> None:
        if self._stdin_once and self.child.stdin:
            self.child.stdin.close()

    async def broadcast(self, stream: bytes, data: bytes) -> None:
        for tap in list(self._taps[stream]):
            with suppress(*STREAM_GONE):
                await tap.sender.send(data)

    def close(self) -> None:
        for taps in self._taps.values():
            for tap in taps:
                tap.sender.close()
        self.child.close()
        self.closed.set()
