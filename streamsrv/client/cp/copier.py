"""Copying files to and from a container, through its `tar` and its shell.

In both directions the files are put into a hidden staging folder, and renamed to the target only
after all of them have arrived.
"""

import errno
import glob
import itertools
import os
import posixpath
import re
import secrets
import stat
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType

import trio

from streamsrv.client.cuts import Retries
from streamsrv.client.failures import file_error
from streamsrv.client.output import append_within
from streamsrv.common import cpscripts
from streamsrv.common.errors import NoExitCode, NoSuchFolder, StreamError, Unsupported
from streamsrv.common.tasks import STREAM_GONE
from streamsrv.common.threads import in_thread
from streamsrv.protocols.remotecommand import Stdio
from streamsrv.wire.remote.command import RemoteProcess
from streamsrv.wire.remote.conversation import Feeder, OutputHead, Sink, converse
from streamsrv.wire.remote.wrapper import OpenCommand
from .download import Download, batches
from .findings import CHANGED, Findings
from .packing import Packer
from .placing import move_into_place, overwrite
from .podfiles import PodFiles, Reading, copy_file, needing_programs, new_md5
from .threadfile import BlockingFile

MAX_FILE = 1024 * 1024 * 1024  # what `read` is asked for by default
_STAGE_PREFIX = ".streamsrv-cp-"
_MAX_LINKS = 8
_CLEANUP_TIMEOUT = 10
_PATTERN = re.compile(r"[*?[]")


@dataclass(frozen=True)
class Copier:
    """Copies files to and from one container. Each copy runs its own commands there.

    A source that does not exist as it is written may be a pattern. Several sources, and a pattern's
    matches, go into the folder `target` under their own names. With `keep_going`, what cannot be
    read is left out and named to `warn`, and the copy raises only after the rest is in place.
    """

    open_command: OpenCommand
    warn: Callable[[str], None]  # also called in another thread
    on_progress: Callable[[int], None] = lambda size: None  # likewise, with each chunk's size
    keep_going: bool = False
    retries: Retries = field(default_factory=Retries)

    @property
    def _files(self) -> PodFiles:
        return PodFiles(self.open_command, self.retries)

    async def upload(self, sources: Sequence[str], target: str, *, preserve: bool) -> None:
        """One source becomes `target`, or goes into it if that is a folder.

        A source of the form `FOLDER/.` copies the folder's contents.
        """
        paths = await in_thread(_find_local, sources)
        if paths != [sources[0]]:
            entries = {f"copy/{name}": path for name, path in _by_name(paths, os.path).items()}
            name, target = ".", posixpath.join(target, ".")
        else:
            entries, name = {"copy": paths[0]}, os.path.basename(paths[0].rstrip("/" + os.sep))
            if os.path.isdir(paths[0]):
                target = target.rstrip("/") or target
                if name == ".." or await self._may_appear(target):
                    name = "."
        findings = Findings(self.warn, keep_going=self.keep_going)

        async def pack(stdin: trio.abc.SendStream) -> None:
            nonlocal findings
            findings = Findings(self.warn, keep_going=self.keep_going)
            await in_thread(Packer(BlockingFile(stdin, self.on_progress), findings).pack, entries)

        flags = [] if preserve else ["--no-same-permissions", "--no-same-owner"]
        await self._send(cpscripts.FROM_ARCHIVE, target, name, flags, pack)
        findings.check_complete()

    async def _may_appear(self, target: str) -> bool:
        """Whether an attempt that seems to fail may yet make `target` a folder.

        The next attempt must then not put a second copy inside it.
        """
        inside = posixpath.join(_prefixed(target), ".")
        return self.retries.are_allowed and await self._files.match(inside) != [inside]

    async def write(self, target: str, data: bytes, *, parents: bool = False) -> None:
        await self.upload_stream(lambda stdin: stdin.send_all(data), target, parents=parents)

    async def upload_stream(self, write: Feeder, target: str, *, parents: bool = False) -> None:
        """Make the file `target` of what `write` sends. Each attempt calls it anew."""
        marker = secrets.token_hex(16)

        async def feed(stdin: trio.abc.SendStream) -> None:
            await write(stdin)
            await stdin.send_all(marker.encode())

        await self._send(cpscripts.FROM_STREAM, target, "", [marker, "yes" * parents], feed)

    async def _send(
        self, script: str, target: str, name: str, arguments: list[str], write: Feeder
    ) -> None:
        stage, numbers = _STAGE_PREFIX + secrets.token_hex(6), itertools.count()
        start = ["sh", "-c", script, "sh", _prefixed(target), name]
        await self.retries.run(
            lambda: self._attempt([*start, f"{stage}-{next(numbers)}", *arguments], target, write)
        )

    async def _attempt(self, argv: list[str], target: str, write: Feeder) -> None:
        stdout, stderr = OutputHead(), OutputHead()
        session = trio.CancelScope()
        local_error = None

        async def feed(stdin: trio.abc.SendStream) -> None:
            nonlocal local_error
            with suppress(*STREAM_GONE):  # the command's stderr and status give the reason
                try:
                    await write(stdin)
                except StreamError as error:  # the script finds its input cut short, and cleans up
                    local_error = error
                    session.relative_deadline = _CLEANUP_TIMEOUT
                await stdin.aclose()

        with needing_programs():
            async with self.open_command(argv, Stdio(stdin=True)) as process:
                if isinstance(process, RemoteProcess) and not process.can_end_input:
                    raise StreamError(f"cp cannot upload over {process.protocol}; use v5")
                with session:
                    code = await converse(process, feed, stdout.add, stderr.add)
        if local_error:
            raise local_error
        if code == 127:
            raise Unsupported(str(stderr.failure("sh", code)))
        if code:
            text = str(stderr.failure("the upload's script", code))
            path = text.rpartition(": ")[0] if text.startswith(_prefixed(target)) else target
            raise file_error(posixpath.normpath(path), text, NoSuchFolder)
        if not stdout.endswith(b"placed\n"):
            raise NoExitCode("the session ended before the container confirmed the copy")
        for line in dict.fromkeys(stderr.lines):
            self.warn(line)

    async def download(self, sources: Sequence[str], target: str) -> None:
        """One source becomes `target`. If that is a folder, it gets the file, or the contents."""
        paths = [path for source in sources for path in await self._find_remote(source)]
        is_single = paths == [_prefixed(sources[0])]
        named = {"": paths[0]} if is_single else _by_name(paths, posixpath)
        is_special = os.path.exists(target) and not (
            os.path.isdir(target) or os.path.isfile(target)
        )
        place = Path(target if is_special else os.path.realpath(target))
        is_folder = place.is_dir() or target.endswith(("/", os.sep))
        if not (is_single or is_folder):
            raise StreamError(f"{target} is not a folder; end it with / to have it made")
        findings = Findings(self.warn, keep_going=self.keep_going)
        stage = await in_thread(_make_stage, place, is_special)
        try:
            staged = await self._stage(named, stage.name, findings)
            if is_single and is_folder and staged.get("", place).is_file():
                staged = {posixpath.basename(paths[0].rstrip("/")): staged[""]}
            if is_special and staged and staged[""].is_file():  # a pipe may never get a reader
                await in_thread(overwrite, staged[""], place, abandon=True)
            elif staged:
                (place / next(iter(staged))).parent.mkdir(parents=True, exist_ok=True)
                await in_thread(move_into_place, [(staged[n], place / n) for n in staged])
        finally:
            with trio.CancelScope(shield=True):
                await in_thread(stage.cleanup)
        findings.check_complete()

    async def _find_remote(self, source: str) -> list[str]:
        path = _prefixed(source)
        if _PATTERN.search(path):
            with suppress(Unsupported):  # with no shell, it can only be a name
                return await self._files.match(path) or [path]
        return [path]

    async def _stage(
        self, named: dict[str, str], stage: str, findings: Findings
    ) -> dict[str, Path]:
        """Fetch each path, and what it leads to if it is a link, as a ConfigMap's files are."""
        staged, places = {}, (f"{stage}/{number}" for number in itertools.count())
        for _ in range(_MAX_LINKS):
            folders = defaultdict[str, dict[str, list[str]]](dict)  # the names for each root
            for name, path in named.items():
                folder, root = posixpath.split(path.rstrip("/") or path)
                if root in ("", ".", ".."):
                    folder, root = posixpath.join(folder, root), "."
                folders[folder].setdefault(root, []).append(name)
            named = {}
            for folder, names in folders.items():
                for roots in batches(names, len(folder)):
                    place = next(places)
                    download = Download(
                        self._files, folder, roots, place, findings, self.on_progress
                    )
                    links = await download.run()
                    for root in roots:
                        name, *others = names[root]  # two links may lead to one file
                        named |= dict.fromkeys(others, posixpath.join(folder, root))
                        if root in links:
                            named[name] = posixpath.join(folder, links[root])
                        elif os.path.exists(Path(place, root)):
                            staged[name] = Path(place, root)
            if not named:
                return staged
        raise file_error(next(iter(named.values())), os.strerror(errno.ELOOP))

    async def read(self, source: str, max_bytes: int) -> bytes:
        whole = bytearray()

        async def add(data: bytes | bytearray) -> None:
            append_within(max_bytes, "max_bytes", whole, data)

        await self.download_stream(source, add)
        return bytes(whole)

    async def download_stream(self, source: str, sink: Sink) -> None:
        """Pass one file to `sink` as it arrives. Raises afterwards if that was not its contents."""
        path, md5, length, was_resumed = _prefixed(source), new_md5(), 0, False

        async def send(data: bytes | bytearray) -> None:
            nonlocal length
            length += len(data)
            md5.update(data)
            await sink(data)
            self.on_progress(len(data))

        async def read_rest() -> Reading:
            nonlocal was_resumed
            was_resumed = length > 0
            async with self._files.read([path], length) as sections:
                return await copy_file(sections, send, length)

        reading = await self.retries.run(read_rest)
        if reading.fault:
            raise file_error(source, reading.fault)
        if reading.changed or was_resumed:
            (theirs,) = await self._files.digests([(path, length)])
            if not theirs or theirs.md5 != md5.hexdigest():
                raise file_error(source, CHANGED)
            if theirs.size > length:
                Findings(self.warn, keep_going=False).grew(source, length)


def _prefixed(path: str) -> str:
    """Put `./` before a relative path, so that it has a folder and cannot look like an option."""
    return posixpath.join(".", path)


def _find_local(sources: Sequence[str]) -> list[str]:
    paths = []
    for source in sources:
        paths += [source] if os.path.lexists(source) else sorted(glob.glob(source)) or [source]
    for path in paths:
        if stat.S_IFMT(os.stat(path).st_mode) not in (stat.S_IFREG, stat.S_IFDIR):
            raise StreamError(f"{path} is not a file or folder")
    return paths


def _by_name(paths: Sequence[str], style: ModuleType) -> dict[str, str]:
    """`style` is the module for those paths."""
    named: dict[str, str] = {}
    for path in paths:
        name = style.basename(path.rstrip("/" + style.sep))
        if name in ("", ".", "..") or os.path.basename(name) != name:
            raise StreamError(f"{path} has no name to go by in the target; copy it by itself")
        if named.setdefault(name, path) != path:
            raise StreamError(f"{named[name]} and {path} would have the same name in the target")
    return named


def _make_stage(place: Path, is_special: bool) -> tempfile.TemporaryDirectory[str]:
    """A hidden folder from which a rename reaches `place`, or else one for writing in place."""
    if not is_special:
        folder = next(path for path in (place, *place.parents) if path.is_dir())
        try:
            return tempfile.TemporaryDirectory(prefix=_STAGE_PREFIX, dir=folder)
        except OSError as error:
            if not place.exists():
                raise StreamError(f"cannot write in {folder}: {error.strerror}") from None
    return tempfile.TemporaryDirectory(prefix=_STAGE_PREFIX)
