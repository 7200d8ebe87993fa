"""Blocking work in a thread that ends with that work.

trio's own worker threads linger for ten seconds, and a library call must leave none behind.
"""

import math
import socket
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import trio

T = TypeVar("T")
_Errand = tuple[Callable[[], Awaitable[Any]], Future[Any]]

_this_thread = threading.local()


async def in_thread(function: Callable[..., T], *args: object, abandon: bool = False) -> T:
    """Call `function` in a new thread.

    A cancellation reaches it at its next `in_loop`. With `abandon`, it is left to finish instead.
    """
    token, result = trio.lowlevel.current_trio_token(), Future[T]()
    send, receive = trio.open_memory_channel[_Errand | None](math.inf)  # it has one at a time

    def deliver(errand: _Errand | None) -> None:
        try:
            send.send_nowait(errand)
        except trio.BrokenResourceError as error:
            if errand:
                errand[1].set_exception(error)

    def main() -> None:
        _this_thread.post = lambda errand: token.run_sync_soon(deliver, errand)
        try:
            result.set_result(function(*args))
        except BaseException as error:
            result.set_exception(error)
        with suppress(trio.RunFinishedError):
            _this_thread.post(None)

    await trio.lowlevel.checkpoint_if_cancelled()
    (thread := threading.Thread(target=main, name="streamsrv helper", daemon=True)).start()
    with receive:
        while True:
            with trio.CancelScope(shield=not abandon):
                errand = await receive.receive()
            if not errand:
                break
            try:
                errand[1].set_result(await errand[0]())
            except BaseException as error:  # `Cancelled` too, which comes back as the result
                errand[1].set_exception(error)
    thread.join()
    return result.result()


def in_loop(function: Callable[..., Awaitable[T]], *args: object) -> T:
    """From a thread of `in_thread`, have the task that waits for it await `function`."""
    _this_thread.post((partial(function, *args), answer := Future[T]()))
    return answer.result()


class Resolver(trio.abc.HostnameResolver):
    """Looks host names up with `in_thread`, for a trio loop that is the library's own."""

    async def getaddrinfo(self, *args: Any, **options: Any) -> Any:
        return await in_thread(partial(socket.getaddrinfo, *args, **options), abandon=True)

    async def getnameinfo(self, sockaddr: Any, flags: int) -> tuple[str, str]:
        return await in_thread(socket.getnameinfo, sockaddr, flags, abandon=True)
