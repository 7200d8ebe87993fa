"""More than one worker, and very many sessions."""

import resource
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from tests.support.waiting import wait_until
from . import machine, workloads
from .report import SERVER, Row

SESSIONS = 10_000
# What a session costs among all, over what it costs among 100. The target is 1.5.
GROWTH_GUARD = 2.5
_DESCRIPTORS_PER_SESSION = 8
_EXECS = 100
_OPENERS = 4


def workers_needed():
    """Each process has its own limit on descriptors."""
    return -(-SESSIONS * _DESCRIPTORS_PER_SESSION // resource.getrlimit(resource.RLIMIT_NOFILE)[1])


def cost_by_workers(servers, rounds):
    """`servers` has a server and its target for each number of workers."""
    bulk = Row("Eight downloads, CPU of the workers", "s/GiB")
    shared = Row("Eight downloads, CPU of the supervisor", "s/GiB")
    execs = Row("Exec true, CPU of the workers", "ms")
    admitting = Row("Exec true, CPU of the supervisor", "ms")
    busiest = Row("Eight downloads, share of the busiest worker", "%")
    for count, (server, target) in [*servers.items()] * rounds:
        name, pids = f"--workers {count}", server.pids
        before = machine.cpu_seconds(pids)
        workloads.eight_downloads(target)  # 1 GiB
        between = machine.cpu_seconds(pids)
        for _ in range(_EXECS // 10):
            workloads.exec_true(target)
        after = machine.cpu_seconds(pids)
        spent = [between[pid] - before[pid] for pid in server.workers]
        bulk.samples[name].append(sum(spent))
        busiest.samples[name].append(100 * max(spent) / sum(spent))
        shared.samples[name].append(between[server.pid] - before[server.pid])
        for row, whose in (execs, server.workers), (admitting, [server.pid]):
            row.samples[name].append(sum(after[p] - between[p] for p in whose) * 1e3 / _EXECS)
    return bulk, shared, busiest, execs, admitting


def growth(server, target, problems):
    """What each session costs up to the 100th, the 1,000th and the last, and what comes back."""
    opening, memory = Row("Time to open a session", "ms"), Row("Memory for a session", "KiB")
    pids, seconds, count = machine.server_processes(server.pid), 0, 0
    for _ in server.workers:
        workloads.exec_true(target)
    before = machine.total_mib(pids)
    with ExitStack() as sessions, ThreadPoolExecutor(_OPENERS) as pool:
        for total in 100, 1000, SESSIONS:
            with workloads.Stopwatch() as watch:
                for session in pool.map(workloads.idle_session, [target] * (total - count)):
                    sessions.callback(sessions.enter_context(session).finish)
            seconds, count, added = seconds + watch.seconds, total, machine.total_mib(pids) - before
            opening.samples[f"up to {total}"].append(seconds / total * 1e3)
            memory.samples[f"up to {total}"].append(added / total * 1024)
    for row in opening, memory:
        if row.median(f"up to {SESSIONS}") > GROWTH_GUARD * row.median("up to 100"):
            problems.append(f"{row.name} does not grow linearly")
    wait_until(lambda: not server.metric("streamsrv_active_sessions"), 120)
    time.sleep(5)  # the server returns memory once its number of sessions has been steady
    kept = Row("Memory of those sessions that stays afterwards", "%", limit=50)
    kept.samples[SERVER].append(100 * (machine.total_mib(pids) - before) / added)
    kept.details[SERVER]["MiB"] = {"before": before, "at the peak": before + added}
    return opening, memory, kept
