"""Unpacking an untrusted tar archive from a pod. Everything here does blocking file I/O."""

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


class IncompleteArchive(StreamError):
    """The data is a truncated or damaged tar archive, or not an archive at all."""


class _Member(tarfile.TarInfo):
    """A tar header with a size limit on extensions, such as long names.

    `tarfile` reads an extension into memory whole, so a pod could otherwise exhaust our memory.
    """

    @classmethod
    def frombuf(cls, buf: bytes | bytearray, encoding: str, errors: str) -> Self:
        entry = super().frombuf(buf, encoding, errors)
        if entry.size > _MAX_HEADER and not (entry.isreg() or entry.isdir() or entry.islnk()):
            raise StreamError(f"refused the archive: it has a header of over {_MAX_HEADER} bytes")
        return entry


class Unpacker:
    """Extracts the archive's entry `root`, and everything below it, to the path `staged`.

    `staged` must be inside a private folder, which the caller owns and removes. Call `unpack`
    once, then check `root_link`. Symbolic links are created last, so that no file is ever
    written through one.
    """

    def __init__(self, root: str, staged: Path, warn: Callable[[str], None]) -> None:
        self.root_link: str | None = None  # the target of `root`, if it is a symbolic link
        self._root = PurePosixPath(root)
        self._staged = staged
        self._warn = warn
        self._files: set[PurePosixPath] = set()
        self._links: dict[PurePosixPath, str] = {}

    def unpack(self, source: IO[bytes]) -> None:
        try:
            with tarfile.open(fileobj=source, mode="r|", bufsize=BLOCK, tarinfo=_Member) as archive:
                for entry in archive:
                    self._add(archive, entry)
                _check_end(archive)
        except (tarfile.TarError, ValueError, RecursionError) as error:
            raise IncompleteArchive(f"the archive is incomplete or damaged ({error})") from None
        for name, target in self._links.items():
            if not name.parts:
                self.root_link = target
            elif _stays_inside(name, PurePosixPath(target)):
                (self._staged / name).symlink_to(target)
            else:
                self._warn(f"skipped {self._root / name}: a link to {target}, outside the copy")
        if not (self.root_link or self._staged.exists()):
            raise IncompleteArchive("the archive holds no file or folder")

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
        """Return an entry's path relative to `root`. Raises if the entry could land elsewhere."""
        path = PurePosixPath(text)
        if not path.is_absolute() and ".." not in path.parts and path.is_relative_to(self._root):
            name = path.relative_to(self._root)
            if not any(parent in self._links for parent in name.parents):
                return name
        raise StreamError(f"refused the archive: its entry {text!r} escapes the target")


def _check_end(archive: tarfile.TarFile) -> None:
    """Require the zero blocks that end an archive.

    `tarfile` stops silently at a truncated or invalid header, as if the archive had ended there.
    """
    zeros = 0
    while archive.fileobj and (rest := archive.fileobj.read(BLOCK)):
        if rest.strip(b"\0"):
            raise tarfile.ReadError("bad header")
        zeros += len(rest)
    if zeros < tarfile.BLOCKSIZE:
        raise tarfile.ReadError("no end marker")


def _stays_inside(link: PurePosixPath, target: PurePosixPath) -> bool:
    """Whether a symbolic link at `link` is sure to resolve inside the copy.

    `..` may only come first in `target`: after a name, which may be a link, it could lead anywhere.
    """
    climbs = target.parts.count("..")
    climbs_first = ".." not in target.parts[climbs:]
    return not target.is_absolute() and climbs_first and climbs < len(link.parts)


def move_into_place(staged: Path, target: Path) -> None:
    """Rename `staged` to `target`, merging into folders that exist.

    Each rename is atomic. A conflict between a file and a folder raises before anything is moved.
    """
    for source, destination in list(_moves(staged, target)):
        source.replace(destination)


def _moves(staged: Path, target: Path) -> Iterator[tuple[Path, Path]]:
    is_folder = stat.S_ISDIR(staged.lstat().st_mode)
    existing = stat.S_IFMT(target.lstat().st_mode) if os.path.lexists(target) else None
    if is_folder and existing == stat.S_IFDIR:
        for child in staged.iterdir():
            yield from _moves(child, target / child.name)
    elif existing is None or (not is_folder and existing in (stat.S_IFREG, stat.S_IFLNK)):
        yield staged, target
    else:
        raise StreamError(f"{target} exists and is not a {'folder' if is_folder else 'file'}")
