"""Blocking work in a thread that ends with that work.

trio's own worker threads linger for ten seconds, and a library call must leave none behind.
The server has no such need, and uses `trio.to_thread`.
"""

import socket
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import trio

T = TypeVar("T")

_this_thread = threading.local()


async def in_thread(function: Callable[..., T], *args: object, abandon: bool = False) -> T:
    """Call `function` in a new thread.

    A cancellation reaches it at its next `in_loop`. With `abandon`, it is left to finish instead,
    and must not call `in_loop`.
    """
    token, result = trio.lowlevel.current_trio_token(), Future[T]()
    # The thread sends one `in_loop` call at a time, and closes the channel when it has its result.
    send, calls = trio.open_memory_channel[tuple[Callable[[], Awaitable[Any]], Future[Any]]](1)

    def main() -> None:
        _this_thread.post = lambda call: token.run_sync_soon(send.send_nowait, call)
        try:
            result.set_result(function(*args))
        except BaseException as error:
            result.set_exception(error)
        with suppress(trio.RunFinishedError):
            token.run_sync_soon(send.close)

    await trio.lowlevel.checkpoint_if_cancelled()
    thread = threading.Thread(target=main, name="streamsrv helper", daemon=True)
    thread.start()
    while True:
        try:
            with trio.CancelScope(shield=not abandon):
                call, answer = await calls.receive()
        except trio.EndOfChannel:
            break
        try:
            answer.set_result(await call())
        except BaseException as error:  # `Cancelled` too, which comes back as the thread's result
            answer.set_exception(error)
    thread.join()
    return result.result()


def in_loop(function: Callable[..., Awaitable[T]], *args: object) -> T:
    """From a thread of `in_thread`, have the task that waits for it await `function`."""
    answer = Future[T]()
    _this_thread.post((partial(function, *args), answer))
    return answer.result()


class Resolver(trio.abc.HostnameResolver):
    """Looks host names up with `in_thread`, for a trio loop that is the library's own."""

    async def getaddrinfo(self, *args: Any, **options: Any) -> Any:
        return await in_thread(partial(socket.getaddrinfo, *args, **options), abandon=True)

    async def getnameinfo(self, sockaddr: Any, flags: int) -> tuple[str, str]:
        return await in_thread(socket.getnameinfo, sockaddr, flags, abandon=True)
