"""The server's ends of a child process's pipes and terminal, as trio streams."""

import errno
import fcntl
import os
import termios
from collections.abc import Sequence
from contextlib import suppress

import trio

from .. import limits
from ..protocols.remotecommand import TerminalSize

_DEFAULT_CAPACITY = 64 * limits.KiB
_GROWN_CAPACITY = 1 * limits.MiB
_READ_SIZE = 2 * limits.FRAME
_MAX_PIECES = 1024  # IOV_MAX
_EMPTY_POLL_INTERVAL = 0.02


class _Descriptor(trio.abc.AsyncResource):
    """A non-blocking file descriptor. It owns `fd` until `close`, which wakes any waiter."""

    def __init__(self, fd: int) -> None:
        os.set_blocking(fd, False)
        self._fd = fd
        self._grown = False

    def fileno(self) -> int:
        if self._fd < 0:
            raise trio.ClosedResourceError("the pipe is closed")
        return self._fd

    def close(self) -> None:
        if self._fd >= 0:
            trio.lowlevel.notify_closing(self._fd)
            fd, self._fd = self._fd, -1
            os.close(fd)

    async def aclose(self) -> None:
        self.close()
        await trio.lowlevel.checkpoint()

    def _grow(self) -> None:
        # Large pipes count against a per-user quota, so a pipe grows only once it has been full.
        if not self._grown:
            self._grown = True
            with suppress(OSError):  # a terminal, or the quota is spent
                fcntl.fcntl(self._fd, fcntl.F_SETPIPE_SZ, _GROWN_CAPACITY)


class PipeReader(_Descriptor, trio.abc.ReceiveStream):
    """The read end of a pipe, or a terminal's master. Only one task may read at a time."""

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        while (data := await self.receive_once(max_bytes)) is None:
            pass
        return data

    async def receive_once(self, max_bytes: int | None = None) -> bytes | None:
        """Wait once, and read. Returns None if there is no data, as after a call of `wake`."""
        try:  # noqa: SIM105  # `suppress` would slow every keystroke
            await trio.lowlevel.wait_readable(self.fileno())
        except trio.ClosedResourceError:
            pass
        return self.receive_nowait(max_bytes)

    def wake(self) -> None:
        """End the wait of a task that is in `receive_once`."""
        if self._fd >= 0:
            trio.lowlevel.notify_closing(self._fd)

    def receive_nowait(self, max_bytes: int | None = None) -> bytes | None:
        """None if there is nothing to read now."""
        try:
            size = max_bytes or (_READ_SIZE if self._grown else _DEFAULT_CAPACITY)
            data = os.read(self.fileno(), size)
        except BlockingIOError:
            return None
        except OSError as error:
            if error.errno == errno.EIO:  # a terminal's EOF: no process has it open
                return b""
            raise trio.BrokenResourceError(str(error)) from error
        if len(data) == _DEFAULT_CAPACITY:
            self._grow()
        return data


class PipeWriter(_Descriptor, trio.abc.SendStream):
    """The write end of a pipe, or a terminal's master. Only one task may write at a time."""

    def send_nowait(self, pieces: Sequence[bytes | bytearray | memoryview]) -> int:
        try:
            return os.writev(self.fileno(), pieces[:_MAX_PIECES])
        except BlockingIOError:
            return 0
        except OSError as error:
            raise trio.BrokenResourceError(str(error)) from error

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        # Write before yielding to other tasks, so that their work does not delay the data.
        await trio.lowlevel.checkpoint_if_cancelled()
        view = memoryview(data)
        while view := view[self.send_nowait([view]) :]:
            self._grow()
            await trio.lowlevel.wait_writable(self._fd)
        await trio.lowlevel.cancel_shielded_checkpoint()

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.wait_writable(self.fileno())

    async def wait_until_empty(self) -> None:
        """Wait until the reader has taken everything. It polls: the kernel has no such event."""
        while any(fcntl.ioctl(self.fileno(), termios.FIONREAD, bytes(4))):
            await trio.sleep(_EMPTY_POLL_INTERVAL)


def set_terminal_size(fd: int, size: TerminalSize) -> None:
    termios.tcsetwinsize(fd, (size.height, size.width))
