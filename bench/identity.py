"""What the identity webhook adds to an exec through the cluster, and how fast a search is."""

import statistics
import subprocess
import sys
import uuid
from contextlib import ExitStack
from subprocess import PIPE

import trio

from streamsrv import Client
from streamsrv.server.observe.audit import audit_line
from streamsrv.server.request import Request
from tests.server.observing import json_lines
from tests.support.tools import LAB, STREAMSRV
from tests.support.waiting import wait_until
from tests.support.webhook import WebhookProcess
from .client import check
from .report import SERVER, Row
from .switch import kubelet_on_switch
from .workloads import Stopwatch

EXECS = 12
LINES = 1_000_000
# A child's peak memory starts as its parent's, so the parent has to be small.
_PRINT_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)
"""


def _exec_true(pod, count):
    """The median time in ms. kubectl's own start would drown the difference in noise."""

    async def measure():
        client, times = Client(LAB / "admin.kubeconfig", transport="spdy"), []
        for _ in range(count):
            with Stopwatch() as watch:
                check((await client.run(pod, ["true"], container="main")).exit_code, 0)
            times.append(watch.seconds * 1e3)
        return statistics.median(times)

    return trio.run(measure)


def added_time(serve, folder, pod, rounds):
    """Two servers with an audit log take turns. The API server calls the webhook for one only."""
    row = Row("Exec true through the cluster, audited", "ms")
    logs = {name: folder / f"{name}.jsonl" for name in ("unknown", "admission")}

    def identities(name, count):
        return {line["identity"] for line in json_lines(logs[name])[-2 * count :]}

    def is_ready(name):
        done = subprocess.run(["kubectl", "exec", pod, "--", "true"], capture_output=True)
        return not done.returncode and identities(name, 1) == {name}

    with ExitStack() as stack:
        webhook = stack.enter_context(WebhookProcess(folder / "webhook"))
        for name, log in logs.items():
            flags = [f"--cri-listen=unix://{folder}/{name}.sock", f"--audit-log={log}"]
            flags += [f"--identity-kubeconfig={webhook.kubeconfig}"] * (name == "admission")
            stack.enter_context(serve(name, *flags))
        switch = stack.enter_context(kubelet_on_switch(folder / "identity-switch.sock"))
        for name in [*logs] * 5 * rounds:
            with webhook.applied() if name == "admission" else ExitStack():
                switch.turn_to(f"unix://{folder}/{name}.sock")
                wait_until(lambda name=name: is_ready(name))
                _exec_true(pod, 3)
                row.samples[name].append(_exec_true(pod, EXECS))
                check(identities(name, EXECS), {name})
    pairs = zip(row.samples["admission"], row.samples["unknown"], strict=True)
    added = {SERVER: [named - unnamed for named, unnamed in pairs]}
    return row, Row("Identity, added time", "ms", limit=8, samples=added)


def search(serve, folder):
    request = Request(id="ID", user="USER", verb="exec", namespace="shop", pod="db", command=["sh"])
    pair = b"".join(audit_line(request, outcome).text for outcome in ("started", "completed"))
    with (log := folder / "long.jsonl").open("wb") as file:
        for number in range(LINES // 2):
            named = pair.replace(b"USER", b"user-%d" % (number % 1000))
            file.write(named.replace(b"ID", str(uuid.UUID(int=number)).encode()))
    time, memory = Row(f"Search of {LINES:,} lines", "s"), Row("Search, peak memory", "MiB")
    with serve("search", f"--audit-log={log}", f"--record-dir={folder}/no-casts") as server:
        for name, flag, found in [
            ("one user", "--user=user-7", LINES // 2000),
            ("a text", "--text=absent", 0),
            ("all", "--since=1h", LINES // 2),
        ]:
            argv = [*STREAMSRV, "sessions", "search", "--json", flag, f"--state-dir={server.state}"]
            argv[:0] = sys.executable, "-c", _PRINT_PEAK
            with Stopwatch() as watch, subprocess.Popen(argv, stdout=PIPE, stderr=PIPE) as process:
                check(sum(line.startswith(b"{") for line in process.stdout), found)
                peak = int(process.stderr.read().split()[-1])
            time.samples[name].append(watch.seconds)
            memory.samples[name].append(peak / 1024)
    log.unlink()
    return time, memory
