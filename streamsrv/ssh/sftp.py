"""SFTP, on a shell in the container."""

import errno
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import AsyncExitStack, suppress
from functools import wraps
from typing import Any, Concatenate, NoReturn, ParamSpec, TypeVar

import asyncssh
from asyncssh import SFTPAttrs, SFTPName

from streamsrv import aio
from streamsrv.client.asynciobridge import inside
from streamsrv.client.container import PodContainer
from streamsrv.client.cuts import Notice
from streamsrv.client.shell.shell import FileInfo, as_operand, open_shell, tool_output
from streamsrv.common.errors import FileError, NoSuchFile, StreamError
from streamsrv.common.options import ExecOptions
from .openfile import OpenFile

P = ParamSpec("P")
T = TypeVar("T")

# It takes the path, the letters of `_OPEN_FLAGS` and a mode. It prints the size, or `new`.
_OPEN = r"""
path=$1 flags=$2 mode=$3
fail() { echo "$1" >&2; exit 1; }
has() { case $flags in *$1*) ;; *) false ;; esac; }
if has c && [ ! -e "$path" ]; then
    mode=$(printf %o $((mode & ~$(umask) | 0600)))
    (umask 077; ! has x || set -C; true >"$path") && chmod $mode "$path" && echo new
    exit
fi
size=$(stat -Lc %s "$path") || exit
! has x || fail "File exists"
[ ! -d "$path" ] || fail "it is a folder"
[ -f "$path" ] || [ -c "$path" ] || fail "it is not a file"
! has r || true <"$path" || exit
if has t; then true >"$path" && echo 0; else { ! has w || true >>"$path"; } && echo $size; fi
"""
_OPEN_FLAGS = {
    "r": asyncssh.FXF_READ,
    "w": asyncssh.FXF_WRITE,
    "c": asyncssh.FXF_CREAT,
    "t": asyncssh.FXF_TRUNC,
    "x": asyncssh.FXF_EXCL,
}
_MAKE_DIR = 'umask $(printf %o $(($(umask) | ~$2 & 0777))); mkdir "$1"'
_ENGLISH = {"LC_ALL": "C"}


def _as_sftp(
    method: Callable[Concatenate["PodSftp", P], Awaitable[T]],
) -> Callable[Concatenate["PodSftp", P], Coroutine[Any, Any, T]]:
    """asyncssh makes a status of an `OSError`. OpenSSH shows only its code, so some are told."""

    @wraps(method)
    async def answer(self: "PodSftp", /, *args: P.args, **options: P.kwargs) -> T:
        try:
            return await method(self, *args, **options)
        except StreamError as error:
            number = error.errno if isinstance(error, FileError) else None
            if number in (None, errno.ENOSPC, errno.EROFS):
                self.report_once(str(error))
            raise OSError(number or errno.EIO, str(error)) from None

    return answer


class PodSftp(asyncssh.SFTPServer):
    """One SFTP or scp session. asyncssh makes one call at a time, and `exit` last."""

    def __init__(
        self, channel: asyncssh.SSHServerChannel[bytes], container: PodContainer, report: Notice
    ) -> None:
        super().__init__(channel)
        self._container = container
        self._report = report
        self._reported = ""
        self._stack = AsyncExitStack()  # it owns the shell
        self._held: aio.Shell | None = None

    def report_once(self, text: str) -> None:
        if text != self._reported:
            self._reported = text
            self._report(text)

    def map_path(self, path: bytes) -> NoReturn:
        """Each method that is not replaced here calls this, before it touches a local file."""
        raise asyncssh.SFTPOpUnsupported("this is not supported in a pod")

    def fstatvfs(self, file_obj: object) -> NoReturn:
        self.map_path(b"")

    def format_user(self, uid: int | None) -> str:
        return str(uid)

    def format_group(self, gid: int | None) -> str:
        return str(gid)

    async def exit(self) -> None:
        with suppress(StreamError):
            await self._stack.aclose()
        if self.channel.get_subsystem():  # each request has had its own status
            self.channel.exit(0)

    @_as_sftp
    async def open(self, path: bytes, pflags: int, attrs: SFTPAttrs) -> OpenFile:
        flags = "".join(letter for letter, bit in _OPEN_FLAGS.items() if pflags & bit)
        mode = 0o666 if attrs.permissions is None else attrs.permissions & 0o777
        answer = await self._run(path, "sh", "-c", _OPEN, "sh", _operand(path), flags, str(mode))
        size, appends = int(answer) if answer.isdecimal() else 0, pflags & asyncssh.FXF_APPEND
        shell = await self._shell()
        file = OpenFile(self._container, shell, _text(path), size, appends=bool(appends))
        if answer == "new":
            file.mode_to_drop = _lacked_by_owner(mode)
        return file

    @_as_sftp
    async def close(self, file_obj: Any) -> None:
        await file_obj.flush()
        if file_obj.mode_to_drop:
            path = os.fsencode(file_obj.path)
            await self._run(path, "chmod", f"u-{file_obj.mode_to_drop}", _operand(path))

    @_as_sftp
    async def read(self, file_obj: Any, offset: int, size: int) -> bytes:
        return bytes(await file_obj.read(offset, size))

    @_as_sftp
    async def write(self, file_obj: Any, offset: int, data: bytes) -> int:
        await file_obj.write(offset, data)
        return len(data)

    @_as_sftp
    async def fsync(self, file_obj: Any) -> None:
        path = await _flushed(file_obj)
        await self._run(path, "sync", _operand(path))

    @_as_sftp
    async def fstat(self, file_obj: Any) -> SFTPAttrs:
        return await self.stat(await _flushed(file_obj))

    @_as_sftp
    async def fsetstat(self, file_obj: Any, attrs: SFTPAttrs) -> None:
        path = await _flushed(file_obj)
        if attrs.permissions is not None:  # the file may be written further, by its path
            file_obj.mode_to_drop = _lacked_by_owner(attrs.permissions)
            attrs.permissions |= 0o600
        await self.setstat(path, attrs)

    @_as_sftp
    async def stat(self, path: bytes) -> SFTPAttrs:
        return _attrs(await (await self._shell()).stat(_text(path)))

    @_as_sftp
    async def lstat(self, path: bytes) -> SFTPAttrs:
        return _attrs(await (await self._shell()).stat(_text(path), follow_links=False))

    @_as_sftp
    async def setstat(self, path: bytes, attrs: SFTPAttrs) -> None:
        commands = [
            (attrs.size, ["truncate", "-s", f"{attrs.size}"]),
            (attrs.uid, ["chown", f"{attrs.uid}:{attrs.gid}"]),
            (attrs.permissions, ["chmod", f"{(attrs.permissions or 0) & 0o7777:05o}"]),
            (attrs.mtime, ["touch", "-c", "-d", f"@{attrs.mtime}"]),
        ]
        for value, words in commands:
            if value is not None:
                await self._run(path, *words, _operand(path))

    async def scandir(self, path: bytes) -> AsyncIterator[SFTPName[bytes]]:
        for info in await self._list(path):
            yield SFTPName(os.fsencode(info.name), attrs=_attrs(info))

    @_as_sftp
    async def _list(self, path: bytes) -> list[FileInfo]:
        return await (await self._shell()).list_dir(_text(path))

    @_as_sftp
    async def mkdir(self, path: bytes, attrs: SFTPAttrs) -> None:
        mode = 0o777 if attrs.permissions is None else attrs.permissions
        await self._run(path, "sh", "-c", _MAKE_DIR, "sh", _operand(path), str(mode))

    @_as_sftp
    async def remove(self, path: bytes) -> None:
        await self._run(path, "unlink", _operand(path))

    @_as_sftp
    async def rmdir(self, path: bytes) -> None:
        await self._run(path, "rmdir", _operand(path))

    @_as_sftp
    async def rename(self, oldpath: bytes, newpath: bytes) -> None:
        with suppress(NoSuchFile):
            await (await self._shell()).stat(_text(newpath), follow_links=False)
            raise FileError(f"{_text(newpath)}: File exists", _text(newpath), errno.EEXIST)
        await self.posix_rename(oldpath, newpath)

    @_as_sftp
    async def posix_rename(self, oldpath: bytes, newpath: bytes) -> None:
        await (await self._shell()).rename(_text(oldpath), _text(newpath))

    @_as_sftp
    async def realpath(self, path: bytes) -> bytes:
        return os.fsencode(await self._run(path, "realpath", _operand(path)))

    @_as_sftp
    async def readlink(self, path: bytes) -> bytes:
        return os.fsencode(await self._run(path, "readlink", "-v", _operand(path)))

    @_as_sftp
    async def symlink(self, oldpath: bytes, newpath: bytes) -> None:
        await self._run(newpath, "ln", "-sT", "--", os.fsdecode(oldpath), _operand(newpath))

    @_as_sftp
    async def link(self, oldpath: bytes, newpath: bytes) -> None:
        await self._run(newpath, "ln", "-T", _operand(oldpath), _operand(newpath))

    async def _shell(self) -> aio.Shell:
        if not self._held:
            opening = inside(open_shell(self._container, ExecOptions(), None, self._report))
            self._held = aio.Shell(*await self._stack.enter_async_context(opening))
        return self._held

    async def _run(self, path: bytes, *command: str) -> str:
        """The one line that a tool prints about `path`."""
        result = await (await self._shell()).run(command, env=_ENGLISH)
        return tool_output(result, _text(path)).removesuffix("\n")


async def _flushed(file: OpenFile) -> bytes:
    await file.flush()
    return os.fsencode(file.path)


def _lacked_by_owner(mode: int) -> str:
    return "".join(letter for letter, bit in (("r", 0o400), ("w", 0o200)) if not mode & bit)


def _text(path: bytes) -> str:
    return os.fsdecode(path) or "."


def _operand(path: bytes) -> str:
    return as_operand(_text(path))


def _attrs(info: FileInfo) -> SFTPAttrs:
    time = min(int(info.modified.timestamp()), 2**32 - 1)
    kinds = {
        "file": asyncssh.FILEXFER_TYPE_REGULAR,
        "folder": asyncssh.FILEXFER_TYPE_DIRECTORY,
        "link": asyncssh.FILEXFER_TYPE_SYMLINK,
    }
    return SFTPAttrs(
        kinds.get(info.kind, asyncssh.FILEXFER_TYPE_SPECIAL),
        size=info.size,
        uid=info.uid,
        gid=info.gid,
        permissions=info.mode,
        atime=time,
        mtime=time,
    )
