"""Listing, comparing and reading a container's files with its shell, where tar is not enough."""

import re
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from os import fsdecode
from typing import NamedTuple

import trio

from streamsrv.client.cuts import Retries
from streamsrv.client.podclient import PodClient
from streamsrv.common import cpscripts
from streamsrv.common.errors import NoExitCode, StreamError, Unsupported
from streamsrv.common.limits import MiB
from streamsrv.common.tasks import background
from streamsrv.protocols.remotecommand import Stdio
from streamsrv.wire.remote.conversation import CheckedOutput, OutputHead, copy_output
from .archive import Stated
from .findings import CHANGED, MAX_UNSTATED, TOO_LONG

_MAX_TEXT = 64 * 1024

_TAIL_REACH = 1024 * MiB
_LISTED = re.compile(rb"(\d{1,20}) (-?\d{1,20}) (.*)", re.DOTALL)
_DIGESTED = re.compile(r"([0-9a-f]{32}) .*\n(\d{1,20})\n")
_REPORT = re.compile(r"read\n((\d{1,20}) (-?\d{1,20}) .*)\n(.*)")


class Survey(NamedTuple):
    """What `PodFiles.survey` found, besides the listing."""

    clock: int  # the container's time when the survey began
    empty_files_are_empty: bool


class Digest(NamedTuple):
    """The MD5 of the start of a file, and the size of the whole file just after that."""

    md5: str
    size: int


class Reading(NamedTuple):
    """How reading one file went. If there is a `fault`, the other fields mean nothing."""

    fault: str = ""
    stated: Stated = Stated(0, 0)  # the file's size and time when it was opened
    changed: bool = False


class _Sections:
    """Splits a script's stdout at its markers. Reading raises `EOFError` if one is missing."""

    def __init__(self, stream: trio.abc.ReceiveStream, marker: bytes) -> None:
        self._stream = stream
        self._marker = marker
        self.unread = b""

    async def copy_next(self, sink: Callable[[bytes], Awaitable[object]]) -> int:
        """Pass the next section to `sink`, and return its length."""
        length = 0
        while True:
            data, found, self.unread = self.unread.partition(self._marker)
            if not found:  # the last bytes may be the start of the marker
                data, self.unread = data[: -len(self._marker)], data[-len(self._marker) :]
            if data:
                length += len(data)
                await sink(data)
            if found:
                return length
            if not (more := await self._stream.receive_some()):
                raise EOFError
            self.unread += more

    async def next_text(self) -> str:
        text = OutputHead(_MAX_TEXT)
        await self.copy_next(text.add)
        return fsdecode(bytes(text))


class FileReader:
    """The contents of the files given to `PodFiles.read`, usable inside that block."""

    def __init__(self, sections: _Sections, offset: int) -> None:
        self._sections = sections
        self._offset = offset

    async def copy_next(self, sink: Callable[[bytes], Awaitable[object]]) -> Reading:
        """Pass the next file to `sink`, to its real end or `MAX_UNSTATED` past its stated one."""
        length = self._offset + await self._sections.copy_next(sink)
        report = await self._sections.next_text()
        if not (found := _REPORT.fullmatch(report)):
            return Reading(report.rpartition(": ")[2] or "it cannot be read")
        stated, changed = Stated(int(found[2]), int(found[3])), found[1] != found[4]
        if changed and length < stated.size:
            return Reading(CHANGED)
        if not changed and length >= stated.size + MAX_UNSTATED:
            return Reading(TOO_LONG)
        return Reading("", stated, changed)


@dataclass(frozen=True)
class PodFiles:
    """The files of one container, by paths relative to `folder`. Each call is one exec.

    A path must start with `/` or `./`. Calls raise `Unsupported` if the container lacks the tools.
    """

    client: PodClient
    pod: str
    container: str | None
    folder: str
    retries: Retries = field(default_factory=Retries)  # `survey` and the digests use these

    async def survey(self, root: str, on_file: Callable[[str, Stated], None]) -> Survey:
        """List the files at and below `root`. Without `find` in the container, none is listed."""
        return await self.retries.run(partial(self._survey, root, on_file))

    async def _survey(self, root: str, on_file: Callable[[str, Stated], None]) -> Survey:
        unfinished = b""

        async def parse(data: bytes | bytearray) -> None:
            nonlocal unfinished
            *lines, unfinished = (unfinished + data).split(b"//\n")
            unfinished = unfinished[:_MAX_TEXT]
            for found in filter(None, map(_LISTED.fullmatch, lines)):
                on_file(fsdecode(found[3]), Stated(int(found[1]), int(found[2])))

        async with self._run(cpscripts.SURVEY, [root]) as sections:
            clock = re.match(r"[0-9]{1,20}", await sections.next_text())
            await sections.copy_next(parse)
            return Survey(int(clock[0]) if clock else 0, not await sections.next_text())

    async def digests(self, starts: Sequence[tuple[str, int]]) -> list[Digest | None]:
        """For each path and length, the digest of that much of the file, if it can be read."""
        arguments = [word for path, length in starts for word in (str(length), path)]
        results = map(
            _DIGESTED.fullmatch, await self._texts(cpscripts.DIGEST, arguments, len(starts))
        )
        return [Digest(found[1], int(found[2])) if found else None for found in results]

    @asynccontextmanager
    async def read(self, paths: Sequence[str], offset: int = 0) -> AsyncIterator[FileReader]:
        async with self._run(cpscripts.READ, [str(MAX_UNSTATED), str(offset), *paths]) as sections:
            yield FileReader(sections, offset)

    async def tar_from(
        self,
        offset: int,
        arguments: Sequence[str],
        sink: Callable[[bytes], Awaitable[object]],
        complaints: OutputHead,
    ) -> int:
        """Run tar, pass its output from `offset` on to `sink`, and return its exit code."""
        skipped = divmod(offset, MiB) if offset > _TAIL_REACH else (0, offset)
        async with self._run(cpscripts.TAR_FROM, [*map(str, skipped), *arguments]) as sections:
            await sections.copy_next(sink)
            report = OutputHead(complaints.limit + 8)
            await sections.copy_next(report.add)
        text, _, code = report.rpartition(b"\n")
        await complaints.add(text if code.isdigit() else report)
        return int(code) if code.isdigit() else 2

    async def tar_digest(self, arguments: Sequence[str]) -> str:
        """The MD5 of the whole of tar's output."""
        return (await self._texts(cpscripts.TAR_DIGEST, arguments, 1))[0][:32]

    async def _texts(self, script: str, arguments: Sequence[str], count: int) -> list[str]:
        async def attempt() -> list[str]:
            async with self._run(script, arguments) as sections:
                return [await sections.next_text() for _ in range(count)]

        return await self.retries.run(attempt)

    @asynccontextmanager
    async def _run(self, script: str, arguments: Sequence[str]) -> AsyncIterator[_Sections]:
        word = secrets.token_hex(12)
        argv = ["sh", "-c", script, "sh", word, self.folder, *arguments]
        marker = 2 * word.encode()
        stderr, stderr_ended = OutputHead(), trio.Event()
        began = False
        async with (
            self.client.command(self.pod, self.container, argv, Stdio()) as process,
            background() as nursery,
        ):
            assert process.stdout
            nursery.start_soon(copy_output, process.stderr, stderr.add, stderr_ended)
            sections = _Sections(CheckedOutput(process.stdout, process), marker)
            with explaining_missing("sh"):
                try:
                    await sections.next_text()
                    began = True
                    yield sections
                    await process.wait()  # leaving earlier is audited as a disconnect
                    return
                except EOFError:
                    code = await process.wait()
            await stderr_ended.wait()
        if not began and (code in (126, 127) or not marker.startswith(sections.unread)):
            raise Unsupported(str(stderr.failure("sh", code)))
        raise stderr.failure("sh", code) if code else NoExitCode("the copy was cut short")


@contextmanager
def explaining_missing(program: str) -> Iterator[None]:
    """If the block's error says that `program` was not found, add that cp needs it."""
    try:
        yield
    except StreamError as error:
        text = str(error).lower()
        if re.search(rf"\b{program}\b", text) and ("not found" in text or "no such file" in text):
            raise Unsupported(f"the container has no {program}, which cp needs: {error}") from None
        raise
