"""Waiting under asyncio for the threads of `bridge.py`."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any, TypeVar

from .bridge import BlockThread, LoopThread

T = TypeVar("T")


async def result_of(future: Future[T]) -> T:
    """Unlike with `asyncio.wrap_future`, an error that nobody waits for any more is not logged."""

    def wake(_: object) -> None:
        with suppress(RuntimeError):  # the loop is closed
            loop.call_soon_threadsafe(done.set)

    if not future.done():
        loop, done = asyncio.get_running_loop(), asyncio.Event()
        future.add_done_callback(wake)
        await done.wait()
    return future.result()


@asynccontextmanager
async def running(thread: LoopThread[Any]) -> AsyncIterator[None]:
    """However the block ends, the thread and its sockets are gone afterwards."""
    thread.start()
    try:
        yield
    finally:
        thread.cancel()
        with suppress(Exception):
            await result_of(thread.ended)
        thread.join()  # setting `ended` is the last thing that it does


@asynccontextmanager
async def inside(block: AbstractAsyncContextManager[T]) -> AsyncIterator[tuple[BlockThread[T], T]]:
    """Enter `block` in a thread of its own."""
    thread = BlockThread(block)
    async with running(thread):
        yield thread, await result_of(thread.entered)
        thread.leave()
        await result_of(thread.ended)


async def call_in_trio(function: Callable[[], Awaitable[T]]) -> T:
    thread = LoopThread(function)
    async with running(thread):
        return await result_of(thread.ended)
