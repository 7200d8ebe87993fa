"""Stalled sessions stay near the buffer budget, starve nobody, and give all of it back.

The server runs in the test's own event loop, so that the test can watch its budget.
"""

import fcntl
import os
import random
import socket
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from urllib.parse import urlencode

import pytest
import trio

import streamsrv
from streamsrv.common.limits import KiB, MiB
from streamsrv.common.tasks import STREAM_GONE, background
from streamsrv.protocols import portforward
from streamsrv.protocols.remotecommand import V4, V4_BASE64, V5, Stdio
from streamsrv.server.unix.network import dial_pod
from streamsrv.server.unix.pipes import DEFAULT_CAPACITY, GROWN_CAPACITY, PipeReader, PipeWriter
from streamsrv.wire.kubeconfig.loading import load_kubeconfig
from streamsrv.wire.remote.command import open_command
from streamsrv.wire.remote.upgrade import upgrade
from streamsrv.wire.transport.budget import MIN_READ, Account, Budget
from streamsrv.wire.transport.spdy import SpdyConnection

STALLED = 12
WAYS = [("spdy", V4), ("websocket", V5), ("websocket", V4_BASE64), ("h2", V5)]
each_way = pytest.mark.parametrize("way", WAYS, ids="-".join)


class Child(streamsrv.Process):
    def __init__(self, child, stdin, stdout):
        self.stdin, self.stdout, self._child = stdin, stdout, child

    async def wait(self):
        return await self._child.wait()

    def send_signal(self, signal):
        self._child.send_signal(signal)


class Host(streamsrv.Runtime):
    """Runs commands on pipes, as a direct exec does, or else behind another server's URL."""

    def __init__(self, behind=None):
        self.children = []
        self._behind = behind

    async def pods(self):
        return [streamsrv.Pod("pod", [streamsrv.Container("main")])]

    def exec(self, pod, container, command, stdio):
        return self._behind.exec(WAYS[0], *command) if self._behind else self._spawn(command)

    @asynccontextmanager
    async def _spawn(self, command):
        (its_input, stdin), (stdout, its_output) = os.pipe(), os.pipe()
        async with PipeWriter(stdin) as writer, PipeReader(stdout) as reader:
            try:
                child = await trio.lowlevel.open_process(
                    command, stdin=its_input, stdout=its_output
                )
            finally:
                os.close(its_input)
                os.close(its_output)
            try:
                self.children.append(Child(child, writer, reader))
                yield self.children[-1]
            finally:
                child.kill()
                with trio.CancelScope(shield=True):
                    await child.wait()

    def dial(self, pod, port):
        return dial_pod(port)


class Watched:
    """A server, as its clients reach it, and its budget."""

    def __init__(self, endpoint, runtime, budget):
        self.endpoint, self.runtime, self.budget = endpoint, runtime, budget

    def exec(self, way, *command):
        query = urlencode({"command": command, "input": 1, "output": 1}, doseq=True)
        path, stdio = f"/exec/default/pod/main?{query}", Stdio(stdin=True, stderr=False)
        return open_command(self.endpoint, path, stdio, way[0], [way[1]])

    @asynccontextmanager
    async def tunnel(self):
        path, versions = "/portForward/default/pod", [portforward.SPDY_VERSION]
        async with (
            upgrade(self.endpoint, path, "spdy", versions) as (link, _),
            SpdyConnection(link, client=True).running() as connection,
        ):
            yield connection

    async def settled(self, above=0):
        """What is in use, once that is more than `above` and has stopped changing."""
        used, steady = 0, 0
        while steady < 10 or used <= above:
            await trio.sleep(0.02)
            steady = steady + 1 if abs(self.budget.used - used) < KiB else 0  # pings still queue
            used = self.budget.used
        return used

    async def all_given_back(self, but=0):
        while self.budget.used > but:
            await trio.sleep(0.01)

    async def check_progress(self, way):
        """A new command starts, and echoes a keystroke and then bulk data, byte for byte."""
        data, echo = random.Random(0).randbytes(2 * MiB), bytearray()
        async with self.exec(way, "cat") as process, background() as nursery:
            await process.stdin.send_all(b"x")
            assert await process.stdout.receive_some() == b"x"
            nursery.start_soon(process.stdin.send_all, data)
            while len(echo) < len(data):
                echo += await process.stdout.receive_some()
        assert echo == data


@pytest.fixture
def serve(tmp_path, monkeypatch):
    budgets, make = [], Budget.__init__
    monkeypatch.setattr(Budget, "__init__", lambda *args: budgets.append(args[0]) or make(*args))

    @asynccontextmanager
    async def serve(limit, behind=None):
        state, runtime = tmp_path / str(len(budgets)), Host(behind)
        settings = streamsrv.Settings(listen="127.0.0.1:0", state_dir=state, buffer_budget=limit)
        with trio.fail_after(60):
            async with streamsrv.open_server(runtime, settings) as server:
                endpoint = load_kubeconfig(server.kubeconfig).endpoint()
                yield (watched := Watched(endpoint, runtime, budgets[-1]))
        assert watched.budget.used == 0

    return serve


@asynccontextmanager
async def crowd(stall, size=STALLED):
    """Each client calls `started` once it is on its way to a stall. All are cut off at the end."""
    async with background() as nursery:
        for _ in range(size):
            await nursery.start(stall)
        yield


async def read_nothing(server, way, task_status):
    async with server.exec(way, "cat", "/dev/zero") as process:
        await process.stdout.receive_some(1)
        task_status.started()
        await trio.sleep_forever()


async def upload_in_vain(server, way, task_status):
    async with server.exec(way, "sleep", "inf") as process:
        await process.stdin.send_all(bytes(32 * KiB))
        task_status.started()
        await pour(process.stdin)


async def pour(stream):
    with suppress(*STREAM_GONE):
        while True:
            await stream.send_all(bytes(64 * KiB))


@each_way
async def test_clients_that_read_nothing_hold_next_to_nothing(serve, way):
    async with serve(64 * MiB) as server:
        with Account(server.budget, 32 * MiB):  # long reads are allowed, but none ahead of a socket
            async with crowd(partial(read_nothing, server, way)):
                assert await server.settled(above=32 * MiB) <= 32 * MiB + STALLED * 4 * MIN_READ
        await server.all_given_back()


@each_way
@pytest.mark.parametrize("stall", [read_nothing, upload_in_vain])
@pytest.mark.sampled
async def test_stalled_sessions_that_spend_the_budget_starve_nobody(serve, way, stall):
    async with serve(64 * KiB) as server:
        async with crowd(partial(stall, server, way)):
            # Each has a few reads of the smallest size, and over HTTP/2 its first window.
            most = 4 * MIN_READ + 64 * KiB * (way[0] == "h2")
            assert await server.settled(above=server.budget.limit) <= STALLED * most
            await server.check_progress(way)
        await server.all_given_back()


async def test_uploads_that_stall_stay_within_the_budget(serve):
    async with serve(2 * MiB) as server, crowd(partial(upload_in_vain, server, WAYS[0]), 24):
        assert await server.settled(above=MiB) <= server.budget.limit + 24 * MIN_READ


@pytest.mark.parametrize("stall", [read_nothing, upload_in_vain])
@pytest.mark.sampled
async def test_the_connection_to_a_runtimes_streaming_url_is_charged(serve, stall):
    async with serve(64 * MiB) as runtime, serve(64 * MiB, behind=runtime) as server:
        for limit, least, most in (64 * MiB, 256 * KiB, 4 * MiB), (0, MIN_READ, 8 * MIN_READ):
            server.budget.limit = limit
            async with crowd(partial(stall, server, WAYS[0]), 4):
                assert await server.settled(above=4 * least) <= 4 * most
                await server.check_progress(WAYS[0])
            await server.all_given_back()


@pytest.mark.parametrize("stalled", ["client", "pod"])
async def test_forwarded_connections(serve, stalled):
    async def forward(task_status):
        async with server.tunnel() as tunnel, AsyncExitStack() as sockets, background() as nursery:
            ends = []
            for name in range(20):
                for kind in "error", "data":
                    role = portforward.StreamRole(kind, port, str(name))
                    await tunnel.wait_accepted(channel := tunnel.start_stream(role.headers()))
                pod = await sockets.enter_async_context(await listener.accept())
                pod.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 64 * KiB)
                ends.append(pod if stalled == "client" else channel)
            for end in ends:
                nursery.start_soon(pour, end)
            task_status.started()
            await trio.sleep_forever()

    (listener,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
    port = listener.socket.getsockname()[1]
    async with listener, serve(64 * KiB) as server:
        async with crowd(forward, 2):
            assert await server.settled(above=MIN_READ) <= 2 * 20 * 3 * MIN_READ
            await server.check_progress(WAYS[0])
        await server.all_given_back()


@pytest.mark.parametrize("stall", [read_nothing, upload_in_vain])
async def test_a_server_that_stops_gives_all_back(serve, stall):
    async with background() as clients:
        with trio.CancelScope() as scope:
            async with serve(64 * MiB) as server:
                for way in WAYS:
                    await clients.start(stall, server, way)
                assert await server.settled()
                scope.cancel()
        assert server.budget.used == 0


@pytest.mark.parametrize(("limit", "capacity"), [(64 * MiB, GROWN_CAPACITY), (MiB, 64 * KiB)])
@pytest.mark.sampled
async def test_a_busy_pipe_grows_if_there_is_room_and_shrinks_when_idle(serve, limit, capacity):
    def capacity_now():
        return fcntl.fcntl(server.runtime.children[0].stdin, fcntl.F_GETPIPE_SZ)

    script = "echo; exec dd of=/dev/null"
    async with serve(limit) as server, server.exec(WAYS[0], "sh", "-c", script) as process:
        await process.stdout.receive_some()
        largest, for_the_command = 0, server.budget.used
        for _ in range(64):
            await process.stdin.send_all(bytes(256 * KiB))
            largest = max(largest, capacity_now())
        assert largest == capacity
        await server.all_given_back(but=for_the_command)
        assert capacity_now() == DEFAULT_CAPACITY


def test_reads_shrink_as_the_budget_fills_but_never_stop():
    budget, sizes = Budget(64 * MiB), []
    with Account(budget) as account:
        for _ in range(1000):
            sizes.append(account.read_size(MiB))
            account.add(sizes[-1])
        assert (sizes[0], sizes[-1]) == (MiB, MIN_READ)
        assert budget.used <= budget.limit
    account.add(1)
    assert budget.used == 0
