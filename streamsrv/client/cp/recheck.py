"""Checking a download against the container's files, and reading again what tar got wrong.

tar copies as many bytes as a file states, and only GNU tar says if the file changed meanwhile.
"""

import hashlib
import posixpath
from collections.abc import Collection, Iterable, Iterator
from functools import partial

import trio

from streamsrv.common.errors import StreamError
from streamsrv.common.threads import in_loop, in_thread
from streamsrv.wire.remote.conversation import Sink
from .archive import BLOCK, Name, Stated, Unpacker
from .findings import CHANGED, Findings
from .podfiles import PodFiles, Reading

_SMALL_FILE = 64 * 1024  # tar reads it too quickly for a write to get in between
_BATCH = 4096  # characters of paths in one exec, as proxies limit the length of a URL


class Recheck:
    """Makes each file that `staged` has unpacked right, or leaves it out. Call `run` once."""

    def __init__(self, source: PodFiles, staged: Unpacker, findings: Findings) -> None:
        self._source = source
        self._staged = staged
        self._findings = findings

    async def run(self, doubted: Collection[Name], began: float) -> None:
        """tar began at `began` on trio's clock, and has complained of the files in `doubted`."""
        lengths = {name: self._staged.length(name) for name in await self._suspects(doubted, began)}
        wrong = await self._compare(name for name, length in lengths.items() if length)
        wrong += [name for name, length in lengths.items() if not length]
        for name in await self._compare(await self._read_again(wrong)):
            self._leave_out(name, CHANGED)

    async def _suspects(self, doubted: Collection[Name], began: float) -> list[Name]:
        files, changed = self._staged.files, set(doubted)

        def note(path: str, now: Stated) -> None:
            if (name := self._staged.name_of(path)) is not None and files[name] != now:
                changed.add(name)

        survey = await self._source.survey(self._staged.source_of(Name()), note)
        # A second write within one second leaves a file's time as it was.
        recently = survey.clock - (trio.current_time() - began) - 1
        return [
            name
            for name, (size, mtime) in files.items()
            if name in changed
            or (size > _SMALL_FILE and mtime >= recently)
            or not (size or survey.empty_files_are_empty)
        ]

    async def _compare(self, names: Iterable[Name]) -> list[Name]:
        """Return those whose copy is neither the whole nor the start of the container's file."""
        differing = []
        for batch in self._batches(names):
            starts = [(self._staged.source_of(name), self._staged.length(name)) for name in batch]
            digests = await self._source.digests(starts)
            for name, (path, length), theirs in zip(batch, starts, digests, strict=True):
                if not theirs or theirs.md5 != await in_thread(self._md5, name):
                    differing.append(name)
                elif theirs.size > length:
                    self._findings.grew(self._shown(path), length)
        return differing

    async def _read_again(self, names: Iterable[Name]) -> list[Name]:
        """Replace the copies. Returns those of files that changed even during this reading."""
        changed = []
        for batch in self._batches(names):
            readings = await self._source.retries.run(partial(self._read_batch, batch))
            for name, reading in zip(batch, readings, strict=True):
                if reading.fault:
                    self._leave_out(name, reading.fault)
                elif reading.changed:
                    changed.append(name)
                elif reading.stated.size != self._staged.files[name].size:
                    path = self._shown(self._staged.source_of(name))
                    self._findings.warn(f"{path} changed, and was read again")
        return changed

    async def _read_batch(self, batch: list[Name]) -> list[Reading]:
        readings = []
        async with self._source.read([*map(self._staged.source_of, batch)]) as reader:
            for name in batch:
                with self._staged.open(name, "wb") as file:
                    readings.append(await reader.copy_next(partial(in_thread, file.write)))
        return readings

    def _md5(self, name: Name) -> str:
        md5 = new_md5()
        with self._staged.open(name, "rb") as file:
            while data := file.read(16 * BLOCK):
                md5.update(data)
                in_loop(trio.lowlevel.checkpoint)
        return md5.hexdigest()

    def _leave_out(self, name: Name, why: str) -> None:
        for alias in self._staged.remove(name):
            what = f"{self._shown(self._staged.source_of(alias))}: {why}"
            self._findings.leave_out(what, is_everything=not name.parts)

    def _shown(self, path: str) -> str:
        return posixpath.normpath(posixpath.join(self._source.folder, path))

    def _batches(self, names: Iterable[Name]) -> Iterator[list[Name]]:
        batch, size = [], 0
        for name in names:
            batch.append(name)
            if (size := size + len(self._staged.source_of(name)) + 32) > _BATCH:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch


async def stream_file(source: PodFiles, path: str, sink: Sink, findings: Findings) -> None:
    """Pass one file to `sink` as it arrives. Raises afterwards if that was not its contents."""
    md5, length, was_resumed = new_md5(), 0, False

    async def send(data: bytes | bytearray) -> None:
        nonlocal length
        length += len(data)
        md5.update(data)
        await sink(data)

    async def read_rest() -> Reading:
        nonlocal was_resumed
        was_resumed = length > 0
        async with source.read([path], length) as reader:
            return await reader.copy_next(send)

    reading = await source.retries.run(read_rest)
    if reading.fault:
        raise StreamError(f"{path}: {reading.fault}")
    if reading.changed or was_resumed:
        (theirs,) = await source.digests([(path, length)])
        if not theirs or theirs.md5 != md5.hexdigest():
            raise StreamError(f"{path}: {CHANGED}")
        if theirs.size > length:
            findings.grew(path, length)


def new_md5() -> "hashlib._Hash":
    return hashlib.md5(usedforsecurity=False)  # MD5 is the quickest digest that busybox has
