"""The soak test of jobs' names: pods are made anew on one volume while their clients retry.

Run it in the lab. Exits 1 if a job runs twice, if a client gets a wrong result, or if a deleted
pod's spool is left.
"""

import logging
import random
import tempfile
from collections import Counter
from pathlib import Path

import click
import trio

from streamsrv import Client, Result, StreamError
from streamsrv.common.tasks import background
from tests.streams.targets import LAB_PODS, manifest
from tests.support.node import api
from tests.support.server import ServerProcess
from tests.support.tools import RUNTIME_ENDPOINT
from tests.support.waiting import wait_until
from .soak import Wrong
from .soakjobs import disturb

PODS = [f"anew-{number}" for number in range(3)]
_PATIENCE = 120
_SCRIPT = 'echo "$0" >> /volume/runs; sleep "$1"; echo "$0"; exit 3'
_FINAL = "has failed", "no longer kept"


def create(name, volume):
    pod = manifest(name, "sleep inf", volumeMounts=[{"name": "volume", "mountPath": "/volume"}])
    pod["spec"] |= {
        "nodeName": "real",
        "volumes": [{"name": "volume", "hostPath": {"path": volume}}],
    }
    api("POST", LAB_PODS, pod)


def delete(name):
    api("DELETE", f"{LAB_PODS}/{name}", {"gracePeriodSeconds": 1})
    wait_until(lambda: not api("GET", f"{LAB_PODS}/{name}"), _PATIENCE)


async def keep_making_anew(name, volume, times, chance, counts):
    for _ in range(times):
        await trio.sleep(chance.uniform(3, 8))
        await trio.to_thread.run_sync(delete, name)
        await trio.to_thread.run_sync(create, name, volume)
        counts["pods made anew"] += 1


async def ask(client, pod, number, counts):
    """Repeat the migration recipe, with no --pod-uid, until the job has a result."""
    command = ["sh", "-c", _SCRIPT, str(number), str(number % 4 / 4)]
    with trio.fail_after(_PATIENCE):
        while True:
            try:
                result = await client.run(pod, command, container="main", job=f"job-{number}")
            except StreamError as error:
                if any(cause in str(error) for cause in _FINAL):
                    counts["loud failures"] += 1
                    return
                await trio.sleep(0.2)
                continue
            if result != Result(3, b"%d\n" % number, b""):
                raise Wrong(f"job {number} gave {result}")
            counts["results"] += 1
            return


async def keep_asking(client, pod, numbers, chance, counts):
    """Each new job is followed by a late retry of an earlier one, perhaps from an earlier pod."""
    asked = []
    for number in numbers:
        asked.append(number)
        for each in number, chance.choice(asked):
            await ask(client, pod, each, counts)


async def run_all(server, volume, times, chance, counts):
    client, numbers = Client(server.kubeconfig), iter(range(10**6))
    async with background() as clients, trio.open_nursery() as pods:
        clients.start_soon(disturb, server, chance, counts)
        for name in PODS:
            clients.start_soon(keep_asking, client, name, numbers, chance, counts)
            pods.start_soon(keep_making_anew, name, volume, times, chance, counts)


@click.command(help=__doc__)
@click.option(
    "--times", default=15, type=click.IntRange(1), help="How often each pod is made anew."
)
@click.option("--seed", default=0)
def main(times, seed):
    logging.getLogger("streamsrv").setLevel(logging.ERROR)
    chance, counts = random.Random(seed), Counter()
    flags = "--runtime=cri", f"--runtime-endpoint={RUNTIME_ENDPOINT}"
    with (
        tempfile.TemporaryDirectory() as volume,
        ServerProcess(Path(volume, "s"), *flags) as server,
    ):
        for name in PODS:
            create(name, volume)
        try:
            trio.run(run_all, server, volume, times, chance, counts)
        finally:
            for name in PODS:
                delete(name)
        runs = Counter(Path(volume, "runs").read_text().split())
        print(f"{len(runs)} jobs: {dict(counts)}")
        if twice := [number for number, count in runs.items() if count > 1]:
            raise Wrong(f"these jobs have run twice: {twice}")
        wait_until(lambda: not any(server.state.glob("jobs/*/std*")), 60, "the spools to be freed")
        print("None ran twice, none had a wrong result, and no spool is left")


if __name__ == "__main__":
    main()
