"""Signalling a process group whose leader may be gone, and ending one whose time is up."""

import fcntl
import os
from collections.abc import Callable
from contextlib import closing
from signal import SIGCONT, SIGKILL, SIGTERM

import trio

_KILL_AFTER = 1.5  # seconds from SIGTERM to SIGKILL


class ProcessGroup:
    """A handle on a process group. Create it while the group has a member, and call `close`.

    It is a pipe whose reader has O_ASYNC, so a write makes the kernel send the signal. Unlike
    `killpg`, this cannot hit a group that has reused the id.
    """

    def __init__(self, group: int) -> None:
        self._read, self._write = os.pipe()
        try:
            fcntl.fcntl(self._read, fcntl.F_SETOWN, -group)
        except OSError:
            self.close()
            raise

    def send_signal(self, number: int) -> None:
        fcntl.fcntl(self._read, fcntl.F_SETSIG, number)
        fcntl.fcntl(self._read, fcntl.F_SETFL, os.O_ASYNC)
        os.write(self._write, b"\0")
        fcntl.fcntl(self._read, fcntl.F_SETFL, 0)  # or closing the pipe would signal too
        os.read(self._read, 1)

    def close(self) -> None:
        os.close(self._read)
        os.close(self._write)


async def terminate(send_signal: Callable[[int], None]) -> None:
    """Send SIGTERM, and soon after it SIGKILL."""
    send_signal(SIGTERM)
    send_signal(SIGCONT)  # or a stopped process would miss SIGTERM
    await trio.sleep(_KILL_AFTER)
    send_signal(SIGKILL)


async def terminate_after(seconds: float, group: ProcessGroup) -> None:
    """Keep a dead worker's timeout. It takes ownership of `group`, and kills it if cancelled."""
    with closing(group):
        try:
            await trio.sleep(max(0, seconds))
            await terminate(group.send_signal)
        finally:
            group.send_signal(SIGKILL)
