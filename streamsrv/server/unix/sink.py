"""Keeping the output pipes of processes that have outlived their exec open, so that they can write.

A closed pipe would kill its writer with SIGPIPE. A worker cannot go on reading it either: a reload
would never be rid of that worker. So the pipes go to a small process, which is `sinkprocess.py`.

The supervisor must carry no tenant's data, and a process for each pipe would let a tenant use up
the node's pids.
"""

import logging
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import trio

from streamsrv.common.errors import Unavailable, describe
from .blocking import run_blocking
from .pipes import DEFAULT_CAPACITY, PipeReader

logger = logging.getLogger(__name__)

_COMMAND = [sys.executable, "-I", "-S", str(Path(__file__).with_name("sinkprocess.py"))]
_TIMEOUT = 10


class OutputSink:
    """The way to the sink process, which is started when there is a pipe for it.

    A worker or the job holder owns this object, and calls `close`. Nobody owns the process: it
    exits by itself once no pipe has a writer, which is when their containers stop at the latest.
    """

    def __init__(self) -> None:
        self._socket: socket.socket | None = None
        self._sending = trio.Lock()

    async def adopt(self, pipe: PipeReader) -> None:
        """Give the sink a copy of `pipe`. It goes on when cancelled, as at shutdown."""
        with trio.move_on_after(_TIMEOUT, shield=True):
            async with self._sending:
                pipe.receive_nowait()  # only a pipe that is nearly empty can shrink
                pipe.resize(DEFAULT_CAPACITY)
                try:
                    await self._send(pipe.fileno())
                except (OSError, Unavailable, subprocess.SubprocessError) as error:
                    logger.warning("cannot keep a command's output open: %s", describe(error))

    def close(self) -> None:
        if self._socket:
            self._socket.close()
            self._socket = None

    async def _send(self, descriptor: int) -> None:
        if self._socket:
            with suppress(ConnectionError):  # the sink has had nothing to read, and has left
                await trio.lowlevel.wait_writable(self._socket)
                socket.send_fds(self._socket, [b"\0"], [descriptor])
                return
        self.close()
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._socket.setblocking(False)
            socket.send_fds(self._socket, [b"\0"], [descriptor])
            await run_blocking(lambda: _start_sink(theirs))


def _start_sink(sock: socket.socket) -> None:
    """Returns once the sink has forked, and so is no longer our child."""
    nowhere = subprocess.DEVNULL
    subprocess.run(
        _COMMAND,
        stdin=sock.fileno(),
        stdout=nowhere,
        stderr=nowhere,
        cwd="/",
        start_new_session=True,
        timeout=_TIMEOUT,
        check=True,
    )
