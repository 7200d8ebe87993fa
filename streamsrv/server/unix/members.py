"""Finding the processes that belong to a local pod, and the sockets that they hold.

These functions scan /proc, and so they block. Run them in a thread.
"""

import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from .children import ProcessStat, process_ids, process_stat

_GONE_OR_HIDDEN = (FileNotFoundError, ProcessLookupError, PermissionError)


def find_members(session_ids: Collection[int], variable: str) -> list[ProcessStat]:
    """The processes of these Unix sessions, those with `variable`, and all their descendants.

    `variable` is a NAME=VALUE of the environment. It reveals a daemon, which has left both its Unix
    session and its parent. Only one of our ancestors can have adopted that, so it is looked for
    only among their children and ours.
    """
    living = [stat for stat in map(process_stat, process_ids()) if stat and stat.state != "Z"]
    parents, pid = {stat.pid: stat.parent for stat in living}, os.getpid()
    adopters = {1}  # which may be hidden from us
    while pid not in adopters | {0}:
        adopters.add(pid)
        pid = parents.get(pid, 0)
    found = {
        stat.pid: stat
        for stat in living
        if stat.session in session_ids
        or (stat.parent in adopters and variable.encode() in _environment(stat.pid))
    }
    while children := {s.pid: s for s in living if s.parent in found and s.pid not in found}:
        found |= children
    return list(found.values())


def socket_inodes(processes: Iterable[ProcessStat]) -> set[int]:
    inodes = set()
    for process in processes:
        with suppress(*_GONE_OR_HIDDEN):
            for descriptor in os.listdir(folder := f"/proc/{process.pid}/fd"):
                with suppress(FileNotFoundError):
                    if (target := os.readlink(f"{folder}/{descriptor}")).startswith("socket:["):
                        inodes.add(int(target.removeprefix("socket:[").removesuffix("]")))
    return inodes


def _environment(pid: int) -> list[bytes]:
    with suppress(*_GONE_OR_HIDDEN):
        return Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
    return []
