"""Ending what a container leaves behind, also after the server itself was killed."""

import logging
import os
import signal
from contextlib import suppress
from pathlib import Path

import trio

from .children import all_processes, process_stat

logger = logging.getLogger(__name__)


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
        while alive := [p.pid for p in all_processes() if p.session in leaders and p.state != "Z"]:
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
