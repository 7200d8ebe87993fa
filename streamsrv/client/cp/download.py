"""Fetching files and folders with the container's tar, and making right what tar got wrong.

tar copies as many bytes as a file states, fills up with zeros what it cannot read, and may give up
halfway. Its messages differ from one tar to the next, so they are only shown. The copy is compared
with a listing instead: what it lacks is fetched, and what is in doubt is checked or read again.
"""

import errno
import os
import posixpath
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import IO

import trio

from streamsrv.client.cuts import is_cut
from streamsrv.client.failures import file_error
from streamsrv.common.errors import NoExitCode, StreamError, Unsupported
from streamsrv.common.tasks import background
from streamsrv.common.threads import in_loop, in_thread
from streamsrv.protocols.remotecommand import Stdio
from streamsrv.wire.remote.conversation import CheckedOutput, OutputHead, copy_output
from .findings import CHANGED, Findings
from .podfiles import Listed, PodFiles, Survey, copy_file, needing_programs, new_md5
from .threadfile import BLOCK, BlockingFile
from .unpacking import Stated, Unpacker, parent_of

_SMALL_FILE = 64 * 1024  # tar reads it too quickly for a write to get in between
_BATCH = 4096  # characters of paths in one exec, as proxies limit the length of a URL
_COPIED_KINDS = stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK


class Download:
    """Stages the entries `roots` of the container's `folder` in `stage`. Call `run` once."""

    def __init__(
        self,
        source: PodFiles,
        folder: str,
        roots: Sequence[str],
        stage: str,
        findings: Findings,
        on_progress: Callable[[int], None],
    ) -> None:
        self._source = source
        self._folder = posixpath.join(folder, "")
        self._roots = roots
        self._staged = Unpacker(set(roots), stage)
        self._findings = findings
        self._on_progress = on_progress
        self._failure: StreamError | None = None  # what tar has said, if it has not gone well
        self._finished: set[str] = set()  # the names that a tar has been through
        self._doubted: set[str] = set()  # files that are to be read again
        self._unproven: set[str] = set()  # files that were read in parts, or changed meanwhile

    async def run(self) -> dict[str, str]:
        """Returns the targets of the roots that are symbolic links, which are not staged."""
        staged, began = self._staged, trio.current_time()
        await self._source.retries.run(self._fetch)
        try:
            if staged.files or self._failure:
                await self._make_right(began)
        except Unsupported as error:
            self._check_without_tools(str(error))
        for name in staged.others:
            self._findings.warn(f"skipped {self._shown(name)}: not a file, folder or link")
        await in_thread(staged.make_links, self._findings.warn)
        return {root: staged.links[root] for root in self._roots if root in staged.links}

    async def _fetch(self) -> None:
        """Run tar until it has been through everything. After a cut, this goes on from there."""
        staged = self._staged
        if not staged and await self._tar(self._roots):
            return
        if (name := staged.unfinished) and name not in self._doubted:
            await self._read([name])
            self._unproven.add(name)
        listed = self._by_name(await self._survey())
        while missing := [name for name in self._missing(listed) if not self._is_finished(name)]:
            for batch in self._batches(missing):
                if not await self._tar(batch):
                    break
        first_names: dict[str, str] = {}  # each tar has known only of its own hard links
        for name, entry in listed.items():
            if entry.inode and name in staged.files:
                if (first := first_names.setdefault(entry.inode, name)) != name:
                    for alias in staged.remove(name):
                        staged.link(alias, first)

    async def _tar(self, names: Sequence[str]) -> bool:
        """Returns False if tar has given up at a file, as busybox's does at one that is short."""
        staged, stderr, stderr_ended = self._staged, OutputHead(), trio.Event()
        argv = ["tar", "cf", "-", "-C", self._folder, *(f"./{name}" for name in names)]
        before, staged.unfinished = len(staged), None
        try:
            with needing_programs():
                async with (
                    self._source.open_command(argv, Stdio()) as process,
                    background() as nursery,
                ):
                    assert process.stdout
                    nursery.start_soon(copy_output, process.stderr, stderr.add, stderr_ended)
                    output = CheckedOutput(process.stdout, process)
                    archive = BlockingFile(output, self._on_progress)
                    is_whole = await in_thread(staged.unpack, archive)
                    await output.aclose()
                    code = await process.wait()
                    await stderr_ended.wait()
            if not (is_whole or code):
                raise NoExitCode("the archive is incomplete")
        except StreamError as error:
            if is_cut(error):
                self._failure = error
            raise
        if code or stderr:  # an API server may report success for a session that it has lost
            self._failure = stderr.failure("tar", code)
        if not staged:
            raise file_error(self._shown(names[0]), next(iter(stderr.lines), "tar gave nothing"))
        if is_whole:
            self._finished.update(names)
        elif staged.unfinished and len(staged) > before:
            self._doubted.add(staged.unfinished)
        else:
            raise stderr.failure("tar", code)
        return is_whole

    async def _survey(self) -> Survey:
        has_empty = any(not stated.size for stated in self._staged.files.values())
        roots = [self._folder + root for root in self._roots]
        survey = await self._source.survey(
            roots, has_empty=has_empty, has_failed=bool(self._failure)
        )
        if self._failure and not survey.entries and self._staged.folders & set(self._roots):
            raise self._failure  # with no `find`, nothing shows what the copy lacks
        return survey

    def _by_name(self, survey: Survey) -> dict[str, Listed]:
        start, name_of = len(self._folder), self._staged.name_of
        return {name_of(path[start:]): entry for path, entry in survey.entries.items()}

    def _missing(self, listed: dict[str, Listed]) -> list[str]:
        """What the copy lacks, without what is below that."""
        staged = self._staged
        return [
            name
            for name, entry in listed.items()
            if name not in staged
            and parent_of(name) in staged.folders
            and stat.S_IFMT(entry.mode) in _COPIED_KINDS
        ]

    def _is_finished(self, name: str) -> bool:
        return name in self._finished or (name != "." and self._is_finished(parent_of(name)))

    async def _make_right(self, began: float) -> None:
        staged, survey = self._staged, await self._survey()
        listed = self._by_name(survey)
        if self._failure:
            self._account_for_missing(survey, listed)
        # A second write within one second leaves a file's time as it was.
        recently = survey.clock - (trio.current_time() - began) - 1
        suspects = []
        for name, (size, mtime) in staged.files.items():
            now = listed.get(name)
            has_changed = now and (now.size, now.mtime) != (size, mtime)
            if not size and (has_changed or not survey.empty_files_are_empty):
                self._doubted.add(name)
            elif (
                has_changed
                or (mtime >= recently and (size > _SMALL_FILE or self._failure))
                or (self._failure and await in_thread(self._ends_with_zero, name))
            ):
                suspects.append(name)
        for name in await self._compare(self._unproven & staged.files.keys()):
            self._leave_out(name, CHANGED)
        unchecked = set(suspects) - self._doubted - self._unproven
        wrong = [*await self._compare(unchecked), *self._doubted & staged.files.keys()]
        for batch in self._batches(wrong):
            await self._read_again(batch)

    def _account_for_missing(self, survey: Survey, listed: dict[str, Listed]) -> None:
        staged = self._staged
        for path in survey.unreadable_folders:
            self._findings.leave_out(file_error(path, os.strerror(errno.EACCES)))
        for root in self._roots:
            if root not in staged and root not in listed:
                self._findings.leave_out(file_error(self._shown(root), os.strerror(errno.ENOENT)))
        for name in self._missing(listed):
            if stat.S_ISREG(listed[name].mode):  # reading it will tell why tar could not
                staged.create(name, listed[name].mode, Stated(listed[name].size, 0))
                self._doubted.add(name)
        staged.others |= {n for n in listed if stat.S_IFMT(listed[n].mode) not in _COPIED_KINDS}

    def _check_without_tools(self, why: str) -> None:
        if self._failure:
            raise self._failure
        for name, stated in self._staged.files.items():
            if not stated.size:
                if self._shown(name).startswith(("/proc/", "/sys/")):
                    raise StreamError(f"tar cannot read files in /proc and /sys, and {why}")
                return self._findings.warn(f"cannot check that empty files are really empty: {why}")

    async def _compare(self, names: Iterable[str]) -> list[str]:
        """Return those whose copy is neither the whole nor the start of the container's file."""
        differing = []
        for batch in self._batches(sorted(names)):
            starts = [(self._folder + name, self._staged.length(name)) for name in batch]
            digests = await self._source.digests(starts)
            for name, (_, length), theirs in zip(batch, starts, digests, strict=True):
                if not theirs or theirs.md5 != await in_thread(self._md5, name):
                    differing.append(name)
                elif theirs.size > length:
                    self._findings.grew(self._shown(name), length)
        return differing

    async def _read_again(self, names: list[str]) -> None:
        self._unproven = set()
        for name in names:
            with self._staged.open(name, "wb"):
                pass
        await self._source.retries.run(partial(self._read, names))
        for name in await self._compare(self._unproven & self._staged.files.keys()):
            self._leave_out(name, CHANGED)

    async def _read(self, names: list[str]) -> None:
        """Add the rest of each file to its copy. Those that are done are taken off `names`."""
        staged = self._staged
        offset = staged.length(names[0]) if names else 0
        async with self._source.read([self._folder + name for name in names], offset) as sections:
            while names:
                with staged.open(name := names[0], "ab") as file:
                    reading = await copy_file(sections, partial(self._append, file), offset)
                del names[0]
                if reading.fault:
                    self._leave_out(name, reading.fault)
                elif reading.changed or offset:
                    self._unproven.add(name)
                elif reading.size != staged.files[name].size:
                    self._findings.warn(f"{self._shown(name)} changed, and was read again")
                offset, staged.unfinished = 0, None

    async def _append(self, file: IO[bytes], data: bytes | bytearray) -> None:
        await in_thread(file.write, data)
        self._on_progress(len(data))

    def _md5(self, name: str) -> str:
        md5 = new_md5()
        with self._staged.open(name, "rb") as file:
            while data := file.read(16 * BLOCK):
                md5.update(data)
                in_loop(trio.lowlevel.checkpoint)
        return md5.hexdigest()

    def _ends_with_zero(self, name: str) -> bool:
        with self._staged.open(name, "rb") as file:
            file.seek(max(0, self._staged.length(name) - 1))
            return bool(file.read(1) == b"\0")

    def _leave_out(self, name: str, why: str) -> None:
        for alias in self._staged.remove(name):
            error = file_error(self._shown(alias), why)
            self._findings.leave_out(error, is_source=name in self._roots)

    def _shown(self, name: str) -> str:
        return posixpath.normpath(self._folder + name)

    def _batches(self, names: Iterable[str]) -> Iterator[list[str]]:
        return batches(names, len(self._folder))


def batches(names: Iterable[str], prefix_size: int) -> Iterator[list[str]]:
    batch, size = [], 0
    for name in names:
        batch.append(name)
        if (size := size + prefix_size + len(name) + 32) > _BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
