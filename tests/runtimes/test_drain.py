"""The drain timeout, on a real pipe and trio's mock clock."""

import os

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from streamsrv.common.limits import KiB, MiB
from streamsrv.server.unix.drain import OutputDrain
from streamsrv.server.unix.pipes import PipeReader


@pytest.fixture
async def pipe():
    """A drain, and the write end of its pipe, which stays open as a background child's would."""
    read, write = os.pipe()
    with open(write, "wb", buffering=0) as child:
        async with PipeReader(read) as reader:
            yield OutputDrain(reader), child


async def test_the_timeout_starts_when_the_command_exits(pipe, nursery, autojump_clock):
    drain, _ = pipe

    async def exit_later():
        await trio.sleep(1000)
        drain.limit(2)

    nursery.start_soon(exit_later)
    assert await drain.receive_some() == b""
    assert trio.current_time() == 1002


async def test_waits_add_up_and_time_between_reads_does_not_count(pipe, nursery, mock_clock):
    drain, child = pipe
    received = []

    async def receive():
        received.append(await drain.receive_some())

    async def read_for(seconds):
        nursery.start_soon(receive)
        await wait_all_tasks_blocked()
        mock_clock.jump(seconds)
        await wait_all_tasks_blocked()

    drain.limit(10)
    for _ in range(3):
        await read_for(3)
        child.write(b"late")
        await wait_all_tasks_blocked()
        mock_clock.jump(1000)  # a slow client
    await read_for(0.5)
    assert received == [b"late"] * 3
    mock_clock.jump(0.5)
    await wait_all_tasks_blocked()
    assert received == [b"late"] * 3 + [b""]


async def test_what_the_pipe_holds_is_read_even_with_no_time_left(pipe, mock_clock):
    drain, child = pipe
    child.write(b"last words")
    drain.limit(0)
    assert [await drain.receive_some(5) for _ in range(3)] == [b"last ", b"words", b""]


async def test_a_child_that_never_lets_the_pipe_run_empty_is_cut_off(pipe, mock_clock):
    drain, child = pipe
    drain.limit(2)
    mock_clock.jump(3)
    total = 0
    while child.write(bytes(4 * KiB)) and (data := await drain.receive_some()):
        total += len(data)
        assert total < 19 * MiB
    assert total > 16 * MiB
