"""The soak test of jobs: links are cut, clients retry, and workers are reloaded and killed.

Exits 1 if a job runs twice or never, if a client gets a wrong result, or if anything is left.
"""

import logging
import os
import random
import signal
import tempfile
from collections import Counter
from contextlib import suppress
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
_RETENTION = 30
_PATIENCE = 120
_SCRIPT = 'echo "$0" >> "$1"; cat; echo "$0" >&2; exit "$2"'


async def run_job(client, number, runs, chance, counts):
    """Half are retried from the start, as with kubectl, and half resume."""
    data, code = chance.randbytes(int(2 ** chance.uniform(0, 17))), chance.choice([0, 0, 1, 42])
    command = ["sh", "-c", _SCRIPT, str(number), str(runs), str(code)]
    options = {"reconnect": _PATIENCE} if number % 2 else {"job": f"job-{number}"}
    with trio.fail_after(_PATIENCE):
        while True:
            try:
                result = await client.run(
                    "sleeper", command, container="main", stdin=data, **options
                )
                break
            except StreamError:
                if number % 2:
                    raise
                counts["retries"] += 1
    if result != Result(code, data, b"%d\n" % number):
        raise Wrong(f"job {number} gave exit code {result.exit_code} and {result.stderr}")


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
@click.option("--jobs", "count", default=20_000, type=click.IntRange(1))
@click.option("--seed", default=0)
def main(count, seed):
    logging.getLogger("streamsrv").setLevel(logging.ERROR)  # it warns of each cut
    chance, counts = random.Random(seed), Counter()
    flags = f"--pods={PODS}", f"--job-retention={_RETENTION}s", "--max-jobs-per-pod=10000"
    with (
        tempfile.TemporaryDirectory() as name,
        ServerProcess(folder := Path(name), *flags) as server,
        Cutter.before(
            server.kubeconfig, folder, allowance=lambda: int(2 ** chance.uniform(11, 24))
        ) as cutter,
    ):
        before = holdings(server)
        report("At the start", server)
        with Stopwatch() as watch:
            numbers, runs = iter(range(count)), folder / "runs"
            trio.run(run_all, server, cutter.kubeconfig, numbers, runs, chance, counts)
        print(
            f"{count} jobs in {watch.seconds:.0f} s, all right: {cutter.cuts} cuts, {dict(counts)}"
        )
        if sorted(map(int, runs.read_text().split())) != list(range(count)):
            raise Wrong("a job has run twice, or never")
        # A client that is cut after its result cannot say goodbye, so its job waits for it.
        wait_until(lambda: not any(server.state.glob("jobs/*/")), 2 * _PATIENCE, "jobs to expire")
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
