"""Listing, comparing and reading a container's files with its shell, where tar is not enough."""

import hashlib
import re
import secrets
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import trio

from streamsrv.client.cuts import Retries
from streamsrv.client.sections import Sections
from streamsrv.common import cpscripts
from streamsrv.common.errors import NoExitCode, NoSuchProgram, Unsupported
from streamsrv.common.tasks import background
from streamsrv.protocols.remotecommand import Stdio
from streamsrv.wire.remote.conversation import CheckedOutput, OutputHead, Sink, copy_output
from streamsrv.wire.remote.wrapper import OpenCommand
from .findings import CHANGED, MAX_UNSTATED, TOO_LONG

_LISTED = re.compile(r"([0-9a-f]{1,8}) (\d{1,20}) (-?\d{1,20}) (\d{1,20}) (\S+) (.*?)//\n", re.S)
_DIGESTED = re.compile(r"([0-9a-f]{32}) .*\n(\d{1,20})\n")
_REPORT = re.compile(r"read\n((\d{1,20}) -?\d{1,20} .*)\n(.*)")


class Listed(NamedTuple):
    """What an inode says of a file, folder or link. The time is in whole seconds."""

    mode: int
    size: int
    mtime: int
    inode: str  # empty unless it has several names


class Survey(NamedTuple):
    """What `PodFiles.survey` has found."""

    clock: int  # the container's time when the survey began
    entries: dict[str, Listed]  # by path
    empty_files_are_empty: bool
    unreadable_folders: list[str]


class Digest(NamedTuple):
    """The MD5 of the start of a file, and the size of the whole file just after that."""

    md5: str
    size: int


class Reading(NamedTuple):
    """How reading one file went. If there is a `fault`, the other fields mean nothing."""

    fault: str = ""
    size: int = 0  # as stated when the file was opened
    changed: bool = False


async def copy_file(sections: Sections, sink: Sink, offset: int) -> Reading:
    """The next file of `PodFiles.read`, to its real end or `MAX_UNSTATED` past its stated one."""
    length = offset
    while data := await sections.receive_some():
        length += len(data)
        await sink(data)
    report = await sections.next_text()
    if not (found := _REPORT.fullmatch(report)):
        return Reading(report.rpartition(": ")[2] or "it cannot be read")
    size, changed = int(found[2]), found[1] != found[3]
    if changed and length < size:
        return Reading(CHANGED)
    if not changed and length >= size + MAX_UNSTATED:
        return Reading(TOO_LONG)
    return Reading("", size, changed)


@dataclass(frozen=True)
class PodFiles:
    """The files of one container. Each call is one command, and all but `read` use `retries`.

    A path must start with `/` or `./`. Calls raise `Unsupported` if the container lacks the tools.
    """

    open_command: OpenCommand
    retries: Retries

    async def match(self, pattern: str) -> list[str]:
        """`pattern` itself if there is such a path, and else the paths that it matches."""
        return (await self._texts(cpscripts.MATCH, [pattern], 1))[0].split("//\n")[:-1]

    async def survey(self, roots: Sequence[str], *, has_empty: bool, has_failed: bool) -> Survey:
        """List all at and below `roots`, or nothing if the container has no `find`.

        Empty files are read only if the copy `has_empty` ones, and folders tried only if it
        `has_failed`.
        """
        flags = ["yes" if flag else "" for flag in (has_empty, has_failed)]
        clock, listing, contents, folders = await self._texts(cpscripts.SURVEY, [*flags, *roots], 4)
        entries = {
            path: Listed(int(mode, 16), int(size), int(mtime), "" if links == "1" else inode)
            for mode, size, mtime, links, inode, path in _LISTED.findall(listing)
        }
        seconds = int(clock) if re.fullmatch(r"[0-9]{1,20}\n", clock) else 0
        return Survey(seconds, entries, not contents, folders.split("//\n")[:-1])

    async def digests(self, starts: Sequence[tuple[str, int]]) -> list[Digest | None]:
        """For each path and length, the digest of that much of the file, if it can be read."""
        arguments = [word for path, length in starts for word in (str(length), path)]
        texts = await self._texts(cpscripts.DIGEST, arguments, len(starts))
        results = map(_DIGESTED.fullmatch, texts)
        return [Digest(found[1], int(found[2])) if found else None for found in results]

    @asynccontextmanager
    async def read(self, paths: Sequence[str], offset: int) -> AsyncIterator[Sections]:
        """Call `copy_file` for each path. The first is read from `offset`."""
        async with self._run(cpscripts.READ, [str(MAX_UNSTATED), str(offset), *paths]) as sections:
            yield sections

    async def _texts(self, script: str, arguments: Sequence[str], count: int) -> list[str]:
        async def attempt() -> list[str]:
            async with self._run(script, arguments) as sections:
                return [await sections.next_text() for _ in range(count)]

        return await self.retries.run(attempt)

    @asynccontextmanager
    async def _run(self, script: str, arguments: Sequence[str]) -> AsyncIterator[Sections]:
        word = secrets.token_hex(12)
        stderr, stderr_ended = OutputHead(), trio.Event()
        began = is_foreign = False
        with needing_programs():
            async with (
                self.open_command(["sh", "-c", script, "sh", word, *arguments], Stdio()) as process,
                background() as nursery,
            ):
                assert process.stdout
                nursery.start_soon(copy_output, process.stderr, stderr.add, stderr_ended)
                sections = Sections(CheckedOutput(process.stdout, process), 2 * word.encode())
                try:
                    while await sections.receive_some():  # our script begins with a marker
                        is_foreign = True
                    began = True
                    yield sections
                    await process.wait()  # leaving earlier is audited as a disconnect
                    return
                except EOFError:
                    code = await process.wait()
                await stderr_ended.wait()
        if not began and (is_foreign or code in (126, 127, 255)):
            raise Unsupported(str(stderr.failure("sh", code)))
        raise stderr.failure("sh", code) if code else NoExitCode("the copy was cut short")


@contextmanager
def needing_programs() -> Iterator[None]:
    """A program that is missing in the block is one that cp needs, and not the user's file."""
    try:
        yield
    except NoSuchProgram as error:
        raise Unsupported(f"the container has no {error.path}, which cp needs") from None


def new_md5() -> "hashlib._Hash":
    return hashlib.md5(usedforsecurity=False)  # MD5 is the quickest digest that busybox has
