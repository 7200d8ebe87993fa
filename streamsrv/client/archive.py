"""Unpacking an archive that a pod sent, and that nobody vouches for. All of this blocks."""

import os
import shutil
import stat
import tarfile
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Self

from ..errors import StreamError

BLOCK = 256 * 1024
_MAX_HEADER = 1024 * 1024


class Incomplete(StreamError):
    """The archive is cut short, or is not one."""


class _Entry(tarfile.TarInfo):
    @classmethod
    def frombuf(cls, buf: bytes | bytearray, encoding: str, errors: str) -> Self:
        entry = super().frombuf(buf, encoding, errors)
        # Long names and other extensions are read into memory whole.
        if entry.size > _MAX_HEADER and not (entry.isreg() or entry.isdir() or entry.islnk()):
            raise StreamError(f"refused the archive: it has a header of over {_MAX_HEADER} bytes")
        return entry


class Unpacker:
    """Writes the tree that the archive calls `root` at `staged`, in a folder of our own.

    Symbolic links are made last, so nothing is ever written through one.
    """

    def __init__(self, root: str, staged: Path, warn: Callable[[str], None]) -> None:
        self.root_link: str | None = None  # if `root` is a symbolic link, where it leads
        self._root = PurePosixPath(root)
        self._staged = staged
        self._warn = warn
        self._files: set[PurePosixPath] = set()
        self._links: dict[PurePosixPath, str] = {}

    def unpack(self, source: IO[bytes]) -> None:
        try:
            with tarfile.open(fileobj=source, mode="r|", bufsize=BLOCK, tarinfo=_Entry) as archive:
                for entry in archive:
                    self._add(archive, entry)
                _check_end(archive)
        except (tarfile.TarError, ValueError, RecursionError) as error:
            raise Incomplete(f"the archive is incomplete or damaged ({error})") from None
        for name, target in self._links.items():
            if not name.parts:
                self.root_link = target
            elif _stays_inside(name, PurePosixPath(target)):
                (self._staged / name).symlink_to(target)
            else:
                self._warn(f"skipped {self._root / name}: a link to {target}, outside the copy")
        if not (self.root_link or self._staged.exists()):
            raise Incomplete("the archive holds no file or folder")

    def _add(self, archive: tarfile.TarFile, entry: tarfile.TarInfo) -> None:
        name = self._inside(entry.name)
        path = self._staged / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if entry.isdir():
            path.mkdir(mode=entry.mode & 0o777 | stat.S_IRWXU, exist_ok=True)
        elif entry.issym():
            self._links[name] = entry.linkname
        elif entry.islnk():
            self._add_hard_link(name, self._inside(entry.linkname))
        elif entry.isreg() and (content := archive.extractfile(entry)):
            path.unlink(missing_ok=True)
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            with open(os.open(path, flags, entry.mode & 0o777), "wb") as file:
                shutil.copyfileobj(content, file, BLOCK)
            self._files.add(name)
        else:
            self._warn(f"skipped {self._root / name}: not a file, folder or link")

    def _add_hard_link(self, name: PurePosixPath, original: PurePosixPath) -> None:
        if original in self._links:
            self._links[name] = self._links[original]
        elif original in self._files:
            (self._staged / name).hardlink_to(self._staged / original)
        else:
            raise StreamError(f"refused the archive: {str(name)!r} links to a file not in it")

    def _inside(self, text: str) -> PurePosixPath:
        path = PurePosixPath(text)
        if not path.is_absolute() and ".." not in path.parts and path.is_relative_to(self._root):
            name = path.relative_to(self._root)
            if not any(parent in self._links for parent in name.parents):
                return name
        raise StreamError(f"refused the archive: its entry {text!r} escapes the target")


def _check_end(archive: tarfile.TarFile) -> None:
    """`tarfile` also stops without a word at a cut or a bad header. The true end is zeros."""
    zeros = 0
    while archive.fileobj and (rest := archive.fileobj.read(BLOCK)):
        if rest.strip(b"\0"):
            raise tarfile.ReadError("bad header")
        zeros += len(rest)
    if zeros < tarfile.BLOCKSIZE:
        raise tarfile.ReadError("no end marker")


def _stays_inside(link: PurePosixPath, target: PurePosixPath) -> bool:
    # After a name, which may be another link, there is no telling where `..` leads.
    climbs = target.parts.count("..")
    climbs_first = ".." not in target.parts[climbs:]
    return not target.is_absolute() and climbs_first and climbs < len(link.parts)


def move_into_place(staged: Path, target: Path) -> None:
    """Folders are merged, and each file appears at once. A clash is found before any move."""
    for source, destination in list(_moves(staged, target)):
        source.replace(destination)


def _moves(staged: Path, target: Path) -> Iterator[tuple[Path, Path]]:
    is_folder = stat.S_ISDIR(staged.lstat().st_mode)
    there = stat.S_IFMT(target.lstat().st_mode) if os.path.lexists(target) else None
    if is_folder and there == stat.S_IFDIR:
        for child in staged.iterdir():
            yield from _moves(child, target / child.name)
    elif there is None or (not is_folder and there in (stat.S_IFREG, stat.S_IFLNK)):
        yield staged, target
    else:
        raise StreamError(f"{target} exists and is not a {'folder' if is_folder else 'file'}")
