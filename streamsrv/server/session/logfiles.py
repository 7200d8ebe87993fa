"""Reading a log file from some line on, and following it through rotations."""

import glob
import gzip
import os
import zlib
from collections import deque
from contextlib import suppress
from io import BufferedIOBase
from pathlib import Path
from typing import Self

import trio

from streamsrv.common import limits
from streamsrv.common.errors import StreamError
from streamsrv.protocols import crilog
from streamsrv.server.unix.disk import on_log_disk
from streamsrv.server.unix.logclaim import set_claim
from streamsrv.wire.transport.pacing import Pace

_TAIL_CHUNK = 64 * limits.KiB
_MAX_HELD = 64  # rotated files kept open for a follower that is behind
_PREFIX_SIZE = 256
_FELL_BEHIND = "the reader fell behind, and part of the log was deleted"


def cost_of(records: bytes) -> float:
    """What parsing these takes from a `Share`. Docker's JSON records are the dearest."""
    return 0.05 + records.count(b"\n") / 400 + records.count(b"\n{") / 200


class LogFiles:
    """The log file being read, and the newer ones that rotation has made since.

    The newer files are held open, so that they can still be read after the kubelet deletes them.
    The request's handler gets this object from `open`, and must call `aclose`. One task may read
    while others look ahead. Only threads touch the disk.
    """

    def __init__(self, path: Path, follow: bool) -> None:
        self.path = path.resolve()
        self.position = 0  # in the file being read
        self._files: deque[BufferedIOBase] = deque([self.path.open("rb")])
        if follow:
            set_claim(self._files[0], True)
        self._newest = os.fstat(self._files[0].fileno())
        self.size = self._newest.st_size  # of the first file when it was opened, and later 0
        self._prefix = os.pread(self._files[0].fileno(), _PREFIX_SIZE, 0) if self.size else b""
        self._missed_a_file = False
        self._was_full = False  # so there may be newer files than those that we hold
        self._looking_ahead = trio.Lock()

    @classmethod
    async def open(cls, path: Path, follow: bool = False) -> Self:
        """Raises `OSError`."""
        for _ in range(25):
            with suppress(FileNotFoundError):  # during a rotation, the file is missing for a moment
                return await on_log_disk(cls, path, follow)
            await trio.sleep(0.02)
        return await on_log_disk(cls, path, follow)

    async def aclose(self) -> None:
        with trio.CancelScope(shield=True):
            while self._files:  # closing a deleted file frees its blocks, which can be slow
                await on_log_disk(self._files.pop().close)

    async def read(self, size: int) -> bytes:
        """Raises `StreamError` if the file was truncated, as logrotate's copytruncate does."""
        data = await on_log_disk(self._read_next, size)
        self.position += len(data)
        return data

    def _read_next(self, size: int) -> bytes:
        try:
            data = self._read_at(self.position, size)
        except (EOFError, zlib.error, gzip.BadGzipFile):
            raise StreamError("a rotated file of the log is damaged") from None
        if not isinstance(file := self._files[0], gzip.GzipFile):
            # A file that has grown back since then begins with another timestamp.
            prefix = os.pread(file.fileno(), _PREFIX_SIZE, 0)
            is_shorter = os.fstat(file.fileno()).st_size < max(self.position, self.size)
            if is_shorter or not prefix.startswith(self._prefix):
                raise StreamError("the log file was truncated while it was being read")
            self._prefix = prefix
        return data

    def _read_at(self, position: int, size: int) -> bytes:
        self._files[0].seek(position)
        return self._files[0].read(size)

    async def seek_to_tail(self, lines: int, pace: Pace) -> None:
        """Go to the start of the last `lines` lines, each of which may be several records."""
        position = start = self.size
        carried = b""
        in_last_record = True  # the text after the last newline, which may be unfinished
        seen = 0
        while position:
            size = min(_TAIL_CHUNK, position)
            position -= size
            block = await on_log_disk(self._read_at, position, size) + carried
            await pace(cost_of(block))
            if position:
                carried, newline, block = block.partition(b"\n")
                carried = carried[: crilog.MAX_RECORD]
                if not newline:
                    continue
            if seen and (count := crilog.count_full_records(block)) and seen + count <= lines:
                seen, start = seen + count, start - len(block) - 1
                continue
            for text in reversed(block.split(b"\n")):
                if in_last_record:
                    start, in_last_record = start - len(text), False
                    continue
                record = crilog.parse_record(text)
                if record and (record.content.endswith(b"\n") or not seen):
                    if seen == lines:
                        self.position = start
                        return
                    seen += 1
                start -= len(text) + 1

    @property
    def has_next(self) -> bool:
        return len(self._files) > 1 or self._missed_a_file

    def has_more(self, now: os.stat_result | None) -> bool:
        """Whether there is something to read or to advance to, given the state of `path`."""
        if now and not self.has_next and os.path.samestat(now, self._newest):
            return now.st_size != self.position
        return self.has_next

    def should_look_ahead(self, now: os.stat_result | None) -> bool:
        if not now or self._missed_a_file or len(self._files) >= _MAX_HELD:
            return False
        # A follower that was full has given up its claim, and looking ahead renews it.
        return self._was_full or not os.path.samestat(now, self._newest)

    async def advance(self) -> None:
        if len(self._files) == 1:
            raise StreamError(_FELL_BEHIND)
        await on_log_disk(self._files[0].close)
        self._files.popleft()
        self.position, self.size, self._prefix = 0, 0, b""

    def check_complete(self) -> None:
        """Call it after the last file. A deleted pod takes with it the files that we never held."""
        if self._was_full:
            raise StreamError(_FELL_BEHIND)

    async def look_ahead(self) -> None:
        """Open the files that have come after the newest one that we hold."""
        async with self._looking_ahead:
            await on_log_disk(self._look_ahead)

    def _look_ahead(self) -> None:
        with suppress(FileNotFoundError):  # a rotation is under way; the next call sees its result
            now = self.path.stat()
            if self.should_look_ahead(now) and not os.path.samestat(now, self._newest):
                self._hold_successors(self._files[-1])
            self._was_full = len(self._files) >= _MAX_HELD
        # A follower that can open no more files must not hold up the container's output.
        set_claim(self._files[-1], not (self._was_full or self._missed_a_file))

    def _hold_successors(self, newest: BufferedIOBase) -> None:
        # Compression gives a file a new inode, so it is recognized by its first timestamp.
        prefix = os.pread(newest.fileno(), _PREFIX_SIZE, 0)
        rotated = self._rotated()
        found: list[BufferedIOBase] = [self.path.open("rb")]
        try:
            if rotated != self._rotated():
                return
            for path in reversed(rotated):
                found.append(gzip.open(path) if path.suffix == ".gz" else path.open("rb"))  # noqa: SIM115
                if prefix and found[-1].read(len(prefix)) == prefix:
                    found.pop().close()
                    break
                found[-1].seek(0)
            else:
                # Our file was deleted. Unless other rotated files exist, none was missed.
                if rotated and prefix:
                    self._missed_a_file = True
                    return
                while len(found) > 1:
                    found.pop().close()
            newest_now = os.fstat(found[0].fileno())
            # Move the claim first: once there are newer files, `advance` may close `newest`.
            set_claim(found[0], True)
            set_claim(newest, False)
            self._files.extend(reversed(found))
            self._newest = newest_now
            found = []
        finally:
            for file in found:
                file.close()

    def _rotated(self) -> list[Path]:
        """Oldest first. The kubelet compresses through a `.tmp`, and then removes the original."""
        paths = sorted(self.path.parent.glob(f"{glob.escape(self.path.name)}.*"))
        return [p for p in paths if p.suffix != ".tmp" and p.with_suffix("") not in paths]
