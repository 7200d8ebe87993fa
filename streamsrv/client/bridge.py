"""Running the trio client for callers that block or use asyncio, whom futures tell of results.

Each call or block gets a thread and a trio loop of its own, which end with it. So there is nothing
to set up or close, and nothing for a fork or an exit to trip over.
"""

import sys
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from functools import partial
from typing import Any, Generic, Literal, TypeVar

import trio

from streamsrv.common.errors import StreamError
from streamsrv.common.tasks import STREAM_GONE, background
from streamsrv.common.threads import Resolver
from .library import Client, LocalPath
from .output import Output, PodProcess

T = TypeVar("T")
R = TypeVar("R")
_WAKE_INTERVAL = 0.2  # on Windows, Ctrl-C does not interrupt a wait


class BridgedClient:
    """The base of the blocking and the asyncio client."""

    def __init__(
        self,
        kubeconfig: LocalPath | None = None,
        *,
        context: str | None = None,
        namespace: str | None = None,
        transport: Literal["auto", "websocket", "spdy", "h2"] = "auto",
        handoff: bool = False,
    ) -> None:
        self._trio = Client(
            kubeconfig, context=context, namespace=namespace, transport=transport, handoff=handoff
        )


def _pending() -> Future[Any]:
    future = Future[Any]()
    future.set_running_or_notify_cancel()  # so that asyncio cannot cancel it
    return future


class LoopThread(Generic[R]):
    """Awaits `main` in a new thread. Its owner calls `start`, waits for `ended`, then `join`s."""

    def __init__(self, main: Callable[[], Awaitable[R]]) -> None:
        self.ended: Future[R] = _pending()  # after `cancel`, its result may be None
        self._main = main
        self._scope = trio.CancelScope()
        self._token = Future[trio.lowlevel.TrioToken]()
        self._thread = threading.Thread(target=self._run, name="streamsrv", daemon=True)

    @property
    def can_wait(self) -> bool:
        """False before `start`, and in its own thread, where a generator's finalizer may run."""
        return self._thread.ident not in (None, threading.get_ident())

    def start(self) -> None:
        self._thread.start()

    def cancel(self) -> None:
        self._post(self._scope.cancel)

    def join(self) -> None:
        self._thread.join()

    def _post(self, callback: Callable[[], object]) -> None:
        """Have the loop call `callback`, once it runs and unless it has ended."""

        def post(token: Future[trio.lowlevel.TrioToken]) -> None:
            with suppress(trio.RunFinishedError):
                token.result().run_sync_soon(callback)

        self._token.add_done_callback(post)

    def _run(self) -> None:
        try:
            result: Any = trio.run(self._run_main)
        except BaseException as error:
            self.ended.set_exception(error)
        else:
            self.ended.set_result(result)

    async def _run_main(self) -> R | None:
        trio.socket.set_custom_hostname_resolver(Resolver())
        self._token.set_result(trio.lowlevel.current_trio_token())
        with self._scope:
            return await self._main()
        return None


class BlockThread(LoopThread[None], Generic[T]):
    """Stays inside an `async with` block until `leave`, and makes calls there for any thread."""

    def __init__(self, block: AbstractAsyncContextManager[T]) -> None:
        super().__init__(partial(self._hold, block))
        self._leaving = trio.Event()
        self._lock = threading.Lock()
        self.entered: Future[T] = _pending()
        self._unanswered: set[Future[Any]] = {self.entered}
        self._nursery: trio.Nursery | None = None
        self.ended.add_done_callback(self._fail_unanswered)

    def leave(self) -> None:
        self._post(self._leaving.set)

    def call(self, function: Callable[..., Awaitable[R]], *args: object) -> Future[R]:
        def begin() -> None:
            if self._nursery:
                self._nursery.start_soon(self._call, answer, partial(function, *args))

        with self._lock:
            answer = _pending()
            self._unanswered.add(answer)
        if self.ended.done():
            self._fail_unanswered(self.ended)
        else:
            self._post(begin)
        return answer

    @contextmanager
    def calling(self, function: Callable[[], Awaitable[R]]) -> Iterator[Future[R]]:
        """Like `call`, but it is cancelled if the caller leaves the block before it has ended."""

        async def call() -> Any:
            with scope:
                return await function()

        scope = trio.CancelScope()
        answer = self.call(call)
        try:
            yield answer
        finally:
            if not answer.done():
                self._post(scope.cancel)

    async def _hold(self, block: AbstractAsyncContextManager[T]) -> None:
        async with block as value, background() as self._nursery:
            try:
                self._claim(self.entered).set_result(value)
                await self._leaving.wait()
            finally:
                self._nursery = None

    async def _call(self, answer: Future[R], call: Callable[[], Awaitable[R]]) -> None:
        try:
            result = await call()
        except STREAM_GONE:  # these callers know nothing of trio
            self._claim(answer).set_exception(StreamError("the stream has ended, or is cut"))
        except Exception as error:
            self._claim(answer).set_exception(error)
        else:
            self._claim(answer).set_result(result)

    def _claim(self, answer: Future[R]) -> Future[R]:
        with self._lock:
            self._unanswered.remove(answer)
        return answer

    def _fail_unanswered(self, ended: Future[None]) -> None:
        with self._lock:
            unanswered, self._unanswered = self._unanswered, set()
        for answer in unanswered:
            answer.set_exception(ended.exception() or StreamError("the block has been left"))


def wait_for(future: Future[T]) -> T:
    while not future.done():
        with suppress(TimeoutError):
            future.exception(_WAKE_INTERVAL)
    return future.result()


@contextmanager
def running(thread: LoopThread[Any]) -> Iterator[None]:
    """However the block ends, the thread and its sockets are gone afterwards."""
    try:
        thread.start()
        yield
    finally:
        thread.cancel()
        if thread.can_wait and not sys.is_finalizing():
            thread.join()


@contextmanager
def inside(block: AbstractAsyncContextManager[T]) -> Iterator[tuple[BlockThread[T], T]]:
    """Enter `block` in a thread of its own, for a caller that blocks."""
    thread = BlockThread(block)
    with running(thread):
        yield thread, wait_for(thread.entered)
        thread.leave()
        wait_for(thread.ended)


class Prefetcher:
    """Reads an output one piece ahead of a caller in another thread, who is its one owner.

    Wait for `next`, then `take`. A caller who stops waiting loses nothing.
    """

    def __init__(self, thread: BlockThread[PodProcess], stream: Output) -> None:
        self._read = partial(thread.call, stream.receive_some)
        self._next: Future[bytes] | None = None

    @property
    def next(self) -> Future[bytes]:
        self._next = self._next or self._read()
        return self._next

    def take(self) -> bytes:
        if data := self.next.result():
            self._next = self._read()
        return data


class InputQueue:
    """Sends a command's input for callers in other threads, whole and in the order of the calls."""

    def __init__(self, thread: BlockThread[PodProcess], stream: trio.abc.SendStream) -> None:
        self._thread = thread
        self._stream = stream
        self._turn = trio.StrictFIFOLock()

    def send_all(self, data: bytes | str) -> Future[None]:
        data = data.encode() if isinstance(data, str) else bytes(data)
        return self._thread.call(self._in_turn, partial(self._stream.send_all, data))

    def close(self) -> Future[None]:
        return self._thread.call(self._in_turn, self._stream.aclose)

    async def _in_turn(self, call: Callable[[], Awaitable[None]]) -> None:
        async with self._turn:
            await call()


async def send_signal(process: PodProcess, signal: int) -> None:
    process.send_signal(signal)
