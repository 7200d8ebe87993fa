"""Killing the processes that a local container leaves behind, even after a crash of the server.

A local container has no cgroup or PID namespace to find its processes by. Instead, its main process
and each exec'd command lead a Unix session (see setsid(2)), which their descendants inherit.
"""

import logging
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import trio

from .children import ProcessStat, process_ids, process_stat, signal_process, wait_for_exit

logger = logging.getLogger(__name__)

_SCAN_DELAY = 1
_KILL_TIMEOUT = 5
_SETSID_TIMEOUT = 5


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
    for pid in process_ids():
        with suppress(ProcessLookupError):
            if os.getsid(pid) in session_ids and (stat := process_stat(pid)) and stat.state != "Z":
                yield stat


def _boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _autogroup(pid: int | str) -> str:
    """A name for the process's Unix session that, unlike its id, is not reused until a reboot.

    The kernel makes a new autogroup at each `setsid` (see sched(7)). Empty if it is not known, and
    for a process that descends from init with no `setsid` on the way.
    """
    with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
        return Path(f"/proc/{pid}/autogroup").read_text().partition(" ")[0]
    return ""


def write_marker(folder: Path, pid: int) -> Path:
    """Record the leader of a Unix session in a file, for `kill_marked` to find after a crash.

    The pid may be reused, so the file's name holds the start time and the boot id too. Its contents
    are the autogroup, which identifies the session after its leader has exited.
    """
    stat, own = process_stat(pid), _autogroup("self")
    marker = folder / f"{pid}_{stat.start_time if stat else 0}_{_boot_id()}"
    group = _autogroup(pid)
    marker.write_text("" if group == own else group)
    # On a terminal, the process calls `setsid` itself.
    if stat and group == own and os.path.exists("/proc/self/autogroup"):
        with suppress(RuntimeError):  # no thread could be started
            threading.Thread(target=_complete, args=(marker, stat, own), daemon=True).start()
    return marker


def _complete(marker: Path, leader: ProcessStat, own: str) -> None:
    deadline = time.monotonic() + _SETSID_TIMEOUT
    with suppress(OSError):  # the container has ended, and the marker is gone
        while (group := _autogroup(leader.pid)) == own and time.monotonic() < deadline:
            time.sleep(0.002)  # no event reports a `setsid`
        if group != own and (now := process_stat(leader.pid)):
            if now.start_time == leader.start_time:
                with marker.open("r+") as file:
                    file.write(group)


async def kill_unix_sessions(session_ids: set[int]) -> None:
    """Kill every member and wait for it. Killing a process group would miss shell jobs."""
    killed: set[int] = set()
    with trio.move_on_after(_KILL_TIMEOUT):
        # Scan until nothing is new, since a member can fork between the scan and its signal.
        while found := [member for member in _members(session_ids) if member.pid not in killed]:
            for member in found:
                signal_process(member, signal.SIGKILL)
                killed.add(member.pid)
            await trio.lowlevel.checkpoint()
        for pid in killed:
            await wait_for_exit(pid)


async def kill_marked(folder: Path) -> None:
    """Kill the Unix sessions that an earlier server recorded in `folder`, and delete the files."""
    markers = list(folder.glob("*_*_*"))
    if session_ids := set(filter(None, map(_marked_session, markers))):
        logger.warning("ending %d containers left by a server that was killed", len(session_ids))
        await kill_unix_sessions(session_ids)
    for marker in markers:
        marker.unlink()


def _marked_session(marker: Path) -> int | None:
    """The id in the marker, if it is certain that it still means the same Unix session."""
    pid, start_time, boot_id = marker.name.split("_")
    if boot_id != _boot_id():
        return None
    if leader := process_stat(int(pid)):
        return leader.pid if leader.start_time == int(start_time) else None
    members = [member.pid for member in _members({int(pid)})]
    if group := marker.read_text():
        return int(pid) if group in map(_autogroup, members) else None
    if members:
        logger.warning("not ending the processes %s, which may be left from a container", members)
    return None
