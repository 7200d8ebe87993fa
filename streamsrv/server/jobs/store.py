"""Jobs on disk, in the state folder. What is not async here blocks.

    jobs/format             the version of this layout
    jobs/ID/record          lines of JSON, each a `JobStatus`; the last whole one counts
    jobs/ID/stdout.OFFSET   a segment of the output, and likewise for stderr

The record's first line is on disk before the command starts, so a name never runs twice. The
result is appended to the same block, which usually succeeds on a full disk too.
"""

import json
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from io import FileIO
from pathlib import Path

import msgspec
import trio

from streamsrv.certs.files import write_atomically
from streamsrv.common.errors import Unsupported
from streamsrv.protocols.remotecommand import Stream
from streamsrv.server.unix.disk import on_job_disk
from streamsrv.server.unix.files import read_cached, splice_ready
from .calls import JobStatus
from .spool import Write

logger = logging.getLogger(__name__)

FORMAT = "1"
_private = partial(os.open, mode=0o600)


class JobFolder:
    """The files of one job. It holds no descriptor. Only the job table writes; anyone may read."""

    def __init__(self, state_dir: Path, job_id: str) -> None:
        self._path = state_dir.joinpath("jobs", job_id)
        self._record = f"{self._path}/record"

    def create(self, status: JobStatus) -> None:
        if not (version := self._path.with_name("format")).exists():
            version.parent.mkdir(mode=0o700, exist_ok=True)
            write_atomically(version, f"{FORMAT}\n".encode(), 0o644)
        self._path.mkdir(mode=0o700)
        self.append_record(status)

    def append_record(self, status: JobStatus) -> None:
        """Once it returns, the line survives a crash of the machine.

        On ext4, XFS and Btrfs, syncing a new file also commits the folders that lead to it.
        """
        # The standard library writes the JSON, because a command may hold bytes that are not UTF-8.
        line = json.dumps(msgspec.to_builtins(status))
        with open(self._record, "ab", 0, opener=_private) as file:
            _write_all(file, f"\n{line}\n".encode())  # the first newline ends a line cut short
            os.fdatasync(file)

    def read_record(self) -> JobStatus | None:
        with suppress(FileNotFoundError):
            for line in reversed(Path(self._record).read_bytes().splitlines()):
                with suppress(ValueError, msgspec.ValidationError):
                    return msgspec.convert(json.loads(line), JobStatus)
        return None

    def write(self, write: Write, data: memoryview, pipe: int | None = None) -> int:
        """Append `data`, and then what `pipe` has ready, up to the write's size. Return how much.

        A busy stream's new segment reuses a dropped one's file, whose pages are in memory already.
        That halves the cost. Readers know by its old name's absence that it has been overwritten.
        """
        path = final_path = self._segment(write.stream, write.segment)
        drops = [self._segment(*drop) for drop in write.drops]
        if drops and data and pipe is not None and not os.path.exists(path):
            path = f"{self._path}/std.reused"
            with suppress(FileNotFoundError):
                os.rename(drops.pop(), path)
        for dropped in drops:
            with suppress(FileNotFoundError):
                os.unlink(dropped)
        if not (size := len(data)):
            return 0
        with open(_private(path, os.O_WRONLY | os.O_CREAT), "wb", 0) as file:
            if path == final_path:
                file.seek(0, os.SEEK_END)  # splice(2) refuses O_APPEND
            _write_all(file, data)
            if pipe is not None:
                size += splice_ready(pipe, file.fileno(), write.size - size)
            if path != final_path:
                file.truncate()
                os.rename(path, final_path)
        return size

    def truncate(self, stream: Stream, segment: int, end: int) -> None:
        """Undo a write that failed halfway."""
        with suppress(FileNotFoundError):
            os.truncate(self._segment(stream, segment), end - segment)

    async def read(self, stream: Stream, segment: int, offset: int, size: int) -> bytes | bytearray:
        """Empty if the segment has been dropped."""
        await trio.lowlevel.checkpoint()
        where = self._segment(stream, segment), offset - segment, size
        return read_cached(*where) or await on_job_disk(_read, *where)

    def find_segments(self, stream: Stream) -> tuple[list[int], int]:
        """The offsets at which the stream's segments begin, and the end of the last one."""
        files = self._path.glob(f"{stream.name.lower()}.[0-9]*")
        if not (segments := sorted(int(file.suffix[1:]) for file in files)):
            return [], 0
        return segments, segments[-1] + os.path.getsize(self._segment(stream, segments[-1]))

    def remove_output(self) -> None:
        for file in self._path.glob("std*.*"):
            with suppress(OSError):
                file.unlink()

    def remove(self) -> None:
        with suppress(OSError):  # first, so that a crash cannot leave a job with half its output
            os.unlink(self._record)
        shutil.rmtree(self._path, ignore_errors=True)

    def _segment(self, stream: Stream, offset: int) -> str:
        return f"{self._path}/{stream.name.lower()}.{offset}"


def _write_all(file: FileIO, data: bytes | memoryview) -> None:
    while data:
        data = data[file.write(data) :]


def _read(path: str, offset: int, size: int) -> bytes:
    with suppress(FileNotFoundError), open(path, "rb", 0) as file:
        data = os.pread(file.fileno(), size, offset)
        return data if os.path.exists(path) else b""
    return b""


def has_stored_jobs(state_dir: Path) -> bool:
    return any((state_dir / "jobs").glob("*/"))


def stored_jobs(state_dir: Path) -> Iterator[tuple[JobFolder, JobStatus]]:
    """Raises `Unsupported` for a later release's format. Folders with no record are deleted."""
    root = state_dir / "jobs"
    with suppress(FileNotFoundError):
        if (found := (root / "format").read_text().strip()) != FORMAT:
            raise Unsupported(
                f"the jobs in {root} have format {found!r}, and this release knows only {FORMAT}; "
                "upgrade streamsrv, or delete that folder"
            )
    for path in filter(Path.is_dir, root.glob("*")):
        folder = JobFolder(state_dir, path.name)
        if status := folder.read_record():
            yield folder, status
        else:
            logger.warning("deleting %s, which has no record of a job", path)
            folder.remove()


def read_jobs(state_dir: Path) -> list[JobStatus]:
    """For another process than the job table's. It changes nothing."""
    folders = filter(Path.is_dir, (state_dir / "jobs").glob("*"))
    records = (JobFolder(state_dir, path.name).read_record() for path in folders)
    return [record for record in records if record]
