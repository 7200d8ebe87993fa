"""Our Python clients against the official one and kr8s."""

import asyncio
from contextlib import closing
from functools import partial
from random import Random
from urllib.parse import urlencode, urlsplit

import kr8s
import kubernetes
import trio
from kubernetes.stream import stream

import streamsrv
from streamsrv.wire.kubeconfig.loading import load_kubeconfig
from .client import Target, check
from .report import Row
from .workloads import MiB, Overdue, Stopwatch, deadline

SIZE = 256 * MiB
DOWNLOAD = ["dd", "if=/dev/zero", "bs=1048576", f"count={SIZE // MiB}"]
ECHO = ["echo"]
COMMANDS = 100
OURS = "trio", "sync", "aio"
OTHERS = "official", "kr8s"
LONGEST_DOWNLOAD = 8  # seconds


class Count:
    """A file that only counts."""

    size = 0

    def write(self, data):
        self.size += len(data)


class Clients:
    """Each client, set up for one pod. `measure` owns it."""

    def __init__(self, kubeconfig, pod):
        self._pod = pod
        self._endpoint = load_kubeconfig(kubeconfig).endpoint()
        self._trio, self._aio = streamsrv.Client(kubeconfig), streamsrv.aio.Client(kubeconfig)
        self._sync = streamsrv.sync.Client(kubeconfig)
        self._websocket = streamsrv.sync.Client(kubeconfig, transport="websocket")
        api = kubernetes.config.new_client_from_config(str(kubeconfig))
        self._official = kubernetes.client.CoreV1Api(api)
        self._kr8s = kr8s.objects.Pod.get(pod, "default", api=kr8s.api(kubeconfig=str(kubeconfig)))

    def downloaders(self):
        """For each client, a function that streams `DOWNLOAD` and returns its size."""
        return {
            "trio": lambda: trio.run(self._stream_async, self._trio),
            "sync": partial(self._stream_sync, self._sync),
            "aio": lambda: asyncio.run(self._stream_async(self._aio)),
            "official": partial(self._with_official, DOWNLOAD),
            "kr8s": partial(self._with_kr8s, DOWNLOAD),
            "official, mended": partial(self._with_official, DOWNLOAD, is_mended=True),
            "sync, over WebSocket": partial(self._stream_sync, self._websocket),
            "limit: a client that only discards": self._discard,
        }

    def runners(self, **options):
        """For each client, a function that runs `ECHO` and returns the seconds that it took."""

        def timed(run):
            with Stopwatch() as watch:
                check(run(), 1)
            return watch.seconds

        async def timed_async(client):  # a caller's own loop is already running
            with Stopwatch() as watch:
                check(_size_of(await client.run(self._pod, ECHO, **options)), 1)
            return watch.seconds

        return {
            "trio": lambda: trio.run(timed_async, self._trio),
            "sync": partial(timed, lambda: _size_of(self._sync.run(self._pod, ECHO, **options))),
            "aio": lambda: asyncio.run(timed_async(self._aio)),
            "official": partial(timed, partial(self._with_official, ECHO)),
            "kr8s": partial(timed, partial(self._with_kr8s, ECHO)),
        }

    async def _stream_async(self, client):
        async with client.exec(self._pod, DOWNLOAD) as process:
            size = sum([len(data) async for data in process.stdout])
            check(await process.wait(), 0)
        return size

    def _stream_sync(self, client):
        with client.exec(self._pod, DOWNLOAD) as process:
            size = sum(map(len, process.stdout))
            check(process.wait(), 0)
        return size

    def _with_official(self, command, *, is_mended=False):
        size, call = 0, self._official.connect_get_namespaced_pod_exec
        options = {"stdout": True, "stderr": True, "binary": True, "_preload_content": False}
        session = stream(call, self._pod, "default", command=command, **options)
        if is_mended:  # it joins all the frames that are waiting, in quadratic time
            session._frames_immediately_available = lambda: False
        with closing(session):
            while session.is_open():
                size += len(session.read_stdout(timeout=None))
            check(session.returncode, 0)
        return size

    def _with_kr8s(self, command):
        count = Count()
        check(self._kr8s.exec(command, stdout=count, capture_output=False).returncode, 0)
        return count.size

    def _discard(self):
        """What the servers can deliver over SPDY, their faster transport, to any client."""
        target = Target(urlsplit(self._endpoint.url).port, self._endpoint.tls, "spdy", self._pod)
        command = ["sh", "-c", '"$@" 2> /dev/null; cat', "sh", *DOWNLOAD]
        query = urlencode({"command": command, "stdin": 1, "stdout": 1, "stderr": 1}, doseq=True)
        with target.exec_at(f"/api/v1/namespaces/default/pods/{self._pod}/exec?{query}") as session:
            session.discard(SIZE)
            session.finish()
        return SIZE


def _size_of(result):
    check(result.exit_code, 0)
    return len(result.stdout)


def downloads(title, downloaders):
    row = Row(title, "MiB/s")
    for name, download in [*downloaders.items()] * 3:
        with Stopwatch() as watch:
            try:
                with deadline(LONGEST_DOWNLOAD if name == "official" else 300):
                    check(download(), SIZE)
            except Overdue:  # so its true rate is lower than the sample
                row.details[name]["not finished"] = {"s": LONGEST_DOWNLOAD}
        row.samples[name].append(SIZE / MiB / watch.seconds)
    return row


def commands(title, runners, rounds, count=COMMANDS):
    """Single commands take turns, since the machine's speed drifts by more than the difference.

    The order changes, because a command is slowed by the clean-up after the one before it.
    """
    row, shuffled = Row(title, "s"), partial(Random(0).sample, [*runners], len(runners))
    for _ in range(rounds):
        turns = [{name: runners[name]() for name in shuffled()} for _ in range(count)]
        for name in runners:
            row.samples[name].append(sum(turn[name] for turn in turns))
    return row


def measure(stock, ours, pod, rounds, problems):
    """`stock` and `ours` are the kubeconfigs of an API server and of streamsrv."""

    def require(row, names, others, guard, target):
        for name in names:
            ratio = min(row.advantage(name, other) for other in others)
            bounds = f"target {target}x, guard {guard}x"
            print(f"  {name} is {ratio:.2f}x {' and '.join(others)}, {bounds}")
            problems.extend([f"{row.name}: {name}"] * (ratio < guard))

    for where, kubeconfig in ("stock cluster", stock), ("streamsrv", ours):
        clients = Clients(kubeconfig, pod)
        yield (row := downloads(f"Python download, {where}", clients.downloaders()))
        require(row, OURS, OTHERS, 2, 2)
        require(row, OURS[1:], ["trio"], 0.65, 0.8)
        title = f"{COMMANDS} commands from Python, {where}"
        yield (row := commands(title, clients.runners(), min(rounds, 2)))
        require(row, OURS, OTHERS, 0.8, 1)

    runners = Clients(ours, pod).runners(timeout=60, env={"A": "b"})
    del runners["kr8s"]
    title = f"{2 * COMMANDS} commands with options from Python, streamsrv"
    yield (row := commands(title, runners, min(rounds, 2), 2 * COMMANDS))
    require(row, OURS, ["official"], 0.75, 1)
