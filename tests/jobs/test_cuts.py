"""A resumable command is cut at every point, on the mock clock, and still runs exactly once."""

import os
import random
from contextlib import asynccontextmanager, suppress
from functools import partial
from urllib.parse import urlencode

import pytest
import trio

from streamsrv import ExecOptions, Settings, Stdio
from streamsrv.client.container import PodContainer
from streamsrv.client.resume.reconnecting import open_resuming
from streamsrv.common.tasks import STREAM_GONE, background
from streamsrv.protocols.remotecommand import V5, WEBSOCKET_VERSIONS, Stream
from streamsrv.server.jobs import table
from streamsrv.server.observe.serverledger import ServerLedger
from streamsrv.server.unix.disk import DiskThreads
from streamsrv.wire.remote.command import RemoteProcess
from streamsrv.wire.remote.conversation import converse
from streamsrv.wire.transport.budget import Budget
from tests.session.harness import Node, Puppet, PuppetRuntime
from tests.streams.targets import scaled


@pytest.fixture(autouse=True)
def disk_without_threads(monkeypatch):
    """The mock clock would not wait for a thread."""

    async def at_once(self, function, *arguments):
        await trio.lowlevel.checkpoint()
        return function(*arguments)

    monkeypatch.setattr(DiskThreads, "__call__", at_once)
    monkeypatch.setattr(os, "fdatasync", lambda file: None)  # thousands of them would be slow


class Proxy:
    """Stands in for the `PodClient`. Each connection is cut as the next of `cuts` says.

    A cut is a direction, the bytes that pass before it, and a manner. `passed` is what the last
    connection has carried.
    """

    def __init__(self, node, cuts):
        self._node, self._cuts = node, iter(cuts)

    @asynccontextmanager
    async def command(self, pod, container, argv, stdio, explain):
        query = urlencode({"command": argv, "input": 1, "output": 1}, doseq=True)
        connection, link = self._node.connect(f"/exec/default/pod/main?{query}", "websocket", V5)
        kinds = Stream.STDIN, Stream.STDOUT, Stream.ERROR
        channels = {kind: connection.open_channel(kind) for kind in kinds}
        far = RemoteProcess(connection, channels, V5, WEBSOCKET_VERSIONS[V5])
        near, self.passed = Puppet(stdio), {"up": 0, "down": 0}
        direction, allowed, manner = next(self._cuts, ("", 0, ""))

        async def copy(name, source, sink):
            with suppress(*STREAM_GONE):
                async for data in source:
                    room = allowed - self.passed[name] if name == direction else len(data)
                    await sink.send_all(data[:room])
                    self.passed[name] += len(data[:room])
                    if name == direction and self.passed[name] == allowed:
                        break
            carrying.cancel_scope.cancel()

        async def carry():
            nonlocal carrying
            async with trio.open_nursery() as carrying:
                carrying.start_soon(copy, "up", near.input, far.stdin)
                carrying.start_soon(copy, "down", far.stdout, near.output)
            if manner == "silence":
                return
            if manner == "false end":  # as an API server's translator does to both sides
                await far.stdin.aclose()
                await trio.sleep(0.01)
            await link.aclose()
            near.exit(0)

        carrying = None
        async with background() as nursery:
            nursery.start_soon(carry)
            yield near
        await link.aclose()


async def play_command(command, chance):
    """Echo the input, with pauses."""
    async for data in command.input:
        await trio.sleep(chance.choice([0, 0, 0, 3]))
        await command.output.send_all(data)
    await command.output.send_all(b"end")
    command.exit(7)


async def check_run(folder, data, cuts, chance):
    settings = Settings(state_dir=folder, job_spool_size=2**16, idle_timeout=0)
    ledger, received = ServerLedger(10), bytearray()

    async def feed(stdin):
        await stdin.send_all(data)
        await stdin.aclose()

    async def keep(piece):
        received.extend(piece)

    async def play():
        await play_command(await runtime.made.receive(), chance)

    runtime = PuppetRuntime()
    async with (
        table.open_job_table(settings, runtime, ledger, Budget(2**26)) as jobs,
        background() as nursery,
    ):
        nursery.start_soon(play)
        proxy = Proxy(Node(settings, nursery, jobs), cuts)
        target = PodContainer(proxy, "pod", "main")
        with trio.fail_after(3600):
            async with open_resuming(
                target, ["cat"], Stdio(True), None, ExecOptions(), 60, str
            ) as process:
                assert await converse(process, feed, keep, keep) == 7
        assert received == data + b"end"
        with trio.fail_after(120):  # if the goodbye was cut, the job waits for its client
            while any(folder.glob("jobs/*/")):
                await trio.sleep(1)
        await trio.sleep(1)
        assert runtime.made.statistics().current_buffer_used == 0  # no second start
        assert jobs.spool_bytes == 0
    return proxy.passed


MANNERS = ["reset", "silence", "false end"]


@pytest.mark.parametrize("manner", MANNERS)
@pytest.mark.parametrize("direction", ["up", "down"])
@pytest.mark.sampled
async def test_one_cut_at_each_byte(autojump_clock, tmp_path, direction, manner):
    """That includes before the start is confirmed, at the input's end, and before the result."""
    run = partial(check_run, tmp_path, b"hello")
    length = (await run([], random.Random(1)))[direction]
    # Scaled down, each byte gets one of the manners.
    for point in range(scaled(MANNERS.index(manner), 0), length + 1, scaled(len(MANNERS), 1)):
        await run([(direction, point, manner)], random.Random(1))


async def test_many_cuts_in_more_than_the_spool_holds(autojump_clock, tmp_path):
    for seed in range(25):
        chance = random.Random(seed)
        cuts = [
            (chance.choice(["up", "down"]), int(2 ** chance.uniform(0, 18)), chance.choice(MANNERS))
            for _ in range(chance.randrange(6))
        ]
        await check_run(tmp_path, chance.randbytes(chance.randrange(400_000)), cuts, chance)
