"""Finding and killing a program that is not our child, with all that it has forked.

These functions scan /proc, and so they block. Run them in a thread.
"""

import os
import signal
from contextlib import suppress
from pathlib import Path

from .children import ProcessStat, process_ids, process_stat, signal_process


def find_processes(argument: str, since: int) -> dict[int, ProcessStat]:
    """The processes that have `argument` in their command line, and their descendants, by pid.

    Only those count that began at or after the start time `since`, and have not exited.
    """
    stats = filter(None, map(process_stat, process_ids()))
    recent = [stat for stat in stats if stat.start_time >= since and stat.state != "Z"]
    found = {stat.pid: stat for stat in recent if os.fsencode(argument) in _arguments(stat.pid)}
    while children := {s.pid: s for s in recent if s.parent in found and s.pid not in found}:
        found |= children
    return found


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


def _arguments(pid: int) -> list[bytes]:
    with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
        return Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")
    return []
