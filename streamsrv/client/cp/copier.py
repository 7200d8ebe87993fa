"""Copying files to and from a container, through its `tar` and its shell.

In both directions the files are put into a hidden staging folder, and renamed to the target only
after all of them have arrived.
"""

import itertools
import os
import posixpath
import secrets
import stat
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import trio

from streamsrv.client.cuts import Retries
from streamsrv.client.podclient import PodClient
from streamsrv.common import cpscripts
from streamsrv.common.errors import NoExitCode, StreamError
from streamsrv.common.tasks import STREAM_GONE
from streamsrv.common.threads import in_thread
from streamsrv.protocols.remotecommand import Stdio
from streamsrv.wire.remote.conversation import Feeder, OutputHead, Sink, converse
from .archive import BlockingFile, move_into_place
from .download import Download
from .findings import Findings
from .packing import Packer
from .podfiles import PodFiles, explaining_missing
from .recheck import stream_file

_STAGE_PREFIX = ".streamsrv-cp-"
_MAX_LINKS = 8
_CLEANUP_TIMEOUT = 10


@dataclass(frozen=True)
class Copier:
    """Copies files to and from one container. Each copy execs its own commands there.

    With `keep_going`, what cannot be read is left out and named to `warn`, and the copy raises
    only after the rest is in place.
    """

    client: PodClient
    pod: str
    container: str | None
    on_progress: Callable[[int], None]  # called, also in another thread, with each chunk's size
    warn: Callable[[str], None]  # likewise
    keep_going: bool = False
    retries: Retries = field(default_factory=Retries)

    async def upload(self, source: str, target: str, *, preserve: bool) -> None:
        """Copy the local `source` to `target`, or into `target` if that is an existing folder.

        A `source` of the form `FOLDER/.` copies the folder's contents.
        """
        mode = os.stat(source).st_mode
        if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
            raise StreamError(f"{source} is not a file or folder")
        name = os.path.basename(source.rstrip("/" + os.sep))
        if stat.S_ISDIR(mode):
            target = target.rstrip("/") or target
        if name == ".." or (stat.S_ISDIR(mode) and await self._may_appear(target)):
            name = "."
        findings = Findings(self.warn, keep_going=self.keep_going)

        async def pack(stdin: trio.abc.SendStream) -> None:
            nonlocal findings
            findings = Findings(self.warn, keep_going=self.keep_going)
            await in_thread(Packer(BlockingFile(stdin, self.on_progress), findings).pack, source)

        flags = [] if preserve else ["--no-same-permissions", "--no-same-owner"]
        await self._send(cpscripts.FROM_ARCHIVE, target, name, flags, pack)
        findings.check_complete()

    async def _may_appear(self, target: str) -> bool:
        """Whether an attempt that seems to fail may yet make `target` a folder.

        The next attempt must then not put a second copy inside it.
        """

        async def is_no_folder() -> bool:
            argv = ["sh", "-c", '[ -d "$1" ] && echo yes || echo no', "sh", _prefixed(target)]
            stdout, stderr = OutputHead(), OutputHead()
            async with self.client.command(self.pod, self.container, argv, Stdio()) as process:
                with explaining_missing("sh"):
                    code = await converse(process, None, stdout.add, stderr.add)
            if bytes(stdout) not in (b"yes\n", b"no\n"):
                raise stderr.failure("sh", code) if code else NoExitCode("the answer was cut short")
            return stdout == b"no\n"

        return self.retries.are_allowed and await self.retries.run(is_no_folder)

    async def upload_stream(self, write: Feeder, target: str) -> None:
        """Make the file `target` of what `write` sends. Each attempt calls it anew."""
        marker = secrets.token_hex(16)

        async def feed(stdin: trio.abc.SendStream) -> None:
            await write(stdin)
            await stdin.send_all(marker.encode())

        await self._send(cpscripts.FROM_STREAM, target, "", [marker], feed)

    async def _send(
        self, script: str, target: str, name: str, arguments: list[str], write: Feeder
    ) -> None:
        stage, numbers = _STAGE_PREFIX + secrets.token_hex(6), itertools.count()
        start = ["sh", "-c", script, "sh", _prefixed(target), name]
        await self.retries.run(
            lambda: self._attempt([*start, f"{stage}-{next(numbers)}", *arguments], write)
        )

    async def _attempt(self, argv: list[str], write: Feeder) -> None:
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

        stdio = Stdio(stdin=True)
        async with self.client.command(self.pod, self.container, argv, stdio) as process:
            if not process.can_end_input:
                raise StreamError(f"cp cannot upload over {process.protocol}; use v5")
            with session, explaining_missing("sh"):
                code = await converse(process, feed, stdout.add, stderr.add)
        if local_error:
            raise local_error
        if code:
            raise stderr.failure("the upload's script", code)
        if not stdout.endswith(b"placed\n"):
            raise NoExitCode("the session ended before the container confirmed the copy")
        for line in dict.fromkeys(stderr.lines):
            self.warn(line)

    async def download(self, source: str, target: str) -> None:
        """Copy the container's `source` to the local `target`.

        If `target` is an existing folder, it receives the file, or the source folder's contents.
        """
        place = Path(os.path.realpath(target))
        if place.exists() and not (place.is_dir() or place.is_file()):
            raise StreamError(f"{target} exists and is not a file or folder")
        folder = next(path for path in (place, *place.parents) if path.is_dir())
        findings = Findings(self.warn, keep_going=self.keep_going)
        with tempfile.TemporaryDirectory(prefix=_STAGE_PREFIX, dir=folder) as stage:
            staged = Path(stage, "copy")
            await self._fetch(source, staged, findings)
            if staged.is_file() and (place.is_dir() or target.endswith(("/", os.sep))):
                place /= posixpath.basename(source.rstrip("/"))
            place.parent.mkdir(parents=True, exist_ok=True)
            move_into_place(staged, place)
        findings.check_complete()

    async def download_stream(self, source: str, sink: Sink) -> None:
        """Pass the container's file `source` to `sink`, which gets a part even if this raises."""

        async def send(data: bytes | bytearray) -> None:
            await sink(data)
            self.on_progress(len(data))

        files = PodFiles(self.client, self.pod, self.container, ".", self.retries)
        await stream_file(files, _prefixed(source), send, Findings(self.warn, keep_going=False))

    async def _fetch(self, source: str, staged: Path, findings: Findings) -> None:
        """Download `source`, following it if it is a symbolic link, as a ConfigMap's files are."""
        for _ in range(_MAX_LINKS):
            folder, name = posixpath.split(_prefixed(source.rstrip("/") or source))
            if name in ("", ".."):
                folder, name = posixpath.join(folder, name), "."
            files = PodFiles(self.client, self.pod, self.container, folder, self.retries)
            download = Download(files, name, staged, findings, self.on_progress)
            if not (link := await download.run()):
                return
            source = posixpath.join(folder, link)
        raise StreamError("too many levels of symbolic links")


def _prefixed(path: str) -> str:
    """Put `./` before a relative path, so that it has a folder and cannot look like an option."""
    return posixpath.join(".", path)
