"""The soak test of jobs: links are cut, clients retry and watch, spools fill, and workers are
reloaded and killed.

Exits 1 if a job runs twice or never, if a client gets a wrong result, or if anything is left.
"""

import logging
import os
import random
import signal
import tempfile
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

import click
import trio

from streamsrv import Client, Result, StreamError
from streamsrv.common.tasks import background
from tests.support.cutter import Cutter
from tests.support.server import PODS, ServerProcess
from tests.support.waiting import wait_until
from .soak import Wrong, holdings, report
from .workloads import Stopwatch

AT_ONCE = 6
_PATIENCE = 120
_SPOOL = 256 * 1024
_SCRIPT = 'echo "$0" >> "$1"; cat; echo "$0" >&2; exit "$2"'


async def run_job(client, number, runs, chance, counts):
    """Half resume, and half are retried from the start, as with kubectl.

    One in ten outgrows its spool, so that its retries and watchers may only fail.
    """
    is_large = chance.random() < 0.1
    size = chance.randrange(_SPOOL, 8 * _SPOOL) if is_large else int(2 ** chance.uniform(0, 17))
    data, code, name = chance.randbytes(size), chance.choice([0, 0, 1, 42]), f"job-{number}"
    command = ["sh", "-c", _SCRIPT, str(number), str(runs), str(code)]
    expected = Result(code, data, b"%d\n" % number)
    counts["full spools"] += is_large
    run = partial(client.run, "sleeper", command, container="main", stdin=data)
    if number % 4 == 1:
        check(number, await run(reconnect=_PATIENCE), expected)
        return
    with trio.fail_after(_PATIENCE):
        async with trio.open_nursery() as nursery:
            if chance.random() < 0.3:
                nursery.start_soon(watch, client, number, expected, counts)
            if number % 2:
                check(number, await run(job=name, reconnect=_PATIENCE), expected)
            else:
                await retry(partial(run, job=name), number, expected, counts)
        await remove(client, name)


async def retry(run, number, expected, counts):
    while True:
        try:
            check(number, await run(), expected)
            return
        except StreamError as error:
            if "no longer kept" in str(error):
                if len(expected.stdout) < _SPOOL:
                    raise Wrong(f"job {number} has lost output that fits its spool") from error
                counts["retries refused for a gap"] += 1
                return
            counts["retries"] += 1


async def watch(client, number, expected, counts):
    """A watcher may be cut, or fall behind. It may not be wrong."""

    async def gather(stream, output):
        while data := await stream.receive_some():
            output += data

    stdout, stderr = bytearray(), bytearray()
    while True:
        try:
            async with client.attach_job("sleeper", f"job-{number}", container="main") as process:
                await gather(process.stdout, stdout)
                await gather(process.stderr, stderr)
                code = await process.wait()
            break
        except StreamError as error:
            if "has no job" not in str(error):  # or else it has come before the owner
                counts["watchers that failed"] += 1
                return
    check(number, Result(code, stdout, stderr), expected)
    counts["watchers"] += 1


async def remove(client, name):
    """A job whose retry was refused is still running, and is ended first."""
    while True:
        try:
            await client.remove_job("sleeper", name, container="main")
            return
        except StreamError as error:
            if "has no job" in str(error):
                return
            if "is running" in str(error):
                with suppress(StreamError):
                    await client.kill_job("sleeper", name, container="main")
                await trio.sleep(0.1)


def check(number, result, expected):
    if result != expected:
        raise Wrong(f"job {number} gave code {result.exit_code} and {len(result.stdout)} bytes")


async def disturb(server, chance, counts):
    while True:
        await trio.sleep(chance.uniform(2, 10))
        counts[kind := chance.choice(["reloads", "killed workers"])] += 1
        if kind == "reloads":
            server.process.send_signal(signal.SIGHUP)
        elif workers := server.workers:
            with suppress(ProcessLookupError):
                os.kill(chance.choice(workers), signal.SIGKILL)


async def run_all(server, kubeconfig, numbers, runs, chance, counts):
    async def keep_running():
        for number in numbers:
            await run_job(chance.choice(clients), number, runs, chance, counts)

    clients = [Client(kubeconfig, transport=name) for name in ("spdy", "websocket")]
    async with background() as chaos, trio.open_nursery() as nursery:
        chaos.start_soon(disturb, server, chance, counts)
        for _ in range(AT_ONCE):
            nursery.start_soon(keep_running)


@click.command(help=__doc__)
@click.option("--jobs", "count", default=5000, type=click.IntRange(1))
@click.option("--seed", default=0)
def main(count, seed):
    logging.getLogger("streamsrv").setLevel(logging.ERROR)  # it warns of each cut
    chance, counts = random.Random(seed), Counter()
    flags = f"--pods={PODS}", f"--job-spool-size={_SPOOL}"
    with (
        tempfile.TemporaryDirectory() as name,
        ServerProcess(folder := Path(name), *flags) as server,
        Cutter.before(
            server.kubeconfig, folder, allowance=lambda: int(2 ** chance.uniform(11, 24))
        ) as cutter,
    ):
        before = holdings(server)
        report("At the start", server)
        with Stopwatch() as clock:
            numbers, runs = iter(range(count)), folder / "runs"
            trio.run(run_all, server, cutter.kubeconfig, numbers, runs, chance, counts)
        print(
            f"{count} jobs in {clock.seconds:.0f} s, all right: {cutter.cuts} cuts, {dict(counts)}"
        )
        if sorted(map(int, runs.read_text().split())) != list(range(count)):
            raise Wrong("a job has run twice, or never")
        # A client that is cut after its result cannot say goodbye, so its job waits for it.
        wait_until(lambda: not any(server.state.glob("jobs/*/")), 2 * _PATIENCE, "jobs to go")
        report("With no jobs", server)
        server.reload()
        try:
            wait_until(
                lambda: holdings(server) == before, 30, "the server to return to where it began"
            )
        finally:
            report("After a reload", server)


if __name__ == "__main__":
    main()
