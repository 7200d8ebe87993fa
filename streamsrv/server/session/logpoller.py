"""Waiting for log files to change.

This polls. inotify would give events, but its instances and watches are limited for each user, and
containers that run as root share those limits with the server.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import trio

from streamsrv.server.unix.disk import on_log_disk

INTERVAL = 0.1

Condition = Callable[[os.stat_result | None], bool]  # None if the file is missing


class LogPoller:
    """Looks at all followed logs in one trip to a thread, so that a quiet follower costs little.

    A worker owns it. Its task runs in `nursery`, and only while somebody waits.
    """

    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._waiting: dict[trio.Event, tuple[Path, Condition]] = {}
        self._polling = False

    async def wait_until(self, path: Path, condition: Condition) -> None:
        met = trio.Event()
        self._waiting[met] = (path, condition)
        try:
            if not self._polling:
                self._polling = True
                self._nursery.start_soon(self._poll)
            await met.wait()
        finally:
            del self._waiting[met]

    async def _poll(self) -> None:
        while self._waiting:
            await trio.sleep(INTERVAL)
            waiting = list(self._waiting.items())
            found = await on_log_disk(_stat_all, {path for _, (path, _) in waiting})
            for met, (path, condition) in waiting:
                if met in self._waiting and condition(found.get(path)):
                    met.set()
        self._polling = False


def _stat_all(paths: set[Path]) -> dict[Path, os.stat_result]:
    found = {}
    for path in paths:
        with suppress(OSError):
            found[path] = path.stat()
    return found
