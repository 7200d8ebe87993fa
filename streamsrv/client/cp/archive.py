"""Unpacking an untrusted tar archive from a pod. Everything here does blocking file I/O."""

import io
import os
import shutil
import stat
import tarfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path, PurePath, PurePosixPath
from typing import IO, Any, NamedTuple, Self

from streamsrv.common.errors import StreamError
from streamsrv.common.threads import in_loop

BLOCK = 256 * 1024
_MAX_HEADER = 1024 * 1024

Name = PurePosixPath  # an entry's path, relative to the root of the copy


class Stated(NamedTuple):
    """What a file's inode says of it. The time is in whole seconds, as in a tar header."""

    size: int
    mtime: int


class IncompleteArchive(StreamError):
    """The data is a truncated or damaged tar archive, or not an archive at all."""


class BlockingFile(io.RawIOBase):
    """A file interface to a trio stream, for `tarfile`.

    Use it only in a thread of `in_thread`. The caller still owns the stream.
    """

    def __init__(self, stream: Any, on_progress: Callable[[int], None]) -> None:
        self._stream = stream
        self._on_progress = on_progress

    def read(self, size: int = -1) -> bytes:
        data: bytes = in_loop(self._stream.receive_some, size)
        self._on_progress(len(data))
        return data

    def write(self, data: Any) -> int:
        in_loop(self._stream.send_all, data)
        self._on_progress(len(data))
        return len(data)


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
    written through one. The other methods are for correcting the unpacked `files` afterwards.
    """

    def __init__(self, root: str, staged: Path, warn: Callable[[str], None]) -> None:
        self.root_link: str | None = None  # the target of `root`, if it is a symbolic link
        self.files: dict[Name, Stated] = {}
        self.unfinished: tarfile.TarInfo | None = None  # the file in which the archive ended
        self._root = PurePosixPath(root)
        self._staged = staged
        self._warn = warn
        self._links: dict[Name, str] = {}
        self._hard_links: dict[Name, Name] = {}  # each to a key of `files`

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

    def source_of(self, name: Name) -> str:
        """The entry's path in the container, from the folder that tar ran in."""
        return f"./{self._root / name}"

    def name_of(self, source: str) -> Name | None:
        """The key of `files` for a path in the container, if there is one."""
        with suppress(ValueError):
            name = PurePosixPath(source).relative_to(self._root)
            if (name := self._hard_links.get(name, name)) in self.files:
                return name
        return None

    def length(self, name: Name) -> int:
        return (self._staged / name).stat().st_size

    @contextmanager
    def open(self, name: Name, mode: str) -> Iterator[Any]:
        """Open one of `files`, even if its permissions forbid that."""
        path = self._staged / name
        permissions = path.stat().st_mode
        path.chmod(stat.S_IRUSR | stat.S_IWUSR)
        with path.open(mode) as file:
            path.chmod(permissions)
            yield file

    def remove(self, name: Name) -> list[Name]:
        """Remove one of `files` and its hard links, and return all those names."""
        names = [name, *(link for link, first in self._hard_links.items() if first == name)]
        for each in names:
            (self._staged / each).unlink()
        return names

    def add_empty(self, entry: tarfile.TarInfo) -> Name:
        """Create the file of an entry, for contents that are to come some other way."""
        name = self._inside(entry.name)
        (self._staged / name).parent.mkdir(parents=True, exist_ok=True)
        self._create(name, entry).close()
        return name

    def _create(self, name: Name, entry: tarfile.TarInfo) -> IO[bytes]:
        path = self._staged / name
        path.unlink(missing_ok=True)
        self.files[name] = Stated(entry.size, int(entry.mtime))
        return open(path, "xb", opener=partial(os.open, mode=entry.mode & 0o777))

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
            self.unfinished = entry
            with self._create(name, entry) as file:
                shutil.copyfileobj(content, file, BLOCK)
            self.unfinished = None
        else:
            self._warn(f"skipped {self._root / name}: not a file, folder or link")

    def _add_hard_link(self, name: Name, original: Name) -> None:
        original = self._hard_links.get(original, original)
        if original in self._links:
            self._links[name] = self._links[original]
        elif original in self.files:
            (self._staged / name).hardlink_to(self._staged / original)
            self._hard_links[name] = original
        else:
            raise StreamError(f"refused the archive: {str(name)!r} links to a file not in it")

    def _inside(self, text: str) -> Name:
        """Return an entry's path relative to `root`. Raises if the entry could land elsewhere."""
        path = PurePosixPath(text)
        if _is_portable(path) and ".." not in path.parts and path.is_relative_to(self._root):
            name = path.relative_to(self._root)
            if not any(parent in self._links for parent in name.parents):
                return name
        raise StreamError(f"refused the archive: its entry {text!r} escapes the target")


def _is_portable(path: PurePosixPath) -> bool:
    """Whether `path` is relative, and this system finds no further separator or drive in it."""
    return all(PurePath(part).name == part for part in path.parts if part != "..")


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
    return _is_portable(target) and climbs_first and climbs < len(link.parts)


def move_into_place(staged: Path, target: Path) -> None:
    """Rename `staged` to `target`, merging into folders that exist.

    Each rename is atomic. A conflict between a file and a folder raises before anything is moved.
    """
    for source, destination in list(_moves(staged, target)):
        folder = destination.parent.stat()
        if folder.st_mode & stat.S_ISGID and folder.st_gid != source.lstat().st_gid:
            with suppress(PermissionError):  # only a member of the group may
                _adopt(source, folder.st_gid)
        source.replace(destination)


def _adopt(path: Path, group: int) -> None:
    """Make `path` as if it had been created in a set-gid folder of `group`."""
    os.chown(path, -1, group, follow_symlinks=False)
    mode = path.lstat().st_mode
    if stat.S_ISDIR(mode):
        path.chmod(mode | stat.S_ISGID)
        for child in path.iterdir():
            _adopt(child, group)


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
