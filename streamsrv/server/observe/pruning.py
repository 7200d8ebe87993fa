"""Deleting recordings, by `--record-retention` and `--record-total`."""

import logging
import time
from collections import Counter, OrderedDict
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path

import trio

from streamsrv.common import limits
from streamsrv.common.errors import StreamError, describe
from streamsrv.common.tasks import Notifier
from streamsrv.server.request import Request
from streamsrv.server.unix.disk import on_recording_disk
from .casts import read_title, recording_path, stored_recordings

logger = logging.getLogger(__name__)

LEAST_SIZE = 16 * limits.KiB  # what a file counts as, so that the total bounds their number too
_INTERVAL = 1
_LONGEST_SCAN_INTERVAL = 600


class RecordingIndex:
    """The size of each recording, by namespace and oldest first. Its methods block.

    `Pruner` owns it, and calls one method at a time.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._sizes: dict[str, OrderedDict[str, int]] = {}
        self._sums: Counter[str] = Counter()

    def scan(self, oldest_kept: float, open_ids: Collection[str], *, is_indexed: bool) -> None:
        """Delete what has expired, and if it `is_indexed` count the rest afresh."""
        known = {name: namespace for namespace, sizes in self._sizes.items() for name in sizes}
        found = []
        for session_id, entry in stored_recordings(self._folder):
            with suppress(FileNotFoundError):
                status = entry.stat()
                if status.st_mtime < oldest_kept and session_id not in open_ids:
                    Path(entry).unlink()
                elif is_indexed:
                    namespace = known.get(session_id) or read_title(entry.path).namespace
                    found.append((status.st_mtime, namespace, session_id, status.st_size))
        self._sizes, self._sums = {}, Counter()
        for _, namespace, session_id, size in sorted(found):
            self._set(namespace, session_id, size)

    def trim(self, total: int, changed: Mapping[str, str], open_ids: Collection[str]) -> list[str]:
        """Measure those that have `changed`, and delete down to `total`.

        The namespace that has the most always pays, so none that is within an equal share loses
        anything. Returns the open recordings that must end, as their namespace has no others left.
        """
        for session_id, namespace in changed.items():
            with suppress(FileNotFoundError):
                size = recording_path(self._folder, session_id).stat().st_size
                self._set(namespace, session_id, size)
        ending = []
        while self._sums.total() > total:
            namespace = max(self._sums, key=self._sums.__getitem__)
            sizes = self._sizes[namespace]
            if closed := next((name for name in sizes if name not in open_ids), None):
                recording_path(self._folder, closed).unlink(missing_ok=True)
                self._forget(namespace, closed)
            else:
                ending.append(max(sizes, key=sizes.__getitem__))
                self._forget(namespace, ending[-1])
        return ending

    def _set(self, namespace: str, session_id: str, size: int) -> None:
        sizes, size = self._sizes.setdefault(namespace, OrderedDict()), max(size, LEAST_SIZE)
        self._sums[namespace] += size - sizes.pop(session_id, 0)
        sizes[session_id] = size

    def _forget(self, namespace: str, session_id: str) -> None:
        self._sums[namespace] -= self._sizes[namespace].pop(session_id)
        if not self._sizes[namespace]:
            del self._sizes[namespace], self._sums[namespace]


class Pruner:
    """Keeps one folder of recordings within its limits. The server owns it, and runs `run`.

    Call `note` for each session that is admitted.
    """

    def __init__(
        self,
        folder: Path,
        retention: float,
        total: int,
        is_open: Callable[[str], bool],
        dismiss: Callable[[str, str], Awaitable[None]],
    ) -> None:
        self._index = RecordingIndex(folder)
        self._retention = retention
        self._total = total
        self._is_open = is_open
        self._dismiss = dismiss
        self._changing: dict[str, str] = {}  # each session's namespace, until it is measured closed
        self._noted = Notifier()
        self._fault = ""

    def note(self, request: Request) -> None:
        self._changing[request.id] = request.namespace
        self._noted.notify()

    async def run(self) -> None:
        scan_interval = min(self._retention / 2 or _LONGEST_SCAN_INTERVAL, _LONGEST_SCAN_INTERVAL)
        next_scan = trio.current_time()
        while True:
            is_scanning = trio.current_time() >= next_scan
            try:
                await self._prune(is_scanning)
                self._fault = ""
            except FileNotFoundError:
                pass  # the folder is yet to be made
            except OSError as error:
                if describe(error) != self._fault:
                    logger.error("cannot prune the recordings: %s", describe(error))
                self._fault = describe(error)
            if is_scanning:
                next_scan = trio.current_time() + scan_interval
            with trio.move_on_at(next_scan):
                while not self._changing:
                    await self._noted.wait()
            await trio.sleep(_INTERVAL)

    async def _prune(self, is_scanning: bool) -> None:
        changed = self._changing
        self._changing = {name: where for name, where in changed.items() if self._is_open(name)}
        if is_scanning:
            oldest_kept = time.time() - self._retention if self._retention else 0
            open_ids, is_indexed = set(self._changing), bool(self._total)
            await on_recording_disk(
                lambda: self._index.scan(oldest_kept, open_ids, is_indexed=is_indexed)
            )
        if not self._total:
            return
        arguments = self._total, changed, set(self._changing)  # with those that the scan has met
        for session_id in await on_recording_disk(self._index.trim, *arguments):
            with suppress(StreamError):
                await self._dismiss(session_id, "its recording is over the server's --record-total")
