"""Ending what a container leaves behind, also after the server itself was killed."""

import logging
import os
import signal
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import trio

from .children import ProcessStat, process_stat

logger = logging.getLogger(__name__)

_SURVEY_DELAY = 1


class Strays:
    """The sessions of commands that have exited and left something running.

    Once a session is empty its number may go to a stranger, so it counts only for as long as a
    process that was seen in it is still there.
    """

    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._recent: set[int] = set()
        self._witnesses: list[ProcessStat] = []

    def add(self, leader: int) -> None:
        if not self._recent:
            self._nursery.start_soon(self._survey)
        self._recent.add(leader)

    def sessions(self) -> set[int]:
        return self._recent | {
            then.session
            for then in self._witnesses
            if (now := process_stat(then.pid))
            and (now.session, now.start_time) == (then.session, then.start_time)
        }

    async def _survey(self) -> None:
        await trio.sleep(_SURVEY_DELAY)  # one look serves a burst of commands
        with suppress(OSError):  # out of descriptors
            self._witnesses = list(_members(self.sessions()))
        self._recent = set()


def _members(sessions: set[int]) -> Iterator[ProcessStat]:
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with suppress(ProcessLookupError):
            if os.getsid(pid) in sessions and (stat := process_stat(pid)) and stat.state != "Z":
                yield stat


def _boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def remember(folder: Path, pid: int) -> Path:
    """Note a session leader. Its number alone could be another process's by the next start."""
    stat = process_stat(pid)
    note = folder / f"{pid}_{stat.start_time if stat else 0}_{_boot_id()}"
    note.touch()
    return note


async def kill_sessions(leaders: set[int]) -> None:
    """Whole sessions, because a shell gives each job a group of its own."""
    with trio.move_on_after(5):
        while alive := [member.pid for member in _members(leaders)]:
            for pid in alive:
                with suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
            await trio.sleep(0.01)


async def kill_remembered(folder: Path) -> None:
    notes, leaders = list(folder.glob("*_*_*")), set()
    for note in notes:
        pid, start_time, boot_id = note.name.split("_")
        stat = process_stat(int(pid))
        if boot_id == _boot_id() and (stat is None or stat.start_time == int(start_time)):
            leaders.add(int(pid))
    if leaders:
        logger.warning("ending %d containers left by a server that was killed", len(leaders))
        await kill_sessions(leaders)
    for note in notes:
        note.unlink()
