"""The client's own stdin, stdout, stderr, terminal and signals, under trio.

The standard file descriptors are shared with the parent shell, which O_NONBLOCK would affect too.
They therefore stay blocking, and are read and written in threads.
"""

import os
import select
import signal
import socket
import stat
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import NoReturn

import trio

from streamsrv.common.errors import NotFound, Refused, StreamError, describe
from streamsrv.common.pipes import PIPE_SIZE, USUAL_PIPE_SIZE, grow_pipe
from streamsrv.common.tasks import background
from streamsrv.protocols.remotecommand import TerminalSize

# Windows has only some of these signals, and no terminal that this module can drive.
_STOP_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")
_STOP_SIGNALS = [getattr(signal, name) for name in _STOP_NAMES if hasattr(signal, name)]
_BROKEN_PIPE = -signal.SIGPIPE if hasattr(signal, "SIGPIPE") else 1
HAS_TERMINALS = hasattr(signal, "SIGWINCH")
_ADVICE = {
    401: "the server rejected the credentials; check the kubeconfig's user, or log in again",
    403: "check the user's rights, and --transport or --protocol if you set them",
}


def run(work: Callable[[], Awaitable[int | None]], *, until_interrupted: bool = False) -> NoReturn:
    """Run `work` under trio, and exit with the code that it returns.

    A stop signal cancels `work`, so that it can clean up, and is then raised again to end the
    process. With `until_interrupted`, SIGINT is the normal way to stop and gives exit code 0.
    A signal that was ignored at startup, as SIGHUP is under `nohup`, stays ignored.
    """
    code = 1

    async def watch(signals: AsyncIterator[int], scope: trio.CancelScope) -> None:
        nonlocal code
        code = -await anext(signals)
        scope.cancel()

    async def main() -> None:
        nonlocal code
        handled = [number for number in _STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
        with trio.open_signal_receiver(*handled) as signals:
            async with background() as nursery:
                nursery.start_soon(watch, signals, nursery.cancel_scope)
                code = await work() or 0

    try:
        trio.run(main)
    except* BrokenPipeError:
        code = _BROKEN_PIPE
    except* (StreamError, OSError) as errors:
        raise StreamError(_with_advice(errors)) from None
    if code == -signal.SIGINT and until_interrupted:
        code = 0
    if code < 0:
        signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    sys.exit(code if code >= 0 else 128 - code)


def _with_advice(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    text = describe(error)
    if isinstance(error, Refused) and error.status in _ADVICE:
        text += f"; {_ADVICE[error.status]}"
    elif isinstance(error, NotFound):
        text += "; check the name, -n and --context"
    elif isinstance(error.__cause__, OSError):
        text += "; check that the server is up, and that the kubeconfig is the right one"
    return one_line(text)


def one_line(text: str) -> str:
    """Join lines and escape control characters, so that remote text cannot control a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in " ".join(text.split()))


def table(rows: Sequence[Sequence[object]]) -> list[str]:
    cells = [[one_line(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["   ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def note(text: str, fd: int = 2, *, is_raw: bool = False) -> None:
    """With `is_raw`, the terminal is in raw mode, and its cursor may be anywhere on a line."""
    with suppress(OSError):
        _write(fd, (f"\r\n{one_line(text)}\r\n" if is_raw else f"{one_line(text)}\n").encode())


def notice(text: str, *, is_raw: bool = False) -> None:
    note(f"streamsrv: {text}", is_raw=is_raw)


def can_write(fd: int) -> bool:
    """Whether a line can be written without waiting. Windows can tell that only of a socket."""
    return sys.platform == "win32" or bool(select.select([], [fd], [], 0)[1])


def close_stdout() -> None:
    """Give the reader EOF. A socket, which may be our stdin as well, needs to be told."""
    if stat.S_ISSOCK(os.fstat(1).st_mode):
        with suppress(OSError), socket.socket(fileno=os.dup(1)) as sock:
            sock.shutdown(socket.SHUT_WR)
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)


async def replace_stdin(path: str) -> None:
    """Opening a pipe waits for its writer."""
    try:
        opening = partial(open, path, "rb")
        with await trio.to_thread.run_sync(opening, abandon_on_cancel=True) as file:
            os.dup2(file.fileno(), 0)
    except OSError as error:
        raise StreamError(describe(error)) from None


async def read_stdin() -> bytes:
    return await trio.to_thread.run_sync(_read, abandon_on_cancel=True)


async def write_stdout(data: bytes | bytearray) -> None:
    await trio.to_thread.run_sync(_write, 1, data, abandon_on_cancel=True)


async def write_stderr(data: bytes | bytearray) -> None:
    await trio.to_thread.run_sync(_write, 2, data, abandon_on_cancel=True)


def _read() -> bytes:
    while True:
        try:
            if len(data := os.read(0, PIPE_SIZE)) == USUAL_PIPE_SIZE:
                grow_pipe(0)
            return data
        except BlockingIOError:  # another program made the shared descriptor non-blocking
            select.select([0], [], [])
        except OSError as error:
            raise StreamError(f"cannot read the input: {error.strerror}") from None


def _write(fd: int, data: bytes | bytearray) -> None:
    if len(view := memoryview(data)) >= USUAL_PIPE_SIZE:
        grow_pipe(fd)
    while view:
        try:
            view = view[os.write(fd, view) :]
        except BlockingIOError:
            select.select([], [fd], [])
        except OSError as error:
            raise OSError(error.errno, f"cannot write the output: {error.strerror}") from None


def terminal_size() -> TerminalSize | None:
    with suppress(OSError):
        if all(size := os.get_terminal_size(0)):
            return TerminalSize(*size)
    return None


@contextmanager
def raw_mode() -> Iterator[None]:
    import termios  # see HAS_TERMINALS
    import tty

    before = termios.tcgetattr(0)
    try:
        tty.setraw(0, termios.TCSANOW)  # the default, TCSAFLUSH, discards typed-ahead input
        yield
    finally:
        with suppress(termios.error):  # the terminal may be gone
            termios.tcsetattr(0, termios.TCSANOW, before)
