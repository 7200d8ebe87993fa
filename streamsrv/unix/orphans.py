"""Killing the processes that a local container leaves behind, even after a crash of the server.

A local container has no cgroup or PID namespace to find its processes by. Instead, its main process
and each exec'd command lead a Unix session (see setsid(2)), which their descendants inherit.
"""

import logging
import os
import signal
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import trio

from .children import ProcessStat, process_stat, wait_for_exit

logger = logging.getLogger(__name__)

_SCAN_DELAY = 1
_KILL_TIMEOUT = 5


class OrphanTracker:
    """Tracks the Unix sessions of commands that have exited but left processes running.

    The id of an empty Unix session can be reused by an unrelated process. So shortly after `add`,
    a task in `nursery` records the members, and from then on the id is reported only while one of
    those members is alive. Each `LocalContainer` owns one tracker.
    """

    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._unscanned: set[int] = set()
        self._known_members: list[ProcessStat] = []

    def add(self, session_id: int) -> None:
        if not self._unscanned:
            self._nursery.start_soon(self._scan)
        self._unscanned.add(session_id)

    def session_ids(self) -> set[int]:
        return self._unscanned | {
            member.session
            for member in self._known_members
            if (now := process_stat(member.pid))
            and (now.session, now.start_time) == (member.session, member.start_time)
        }

    async def _scan(self) -> None:
        await trio.sleep(_SCAN_DELAY)  # so that one scan of /proc covers a burst of commands
        with suppress(OSError):  # out of file descriptors
            self._known_members = list(_members(self.session_ids()))
        self._unscanned = set()


def _members(session_ids: set[int]) -> Iterator[ProcessStat]:
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with suppress(ProcessLookupError):
            if os.getsid(pid) in session_ids and (stat := process_stat(pid)) and stat.state != "Z":
                yield stat


def _boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def write_marker(folder: Path, pid: int) -> Path:
    """Record the leader of a Unix session in a file, for `kill_marked` to find after a crash.

    The file's name holds the start time and the boot id too, because the pid may be reused.
    """
    stat = process_stat(pid)
    marker = folder / f"{pid}_{stat.start_time if stat else 0}_{_boot_id()}"
    marker.touch()
    return marker


async def kill_unix_sessions(session_ids: set[int]) -> None:
    """Kill every member and wait for it. Killing a process group would miss shell jobs."""
    killed: set[int] = set()
    with trio.move_on_after(_KILL_TIMEOUT):
        # Scan until nothing is new, since a member can fork between the scan and its signal.
        while found := {member.pid for member in _members(session_ids)} - killed:
            for pid in found:
                with suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
            killed |= found
            await trio.lowlevel.checkpoint()
        for pid in killed:
            await wait_for_exit(pid)


async def kill_marked(folder: Path) -> None:
    """Kill the Unix sessions that an earlier server recorded in `folder`, and delete the files."""
    markers, session_ids = list(folder.glob("*_*_*")), set()
    for marker in markers:
        pid, start_time, boot_id = marker.name.split("_")
        stat = process_stat(int(pid))
        if boot_id == _boot_id() and (stat is None or stat.start_time == int(start_time)):
            session_ids.add(int(pid))
    if session_ids:
        logger.warning("ending %d containers left by a server that was killed", len(session_ids))
        await kill_unix_sessions(session_ids)
    for marker in markers:
        marker.unlink()
