"""A file that an SFTP client has open.

A small one passes through the shell. A large one gets an exec of its own for as long as it is read
or written in order, which is how clients copy.
"""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace

from streamsrv import aio
from streamsrv.client.container import PodContainer
from streamsrv.client.output import Result
from streamsrv.client.shell.shell import as_operand, tool_output
from streamsrv.common.errors import StreamError
from streamsrv.common.limits import MiB
from streamsrv.common.options import ExecOptions
from streamsrv.protocols.remotecommand import Stdio
from .commands import open_exec

_SMALL = 1 * MiB
_PIECE = 4 * MiB  # of a large file, sent at once: each costs a switch of threads
# Each takes the path and an offset. The shell must stay, and so keep its stdout open: once that has
# closed, containerd ends the input.
_READ = 'export LC_ALL=C; { dd bs=1 skip=$2 count=0 2>/dev/null && cat; } <"$1"'
_WRITE = """export LC_ALL=C
{ dd bs=1 seek=$2 count=0 conv=notrunc 2>/dev/null && cat; } 1<>"$1"; exit"""
_APPEND = 'export LC_ALL=C; cat >>"$1"; exit'


class OpenFile:
    """A path, not an inode. Its `PodSftp` makes one call at a time, and `flush` last."""

    def __init__(
        self, container: PodContainer, shell: aio.Shell, path: str, size: int, *, appends: bool
    ) -> None:
        self.path = path
        self.mode_to_drop = ""  # the owner's rights that a new file has only while it is open
        self._container = container
        self._shell = shell
        self._size = size
        self._write_script = _APPEND if appends else _WRITE
        self._stack = AsyncExitStack()  # it owns `_process`
        self._process: aio.Process | None = None
        self._is_writing = False
        self._buffer = bytearray()  # read, and not yet asked for
        self._unsent: list[bytes] = []
        self._unsent_size = 0
        self._position: int | None = None  # where the next call must begin, to go on in order
        self._end: int | None = None  # where reading has found the file to end
        self._sending: asyncio.Future[None] | None = None
        self._failure: StreamError | None = None  # a write that was acknowledged has failed

    async def read(self, offset: int, size: int) -> bytes:
        """Less than `size` only at the end, since a client would ask for the rest out of order."""
        if self._end is not None and offset >= self._end:
            return b""
        if self._is_writing or offset != self._position:
            await self.flush()
            self._position, self._is_writing = offset, False
            if self._size - offset > _SMALL:
                await self._start(_READ, offset, Stdio())
            else:
                result = await self._shell.run(self._argv(_READ, offset))
                self._check(result)
                self._buffer += result.stdout
        while self._process and self._process.stdout and len(self._buffer) < size:
            if data := await self._process.stdout.receive_some():
                self._buffer += data
            else:
                await self._finish()
        data = bytes(self._buffer[:size])
        del self._buffer[:size]
        self._position = offset + len(data)
        if len(data) < size:
            self._end = self._position
        return data

    async def write(self, offset: int, data: bytes) -> None:
        if not self._is_writing or offset != self._position:
            await self.flush()
        self._is_writing, self._end = True, None
        self._unsent.append(data)
        self._unsent_size += len(data)
        self._position = offset + len(data)
        self._size = max(self._size, self._position)
        if self._unsent_size > (_PIECE if self._process else _SMALL):
            async with self._remembering_failure():
                if not self._process:
                    start = self._position - self._unsent_size
                    await self._start(self._write_script, start, Stdio(stdin=True))
                await self._send_unsent()

    async def flush(self) -> None:
        """Returns once all that was written is in the file. If it fails, so do later calls."""
        async with self._remembering_failure():
            if self._is_writing and self._process and self._process.stdin:
                await self._send_unsent()
                await self._send_unsent()  # which waits for the last
                with suppress(StreamError):  # its stderr has the cause
                    await self._process.stdin.aclose()
                await self._finish()
            elif self._is_writing and self._position is not None:
                argv = self._argv(self._write_script, self._position - self._unsent_size)
                self._check(await self._shell.run(argv, stdin=self._take_unsent()))
        await self._disconnect()

    def seek(self, offset: int, whence: int) -> int:
        """asyncssh asks this where a file has holes. It is told of none."""
        return offset if whence == os.SEEK_DATA else 2**63 - 1

    @asynccontextmanager
    async def _remembering_failure(self) -> AsyncIterator[None]:
        if self._failure:
            raise self._failure
        try:
            yield
        except StreamError as error:
            self._failure = error
            await self._disconnect()
            raise

    async def _start(self, script: str, offset: int, stdio: Stdio) -> None:
        opening = open_exec(self._container, self._argv(script, offset), stdio, ExecOptions())
        self._process = await self._stack.enter_async_context(opening)

    async def _send_unsent(self) -> None:
        """One piece is on its way while the next is gathered."""
        assert self._process and self._process.stdin
        sending, self._sending = self._sending, None
        try:
            if sending:
                await sending
        except StreamError:
            await self._finish()  # it raises the cause
            raise
        if data := self._take_unsent():
            self._sending = asyncio.ensure_future(self._process.stdin.send_all(data))

    def _take_unsent(self) -> bytes:
        data, self._unsent, self._unsent_size = b"".join(self._unsent), [], 0
        return data

    async def _finish(self) -> None:
        assert self._process and self._process.stderr
        self._check(Result(await self._process.wait(), b"", await self._process.stderr.read()))
        self._process = None
        await self._stack.aclose()

    async def _disconnect(self) -> None:
        self._process, self._position, self._is_writing = None, None, False
        self._buffer.clear()
        self._take_unsent()
        with suppress(StreamError):
            await self._stack.aclose()

    def _argv(self, script: str, offset: int) -> list[str]:
        return ["sh", "-c", script, "sh", as_operand(self.path), str(offset)]

    def _check(self, result: Result) -> None:
        tool_output(replace(result, stdout=b""), self.path)
