"""Reading a log file from some line on, and following it through rotations."""

import glob
import gzip
import os
from collections import deque
from contextlib import suppress
from io import BufferedIOBase
from pathlib import Path

import trio

from .. import limits
from ..errors import StreamError
from ..protocols import crilog

_CHUNK = 64 * limits.KiB
_MAX_HELD = 64  # rotated files kept open for a follower that is behind
_PREFIX_SIZE = 256


class LogFiles:
    """The log file being read, and the newer ones that rotation has made since.

    The newer files are held open, so that they can still be read after the kubelet deletes them.
    The request's handler owns this object, and must close it.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._files: deque[BufferedIOBase] = deque([path.open("rb")])
        self._missed_a_file = False

    def close(self) -> None:
        while self._files:
            self._files.pop().close()

    @property
    def size(self) -> int:
        return os.fstat(self._files[0].fileno()).st_size

    def tell(self) -> int:
        return self._files[0].tell()

    def read(self) -> bytes:
        return self._files[0].read(_CHUNK)

    async def seek_to_tail(self, lines: int) -> None:
        """Go to the start of the last `lines` lines, each of which may be several records."""
        file, carried = self._files[0], b""
        position = start = file.seek(0, os.SEEK_END)
        in_last_record = True  # the text after the last newline, which may be unfinished
        seen = 0
        while position:
            size = min(_CHUNK, position)
            position = file.seek(position - size)
            records = (file.read(size) + carried).split(b"\n")
            carried = records.pop(0)[: crilog.MAX_RECORD] if position else b""
            for text in reversed(records):
                if in_last_record:
                    start, in_last_record = start - len(text), False
                    continue
                record = crilog.parse_record(text)
                if record and (record.content.endswith(b"\n") or not seen):
                    if seen == lines:
                        file.seek(start)
                        return
                    seen += 1
                start -= len(text) + 1
            await trio.lowlevel.checkpoint()
        file.seek(0)

    @property
    def has_next(self) -> bool:
        return len(self._files) > 1 or self._missed_a_file

    def advance(self) -> None:
        if len(self._files) == 1:
            raise StreamError("the reader fell behind, and rotation deleted part of the log")
        self._files.popleft().close()

    def look_ahead(self) -> None:
        """Open the files that have come after the newest one that we hold."""
        newest = self._files[-1]
        if self._missed_a_file or len(self._files) >= _MAX_HELD:
            return
        with suppress(FileNotFoundError):  # a rotation is under way; the next call sees its result
            if not os.path.samestat(os.fstat(newest.fileno()), self._path.stat()):
                self._hold_successors(newest)

    def _hold_successors(self, newest: BufferedIOBase) -> None:
        # Compression gives a file a new inode, so it is recognized by its first timestamp.
        prefix = os.pread(newest.fileno(), _PREFIX_SIZE, 0)
        rotated = self._rotated()
        found: list[BufferedIOBase] = [self._path.open("rb")]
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
            self._files.extend(reversed(found))
            found = []
        finally:
            for file in found:
                file.close()

    def _rotated(self) -> list[Path]:
        """Oldest first. The kubelet compresses through a `.tmp`, and then removes the original."""
        paths = sorted(self._path.parent.glob(f"{glob.escape(self._path.name)}.*"))
        return [p for p in paths if p.suffix != ".tmp" and p.with_suffix("") not in paths]
