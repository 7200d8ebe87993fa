"""Packing local files into the tar archive of an upload. Everything here does blocking file I/O."""

import os
import stat
import tarfile
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from io import BytesIO
from typing import IO

from streamsrv.common.errors import FileError
from .findings import CHANGED, MAX_UNSTATED, TOO_LONG, Findings
from .threadfile import BLOCK, BlockingFile

_SMALL_FILE = BLOCK  # read whole before its header is written, whatever size it states


class _LocalFile:
    """An open file, read once for the archive, that can tell afterwards how it has changed.

    Creating it reads a small file to its end, because in /proc and /sys the stated size is not the
    length. That raises `OSError`. The caller owns `file`.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file = self._content = file
        self._before = os.fstat(file.fileno())
        self._checksum = 0
        self._fault = ""
        self.size = self._before.st_size
        if self.size <= _SMALL_FILE:
            self._content = BytesIO()
            while self._content.tell() <= MAX_UNSTATED and (data := file.read(BLOCK)):
                self._content.write(data)
            self.size = self._content.tell()
            self._content.seek(0)

    def read(self, size: int = 0, /) -> bytes:
        """The header has promised the bytes, so after a fault this fills up with zeros."""
        data = b""
        try:
            data = b"" if self._fault else self._content.read(size)
        except OSError as error:
            self._fault = str(error.strerror)
        if len(data) < size:
            self._fault = self._fault or CHANGED
        self._checksum = zlib.crc32(data, self._checksum)
        return data.ljust(size, b"\0")

    def has_grown(self) -> bool:
        """Call it last. Raises `OSError` unless what was read is all or the start of the file."""
        if self._fault:
            raise OSError(None, self._fault)
        before, now = self._before, os.fstat(self._file.fileno())
        if (now.st_size, now.st_mtime_ns) == (before.st_size, before.st_mtime_ns):
            if self.size > max(MAX_UNSTATED, now.st_size):
                raise OSError(None, TOO_LONG)
            return False
        self._file.seek(0)
        checksum, left = 0, self.size
        while left and (data := self._file.read(min(left, BLOCK))):
            checksum, left = zlib.crc32(data, checksum), left - len(data)
        if left or checksum != self._checksum or now.st_size < before.st_size:
            raise OSError(None, CHANGED)
        return now.st_size > self.size


class Packer:
    """Writes the archive of one upload. Call `pack` once, in a thread.

    | Entry | Is |
    |---|---|
    | `copy` | The source, or a folder that holds the sources |
    | `spoilt-N` | The name of an entry that changed while it was sent, and is to be removed |
    | `whole` | Empty, and last. tar itself accepts an archive that is cut between two entries |
    """

    def __init__(self, sink: BlockingFile, findings: Findings) -> None:
        self._sink = sink
        self._unsent = bytearray()
        self._findings = findings
        # For each inode with hard links, the name under which it was first sent.
        self._first_names: dict[tuple[int, int], str] = {}
        self._spoilt: list[str] = []

    def pack(self, sources: Mapping[str, str]) -> None:
        """`sources` has the local path for `copy`, or for each name in it."""
        pending = [(os.path.realpath(path), name) for name, path in sources.items()]
        while pending:
            path, name = pending.pop()
            try:
                children = sorted(self._add(path, name), reverse=True)
                pending += [(os.path.join(path, c), f"{name}/{c}") for c in children]
            except OSError as error:
                fault = FileError(f"{path}: {error.strerror}", path, error.errno)
                if name == "copy":
                    raise fault from None
                self._findings.leave_out(fault)
        for number, name in enumerate(self._spoilt):
            note = tarfile.TarInfo(f"spoilt-{number}")
            note.size = len(text := os.fsencode(name))
            self._write(note, BytesIO(text).read)
        self._write(tarfile.TarInfo("whole"))
        self._sink.write(self._unsent + bytes(tarfile.RECORDSIZE))

    def _add(self, path: str, name: str) -> list[str]:
        """Add one entry. Returns the names in it, if it is a folder."""
        status, entry, children = os.lstat(path), tarfile.TarInfo(name), []
        entry.mode, entry.mtime = stat.S_IMODE(status.st_mode), int(status.st_mtime)
        entry.uid, entry.gid = status.st_uid, status.st_gid
        if stat.S_ISREG(status.st_mode):
            self._add_file(path, entry, status)
            return []
        if stat.S_ISDIR(status.st_mode):
            children = os.listdir(path)
            entry.type = tarfile.DIRTYPE
            entry.mode |= stat.S_IRWXU  # the script must be able to move or remove the folder
        elif stat.S_ISLNK(status.st_mode):
            entry.type, entry.linkname = tarfile.SYMTYPE, os.readlink(path)
        elif stat.S_ISFIFO(status.st_mode):
            entry.type = tarfile.FIFOTYPE
        else:
            self._findings.warn(f"skipped {path}: a socket or device")
            return []
        self._write(entry)
        return children

    def _add_file(self, path: str, entry: tarfile.TarInfo, status: os.stat_result) -> None:
        inode = status.st_dev, status.st_ino
        if first := self._first_names.get(inode):
            entry.type, entry.linkname = tarfile.LNKTYPE, first
            return self._write(entry)
        with open(path, "rb") as file:
            content = _LocalFile(file)
            entry.size = content.size
            self._write(entry, content.read)
            try:
                if content.has_grown():
                    self._findings.grew(path, content.size)
            except OSError:
                self._spoilt.append(entry.name)
                raise
        if status.st_nlink > 1:
            self._first_names[inode] = entry.name

    def _write(self, entry: tarfile.TarInfo, read: Callable[[int], bytes] = bytes) -> None:
        self._unsent += entry.tobuf(tarfile.GNU_FORMAT)
        for left in range(entry.size, -1, -BLOCK):
            self._unsent += read(min(left, BLOCK))
            if len(self._unsent) >= BLOCK:
                self._sink.write(self._unsent)
                self._unsent = bytearray()
        self._unsent += bytes(-entry.size % tarfile.BLOCKSIZE)


def size_of(source: str) -> int:
    """Estimate how many bytes an upload of `source` will send."""
    if os.path.isfile(source):
        return os.stat(source).st_size
    size = 0
    for folder, _, names in os.walk(source):
        for name in names:
            with suppress(OSError):  # the upload reports it
                size += os.lstat(os.path.join(folder, name)).st_size + tarfile.BLOCKSIZE
    return size
