"""Copying files to and from a container, through its `tar`.

Either way, a copy lands in a hidden folder first and gets its name only when it is whole.
"""

import io
import os
import posixpath
import secrets
import stat
import tarfile
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import trio

from ..errors import StreamError
from ..protocols.remotecommand import Stdio
from ..tasks import STREAM_GONE, background
from .archive import BLOCK, Incomplete, Unpacker, move_into_place
from .cluster import PodClient
from .conversation import Reporting, converse

_STAGE_PREFIX = ".streamsrv-cp-"
_MAX_LINKS = 8
_MAX_WORDS = 2048

# Tar takes an archive that is cut between two entries for a whole one, so ours ends with `whole`.
_RECEIVE = r"""
target=$1 name=$2 stage=$3; shift 3
fail() { printf '%s\n' "$1" >&2; exit 1; }
place() {
    if [ -d "$1" ] && [ ! -L "$1" ]; then
        if [ -d "$2" ]; then
            for child in "$1"/* "$1"/.[!.]* "$1"/..?*; do
                if [ -e "$child" ] || [ -L "$child" ]; then place "$child" "$2/${child##*/}"; fi
            done
            return
        fi
        if [ -e "$2" ] || [ -L "$2" ]; then fail "$2 exists and is not a folder"; fi
    elif [ -L "$2" ]; then
        if [ -d "$2" ]; then rm "$2" || exit; fi
    elif [ -e "$2" ] && [ ! -f "$2" ]; then
        fail "$2 exists and is not a file"
    fi
    mv -f "$1" "$2" || exit
}
command -v tar >/dev/null || fail "the container has no tar, which cp needs"
if [ -d "$target" ]; then target=${target%/}/$name; fi
if [ -d "$target" ]; then folder=$target; else folder=${target%/*}/; fi
[ -d "$folder" ] || fail "there is no folder $folder"
stage=${folder%/}/$stage
trap 'rm -rf "$stage"' EXIT
trap 'exit 1' HUP INT TERM PIPE
mkdir -m 700 "$stage" && tar -xmf - -C "$stage" "$@" || exit
[ -e "$stage/whole" ] || fail "the archive was cut short"
place "$stage/copy" "$target"
echo placed
"""


class _Words(bytearray):
    """The start of what a command said."""

    async def add(self, data: bytes | bytearray) -> None:
        self.extend(data[: _MAX_WORDS - len(self)])

    async def gather(self, stream: trio.abc.ReceiveStream, done: trio.Event) -> None:
        with suppress(*STREAM_GONE):
            async for data in stream:
                await self.add(data)
        done.set()

    def failure(self, code: int) -> StreamError:
        lines = "; ".join(self.decode(errors="replace").strip().splitlines())
        return StreamError(lines or f"tar exited with code {code} in the container")


class _Blocking(io.RawIOBase):
    """A trio stream as a file, for `tarfile` in a thread."""

    def __init__(self, stream: Any, on_progress: Callable[[int], None]) -> None:
        self._stream = stream
        self._on_progress = on_progress

    def read(self, size: int = -1) -> bytes:
        data: bytes = trio.from_thread.run(self._stream.receive_some, size)
        self._on_progress(len(data))
        return data

    def write(self, data: Any) -> int:
        trio.from_thread.run(self._stream.send_all, data)
        self._on_progress(len(data))
        return len(data)


@dataclass(frozen=True)
class Copier:
    cluster: PodClient
    pod: str
    container: str | None
    on_progress: Callable[[int], None]  # told of each batch of bytes, from any thread
    warn: Callable[[str], None]

    async def upload(self, source: str, target: str, *, preserve: bool) -> None:
        """Into `target` if that is a folder. `folder/.` is the folder's contents."""
        mode = os.stat(source).st_mode
        if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
            raise StreamError(f"{source} is not a file or folder")
        name = os.path.basename(source.rstrip("/"))
        if stat.S_ISDIR(mode):
            target = target.rstrip("/") or target
        argv = ["sh", "-c", _RECEIVE, "sh", _anchored(target), "." if name == ".." else name]
        argv.append(_STAGE_PREFIX + secrets.token_hex(6))
        argv += [] if preserve else ["--no-same-permissions", "--no-same-owner"]

        async def feed(stdin: trio.abc.SendStream) -> None:
            with suppress(*STREAM_GONE):  # the command will say why
                await trio.to_thread.run_sync(_pack, source, _Blocking(stdin, self.on_progress))
                await stdin.aclose()

        said, complaints = _Words(), _Words()
        async with self.cluster.command(self.pod, self.container, argv, Stdio(True)) as process:
            if not process.can_end_input:
                raise StreamError(f"cp cannot upload over {process.protocol}; use v5")
            try:
                code = await converse(process, feed, said.add, complaints.add)
            except StreamError as error:
                raise _explained(error, "sh") from None
        if code:
            raise complaints.failure(code)
        if not said.endswith(b"placed\n"):
            raise StreamError("the session ended before the container confirmed the copy")

    async def download(self, source: str, target: str) -> None:
        """A file goes into `target` if that is a folder; a folder's contents always do."""
        place = Path(os.path.realpath(target))
        if place.exists() and not (place.is_dir() or place.is_file()):
            raise StreamError(f"{target} exists and is not a file or folder")
        folder = next(path for path in (place, *place.parents) if path.is_dir())
        with tempfile.TemporaryDirectory(prefix=_STAGE_PREFIX, dir=folder) as stage:
            await self._fetch(source, staged := Path(stage, "copy"))
            if staged.is_file() and (place.is_dir() or target.endswith("/")):
                place /= posixpath.basename(source.rstrip("/"))
            place.parent.mkdir(parents=True, exist_ok=True)
            move_into_place(staged, place)

    async def _fetch(self, source: str, staged: Path) -> None:
        """If `source` is a link, as the files of a ConfigMap are, fetch what it leads to."""
        for _ in range(_MAX_LINKS):
            folder, name = posixpath.split(_anchored(source.rstrip("/") or source))
            if name in ("", ".."):
                folder, name = posixpath.join(folder, name), "."
            unpacker = Unpacker(name, staged, self.warn)
            await self._unpack(["tar", "cf", "-", "-C", folder, f"./{name}"], unpacker)
            if not unpacker.root_link:
                return
            source = posixpath.join(folder, unpacker.root_link)
        raise StreamError("too many levels of symbolic links")

    async def _unpack(self, argv: list[str], unpacker: Unpacker) -> None:
        complaints, heard = _Words(), trio.Event()
        incomplete = None
        async with (
            self.cluster.command(self.pod, self.container, argv, Stdio()) as process,
            background() as nursery,
        ):
            assert process.stdout and process.stderr
            nursery.start_soon(complaints.gather, process.stderr, heard)
            archive: Any = _Blocking(Reporting(process.stdout, process), self.on_progress)
            try:
                await trio.to_thread.run_sync(unpacker.unpack, archive)
            except Incomplete as error:
                incomplete = error  # tar may have a better reason
                await process.stdout.aclose()
            try:
                code = await process.wait()
            except StreamError as error:
                raise _explained(error, "tar") from None
            await heard.wait()
        if code:
            raise complaints.failure(code)
        if incomplete:
            raise incomplete


def size_of(source: str) -> int:
    """About what an upload sends."""
    if not os.path.isdir(source):
        return os.stat(source).st_size
    return sum(
        os.lstat(os.path.join(folder, name)).st_size + tarfile.BLOCKSIZE
        for folder, _, names in os.walk(source)
        for name in names
    )


def _pack(source: str, sink: Any) -> None:
    def movable(entry: tarfile.TarInfo) -> tarfile.TarInfo:
        if entry.isdir():
            entry.mode |= stat.S_IRWXU  # or it could be neither moved into place nor cleared away
        return entry

    with tarfile.open(fileobj=sink, mode="w|", bufsize=BLOCK, format=tarfile.GNU_FORMAT) as archive:
        archive.copybufsize = BLOCK  # type: ignore[attr-defined]
        archive.add(os.path.realpath(source), "copy", filter=movable)
        archive.addfile(tarfile.TarInfo("whole"))


def _anchored(path: str) -> str:
    """With a slash in it, and no dash in front."""
    return posixpath.join(".", path)


def _explained(error: StreamError, program: str) -> StreamError:
    text = str(error).lower()
    if program in text and ("not found" in text or "no such file" in text):
        return StreamError(f"the container has no {program}, which cp needs: {error}")
    return error
