"""The library for code that blocks. Each call runs the trio client in a thread of its own."""

import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    aclosing,
    contextmanager,
)
from functools import partial, wraps
from typing import Concatenate, ParamSpec, TypeVar

from streamsrv.client import library
from streamsrv.client.bridge import (
    BlockThread,
    BridgedClient,
    InputQueue,
    LoopThread,
    Prefetcher,
    inside,
    running,
    send_signal,
    wait_for,
)
from streamsrv.client.lines import Unread, as_text
from streamsrv.client.output import MAX_OUTPUT, PodProcess, append_within
from streamsrv.client.shell.shell import Shell as _TrioShell
from streamsrv.protocols.remotecommand import TerminalSize

__all__ = ["Client", "Input", "Output", "Process", "Shell"]

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R")
_Trio = library.Client


class Output:
    """A command's stdout or stderr. It is like `streamsrv.Output`; one thread at a time reads."""

    def __init__(self, source: Prefetcher) -> None:
        self._source = source
        self._unread = Unread()

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.receive_some, b"")

    def receive_some(self, max_bytes: int | None = None) -> bytes:
        """Whatever has arrived, or b"" at the end."""
        return self._take(partial(self._unread.take, max_bytes))

    def read(self, max_bytes: int = MAX_OUTPUT) -> bytes:
        """All the rest. Raises `StreamError` if that is over `max_bytes`."""
        whole = bytearray()
        for data in self:
            append_within(max_bytes, "max_bytes", whole, data)
        return bytes(whole)

    def readline(self) -> str:
        """One line with its line ending, or "" at the end."""
        return self._take(self._unread.take_line).decode(errors="replace")

    def lines(self) -> Iterator[str]:
        """Each line, without its line ending."""
        return map(as_text, iter(lambda: self._take(self._unread.take_line), b""))

    def text(self) -> Iterator[str]:
        """The text as it arrives, in whole characters."""
        return iter(lambda: self._take(self._unread.take_text), "")

    def _take(self, take: Callable[[], T | None]) -> T:
        while (taken := take()) is None:
            wait_for(self._source.next)
            self._unread.add(self._source.take())
        return taken


class Input:
    """A command's stdin. Any thread may use it."""

    def __init__(self, queue: InputQueue) -> None:
        self._queue = queue

    def send_all(self, data: bytes | str) -> None:
        wait_for(self._queue.send_all(data))

    def close(self) -> None:
        """Send EOF to the command."""
        wait_for(self._queue.close())


class Process:
    """A command that runs in a pod. It is usable inside the block that yields it."""

    def __init__(self, thread: BlockThread[PodProcess], process: PodProcess) -> None:
        self.stdin = Input(InputQueue(thread, process.stdin)) if process.stdin else None
        self.stdout = Output(Prefetcher(thread, process.stdout)) if process.stdout else None
        self.stderr = Output(Prefetcher(thread, process.stderr)) if process.stderr else None
        self._thread = thread
        self._process = process

    def wait(self) -> int:
        """The exit code, 128+N for signal N. Raises `StreamError` if there is none to give."""
        return wait_for(self._thread.call(self._process.wait))

    def resize(self, size: TerminalSize) -> None:
        wait_for(self._thread.call(self._process.resize, size))

    def send_signal(self, signal: int) -> None:
        wait_for(self._thread.call(send_signal, self._process, signal))


def _in_shell(
    method: Callable[Concatenate[_TrioShell, P], Awaitable[T]],
) -> Callable[Concatenate["Shell", P], T]:
    @wraps(method)
    def call(self: "Shell", /, *args: P.args, **options: P.kwargs) -> T:
        with self._thread.calling(partial(method, self._shell, *args, **options)) as answer:
            return wait_for(answer)

    return call


class Shell:
    """Has the methods of `streamsrv.Shell`, inside the block that yields it."""

    def __init__(self, thread: BlockThread[_TrioShell], shell: _TrioShell) -> None:
        self._thread = thread
        self._shell = shell

    run = _in_shell(_TrioShell.run)
    read_file = _in_shell(_TrioShell.read_file)
    write_file = _in_shell(_TrioShell.write_file)
    stat = _in_shell(_TrioShell.stat)
    list_dir = _in_shell(_TrioShell.list_dir)
    make_dir = _in_shell(_TrioShell.make_dir)
    rename = _in_shell(_TrioShell.rename)
    remove = _in_shell(_TrioShell.remove)


def _port(thread: BlockThread[int], port: int) -> int:
    return port


def _call(
    method: Callable[Concatenate[_Trio, P], Awaitable[T]],
) -> Callable[Concatenate["Client", P], T]:
    @wraps(method)
    def call(self: "Client", /, *args: P.args, **options: P.kwargs) -> T:
        thread = LoopThread(partial(method, self._trio, *args, **options))
        with running(thread):
            return wait_for(thread.ended)

    return call


def _block(
    method: Callable[Concatenate[_Trio, P], AbstractAsyncContextManager[T]],
    wrap: Callable[[BlockThread[T], T], R],
) -> Callable[Concatenate["Client", P], AbstractContextManager[R]]:
    @wraps(method)
    @contextmanager
    def block(self: "Client", /, *args: P.args, **options: P.kwargs) -> Iterator[R]:
        with inside(method(self._trio, *args, **options)) as entered:
            yield wrap(*entered)

    return block


def _lines(
    method: Callable[Concatenate[_Trio, P], AsyncGenerator[str, None]],
) -> Callable[Concatenate["Client", P], Generator[str, None, None]]:
    @wraps(method)
    def lines(self: "Client", /, *args: P.args, **options: P.kwargs) -> Generator[str, None, None]:
        source = inspect.unwrap(method)(self._trio, *args, **options)
        with inside(aclosing(source)) as (thread, batches):
            while batch := wait_for(thread.call(anext, batches, None)):
                yield from batch

    return lines


class Client(BridgedClient):
    """Works with pods, and blocks. Any threads may share it.

    It has the methods of `streamsrv.Client`, and holds no connection or thread between calls.
    """

    pods = _call(_Trio.pods)
    run = _call(_Trio.run)
    exec = _block(_Trio.exec, Process)
    shell = _block(_Trio.shell, Shell)
    attach = _block(_Trio.attach, Process)
    logs = _lines(_Trio.logs)
    forward = _block(_Trio.forward, _port)
    reverse_forward = _block(_Trio.reverse_forward, _port)
    upload = _call(_Trio.upload)
    download = _call(_Trio.download)
    read_file = _call(_Trio.read_file)
    write_file = _call(_Trio.write_file)
    start_job = _call(_Trio.start_job)
    list_jobs = _call(_Trio.list_jobs)
    attach_job = _block(_Trio.attach_job, Process)
    wait_job = _call(_Trio.wait_job)
    kill_job = _call(_Trio.kill_job)
    remove_job = _call(_Trio.remove_job)
