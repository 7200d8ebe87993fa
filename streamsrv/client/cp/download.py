"""Fetching a file or folder with the container's tar, and making sense of tar's complaints."""

import os
import posixpath
import re
import shutil
import tarfile
from collections.abc import Callable
from pathlib import Path

import trio

from streamsrv.common.errors import StreamError, Unsupported
from streamsrv.common.tasks import background, first_error
from streamsrv.common.threads import in_thread
from streamsrv.protocols.remotecommand import Stdio
from streamsrv.wire.remote.conversation import CheckedOutput, OutputHead, copy_output
from .archive import BlockingFile, IncompleteArchive, Name, Unpacker
from .findings import Findings
from .podfiles import PodFiles, explaining_missing
from .recheck import Recheck
from .resumedtar import ResumedTar

_MAX_RESTARTS = 100
_MAX_COMPLAINTS = 4 * 1024 * 1024

# What GNU's and busybox's tar write to stderr
_SUMMARY = "previous errors"
_SOCKET = "socket ignored"
_CHANGED = "file changed as we read it"
_GAVE_UP = re.compile(rb"tar: (short read|read error)")
_COMPLAINT = re.compile(r"tar: (\./.*?)(?<!\\): ")


class Download:
    """Stages the entry `root` of `source`'s folder at the path `staged`. Call `run` once."""

    def __init__(
        self,
        source: PodFiles,
        root: str,
        staged: Path,
        findings: Findings,
        on_progress: Callable[[int], None],
    ) -> None:
        self._source = source
        self._root = root
        self._staged = staged
        self._findings = findings
        self._on_progress = on_progress
        self._unfinished: list[tarfile.TarInfo] = []  # the files at which tar gave up

    async def run(self) -> str | None:
        """If the entry is a symbolic link, this stages nothing and returns the link's target."""
        began = trio.current_time()
        unpacker, complaints = await self._unpack_all()
        if unpacker.root_link:
            return unpacker.root_link
        doubts = dict.fromkeys(map(unpacker.add_empty, self._unfinished), "tar could not read it")
        for line in complaints:
            if (name := unpacker.name_of(_path_in(line))) is not None:
                doubts[name] = line
            elif not line.endswith(_CHANGED):  # said of a folder, that is no fault
                self._findings.leave_out(line.removeprefix("tar: "))
        try:
            await Recheck(self._source, unpacker, self._findings).run(doubts, began)
        except Unsupported as error:
            self._do_without_recheck(unpacker, doubts, str(error))
        return None

    def _do_without_recheck(self, unpacker: Unpacker, doubts: dict[Name, str], why: str) -> None:
        for name, complaint in doubts.items():
            unpacker.remove(name)
            self._findings.leave_out(complaint, is_everything=not name.parts)
        if any(not stated.size for stated in unpacker.files.values()):
            path = posixpath.normpath(posixpath.join(self._source.folder, self._root))
            if f"{path}/".startswith(("/proc/", "/sys/")):
                raise StreamError(f"tar cannot read files in /proc and /sys, and {why}")
            self._findings.warn(f"cannot check that the empty files are really empty: {why}")

    async def _unpack_all(self) -> tuple[Unpacker, list[str]]:
        """Returns the files, and the lines in which tar has complained of some.

        busybox's tar exits at a file that is shorter than it states, so it is run again without.
        """
        while True:
            warnings: list[str] = []
            unpacker = Unpacker(self._root, self._staged, warnings.append)
            code, stderr, incomplete = await self._run_tar(unpacker)
            if not (incomplete and unpacker.unfinished and _GAVE_UP.search(stderr)):
                break
            self._unfinished.append(unpacker.unfinished)
            if not self._staged.is_dir():
                return unpacker, []
            if len(self._unfinished) > _MAX_RESTARTS:
                raise StreamError(f"tar cannot read over {_MAX_RESTARTS} of the files to their end")
            shutil.rmtree(self._staged)
        if incomplete and not code:
            raise incomplete
        lines = [line for line in stderr.lines if not line.endswith((_SUMMARY, _SOCKET))]
        if incomplete or code > 2 or (code and not lines) or len(stderr) == stderr.limit:
            raise stderr.failure("tar", code)
        sockets = [line.removeprefix("tar: ") for line in stderr.lines if line.endswith(_SOCKET)]
        for warning in warnings + sockets:
            self._findings.warn(warning)
        # An API server may report success for a session that it has lost.
        has_failed = code or any(line.endswith(_SUMMARY) for line in stderr.lines)
        return unpacker, [line for line in lines if has_failed or line.endswith(_CHANGED)]

    async def _run_tar(self, unpacker: Unpacker) -> tuple[int, OutputHead, StreamError | None]:
        patterns = [re.sub(r"[*?[\\]", r"\\\g<0>", entry.name) for entry in self._unfinished]
        arguments = ["cf", "-", *(f"--exclude={pattern}" for pattern in patterns)]
        source, stderr, stderr_ended = self._source, OutputHead(_MAX_COMPLAINTS), trio.Event()
        if source.retries.are_allowed:
            tar = ResumedTar(source, [*arguments, f"./{self._root}"], stderr)
            with first_error():
                async with background() as nursery:
                    nursery.start_soon(tar.run)
                    incomplete = await self._unpack(unpacker, tar)
            return tar.code, stderr, incomplete
        argv = ["tar", *arguments, "-C", source.folder, f"./{self._root}"]
        async with (
            source.client.command(source.pod, source.container, argv, Stdio()) as process,
            background() as nursery,
        ):
            assert process.stdout
            nursery.start_soon(copy_output, process.stderr, stderr.add, stderr_ended)
            with explaining_missing("tar"):
                incomplete = await self._unpack(unpacker, CheckedOutput(process.stdout, process))
                code = await process.wait()
            await stderr_ended.wait()
        return code, stderr, incomplete

    async def _unpack(
        self, unpacker: Unpacker, archive: trio.abc.ReceiveStream
    ) -> IncompleteArchive | None:
        try:
            await in_thread(unpacker.unpack, BlockingFile(archive, self._on_progress))
        except IncompleteArchive as error:
            await archive.aclose()
            return error
        return None


def _path_in(complaint: str) -> str:
    """The path in one of GNU tar's messages, which escapes it as C does, and colons too."""
    if not (found := _COMPLAINT.match(complaint)):
        return "/"
    escaped = os.fsencode(found[1]).replace(b"\\:", b":")
    return os.fsdecode(escaped.decode("unicode_escape", "replace").encode("latin-1", "replace"))
