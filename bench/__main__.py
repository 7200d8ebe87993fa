"""Inside the lab: the kubelet against `--runtime cri`. Outside it: `--runtime process` alone."""

import json
import resource
import ssl
import sys
import tempfile
import traceback
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import click

from streamsrv.wire.kubeconfig.loading import load_kubeconfig
from tests.support.server import PODS, ServerProcess
from tests.support.tools import LAB, ROOT, RUNTIME_ENDPOINT
from . import (
    cluster,
    commandline,
    distance,
    extras,
    handoff,
    identity,
    inpod,
    jobs,
    machine,
    scale,
    workloads,
)
from .client import Target, Truncated
from .pods import container_id, scratch_pod
from .report import BARE, BASELINE, KUBELET, OURS, SERVER, Row, chart, table
from .shares import FairShares

POD = "web" if LAB else "sleeper"
LONGEST_STEP = 1800  # seconds
NOISY = 0.05  # of the CPU time, stolen from a virtual machine


class Bench:
    def __init__(self, folder, rounds, baseline, stack):
        self.rows = []
        self.shares = []  # those of the rows that are fair shares
        self.problems = []
        self._folder = folder
        self._rounds = rounds
        self._server = stack.enter_context(self._serve("main"))
        self._targets = {transport: self._target(self._server, transport) for transport in OURS}
        runtime = machine.named(*machine.RUNTIME) if LAB else []
        self._helpers = dict.fromkeys(OURS, (*machine.server_processes(self._server.pid), *runtime))
        self._builds = {SERVER: {}}
        if baseline:
            self._builds[BASELINE + SERVER] = {"program": [baseline]}
            other = stack.enter_context(self._serve("baseline", program=[baseline]))
            for transport in OURS:
                self._targets[BASELINE + transport] = self._target(other, transport)
                self._helpers[BASELINE + transport] = (
                    *machine.server_processes(other.pid),
                    *runtime,
                )
        if LAB:
            tls = load_kubeconfig(LAB / "admin.kubeconfig").endpoint().tls
            self._targets[KUBELET] = Target(cluster.KUBELET_PORT, tls, "spdy", POD)
            self._helpers[KUBELET] = (*machine.named("kubelet"), *runtime)
            self._fair_shares = FairShares(
                self._serve, baseline, self._targets[KUBELET], folder, self.problems
            )

    def memory(self):
        # First, and with no session closed before the last is counted: freed memory is reused.
        with self._row("Memory per idle session", "KiB", 6, 7) as row, ExitStack() as sessions:
            for name, target in self._targets.items():
                workloads.exec_true(target)
                for _ in range(3):
                    before = machine.memory_kib(self._helpers[name])
                    for _ in range(100):
                        session = sessions.enter_context(workloads.idle_session(target))
                        sessions.callback(session.finish)
                    grown = machine.increase(before, machine.memory_kib(self._helpers[name]))
                    row.samples[name].append(grown / 100)

    def download(self):
        self._compare("Download", "MiB/s", (1.6, 2.5), workloads.download, self._bare_tls())

    def upload(self):
        self._compare("Upload", "MiB/s", (1.2, 2.2), workloads.upload, self._bare_tls())

    def exec(self):
        bare = (
            {f"{BARE}runc exec alone": partial(extras.bare_runc_exec, container_id(POD))}
            if LAB
            else {}
        )
        self._compare("Exec true", "ms", (1.15, 1.4), workloads.exec_true, bare, turns=4)

    def keystroke(self):
        self._compare("Keystroke echo", "us", (1.15, 1.7), workloads.keystroke, turns=8)

    def eight(self):
        self._compare(
            "Eight downloads at once", "MiB/s", (1.3, 1.5), workloads.eight_downloads, turns=1
        )

    def fairness(self):
        title = "Keystroke p99 beside a download"
        self._compare(title, "us", (1, 1), workloads.keystroke_under_load, turns=1)

    def forward(self):
        workloads.prepare_web_server(self._targets["spdy"])
        self._compare("Port-forward download", "MiB/s", (1.1, 1.5), workloads.forward_download)

    def gvisor(self):
        with scratch_pod(runtime_class="gvisor") as pod:
            targets = {name: replace(target, pod=pod) for name, target in self._targets.items()}
            for title, unit, bounds, workload in [
                ("Exec true, in gVisor", "ms", (1.3, 1.5), workloads.exec_true),
                ("Download, from gVisor", "MiB/s", (1, 1), workloads.download),
            ]:
                contenders = {name: partial(workload, target) for name, target in targets.items()}
                self._alternate(title, unit, bounds, contenders)

    def cp(self):
        servers = {KUBELET: LAB / "admin.kubeconfig", "websocket": self._server.kubeconfig}
        with self._row("kubectl cp out", "s") as out, self._row("kubectl cp in", "s") as into:
            for name, kubeconfig in [*servers.items()] * 3:
                try:
                    times = extras.kubectl_cp(kubeconfig, POD, self._folder)
                except Truncated as error:
                    if name != KUBELET:
                        raise
                    print(f"A copy through the kubelet failed, and is not counted: {error}")
                    continue
                for row, seconds in zip((into, out), times, strict=True):
                    row.samples[name].append(seconds)

    def proxy(self):
        ours = f"unix://{self._folder}/cri.sock"
        with (
            self._serve("proxy", f"--cri-listen={ours}") as server,
            self._row("CRI call, p99", "ms") as p99,
            self._row("CRI call, median", "ms") as median,
        ):
            for load in ["", ", beside a download"] * 3:
                with workloads.downloading(self._target(server)) if load else ExitStack():
                    for name, endpoint in ("direct", RUNTIME_ENDPOINT), ("proxied", ours):
                        for row, ms in zip(
                            (median, p99), extras.cri_latency(endpoint), strict=True
                        ):
                            row.samples[name + load].append(ms)
        for load in "", ", beside a download":
            pairs = zip(
                *(median.samples[name + load] for name in ("proxied", "direct")), strict=True
            )
            added = {SERVER: [proxied - direct for proxied, direct in pairs]}
            self._add(Row(f"CRI call, added time{load}", "ms", limit=1.5, samples=added))

    def startup(self):
        with self._row("Idle server", "MiB") as memory, self._row("Start-up", "s") as time:
            for _ in range(self._rounds):
                with workloads.Stopwatch() as watch:
                    server = self._serve("main-again")
                with server:
                    time.samples[SERVER].append(watch.seconds)
                    pids = machine.server_processes(server.pid)
                    memory.samples[SERVER].append(machine.unshared_mib(pids))

    def growth(self):
        # Local pods, since runc would take minutes to start this many commands.
        flags = f"--pods={PODS}", f"--workers={scale.workers_needed()}", "--max-sessions=99999"
        with ServerProcess(self._folder / "growth", *flags) as server:
            target = replace(self._target(server), pod="sleeper")
            self._add(*scale.growth(server, target, self.problems))

    def workers(self):
        with ExitStack() as stack:
            servers = {n: self._serve(f"workers{n}", f"--workers={n}") for n in (1, 2)}
            both = {n: (stack.enter_context(s), self._target(s)) for n, s in servers.items()}
            self._add(*scale.cost_by_workers(both, self._rounds))

    def kubectl(self):
        endpoints = {KUBELET: RUNTIME_ENDPOINT}
        with ExitStack() as stack:
            for index, (name, options) in enumerate(self._builds.items()):
                endpoints[name] = socket = f"unix://{self._folder}/under{index}.sock"
                flag = f"--cri-listen={socket}"
                stack.enter_context(self._serve(f"under{index}", flag, **options))
            self._add(*cluster.through_the_cluster(endpoints, self._folder, POD, self._rounds))

    def handoff(self):
        socket = f"unix://{self._folder}/handoff.sock"
        with self._serve("handoff", f"--cri-listen={socket}", "--builtins", "--handoff") as server:
            self._add(*handoff.measure(server, socket, self._folder, POD, self._rounds))

    def identity(self):
        self._add(*identity.added_time(self._serve, self._folder, POD, self._rounds))

    def search(self):
        self._add(*identity.search(self._serve, self._folder))

    def longlogs(self):
        self._add(*cluster.long_logs(self._server.kubeconfig, self._folder, min(self._rounds, 2)))

    def distance(self):
        self._add(*distance.measure(self._server.kubeconfig, self._folder, POD, self._rounds))

    def jobs(self):
        with ExitStack() as stack:
            servers, targets = {}, {}
            for build, options in self._builds.items():
                serving = self._serve(f"jobs-{len(servers)}", "--shutdown-grace=0", **options)
                servers[build] = server = stack.enter_context(serving)
                prefix = build.removesuffix(SERVER)
                targets |= {prefix + name: self._target(server, name) for name in OURS}
            for row in jobs.measure(servers[SERVER], targets, self._rounds):
                self._add(row)

    def options(self):
        with self._serve("options", "--allow-exec-as=non-root", "--toolbox=/bin/busybox") as server:
            targets = {transport: self._target(server, transport) for transport in OURS}
            for row in jobs.measure_options(targets, self._rounds):
                self._add(row)

    def clients(self):
        from . import clients  # importing the other clients takes seconds

        # kr8s waits until a pod is ready, which only the cluster can tell the server.
        stock = LAB / "admin.kubeconfig"
        with self._serve("clients", f"--cluster-kubeconfig={stock}", "--node-name=real") as server:
            for row in clients.measure(stock, server.kubeconfig, POD, self._rounds, self.problems):
                self._add(row)

    def commandline(self):
        self._add(*commandline.measure(LAB / "admin.kubeconfig", POD, self._folder, self._rounds))

    def shell(self):
        self._add(inpod.shell(LAB / "admin.kubeconfig", POD, self._rounds))

    def sftp(self):
        self._add(*inpod.sftp(LAB / "admin.kubeconfig", POD, self._folder, self._rounds))

    def run(self, step):
        if step not in SHARES:
            return getattr(self, step)()
        try:
            for row in getattr(self._fair_shares, step)():
                self._add(row)
                self.shares.append(row)
        except Exception:  # a server that breaks under one load can still be given the next
            traceback.print_exc()
            self.problems.append(f"{step} could not be measured")

    def _bare_tls(self):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(*(self._server.state / f"server.{kind}" for kind in ("crt", "key")))
        return {f"{BARE}TLS alone": partial(extras.bare_tls, self._targets["spdy"], context)}

    def _compare(self, title, unit, bounds, workload, bare=None, turns=3):
        """`bounds` are the guard and the target. A noisy workload takes more `turns` in a round."""
        cost = Row(f"{title}, CPU of the servers", "s/GiB")

        def measure(name):
            before = machine.cpu_seconds(self._helpers[name])
            sample = workload(self._targets[name])
            spent = machine.increase(before, machine.cpu_seconds(self._helpers[name]))
            cost.samples[name].append(spent * 1024 / workloads.BULK)
            return sample

        contenders = {name: partial(measure, name) for name in self._targets}
        self._alternate(title, unit, bounds, contenders | (bare or {}), turns)
        if workload in (workloads.download, workloads.upload):
            self._add(cost)

    def _alternate(self, title, unit, bounds, contenders, turns=1):
        with self._row(title, unit, *bounds) as row:
            for _ in range(self._rounds * turns):
                for name, measure in contenders.items():
                    row.samples[name].append(measure())

    @contextmanager
    def _row(self, *fields):
        yield (row := Row(*fields))
        self._add(row)

    def _add(self, *rows):
        for row in rows:
            print(row, flush=True)
            self.rows.append(row)
            self.problems += [row.name] * row.missed

    def _serve(self, name, *flags, **options):
        runtime = "--runtime=cri" if LAB else f"--pods={PODS}"
        server = ServerProcess(self._folder / name, runtime, *flags, **options)
        server.request("/healthz")  # once it answers, all of its processes exist
        return server

    def _target(self, server, transport="spdy"):
        return Target(server.port, server.endpoint.tls, transport, POD)


STEPS = ["memory", "download", "upload", "exec"]
if LAB:
    STEPS += ["gvisor", "forward", "cp", "proxy", "options", "kubectl", "handoff"]
    STEPS += ["identity", "longlogs"]
STEPS += [
    "keystroke",
    "eight",
    "fairness",
    "startup",
    "growth",
    "workers",
    "distance",
    "jobs",
    "search",
]
SHARES = ["idle", "stalled", "logs", "frames", "handshakes", "throttled"] if LAB else []
STEPS += SHARES
# The last of these is last because kr8s leaves threads in this process.
STEPS += ["commandline", "shell", "sftp", "clients"] if LAB else []


@click.command(help=__doc__)
@click.argument("only", nargs=-1, type=click.Choice(STEPS))
@click.option("--rounds", default=3, show_default=True, type=click.IntRange(1))
@click.option("--json", "json_file", default=ROOT / "build/bench.json", type=Path)
@click.option(
    "--baseline",
    type=click.Path(exists=True, dir_okay=False),
    help="The `streamsrv` program of another build, to measure in the same turns.",
)
def main(only, rounds, json_file, baseline):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    versions = machine.versions(["kubelet", "containerd", "runc"] if LAB else [])
    print(", ".join(map(" ".join, versions.items())))
    stolen = {}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        bench = Bench(Path(folder), rounds, baseline, stack)
        for step in only or STEPS:
            before = machine.stolen_seconds()
            with workloads.Stopwatch() as watch, workloads.deadline(LONGEST_STEP):
                bench.run(step)
            print(f"  ({step} took {watch.seconds:.0f} s)", flush=True)
            stolen[step] = (machine.stolen_seconds() - before) / watch.seconds
            if stolen[step] > NOISY:
                print(f"  noisy: the hypervisor withheld {stolen[step]:.0%} of the CPU time")
    if bench.shares:
        print(f"\n{table(bench.shares)}\n")
    json_file.parent.mkdir(exist_ok=True)
    results = {
        "versions": versions,
        "stolen": stolen,
        "rows": [row.as_json() for row in bench.rows],
    }
    json_file.write_text(json.dumps(results, indent=1) + "\n")
    if LAB and not only:
        (ROOT / "docs/speed.svg").write_text(chart(bench.rows))
    if bench.problems:
        sys.exit(f"Missed: {'; '.join(bench.problems)}")


main()
