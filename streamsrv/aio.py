"""The library for asyncio. Each call runs the trio client in a thread of its own."""

import asyncio
import inspect
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from streamsrv.client import library
from streamsrv.client.asynciobridge import call_in_trio, inside, result_of
from streamsrv.client.bridge import (
    BlockThread,
    BridgedClient,
    InputQueue,
    Prefetcher,
    send_signal,
)
from streamsrv.client.output import AsyncReader, PodProcess
from streamsrv.client.shell.shell import Shell as _TrioShell
from streamsrv.protocols.remotecommand import TerminalSize

__all__ = ["Client", "Input", "Output", "Process", "Shell"]

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R")
_Trio = library.Client


class Output(AsyncReader, AsyncIterator[bytes]):
    """A command's stdout or stderr. It is like `streamsrv.Output`."""

    def __init__(self, source: Prefetcher) -> None:
        super().__init__()
        self._source = source

    async def __anext__(self) -> bytes:
        if data := await self.receive_some():
            return data
        raise StopAsyncIteration

    async def _fetch(self) -> bytes:
        await asyncio.sleep(0)  # a fast command must not keep other tasks from running
        future = self._source.next
        await result_of(future)
        if future is not self._source.next:
            raise RuntimeError("another task is reading this output")
        return self._source.take()


class Input:
    """A command's stdin. Data whose `send_all` is cancelled is still sent."""

    def __init__(self, queue: InputQueue) -> None:
        self._queue = queue

    async def send_all(self, data: bytes | str) -> None:
        await result_of(self._queue.send_all(data))

    async def aclose(self) -> None:
        """Send EOF to the command."""
        await result_of(self._queue.close())


class Process:
    """A command that runs in a pod. It is usable inside the block that yields it."""

    def __init__(self, thread: BlockThread[PodProcess], process: PodProcess) -> None:
        self.stdin = Input(InputQueue(thread, process.stdin)) if process.stdin else None
        self.stdout = Output(Prefetcher(thread, process.stdout)) if process.stdout else None
        self.stderr = Output(Prefetcher(thread, process.stderr)) if process.stderr else None
        self._thread = thread
        self._process = process
        self._exit_code: Future[int] | None = None

    async def wait(self) -> int:
        """The exit code, 128+N for signal N. Raises `StreamError` if there is none to give."""
        self._exit_code = self._exit_code or self._thread.call(self._process.wait)
        return await result_of(self._exit_code)

    async def resize(self, size: TerminalSize) -> None:
        await result_of(self._thread.call(self._process.resize, size))

    def send_signal(self, signal: int) -> None:
        if not self._process.can_signal:
            self._process.send_signal(signal)  # it only raises `Unsupported`
        self._thread.call(send_signal, self._process, signal)


def _in_shell(
    method: Callable[Concatenate[_TrioShell, P], Awaitable[T]],
) -> Callable[Concatenate["Shell", P], Coroutine[Any, Any, T]]:
    @wraps(method)
    async def call(self: "Shell", /, *args: P.args, **options: P.kwargs) -> T:
        with self._thread.calling(partial(method, self._shell, *args, **options)) as answer:
            return await result_of(answer)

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
) -> Callable[Concatenate["Client", P], Coroutine[Any, Any, T]]:
    @wraps(method)
    async def call(self: "Client", /, *args: P.args, **options: P.kwargs) -> T:
        return await call_in_trio(partial(method, self._trio, *args, **options))

    return call


def _block(
    method: Callable[Concatenate[_Trio, P], AbstractAsyncContextManager[T]],
    wrap: Callable[[BlockThread[T], T], R],
) -> Callable[Concatenate["Client", P], AbstractAsyncContextManager[R]]:
    @wraps(method)
    @asynccontextmanager
    async def block(self: "Client", /, *args: P.args, **options: P.kwargs) -> AsyncIterator[R]:
        async with inside(method(self._trio, *args, **options)) as entered:
            yield wrap(*entered)

    return block


def _lines(
    method: Callable[Concatenate[_Trio, P], AsyncGenerator[str, None]],
) -> Callable[Concatenate["Client", P], AsyncGenerator[str, None]]:
    @wraps(method)
    async def lines(
        self: "Client", /, *args: P.args, **options: P.kwargs
    ) -> AsyncGenerator[str, None]:
        source = inspect.unwrap(method)(self._trio, *args, **options)
        async with inside(aclosing(source)) as (thread, batches):
            while batch := await result_of(thread.call(anext, batches, None)):
                for line in batch:
                    yield line

    return lines


class Client(BridgedClient):
    """Works with pods, under asyncio. Any tasks and loops may share it.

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
