"""Writing a container's log, rotated the way the kubelet does it."""

import glob
import logging
import time
from dataclasses import dataclass
from pathlib import Path

import trio

from streamsrv.common import limits
from streamsrv.protocols import crilog
from streamsrv.server.unix.disk import on_log_disk
from streamsrv.server.unix.logclaim import is_claimed

logger = logging.getLogger(__name__)

_PAUSE_AFTER_ROTATION = 0.05  # `logs -f` lingers at the end of each file, and must keep up
_CLAIM_TIMEOUT = 5  # a follower whose worker is stuck holds up the output for no longer


@dataclass(frozen=True)
class Rotation:
    """The size in bytes at which a log is rotated, and how many files are kept."""

    max_size: int = 10 * limits.MiB
    max_files: int = 5  # the current one included


class LogWriter:
    """Appends the output of one run of a container to a CRI-format log file.

    It holds the file open until `LocalContainer` calls `close`. The tasks that copy stdout and
    stderr may both call `write` at once. A slow disk holds up those tasks, and not the loop. The
    constructor opens the file, so it too may be called through `on_log_disk`.
    """

    def __init__(self, path: Path, rotation: Rotation) -> None:
        self._path = path
        self._rotation = rotation
        self._file = path.open("ab", buffering=0)
        self._size = 0
        self._failing = False
        self._writing = trio.StrictFIFOLock()

    async def write(self, stream: bytes, data: bytes) -> None:
        """Append `data`. A failure to write is logged once, and never stops the container."""
        async with self._writing:
            if await on_log_disk(self._write, stream, data):
                deadline = trio.current_time() + _CLAIM_TIMEOUT
                done = False
                while not done:
                    done = await on_log_disk(self._delete_old, trio.current_time() > deadline)
                    await trio.sleep(_PAUSE_AFTER_ROTATION)

    def _write(self, stream: bytes, data: bytes) -> bool:
        """Runs in a thread. Returns whether it rotated the log."""
        file = self._file
        try:
            # Rotate between lines, so that each file can be read by itself.
            whole = data.rfind(b"\n") + 1 or len(data)
            self._append(stream, data[:whole])
            slack = 1 if data[whole - 1 : whole] == b"\n" else 2
            if self._size >= slack * self._rotation.max_size:
                self._rotate()
            self._append(stream, data[whole:])
            self._failing = False
        except OSError as error:
            if not self._failing:
                logger.error("output is missing from %s: %s", self._path, error.strerror)
            self._failing = True
        return self._file is not file

    def _append(self, stream: bytes, data: bytes) -> None:
        records = memoryview(crilog.encode(time.time_ns(), stream, data))
        size = self._size + len(records)
        try:
            while records:
                records = records[self._file.write(records) :]
        except OSError:
            self._file.truncate(self._size)  # a partial record would corrupt the next one
            raise
        self._size = size

    def _rotate(self) -> None:
        self._path.rename(f"{self._path}.{time.time_ns()}")
        full, self._file, self._size = self._file, self._path.open("ab", buffering=0), 0
        full.close()

    def _delete_old(self, even_if_claimed: bool) -> bool:
        """Runs in a thread. Returns False if a follower has yet to open the newer files."""
        try:
            pattern = f"{glob.escape(self._path.name)}.*"
            newest_first = sorted(self._path.parent.glob(pattern), reverse=True)
            for path in reversed(newest_first[self._rotation.max_files - 1 :]):
                if not even_if_claimed and is_claimed(path):
                    return False
                path.unlink()
        except OSError as error:
            logger.error("cannot delete the old files of %s: %s", self._path, error.strerror)
        return True

    def close(self) -> None:
        self._file.close()
