"""Our Python clients against the official one and kr8s, and our command against kubectl."""

import asyncio
import subprocess
from contextlib import closing
from functools import partial

import kr8s
import kubernetes
import trio
from kubernetes.stream import stream

import streamsrv
from tests.support.kubectl import Kubectl
from tests.support.tools import STREAMSRV

from .client import check
from .report import Row
from .workloads import MiB, Overdue, Stopwatch, deadline

SIZE = 256 * MiB
DOWNLOAD = ["dd", "if=/dev/zero", "bs=1048576", f"count={SIZE // MiB}"]
COMMANDS = 100
OURS = "trio", "sync", "aio"
OTHERS = "official", "kr8s"
MENDED = "official, mended"
LONGEST_DOWNLOAD = 8  # seconds


class Count:
    """A file that only counts."""

    size = 0

    def write(self, data):
        self.size += len(data)


def contenders(kubeconfig, pod):
    """For each client, a function that runs a command some times and returns its output's size."""

    async def with_async(client, command, times):
        size = 0
        for _ in range(times):
            async with client.exec(pod, command) as process:
                async for data in process.stdout:
                    size += len(data)
                check(await process.wait(), 0)
        return size

    def with_sync(command, times):
        size = 0
        for _ in range(times):
            with blocking.exec(pod, command) as process:
                size += sum(map(len, process.stdout))
                check(process.wait(), 0)
        return size

    def with_official(command, times, *, is_mended=False):
        size, call = 0, official.connect_get_namespaced_pod_exec
        options = {"stdout": True, "stderr": True, "binary": True, "_preload_content": False}
        for _ in range(times):
            session = stream(call, pod, "default", command=command, **options)
            if is_mended:  # it joins all the frames that are waiting, in quadratic time
                session._frames_immediately_available = lambda: False
            with closing(session):
                while session.is_open():
                    size += len(session.read_stdout(timeout=None))
                check(session.returncode, 0)
        return size

    def with_kr8s(command, times):
        count = Count()
        for _ in range(times):
            check(found.exec(command, stdout=count, capture_output=False).returncode, 0)
        return count.size

    blocking = streamsrv.sync.Client(kubeconfig)
    in_trio, in_asyncio = streamsrv.Client(kubeconfig), streamsrv.aio.Client(kubeconfig)
    api = kubernetes.config.new_client_from_config(str(kubeconfig))
    official = kubernetes.client.CoreV1Api(api)
    found = kr8s.objects.Pod.get(pod, "default", api=kr8s.api(kubeconfig=str(kubeconfig)))
    return {
        "trio": lambda *what: trio.run(with_async, in_trio, *what),
        "sync": with_sync,
        "aio": lambda *what: asyncio.run(with_async(in_asyncio, *what)),
        "official": with_official,
        MENDED: partial(with_official, is_mended=True),
        "kr8s": with_kr8s,
    }


def downloads(title, clients):
    row = Row(title, "MiB/s")
    for name in (*OURS, *OTHERS, MENDED) * 3:
        with Stopwatch() as watch:
            try:
                with deadline(LONGEST_DOWNLOAD if name == "official" else 300):
                    check(clients[name](DOWNLOAD, 1), SIZE)
            except Overdue:  # so its true rate is lower than the sample
                row.details[name]["not finished"] = {"s": LONGEST_DOWNLOAD}
        row.samples[name].append(SIZE / MiB / watch.seconds)
    return row


def measure(stock, ours, pod, rounds, problems):
    """`stock` and `ours` are the kubeconfigs of an API server and of streamsrv."""

    def require(row, names, others, least):
        for name in names:
            ratio = min(row.advantage(name, other) for other in others)
            print(f"  {name} is {ratio:.2f}x {' and '.join(others)}; the floor is {least}x")
            problems.extend([f"{row.name}: {name}"] * (ratio < least))

    for where, kubeconfig in ("stock cluster", stock), ("streamsrv", ours):
        clients = contenders(kubeconfig, pod)
        yield (row := downloads(f"Python download, {where}", clients))
        require(row, OURS, OTHERS, 2)
        require(row, OURS[1:], ["trio"], 0.8)

        row = Row(f"{COMMANDS} commands from Python, {where}", "s")
        for name in (OURS + OTHERS) * 5:  # in five turns
            with Stopwatch() as watch:
                check(clients[name](["echo"], COMMANDS // 5), COMMANDS // 5)
            row.samples[name].append(5 * watch.seconds)
        yield row
        require(row, OURS, OTHERS, 1)

    programs = {"ours": [*STREAMSRV, f"--kubeconfig={stock}"], "kubectl": Kubectl(stock).argv}
    for title, words in ("exec --help", ["exec", "--help"]), ("exec", ["exec", pod, "--", "true"]):
        row = Row(f"The command line: {title}", "ms")
        for name, argv in [*programs.items()] * 2 * rounds:
            with Stopwatch() as watch:
                subprocess.run([*argv, *words], check=True, stdout=subprocess.DEVNULL)
            row.samples[name].append(watch.seconds * 1e3)
        yield row
