"""The connection of an ssh ProxyCommand: this process's stdin and stdout."""

import asyncio
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from streamsrv.common.pipes import PIPE_SIZE, grow_pipe


class StdioTransport(asyncio.Transport):
    """asyncssh takes it for a `tunnel`. Threads read and write, as Windows' pipes need.

    It has no flow control, since the windows of ssh's channels bound what is on its way.
    """

    def __init__(self) -> None:
        super().__init__({"peername": ("stdio", 0), "sockname": ("stdio", 0)})
        self._loop = asyncio.get_running_loop()
        self._unsent = SimpleQueue[bytes | bytearray | memoryview]()
        self._is_closing = False

    async def create_connection(
        self, session_factory: Callable[[], Any], remote_host: str, remote_port: int
    ) -> tuple[Any, Any]:
        self._protocol = session_factory()
        self._protocol.connection_made(self)
        for copy in self._read, self._write:
            threading.Thread(target=copy, daemon=True).start()
        return self, self._protocol

    def write(self, data: bytes | bytearray | memoryview) -> None:
        if data:
            self._unsent.put(data)

    def is_closing(self) -> bool:
        return self._is_closing

    def close(self) -> None:
        self._is_closing = True
        self._unsent.put(b"")

    abort = close

    async def wait_closed(self) -> None:
        """asyncssh asks it of a tunnel. This one ends with the connection."""

    def _read(self) -> None:
        grow_pipe(0)
        grow_pipe(1)
        with suppress(OSError):
            while data := os.read(0, PIPE_SIZE):
                self._post(self._protocol.data_received, data)
        self.close()

    def _write(self) -> None:
        with suppress(OSError):
            while rest := memoryview(self._unsent.get()):
                while rest:
                    rest = rest[os.write(1, rest) :]
        self._post(self._protocol.connection_lost, None)

    def _post(self, callback: Callable[[Any], object], argument: object) -> None:
        with suppress(RuntimeError):  # the loop is closed
            self._loop.call_soon_threadsafe(callback, argument)
