"""Copying files to and from a container, through its `tar`.

In both directions the files are extracted into a hidden staging folder, and renamed to the target
only after all of them have arrived.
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
from .archive import BLOCK, IncompleteArchive, Unpacker, move_into_place
from .conversation import CheckedOutput, converse, copy_output
from .podclient import PodClient

_STAGE_PREFIX = ".streamsrv-cp-"
_MAX_LINKS = 8
_MAX_OUTPUT_HEAD = 2048

# Runs in the container. tar accepts an archive that was truncated between two entries, so `_pack`
# ends ours with an empty file named `whole`, and the script checks that it arrived.
_UPLOAD_SCRIPT = r"""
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


class _OutputHead(bytearray):
    """The first bytes of a command's stdout or stderr. The rest is read and discarded."""

    async def add(self, data: bytes | bytearray) -> None:
        self.extend(data[: _MAX_OUTPUT_HEAD - len(self)])

    def failure(self, code: int) -> StreamError:
        lines = "; ".join(self.decode(errors="replace").strip().splitlines())
        return StreamError(lines or f"tar exited with code {code} in the container")


class _BlockingFile(io.RawIOBase):
    """A file interface to a trio stream, for `tarfile`.

    Use it only in a thread of `trio.to_thread.run_sync`. The caller still owns the stream.
    """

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
    """Copies files to and from one container. Each copy execs its own command there."""

    client: PodClient
    pod: str
    container: str | None
    on_progress: Callable[[int], None]  # called in another thread with each chunk's size
    warn: Callable[[str], None]

    async def upload(self, source: str, target: str, *, preserve: bool) -> None:
        """Copy the local `source` to `target`, or into `target` if that is an existing folder.

        A `source` of the form `FOLDER/.` copies the folder's contents.
        """
        mode = os.stat(source).st_mode
        if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
            raise StreamError(f"{source} is not a file or folder")
        name = os.path.basename(source.rstrip("/"))
        if stat.S_ISDIR(mode):
            target = target.rstrip("/") or target
        stage = _STAGE_PREFIX + secrets.token_hex(6)
        argv = ["sh", "-c", _UPLOAD_SCRIPT, "sh"]
        argv += [_prefixed(target), "." if name == ".." else name, stage]
        argv += [] if preserve else ["--no-same-permissions", "--no-same-owner"]

        async def feed(stdin: trio.abc.SendStream) -> None:
            with suppress(*STREAM_GONE):  # the command's stderr and status give the reason
                await trio.to_thread.run_sync(_pack, source, _BlockingFile(stdin, self.on_progress))
                await stdin.aclose()

        stdout, stderr = _OutputHead(), _OutputHead()
        async with self.client.command(self.pod, self.container, argv, Stdio(True)) as process:
            if not process.can_end_input:
                raise StreamError(f"cp cannot upload over {process.protocol}; use v5")
            try:
                code = await converse(process, feed, stdout.add, stderr.add)
            except StreamError as error:
                raise _explain_missing(error, "sh") from None
        if code:
            raise stderr.failure(code)
        if not stdout.endswith(b"placed\n"):
            raise StreamError("the session ended before the container confirmed the copy")

    async def download(self, source: str, target: str) -> None:
        """Copy the container's `source` to the local `target`.

        If `target` is an existing folder, it receives the file, or the source folder's contents.
        """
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
        """Download `source`, following it if it is a symbolic link, as a ConfigMap's files are."""
        for _ in range(_MAX_LINKS):
            folder, name = posixpath.split(_prefixed(source.rstrip("/") or source))
            if name in ("", ".."):
                folder, name = posixpath.join(folder, name), "."
            unpacker = Unpacker(name, staged, self.warn)
            await self._unpack(["tar", "cf", "-", "-C", folder, f"./{name}"], unpacker)
            if not unpacker.root_link:
                return
            source = posixpath.join(folder, unpacker.root_link)
        raise StreamError("too many levels of symbolic links")

    async def _unpack(self, argv: list[str], unpacker: Unpacker) -> None:
        stderr, stderr_ended = _OutputHead(), trio.Event()
        incomplete = None
        async with (
            self.client.command(self.pod, self.container, argv, Stdio()) as process,
            background() as nursery,
        ):
            assert process.stdout
            nursery.start_soon(copy_output, process.stderr, stderr.add, stderr_ended)
            archive: Any = _BlockingFile(CheckedOutput(process.stdout, process), self.on_progress)
            try:
                await trio.to_thread.run_sync(unpacker.unpack, archive)
            except IncompleteArchive as error:
                incomplete = error  # raised only if tar itself reports no error
                await process.stdout.aclose()
            try:
                code = await process.wait()
            except StreamError as error:
                raise _explain_missing(error, "tar") from None
            await stderr_ended.wait()
        if code:
            raise stderr.failure(code)
        if incomplete:
            raise incomplete


def size_of(source: str) -> int:
    """Estimate how many bytes an upload of `source` will send."""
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
            entry.mode |= stat.S_IRWXU  # the script must be able to move or remove the folder
        return entry

    with tarfile.open(fileobj=sink, mode="w|", bufsize=BLOCK, format=tarfile.GNU_FORMAT) as archive:
        archive.copybufsize = BLOCK  # type: ignore[attr-defined]
        archive.add(os.path.realpath(source), "copy", filter=movable)
        archive.addfile(tarfile.TarInfo("whole"))


def _prefixed(path: str) -> str:
    """Put `./` before a relative path, so that it has a folder and cannot look like an option."""
    return posixpath.join(".", path)


def _explain_missing(error: StreamError, program: str) -> StreamError:
    """If `error` says that `program` was not found, add that cp needs it in the container."""
    text = str(error).lower()
    if program in text and ("not found" in text or "no such file" in text):
        return StreamError(f"the container has no {program}, which cp needs: {error}")
    return error
