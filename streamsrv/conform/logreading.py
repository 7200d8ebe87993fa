"""Reading the container's log, plainly or following it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from ..client.http import Response
from ..limits import MiB
from .check import Skip, expect, require, show
from .console import Console
from .probe import DECLINED, Answer, Probe
from .upgrades import expect_status

RECENT = 200  # records; the whole log may be huge


def log_path(probe: Probe, **options: object) -> str:
    return probe.target.path("log", [(name, str(value)) for name, value in options.items()])


async def ask_log(probe: Probe, **options: object) -> Answer:
    return await probe.ask("GET", log_path(probe, **options))


async def read_log(probe: Probe, **options: object) -> bytes:
    expect_status(answer := await ask_log(probe, **options), 200)
    return answer.body


async def need_logs(probe: Probe) -> None:
    if (answer := await ask_log(probe, tailLines=1)).status in DECLINED:
        raise Skip(f"the server declines: {answer}")


async def logged_console(probe: Probe) -> Console:
    await need_logs(probe)
    return Console(probe)


async def wait_logged(probe: Probe, console: Console, count: int, **options: object) -> bytes:
    """The end of the log, once `count` of our lines have found their way into it."""
    while len(console.lines(log := await read_log(probe, tailLines=RECENT, **options))) < count:
        probe.trace.awaiting = f"{count} new lines in the log"
        probe.trace.so_far = lambda: f"a log that ends {show(log[-80:])}"
        await trio.sleep(0.2)
    return log


async def write_log(probe: Probe, *lines: str) -> Console:
    console = await logged_console(probe)
    await console.say(*lines)
    await wait_logged(probe, console, len(lines))
    return console


class Follower:
    def __init__(self, probe: Probe, response: Response) -> None:
        self.log = bytearray()
        self._trace = probe.trace
        self._response = response

    async def see(self, text: bytes) -> None:
        self._trace.awaiting = f"{show(text)} in the followed log"
        self._trace.so_far = lambda: f"a log that ends {show(self.log[-80:])}"
        searched = 0
        while self.log.find(text, searched) < 0:
            searched = max(0, len(self.log) - len(text))
            data = await self._response.receive_some()
            require(data, self._trace.awaiting, "the answer end")
            require(len(self.log) < 64 * MiB, self._trace.awaiting, "64 MiB without it")
            self.log += data


@asynccontextmanager
async def following(probe: Probe, console: Console) -> AsyncIterator[Follower]:
    """Follow from the line `old` on."""
    async with probe.request("GET", log_path(probe, follow="true", tailLines=RECENT)) as response:
        expect("the status", response.status, 200)
        await (follower := Follower(probe, response)).see(console.tag + b"old")
        yield follower
