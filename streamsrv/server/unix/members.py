"""Finding processes that are not our children: those of a local pod, or of one program.

These functions scan /proc, and so they block. Run them in a thread.
"""

import os
import signal
from collections.abc import Collection, Iterable
from contextlib import suppress

from .children import ProcessStat, process_ids, process_stat, process_words, signal_process

_GONE_OR_HIDDEN = (FileNotFoundError, ProcessLookupError, PermissionError)


def find_members(session_ids: Collection[int], variable: str) -> list[ProcessStat]:
    """The processes of these Unix sessions, those with `variable`, and all their descendants.

    `variable` is a NAME=VALUE of the environment. It reveals a daemon, which has left both its Unix
    session and its parent. Only one of our ancestors can have adopted that, so it is looked for
    only among their children and ours.
    """
    living = _living()
    parents, pid = {stat.pid: stat.parent for stat in living}, os.getpid()
    adopters = {1}  # which may be hidden from us
    while pid not in adopters | {0}:
        adopters.add(pid)
        pid = parents.get(pid, 0)
    found = {
        stat.pid: stat
        for stat in living
        if stat.session in session_ids
        or (stat.parent in adopters and variable in process_words(stat.pid, "environ"))
    }
    return list(_with_descendants(found, living).values())


def find_processes(argument: str, since: int) -> dict[int, ProcessStat]:
    """The processes that have `argument` in their command line, and their descendants, by pid.

    Only those count that began at or after the start time `since`, and have not exited.
    """
    recent = [stat for stat in _living() if stat.start_time >= since]
    found = {stat.pid: stat for stat in recent if argument in process_words(stat.pid, "cmdline")}
    return _with_descendants(found, recent)


def kill_processes(argument: str, since: int, only_forks: bool = False) -> None:
    """Kill what `find_processes` finds. `only_forks` spares the program itself."""
    # A killed process's children could no longer be found, so all are stopped first.
    stopped: dict[int, ProcessStat] = {}
    try:
        for _ in range(10):
            found = find_processes(argument, since)
            if only_forks:
                found = {pid: s for pid, s in found.items() if s.forked or s.parent in found}
            if not (new := found.keys() - stopped.keys()):
                break
            for pid in new:
                stopped[pid] = found[pid]
                signal_process(found[pid], signal.SIGSTOP)
    finally:
        for stat in stopped.values():
            signal_process(stat, signal.SIGKILL)


def socket_inodes(processes: Iterable[ProcessStat]) -> set[int]:
    inodes = set()
    for process in processes:
        with suppress(*_GONE_OR_HIDDEN):
            for descriptor in os.listdir(folder := f"/proc/{process.pid}/fd"):
                with suppress(FileNotFoundError):
                    if (target := os.readlink(f"{folder}/{descriptor}")).startswith("socket:["):
                        inodes.add(int(target.removeprefix("socket:[").removesuffix("]")))
    return inodes


def _living() -> list[ProcessStat]:
    return [stat for stat in map(process_stat, process_ids()) if stat and stat.state != "Z"]


def _with_descendants(
    found: dict[int, ProcessStat], among: list[ProcessStat]
) -> dict[int, ProcessStat]:
    while children := {s.pid: s for s in among if s.parent in found and s.pid not in found}:
        found = found | children
    return found
