"""Putting a finished download in its place. Everything here does blocking file I/O."""

import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from streamsrv.common.errors import StreamError

_ABOUT_CONTENTS = "security.capability", "security.ima", "security.evm"  # extended attributes


def move_into_place(pairs: Iterable[tuple[Path, Path]]) -> None:
    """Rename each staged path to its target, merging into folders that exist.

    Each rename is atomic. A conflict between a file and a folder raises before anything is moved.
    """
    for source, target in [move for pair in pairs for move in _moves(*pair)]:
        if all(path.is_file() and not path.is_symlink() for path in (target, source)):
            _replace(source, target)
            continue
        folder = target.parent.stat()
        if folder.st_mode & stat.S_ISGID and folder.st_gid != source.lstat().st_gid:
            with suppress(PermissionError):  # only a member of the group may
                _adopt(source, folder.st_gid)
        source.replace(target)


def overwrite(source: Path, target: Path) -> None:
    source.chmod(stat.S_IRUSR | stat.S_IWUSR)
    with source.open("rb") as new, target.open("wb") as old:
        shutil.copyfileobj(new, old)


def _replace(source: Path, target: Path) -> None:
    """Keep what the user has set on `target`. Where a rename cannot, write into it instead."""
    old, new = target.stat(), source.stat()
    try:
        if (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
            os.chown(source, old.st_uid, old.st_gid)
    except OSError:
        if os.access(target, os.W_OK):
            return overwrite(source, target)
    if hasattr(os, "listxattr"):  # they hold the ACL too
        with suppress(OSError):
            for name in set(os.listxattr(target)).difference(_ABOUT_CONTENTS):
                with suppress(OSError):
                    os.setxattr(source, name, os.getxattr(target, name))
    source.chmod(old.st_mode & 0o777)
    try:
        source.replace(target)
    except OSError:  # it is mounted there, or its folder is not ours to change
        overwrite(source, target)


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
    elif existing is not None and (is_folder or existing not in (stat.S_IFREG, stat.S_IFLNK)):
        raise StreamError(f"{target} exists and is not a {'folder' if is_folder else 'file'}")
    elif os.access(target.parent, os.W_OK) or (existing and os.access(target, os.W_OK)):
        yield staged, target
    else:
        raise StreamError(f"cannot write in {target.parent}")
