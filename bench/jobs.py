"""What a job or an option costs, against a plain exec on the same server."""

import itertools
import os
from dataclasses import dataclass, field

from . import machine, workloads
from .client import Target
from .report import SERVER, Row

IDLE_JOBS = 100
START_LIMIT, JOB_START_LIMIT = 5, 10  # ms. The target for a job is 5 too
_numbers = itertools.count()


@dataclass(frozen=True)
class WithWords(Target):
    """A target that puts `streamsrv:run` before each command. `{}` in a word is a new number."""

    words: tuple[str, ...] = ()
    jobs: list[str] = field(default_factory=list)

    def exec(self, *command, tty=False):
        words = [word.format(next(_numbers)) for word in self.words]
        self.jobs.extend(word.removeprefix("--job=") for word in words if word.startswith("--job="))
        return super().exec("streamsrv:run", *words, "--", *command, tty=tty)

    def remove_jobs(self):
        """Otherwise their spools would be written back to the disk during later samples."""
        while self.jobs:
            with super().exec("streamsrv:rm", self.jobs.pop()) as session:
                session.wait()


def against_plain(title, unit, limit, targets, words, workload, rounds):
    """In ms, how much longer the workload takes with `words`. In %, how much slower it streams."""
    row = Row(title, unit, limit=limit)
    for _ in range(rounds):
        for name, target in targets.items():
            plain = workload(target)
            other = workload(with_words := WithWords(**vars(target), words=words))
            with_words.remove_jobs()
            row.samples[name].append(other - plain if unit == "ms" else 100 * (1 - other / plain))
    return row


def added_to_a_start(title, targets, words, pairs, limit=START_LIMIT):
    """Single execs take turns, since the machine's speed drifts by more than the difference."""
    return against_plain(title, "ms", limit, targets, words, workloads.exec_true_once, pairs)


def measure_options(targets, rounds):
    """The server must have a toolbox, and allow `--user`."""
    for flag in "--workdir=/tmp", "--env=A=b", "--user=nobody", "--timeout=1h", "--toolbox":
        title = f"A start with {flag.partition('=')[0]}, over an exec's"
        yield added_to_a_start(title, targets, (flag,), 10 * rounds)


def time_to_sync(path):
    with workloads.Stopwatch() as watch, path.open("wb", 0) as file:
        file.write(b"record")
        os.fdatasync(file)
    return 1000 * watch.seconds


def measure(server, targets, rounds):
    job = ("--job=bench-{}",)
    for target in targets.values():
        workloads.exec_true(WithWords(**vars(target), words=job))  # the holder starts

    memory, pids = (
        Row("Memory per idle job", "KiB", limit=200),
        machine.server_processes(server.pid),
    )
    for _ in range(3):
        before = machine.memory_kib(pids)
        for _ in range(IDLE_JOBS):
            with WithWords(**vars(targets["spdy"]), words=(*job, "--detach")).exec(
                "sleep", "inf"
            ) as s:
                s.finish()
        memory.samples[SERVER].append(
            machine.increase(before, machine.memory_kib(pids)) / IDLE_JOBS
        )
    yield memory
    sync = Row("Limit: a new file, synced", "ms")
    sync.samples["python"] += [time_to_sync(server.state / f"sync-{n}") for n in range(40)]
    yield sync
    limit = round(JOB_START_LIMIT + sync.median("python"), 1)  # its record is synced first
    yield added_to_a_start("A job's start, over an exec's", targets, job, 40 * rounds, limit)
    for title, workload in ("download", workloads.download), ("upload", workloads.upload):
        yield against_plain(
            f"A job's {title}, under an exec's", "%", 40, targets, job, workload, 2 * rounds
        )
