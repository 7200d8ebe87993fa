"""Unpacking an untrusted tar archive from a pod. Everything here does blocking file I/O."""

import io
import os
import stat
import tarfile
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any, NamedTuple

from streamsrv.common.errors import StreamError
from .threadfile import BLOCK

_MAX_HEADER = 1024 * 1024
_CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
_END = bytes(tarfile.BLOCKSIZE)


class Stated(NamedTuple):
    """What a tar header says of a file."""

    size: int
    mtime: int


class _Archive:
    """A stream as `tarfile` wants it: seekable, though it only ever skips a few bytes ahead."""

    def __init__(self, source: io.RawIOBase) -> None:
        self.last_read = b""
        self._read = io.BufferedReader(source, 4 * BLOCK).read
        self._position = 0

    def read(self, size: int) -> bytes:
        """Raises `EOFError` at the end, which `tarfile` would take for the end of the archive."""
        if not 0 <= size <= _MAX_HEADER:  # a long name is read into memory whole
            raise StreamError(f"refused the archive: it has a header of over {_MAX_HEADER} bytes")
        self.last_read = data = self._read(size)
        if len(data) < size:
            raise EOFError
        self._position += size
        return data

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        self.read(position - self._position)


class Unpacker:
    """Extracts the entries named `roots`, and all below them, into the new folder `stage`.

    A name is a path from that folder, with slashes. `stage` must be inside a private folder, which
    the caller owns. Symbolic links are created last, so that no file is ever written through one.
    """

    def __init__(self, roots: Collection[str], stage: str) -> None:
        self.files: dict[str, Stated] = {}
        self.folders: set[str] = set()
        self.links: dict[str, str] = {}
        self.others: set[str] = set()  # devices and the like, which are not copied
        self.hard_links: dict[str, str] = {}  # each to a key of `files`
        self.removed: set[str] = set()
        self.unfinished: str | None = None  # the file in which the last archive ended
        self._roots = roots
        self._stage = stage

    def __contains__(self, name: str) -> bool:
        return any(name in names for names in self._all_names)

    def __len__(self) -> int:
        return sum(map(len, self._all_names))

    @property
    def _all_names(self) -> list[Collection[str]]:
        return [self.files, self.folders, self.links, self.others, self.hard_links, self.removed]

    def path(self, name: str) -> str:
        return self._stage if name == "." else f"{self._stage}/{name}"

    def unpack(self, source: io.RawIOBase) -> bool:
        """Add the entries of one archive. Returns whether it has come to its proper end."""
        stream: Any = _Archive(source)
        try:
            with tarfile.TarFile(fileobj=stream) as archive:
                while entry := archive.next():
                    self._add(entry, stream)
                    archive.members.clear()  # type: ignore[attr-defined]
            if stream.last_read != _END:  # `tarfile` stops silently at an invalid header
                raise tarfile.ReadError("bad header")
        except EOFError:
            return False
        except (tarfile.TarError, ValueError, RecursionError) as error:
            raise StreamError(f"the archive is damaged ({error})") from None
        return True

    def make_links(self, warn: Callable[[str], None]) -> None:
        """Call it last. A root that is a link is left to the caller."""
        for name, target in self.links.items():
            if name in self._roots:
                continue
            if _stays_inside(name.count("/") - ("." not in self._roots), target):
                os.symlink(target, self.path(name))
            else:
                warn(f"skipped {name}: a link to {target}, outside the copy")

    def length(self, name: str) -> int:
        return os.stat(self.path(name)).st_size

    @contextmanager
    def open(self, name: str, mode: str) -> Iterator[Any]:
        """Open one of `files`, even if its permissions forbid that."""
        permissions = os.stat(path := self.path(name)).st_mode
        os.chmod(path, stat.S_IRUSR | stat.S_IWUSR)
        with open(path, mode) as file:
            os.chmod(path, permissions)
            yield file

    def create(self, name: str, mode: int, stated: Stated, pieces: Iterable[bytes] = ()) -> None:
        if name in self.files:
            os.unlink(self.path(name))
        # A file object would take as long again for each small file.
        file = os.open(self.path(name), _CREATE, mode & 0o777)
        self.files[name] = stated
        try:
            for piece in pieces:
                while piece:
                    piece = piece[os.write(file, piece) :]
        finally:
            os.close(file)

    def remove(self, name: str) -> list[str]:
        """Remove one of `files` and its hard links, and return all those names."""
        names = [name, *(link for link, first in self.hard_links.items() if first == name)]
        for each in names:
            os.unlink(self.path(each))
        del self.files[name]
        self.removed.update(names)
        return names

    def link(self, name: str, original: str) -> None:
        original = self.hard_links.get(original, original)
        if original in self.links:
            self.links[name] = self.links[original]
        elif original in self.files:
            os.link(self.path(original), self.path(name))
            self.hard_links[name] = original
        else:
            raise StreamError(f"refused the archive: {name!r} links to a file not in it")

    def _add(self, entry: tarfile.TarInfo, stream: _Archive) -> None:
        name = self.name_of(entry.name)
        if name != ".":
            self._make_folder(parent_of(name), 0o777)
        if entry.isdir():
            self._make_folder(name, entry.mode & 0o777 | stat.S_IRWXU)
        elif entry.issym():
            self.links[name] = entry.linkname
        elif entry.islnk():
            self.link(name, self.name_of(entry.linkname))
        elif entry.isreg() and not entry.issparse():
            self.unfinished = name
            pieces = (stream.read(min(left, BLOCK)) for left in range(entry.size, 0, -BLOCK))
            self.create(name, entry.mode, Stated(entry.size, int(entry.mtime)), pieces)
            self.unfinished = None
        else:
            self.others.add(name)

    def _make_folder(self, name: str, mode: int) -> None:
        if name in self.folders:
            return
        if name in self.links:
            raise StreamError(f"refused the archive: its link {name!r} escapes the target")
        if name != ".":
            self._make_folder(parent_of(name), 0o777)
        os.mkdir(self.path(name), mode)
        self.folders.add(name)

    def name_of(self, text: str) -> str:
        """The name for a path in the archive. Raises if that could lead elsewhere."""
        parts = [part for part in text.split("/") if part not in ("", ".")] or ["."]
        is_ours = "." in self._roots or parts[0] in self._roots
        if is_ours and ".." not in parts and _is_portable(text):
            return "/".join(parts)
        raise StreamError(f"refused the archive: its entry {text!r} escapes the target")


def parent_of(name: str) -> str:
    return name.rpartition("/")[0] or "."


def _is_portable(path: str) -> bool:
    """Whether `path` is relative, and this system finds no further separator or drive in it."""
    if path.startswith("/"):
        return False
    parts = path.split("/") if "\\" in path or ":" in path else []
    return all(PurePath(part).name == part for part in parts if part not in (".", ".."))


def _stays_inside(depth: int, target: str) -> bool:
    """Whether a symbolic link that many folders below the copy's root must resolve inside it.

    `..` may only come first in `target`: after a name, which may be a link, it could lead anywhere.
    """
    parts = [part for part in target.split("/") if part not in ("", ".")]
    climbs = parts.count("..")
    return _is_portable(target) and ".." not in parts[climbs:] and climbs <= depth
