"""The soak test: many sessions in a row, some of them cut, and then many at once, on loopback.

Exits 1 if a byte is lost or misdelivered, if a failure is reported as success, or if the server
holds more resources afterwards than before.
"""

import hashlib
import json
import random
import resource
import sys
import tempfile
import time
from collections import Counter
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from urllib.parse import urlencode

import click
import trio

from streamsrv import Stdio, StreamError
from streamsrv.common.tasks import STREAM_GONE, background
from streamsrv.protocols.remotecommand import V5
from streamsrv.wire.remote.command import open_command
from streamsrv.wire.remote.conversation import converse
from streamsrv.wire.transport.sockets import take_over
from tests.support.server import PODS, ServerProcess
from tests.support.waiting import wait_until
from .workloads import MiB, Stopwatch

CONCURRENT_ROUNDS = 3
# Python's allocator keeps some of what was freed, for reuse. A leak would grow with each round.
MEMORY_SLACK = 8 * MiB
KEPT_AFTER_A_ROUND = 128 * 1024  # for each session, by the allocators of supervisor and worker
_HANDSHAKES = 3000  # roughly the bytes that go each way ahead of the first data
_DEADLINE = 300
_RECLAIMED_WITHIN = 3
_STDIO = Stdio(stdin=True)


class Wrong(Exception):
    pass


@dataclass(frozen=True)
class Echo:
    """A command that returns its input, then writes its own number to stderr and exits."""

    number: int
    transport: str
    data: bytes
    code: int

    @classmethod
    def random(cls, number, chance):
        data = chance.randbytes(int(2 ** chance.uniform(0, 19)))
        transport = chance.choice(["spdy", "websocket", "h2"])
        return cls(number, transport, data, chance.choice([0, 0, 1, 42, 255]))

    def open(self, endpoint):
        command = ["sh", "-c", 'cat; echo "$0" >&2; exit "$1"', self.number, self.code]
        query = urlencode({"command": command, "input": 1, "output": 1, "error": 1}, doseq=True)
        path = f"/exec/default/sleeper/main?{query}"
        return open_command(endpoint, path, _STDIO, self.transport, [V5])

    async def finish(self, process):
        """Raises `StreamError` if a failure is reported, and `Wrong` for a wrong result."""
        stdout, stderr = hashlib.sha256(), hashlib.sha256()

        async def feed(stdin):
            with suppress(*STREAM_GONE):
                await stdin.send_all(self.data)
                await stdin.aclose()

        async def add(digest, data):
            digest.update(data)

        code = await converse(process, feed, partial(add, stdout), partial(add, stderr))
        expected = [hashlib.sha256(data).digest() for data in (self.data, b"%d\n" % self.number)]
        if (code, [stdout.digest(), stderr.digest()]) != (self.code, expected):
            raise Wrong(f"session {self.number} over {self.transport} told of exit {code} wrongly")


async def at_once(server, echoes):
    """No session gets its input until all are open. Returns the server's memory at that moment."""
    opening, everyone, opened, memory = trio.Semaphore(50), trio.Event(), [], []

    async def run(echo):
        await opening.acquire()
        async with echo.open(server.endpoint) as process:
            opening.release()
            opened.append(echo)
            if len(opened) == len(echoes):
                memory.append(server.memory)  # only once, since it reads about every command
                everyone.set()
            await everyone.wait()
            await echo.finish(process)

    with trio.fail_after(_DEADLINE):
        async with trio.open_nursery() as nursery:
            for echo in echoes:
                nursery.start_soon(run, echo)
    return memory[0]


@asynccontextmanager
async def cutting(endpoint, port, echo, chance):
    """An endpoint for one connection, which is cut after a random byte of one direction."""

    async def carry(source, target, budget):
        with suppress(*STREAM_GONE):
            while budget > 0 and (data := await source.receive_some()):
                await target.send_all(data[:budget])
                budget -= len(data)
        proxying.cancel()

    async def proxy():
        budgets = [chance.randrange(_HANDSHAKES + len(echo.data)), sys.maxsize]
        chance.shuffle(budgets)
        async with (
            take_over((await listener.accept()).socket) as client,
            take_over((await trio.open_tcp_stream("127.0.0.1", port)).socket) as server,
        ):
            with proxying:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(carry, client, server, budgets[0])
                    nursery.start_soon(carry, server, client, budgets[1])
            if chance.random() < 0.5:
                client.abort()
                server.abort()

    proxying = trio.CancelScope()
    (listener,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
    async with listener, background() as nursery:
        nursery.start_soon(proxy)
        yield replace(endpoint, url=f"https://127.0.0.1:{listener.socket.getsockname()[1]}")


async def in_a_row(server, numbers, chance):
    """Half of the sessions go through a proxy that cuts them. The others must all succeed."""
    cut = 0
    for number in numbers:
        echo = Echo.random(number, chance)
        with trio.fail_after(_DEADLINE):
            if number % 2:
                async with echo.open(server.endpoint) as process:
                    await echo.finish(process)
                continue
            async with cutting(server.endpoint, server.port, echo, chance) as endpoint:
                try:
                    async with echo.open(endpoint) as process:
                        await echo.finish(process)
                except StreamError:
                    cut += 1
    return cut


def check_audit_log(path):
    """Every session that started has ended once, and none completed short of its output."""
    balance, outcomes = Counter(), Counter()
    with path.open() as lines:
        for entry in map(json.loads, lines):
            outcomes[entry["outcome"]] += 1
            if entry["outcome"] != "refused":
                balance[entry["id"]] += 1 if entry["outcome"] == "started" else -1
            if entry["outcome"] == "completed":
                number, code = entry["command"][-2:]
                expected = int(code), entry["bytes_in"] + len(number) + 1
                if (entry["exit_code"], entry["bytes_out"]) != expected:
                    raise Wrong(f"the audit log tells of a wrong end: {entry}")
    if any(balance.values()):
        raise Wrong("the audit log has a start without an end, or the reverse")
    print("Audit log:", ", ".join(f"{count} {name}" for name, count in outcomes.items()))


def holdings(server):
    """The server does the counting, so the scrape's own connection is always included."""
    descriptors, tasks = (int(server.metric(n)) for n in ("process_open_fds", "streamsrv_tasks"))
    return descriptors, len(server.children), tasks


def report(when, server):
    counts = "{} descriptors, {} children, {} tasks".format(*holdings(server))
    print(f"{when}: {counts}, {server.memory / MiB:.1f} MiB", flush=True)


def settle(server, counts, memory):
    def is_back():
        pairs = zip(holdings(server), counts, strict=True)
        return all(now <= then for now, then in pairs) and server.memory < memory

    try:
        wait_until(is_back, 30, "the server to return to where it began")
        time.sleep(_RECLAIMED_WITHIN)  # only so that the figure is the final one
    finally:
        report("  then", server)


@click.command(help=__doc__)
@click.option("--at-once", "together", default=1000, type=click.IntRange(1, 5000))
@click.option("--in-a-row", "count", default=20_000, type=click.IntRange(1))
@click.option("--seed", default=0)
def main(together, count, seed):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    chance = random.Random(seed)
    with tempfile.TemporaryDirectory() as folder:
        audit = Path(folder, "audit.jsonl")
        with ServerProcess(Path(folder), f"--pods={PODS}", f"--audit-log={audit}") as server:
            counts, memory = holdings(server), server.memory
            report("At the start", server)

            with Stopwatch() as watch:
                cut = trio.run(in_a_row, server, range(count), chance)
            print(
                f"{count} in a row in {watch.seconds:.0f} s: {cut} cut and told so, the rest right"
            )
            settle(server, counts, memory + MEMORY_SLACK)

            limit = memory + MEMORY_SLACK + together * KEPT_AFTER_A_ROUND
            for _ in range(CONCURRENT_ROUNDS):
                echoes = [Echo.random(number, chance) for number in range(together)]
                with Stopwatch() as watch:
                    peak = trio.run(at_once, server, echoes)
                print(f"{together} at once in {watch.seconds:.0f} s, at {peak // MiB} MiB: right")
                settle(server, counts, limit)
                limit = min(limit, server.memory + MEMORY_SLACK)  # the next round must reuse it
        check_audit_log(audit)


if __name__ == "__main__":
    main()
