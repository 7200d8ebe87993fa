"""Fair shares: what one tenant's load costs the others, and the node.

| Step       | The load, from a process of its own, in a pod of its own                            |
|------------|-------------------------------------------------------------------------------------|
| idle       | 350 calls of the kinds that a kubelet repeats, one exec, and a request for metrics  |
| stalled    | 300 clients of `cat /dev/zero` that read nothing, half on each transport            |
| logs       | 50 clients read 200,000 lines with timestamps, again and again, for 5 s             |
| frames     | One client sends each kind of frame in `floods.py` as fast as it can, for 2.5 s     |
| handshakes | Waves of 200 TLS handshakes for 2.5 s: complete ones, and then abandoned ones       |
| throttled  | 100 execs at once into a pod with `cpu: 10m`, beside ten into a healthy pod         |

A step fails if its load was not really there. A figure of 10 s is a lower bound.

The kubelet's figures for `stalled` are scaled up from fewer clients. Each fills about 10 MiB of the
kernel's TCP buffers, so no more connect once those hold 2.5% of the machine's memory.
"""

import http.client
import re
import select
import statistics
import time
from collections import deque
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from subprocess import TimeoutExpired
from urllib.parse import urlsplit

import grpc

from streamsrv.protocols.remotecommand import Stream
from streamsrv.server.runtime.cri import api_pb2 as cri
from tests.support.waiting import wait_until
from . import floods, load, machine, workloads
from .client import Target, Truncated, check
from .pods import container_id, scratch_pod
from .report import BASELINE, KUBELET, SERVER, Row
from .workloads import MiB, Overdue, Stopwatch, deadline

KEYSTROKE_LIMIT = 50  # ms
STALLED_LIMIT = 130  # MiB
IDLE_LIMIT = 120  # MiB
LOG_LINES = 200_000
LOG_SECONDS = 5
FLOOD_SECONDS = 2.5
PATIENCE = 10  # seconds; a longer wait is cut short, and counts as what it was by then
_KEY_INTERVAL = 0.005
_POLLED_CALLS = [
    "RuntimeService/Version",
    "RuntimeService/Status",
    "RuntimeService/ListPodSandbox",
    "RuntimeService/ListContainers",
    "ImageService/ListImages",
    "ImageService/ImageFsInfo",
]


@dataclass(frozen=True)
class Contender:
    """A server under test. `pid` is streamsrv's, or None for the kubelet."""

    target: Target
    pid: int | None = None

    def own_processes(self):
        """The kubelet streams through the runtime, so the runtime counts as part of it."""
        if self.pid:
            return machine.server_processes(self.pid)
        return machine.named("kubelet", *machine.RUNTIME)

    def processes(self):
        return {*self.own_processes(), *machine.named(*machine.RUNTIME)}

    def settle(self):
        """Wait until the server has worked off what it was sent."""
        pids = self.own_processes()

        def is_quiet():
            before = machine.cpu_seconds(pids)
            time.sleep(0.2)
            return machine.increase(before, machine.cpu_seconds(pids)) < 0.05

        # A stock node works off a flood of resizes one by one, which takes it a minute or more.
        wait_until(is_quiet, 600, "the server to come to rest")


class FairShares:
    """Each public method is a workload, and returns its rows.

    Each load gets a fresh streamsrv, so that it neither reuses the memory that another freed
    nor leaves a backlog for the next.
    """

    def __init__(self, serve, baseline, kubelet, folder, problems):
        self._problems = problems
        self._serve = serve
        self._builds = {SERVER: {}}
        if baseline:
            self._builds[BASELINE + SERVER] = {"program": [baseline]}
        self._names = [*self._builds, KUBELET]
        self._kubelet = kubelet
        self._folder = folder

    def idle(self):
        shared = Row("Idle with `--cri-listen`, PSS", "MiB", limit=IDLE_LIMIT)
        alone = Row("The same, with shared libraries counted in full", "MiB", limit=IDLE_LIMIT)

        def measure(name, pids):
            shared.samples[name].append(machine.total_mib(pids))
            alone.samples[name].append(machine.unshared_mib(pids))

        endpoint = f"unix://{self._folder}/idle.sock"
        for name in self._builds:
            with self._server("idle", name, f"--cri-listen={endpoint}") as server:
                _act_as_kubelet(endpoint, container_id(self._kubelet.pod))
                # The exec was ours to serve, and did not fall back to the runtime.
                wait_until(lambda: server.metric("streamsrv_sessions_total") == 1)
                measure(name, machine.server_processes(server.pid))
        measure(KUBELET, machine.named("kubelet"))
        return shared, alone

    def stalled(self):
        title = f"Memory added by {load.STALLED_CLIENTS} clients that read nothing"
        added = Row(title, "MiB", limit=STALLED_LIMIT)
        total = Row("The server's total with those clients", "MiB")
        for name in self._names:
            with self._contender("stalled", name) as contender:
                figures = _stall_clients(contender)
                # Only a server that fills the kernel's buffers gets fewer clients.
                scaled = figures["MiB added"] * load.STALLED_CLIENTS / figures["clients"]
                added.samples[name].append(scaled)
                added.details[name]["As measured"] = figures
                total.samples[name].append(figures["MiB before"] + scaled)
        return added, total

    def logs(self):
        with scratch_pod(f"seq {LOG_LINES}") as pod:
            target = replace(self._kubelet, pod=pod)
            wait_until(lambda: _count_log_lines(target) == LOG_LINES, 60, "the whole log")
            title = f"{load.LOG_READERS} readers of a log"
            loads = {f"{LOG_LINES:,} lines": load.log_readers}
            return [self._type_beside("logs", title, loads, pod, LOG_SECONDS, "bytes", MiB)]

    def frames(self):
        with scratch_pod() as pod:
            title = "the worst flood of frames"
            return [self._type_beside("frames", title, floods.FRAMES, pod, FLOOD_SECONDS, "frames")]

    def handshakes(self):
        title, loads = "a flood of TLS handshakes", floods.HANDSHAKES
        return [self._type_beside("handshakes", title, loads, None, FLOOD_SECONDS, "handshakes")]

    def throttled(self):
        row = Row(f"Exec beside {load.THROTTLED_EXECS} into a pod with `cpu: 10m`", "ms", guard=1)
        for name in self._names:
            with self._contender("throttled", name) as contender:
                workloads.exec_true(contender.target)
                with (
                    scratch_pod(cpu="10m") as pod,
                    load.running(load.throttled_execs, replace(contender.target, pod=pod)) as tally,
                ):
                    times = _time_execs(contender.target)
                    waiting = load.THROTTLED_EXECS - tally.done
                if waiting < load.THROTTLED_EXECS / 2:
                    raise Truncated(f"only {waiting} execs were still waiting for the slow pod")
                # The mean, since a median would hide one exec that waits for all the others.
                row.samples[name].append(statistics.mean(times))
                details = {"ms at most": max(times), "of the others still waiting": waiting}
                row.details[name][f"{len(times)} execs"] = details
        return [row]

    def _type_beside(self, step, title, loads, pod, seconds, unit, least=100):
        """A row with each server's worst p99 over `loads`. Each must do `least` of its `unit`."""
        row = Row(f"Keystroke p99 beside {title}", "ms", limit=KEYSTROKE_LIMIT)
        for case, generator in loads.items():
            for name in self._names:
                with self._contender(step, name) as contender:
                    figures = _type_beside(contender, generator, pod, seconds, unit)
                    if figures[unit] < least:
                        raise Truncated(f"too little load on {name}: {case}: {figures}")
                    row.details[name][case] = figures
        for name, cases in row.details.items():
            row.samples[name].append(max(figures["ms p99"] for figures in cases.values()))
        return row

    @contextmanager
    def _contender(self, step, name):
        if name == KUBELET:
            yield (kubelet := Contender(self._kubelet))
            kubelet.settle()
        else:
            with self._server(step, name) as server:
                target = replace(self._kubelet, port=server.port, tls=server.endpoint.tls)
                yield Contender(target, server.pid)

    @contextmanager
    def _server(self, step, name, *flags):
        """A server that logs a traceback or stops badly fails the run, but keeps its figures."""
        server = self._serve(f"{step}, {name}", *flags, **self._builds[name])
        try:
            yield server
        finally:
            try:
                server.stop()
            except (AssertionError, TimeoutExpired):
                print(f"  {name} did not stop cleanly. Its log ends:\n{server.log[-1500:]}")
                self._problems += [f"a clean log and exit in {step}"] * (name == SERVER)


def _stall_clients(contender):
    with scratch_pod() as pod:
        target = replace(contender.target, pod=pod)
        check(_count_cats(target), 0)
        idle, sockets = machine.total_mib(contender.own_processes()), machine.socket_mib()
        before = machine.memory_kib(contender.processes())
        with load.running(load.stalled_clients, target) as tally:
            contender.settle()
            after = machine.memory_kib(contender.processes())
            check(_count_cats(target), tally.connections)  # the server has dropped none
            return {
                "clients": tally.connections,
                "MiB before": idle,
                "MiB added": machine.increase(before, after) / 1024,
                "MiB in the kernel's TCP buffers": machine.socket_mib() - sockets,
            }


def _type_beside(contender, generator, pod, seconds, unit):
    """Type into the usual pod while a generator loads `pod`. Returns figures by their units."""
    pids = contender.own_processes()
    with workloads.idle_session(contender.target) as session:
        with load.running(generator, replace(contender.target, pod=pod)) as tally:
            before = machine.cpu_seconds(pids)
            with Stopwatch() as watch:
                delays = _type_steadily(session, seconds)
            spent = machine.increase(before, machine.cpu_seconds(pids))
        session.sock.sendall(session.end_of(Stream.STDIN))
    return {
        "ms p99": statistics.quantiles(delays, n=100, method="inclusive")[-1],
        "ms at most": max(delays),
        unit: tally.done,
        "connections": tally.connections,
        "% CPU": 100 * spent / watch.seconds,
    }


def _type_steadily(session, seconds):
    """The delay of each keystroke's echo, in ms.

    Keys are sent on a schedule, whether or not the earlier ones have been echoed, and each is timed
    from when it was due. A typist who waited for each echo would meet a long stall only once, and
    the percentile would leave it out.
    """
    frame, sock, now = session.frame(Stream.STDIN, b"x"), session.sock, time.perf_counter
    began = now()
    unsent = deque(began + n * _KEY_INTERVAL for n in range(round(seconds / _KEY_INTERVAL)))
    unanswered, delays = deque(), []
    with suppress(Overdue), deadline(seconds + PATIENCE):
        while unsent or unanswered:
            pause = max(unsent[0] - now(), 0) if unsent else None
            if not unanswered:
                time.sleep(pause)
            elif sock.pending() or select.select([sock], [], [], pause)[0]:
                echo = session.receive(Stream.STDOUT)
                check(echo, b"x" * len(echo))
                delays += [now() - unanswered.popleft() for _ in echo]
            while unsent and unsent[0] <= now():
                unanswered.append(unsent.popleft())
                sock.sendall(frame)
    delays += [now() - due for due in (*unanswered, *unsent)]
    return [delay * 1e3 for delay in delays]


def _time_execs(target):
    """The times of ten execs, in ms, or of as many as begin within `PATIENCE`."""
    times = []
    with suppress(Overdue), deadline(PATIENCE):
        for _ in range(10):
            began = time.perf_counter()
            try:
                with target.exec("true") as session:
                    session.wait()
            finally:
                times.append((time.perf_counter() - began) * 1e3)
    return times


def _count_cats(target):
    with target.exec("sh", "-c", "pidof cat | wc -w; read _; true") as session:
        count = int(session.receive(Stream.STDOUT))
        session.finish()
    return count


def _count_log_lines(target):
    """How many lines the log has, each with its timestamp."""
    with closing(http.client.HTTPConnection("127.0.0.1")) as connection:
        connection.sock = target.connect()
        connection.request("GET", load.log_path(target))
        return len(re.findall(rb"(?m)^\d{4}-\S+ \d+$", connection.getresponse().read()))


def _act_as_kubelet(endpoint, container):
    """Make the calls that a kubelet repeats, and run one exec as it would."""
    with grpc.insecure_channel(endpoint) as channel:

        def call(method, request=b""):
            return channel.unary_unary(f"/runtime.v1.{method}")(request, 30, wait_for_ready=True)

        status = cri.StatusRequest(id=container).SerializeToString()
        for _ in range(50):
            for method in _POLLED_CALLS:
                check(bool(call(method)), True)
            check(bool(call("RuntimeService/ContainerStatus", status)), True)
        streams = {"stdin": True, "stdout": True, "stderr": True}
        request = cri.ExecRequest(container_id=container, cmd=["true"], **streams)
        answer = call("RuntimeService/Exec", request.SerializeToString())
    url = urlsplit(cri.UrlResponse.FromString(answer).url)
    check(url.hostname, "127.0.0.1")
    with Target(url.port, None, "spdy", "").exec_at(url.path) as session:
        session.wait()
