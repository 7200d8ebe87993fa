"""The server's ends of a child process's pipes and terminal, as trio streams."""

import errno
import fcntl
import os
import select
import signal
import socket
import termios
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress

import trio

from streamsrv.common import limits
from streamsrv.protocols.remotecommand import TerminalSize
from .tripwire import Tripwire

DEFAULT_CAPACITY = 64 * limits.KiB
GROWN_CAPACITY = 1 * limits.MiB
_READ_SIZE = 2 * limits.FRAME
_MAX_PIECES = 1024  # IOV_MAX
_EMPTY_POLL_INTERVAL = 0.02


class Pipe(trio.abc.AsyncResource):
    """One end of a pipe, or a terminal's master. It owns `fd` until `close`, which wakes waiters.

    `on_busy` is called when the pipe has proved too small for the data that flows through it.
    """

    _busy_after: int  # how many times it must have been full

    def __init__(self, fd: int) -> None:
        os.set_blocking(fd, False)
        self.capacity = DEFAULT_CAPACITY
        self.on_busy: Callable[[], None] | None = None
        self._fd = fd
        self._times_full = 0

    def fileno(self) -> int:
        if self._fd < 0:
            raise trio.ClosedResourceError("the pipe is closed")
        return self._fd

    def close(self) -> None:
        if self._fd >= 0:
            trio.lowlevel.notify_closing(self._fd)
            fd, self._fd = self._fd, -1
            os.close(fd)
            self.capacity, self.on_busy = 0, None

    async def aclose(self) -> None:
        self.close()
        await trio.lowlevel.checkpoint()

    def resize(self, capacity: int) -> bool:
        """False if it holds more than that, is a terminal or closed, or the quota is spent."""
        try:
            fcntl.fcntl(self.fileno(), fcntl.F_SETPIPE_SZ, capacity)
        except (OSError, trio.ClosedResourceError):
            self._times_full = 0
            return False
        self.capacity = capacity
        return True

    def _is_hung_up(self) -> bool:
        poll = select.poll()
        poll.register(self.fileno(), 0)  # the kernel always reports a closed other end
        return bool(poll.poll(0))

    def _count_full(self) -> None:
        self._times_full += 1
        is_busy = self._times_full >= self._busy_after and self.capacity == DEFAULT_CAPACITY
        if is_busy and self.on_busy:
            self.on_busy()


class PipeReader(Pipe, trio.abc.ReceiveStream):
    """The read end of a pipe, or a terminal's master. Only one task may read at a time."""

    read_size: Callable[[int], int] | None = None  # if set, it may lower the size of each read
    _busy_after = 16  # more than it takes to fill the socket of a client that reads nothing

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

    def has_writer(self) -> bool:
        """Whether any process has the other end open."""
        return self._fd >= 0 and not self._is_hung_up()

    def wake(self) -> None:
        """End the wait of a task that is in `receive_once`."""
        if self._fd >= 0:
            trio.lowlevel.notify_closing(self._fd)

    def receive_nowait(self, max_bytes: int | None = None) -> bytes | None:
        """None if there is nothing to read now."""
        size = min(max_bytes or _READ_SIZE, self.capacity)
        try:
            data = os.read(self.fileno(), self.read_size(size) if self.read_size else size)
        except BlockingIOError:
            return None
        except OSError as error:
            if error.errno == errno.EIO:  # a terminal's EOF: no process has it open
                return b""
            raise trio.BrokenResourceError(str(error)) from error
        if len(data) == DEFAULT_CAPACITY:
            self._count_full()
        return data


class NowaitStream(trio.abc.SendStream):
    """A stream that can also take data from code which must not wait."""

    @abstractmethod
    def send_nowait(self, pieces: Sequence[bytes | bytearray | memoryview]) -> int:
        """Return how many bytes it has taken."""


class PipeWriter(Pipe, NowaitStream):
    """The write end of a pipe, or a terminal's master. Only one task may write at a time."""

    _busy_after = 2  # a command that reads nothing fills it once
    _tripwire: Tripwire | None = None
    _copy: socket.socket | None = None  # a copy of this end waits in it, unread

    def guard(self, pid: int) -> None:
        """If we die with the pipe open, stop the process group of `pid` before it can read EOF.

        Whoever cleans up after us signals that group, and lets it continue.
        """
        with suppress(OSError):  # the command has exited, or no descriptor is free
            self._tripwire = Tripwire(self.fileno(), os.getpgid(pid), signal.SIGSTOP)

    def lend_copy(self) -> int:
        """A descriptor for another process. If we die, the pipe stays open until that one does.

        It is for a command that the kernel cannot stop for us. `close` takes the copy back.
        """
        sender, self._copy = socket.socketpair()
        with sender:
            socket.send_fds(sender, [b"\0"], [self.fileno()])
        return self._copy.fileno()

    def kill_on_close(self) -> None:
        """From now on, the guarded group is killed if the pipe closes while it has a reader."""
        if self._tripwire:
            self._tripwire.set_signal(signal.SIGKILL)

    def unguard(self) -> None:
        if tripwire := self._tripwire:
            self._tripwire = None
            tripwire.close(trip=False)

    def close(self) -> None:
        if tripwire := self._tripwire:
            self._tripwire = None
            tripwire.close(trip=tripwire.signal == signal.SIGKILL and self.has_reader())
        if copy := self._copy:
            self._copy = None
            with copy:
                copy.recv(1)  # the kernel closes a descriptor that is not asked for
        super().close()

    def has_reader(self) -> bool:
        """Whether any process has the other end open."""
        return not self._is_hung_up()

    async def wait_until_no_reader(self) -> None:
        """The write end of a pipe counts as readable only once the other end is closed."""
        await trio.lowlevel.wait_readable(self.fileno())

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
            self._count_full()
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
