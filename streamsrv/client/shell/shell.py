"""`Shell`: commands and file operations on one held exec."""

import posixpath
import re
import stat
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from os import fsdecode
from typing import Literal

import trio

from streamsrv.client.container import PodContainer
from streamsrv.client.cp.copier import MAX_FILE, Copier
from streamsrv.client.cuts import Notice, despite_cuts
from streamsrv.client.failures import explain, file_error
from streamsrv.client.lines import as_bytes
from streamsrv.client.output import MAX_OUTPUT, Result, collect
from streamsrv.client.starting import check_command, checked_path, choose_start, merged_options
from streamsrv.client.wrapped import timed
from streamsrv.common.errors import ConfigError, NoSuchFile, NoSuchFolder, StreamError, Unsupported
from streamsrv.common.options import ExecOptions
from streamsrv.common.process import Process
from streamsrv.common.tasks import background
from streamsrv.protocols.remotecommand import Stdio
from streamsrv.wire.remote.wrapper import NotStarted, signal_group, start_arguments
from .held import HeldExec, ShellProcess

_NO_OPTIONS = ExecOptions()
_NOT_FOUND = 127
_KINDS: dict[int, Literal["file", "folder", "link"]] = {
    stat.S_IFREG: "file",
    stat.S_IFDIR: "folder",
    stat.S_IFLNK: "link",
}
_FORMAT = "%f %s %u %g %Y %n//"
_DESCRIBED = re.compile(r"([0-9a-f]{1,8}) (\d+) (\d+) (\d+) (-?\d+) (.*?)//\n", re.DOTALL)
# An entry that goes between the listing and its stat is left out.
_LIST = r"""
stat "$2/." >/dev/null && true <"$2/." && cd "$2" || exit
format=$1; set --
for name in ./* ./.[!.]* ./..?*; do
    set -- "$@" "$name"
    if [ $# = 200 ]; then stat -c "$format" "$@"; set --; fi
done 2>/dev/null
[ $# = 0 ] || stat -c "$format" "$@" 2>/dev/null
exit 0
"""
# mv would move the source into a folder, and not every mv has -T.
_RENAME = r"""
stat "$1" >/dev/null || exit
if [ -d "$2" ] && [ ! "$1" -ef "$2" ]; then
    if [ -L "$2" ]; then rm -f "$2"
    elif [ -d "$1" ] && [ ! -L "$1" ]; then rmdir "$2"
    else echo "it is a folder" >&2; false
    fi || exit
elif [ -d "$1" ] && [ ! -L "$1" ] && [ -e "$2" ]; then
    [ "$1" -ef "$2" ] || { echo "it is not a folder" >&2; false; }; exit
fi
mv -f "$1" "$2"
"""
_REMOVE = r"""
stat "$1" >/dev/null || exit
if [ "$2" ]; then rm -rf "$1"; elif [ -d "$1" ] && [ ! -L "$1" ]; then rmdir "$1"; else rm -f "$1"
fi
"""


@dataclass(frozen=True, slots=True)
class FileInfo:
    """What a container says of a file, folder or link."""

    name: str
    mode: int  # with the type's bits, as in `os.stat`
    size: int
    uid: int
    gid: int
    modified: datetime

    @property
    def kind(self) -> Literal["file", "folder", "link", "other"]:
        return _KINDS.get(stat.S_IFMT(self.mode)) or "other"


class Shell:
    """Runs commands in one container, one at a time, on one exec.

    It is usable inside the block that yields it, by any number of tasks. If that exec is lost, the
    call that is under way raises, and the next one opens another.
    """

    def __init__(
        self,
        container: PodContainer,
        options: ExecOptions,
        reconnect: float | None,
        notice: Notice,
        nursery: trio.Nursery,
    ) -> None:
        self._container = container
        self._options = options
        self._reconnect = reconnect
        self._notice = notice
        self._nursery = nursery
        self._copier = Copier(self._open_command, notice)
        self._turn = trio.StrictFIFOLock()
        self._held: HeldExec | None = None
        self._is_closed = False

    async def run(
        self,
        command: Sequence[str],
        *,
        stdin: bytes | str | None = None,
        workdir: str | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
        max_output: int = MAX_OUTPUT,
    ) -> Result:
        """As `Client.run`. The `timeout` begins when the command does."""
        check_command(command)
        options = merged_options(_NO_OPTIONS, workdir, env, timeout)
        async with (
            self._open_command(command, Stdio(stdin=stdin is not None), options) as started,
            timed(started, started.signal, timeout) as process,
        ):
            result = await collect(process, stdin, max_output)
        return replace(result, timed_out=process.is_overdue)

    async def read_file(self, path: str, *, max_bytes: int = MAX_FILE) -> bytes:
        """As `Client.read_file`."""
        return await self._copier.read(checked_path(path), max_bytes)

    async def write_file(self, path: str, data: bytes | str, *, parents: bool = False) -> None:
        """As `Client.write_file`."""
        await self._copier.write(checked_path(path), as_bytes(data), parents=parents)

    async def stat(self, path: str, *, follow_links: bool = True) -> FileInfo:
        flags = "-Lc" if follow_links else "-c"
        (info,) = _described(await self._ask(path, ["stat", flags, _FORMAT, as_operand(path)]))
        return info

    async def list_dir(self, path: str) -> list[FileInfo]:
        """A folder's entries, by name. Links are not followed."""
        listing = await self._ask(path, ["sh", "-c", _LIST, "sh", _FORMAT, as_operand(path)])
        return sorted(_described(listing), key=lambda info: info.name)

    async def make_dir(self, path: str, *, parents: bool = False) -> None:
        """With `parents`, missing folders above it are made too, and it may exist already."""
        flags = ["-p"] if parents else []
        await self._ask(path, ["mkdir", *flags, as_operand(path)], NoSuchFolder)

    async def rename(self, source: str, target: str) -> None:
        """As `os.replace`, and between file systems too."""
        await self._ask(source, ["sh", "-c", _RENAME, "sh", as_operand(source), as_operand(target)])

    async def remove(self, path: str, *, recursive: bool = False) -> None:
        """Remove a file, a link or an empty folder, or with `recursive` any folder."""
        await self._ask(path, ["sh", "-c", _REMOVE, "sh", as_operand(path), "yes" * recursive])

    async def _ask(
        self, path: str, command: Sequence[str], missing: type[NoSuchFile] = NoSuchFile
    ) -> str:
        try:
            result = await self.run(command, env={"LC_ALL": "C"})
        except NoSuchFile as error:
            raise Unsupported(f"the container has no {error.path}") from None
        return tool_output(result, path, missing)

    @asynccontextmanager
    async def _open_command(
        self, command: Sequence[str], stdio: Stdio, options: ExecOptions = _NO_OPTIONS
    ) -> AsyncIterator[ShellProcess]:
        words = start_arguments(command, options)
        async with self._turn:
            try:
                async with (await self._hold()).command(words, stdio) as process:
                    yield process
            except NotStarted as error:
                raise explain(command[0], options.workdir, str(error), StreamError) from None

    async def _hold(self) -> HeldExec:
        if self._is_closed:
            raise StreamError("the shell has been closed")
        if not (self._held and self._held.is_usable):
            self._held = HeldExec(partial(self._exec, reconnect=self._reconnect), self._signal)
            await self._nursery.start(self._held.run)
        return self._held

    async def _signal(self, pid: str, signals: Sequence[int]) -> bool:
        attempt = partial(signal_group, self._exec, pid, signals)
        return await despite_cuts(attempt, self._reconnect or 0, self._notice)

    @asynccontextmanager
    async def _exec(
        self, command: Sequence[str], stdio: Stdio, reconnect: float | None = None
    ) -> AsyncIterator[Process]:
        opening = await choose_start(
            self._container, command, stdio, self._options, None, reconnect, self._notice
        )
        async with opening as process:
            yield process

    def _close(self) -> None:
        self._is_closed = True
        if self._held:
            self._held.close()


@asynccontextmanager
async def open_shell(
    container: PodContainer, options: ExecOptions, reconnect: float | None, notice: Notice
) -> AsyncIterator[Shell]:
    if options.timeout is not None:
        raise ConfigError("a shell has no timeout; give one to each of its commands")
    if reconnect is not None:
        container = await despite_cuts(container.pinned, reconnect, notice)
    async with background() as nursery:
        shell = Shell(container, options, reconnect, notice, nursery)
        try:
            await shell._hold()
            yield shell
        finally:
            shell._close()


def as_operand(path: str) -> str:
    """With ./ before it, a relative path cannot look like an option."""
    return posixpath.join(".", checked_path(path))


def tool_output(result: Result, path: str, missing: type[NoSuchFile] = NoSuchFile) -> str:
    """The output of a tool that has worked on `path`. Raises `FileError` if it has failed."""
    complaint = fsdecode(result.stderr).strip()
    if result.exit_code == _NOT_FOUND:
        raise Unsupported(f"the container lacks a tool: {complaint}")
    if result.exit_code:
        raise file_error(path, complaint or f"exit code {result.exit_code}", missing)
    return fsdecode(result.stdout)


def _described(text: str) -> list[FileInfo]:
    return [
        FileInfo(
            posixpath.basename(path.rstrip("/")) or "/",
            int(mode, 16),
            int(size),
            int(uid),
            int(gid),
            datetime.fromtimestamp(min(max(int(time), 0), 2**37), UTC),
        )
        for mode, size, uid, gid, time, path in _DESCRIBED.findall(text)
    ]
