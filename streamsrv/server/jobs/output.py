"""A job's output: writing it to the spool, and telling readers where it is."""

import math

import trio

from streamsrv.common import limits
from streamsrv.common.errors import StreamError
from streamsrv.common.tasks import Notifier
from streamsrv.protocols.remotecommand import Stream
from streamsrv.server.unix.disk import on_job_disk
from .calls import Claim, Extent
from .ownership import Ownership
from .spool import Spool, Write
from .store import JobFolder

# Other jobs free shared space without telling this one, so a blocked job looks again this often.
_BLOCKED_POLL_INTERVAL = 1
# On a full disk, a job that holds less than this waits a moment for a larger one to fail first.
_SMALL_SPOOL = 1 * limits.MiB
_FULL_DISK_PAUSE = 1
_BULK = 32 * limits.KiB
# A terminal's output stays this close to a user who is reading it, or Ctrl-C would seem not to act.
_TERMINAL_LEAD = 256 * limits.KiB
_READING_TIMEOUT = 2


class JobOutput:
    """The spool of one job, with its files. The job owns it. One task appends to each stream."""

    def __init__(
        self, spool: Spool, folder: JobFolder, ownership: Ownership, *, is_terminal: bool
    ) -> None:
        self.spool = spool
        self._folder = folder
        self._ownership = ownership
        self._is_terminal = is_terminal
        self._is_complete = False
        self._grown = Notifier()
        self._blocked_since: dict[Stream, float] = {}
        self._writing = trio.Lock()
        self._was_read = Notifier()
        self._paced_until = 0.0

    @property
    def is_blocked(self) -> bool:
        return bool(self._blocked_since)

    @property
    def is_stuck(self) -> bool:
        since = max(self._blocked_since.values(), default=math.inf)
        return self._ownership.is_stuck(since, trio.current_time())

    def blocks(self, stream: Stream | None) -> bool:
        return stream is None or stream in self._blocked_since

    async def append(self, stream: Stream, data: bytes | bytearray, pipe: int | None) -> None:
        """Returns when all of `data` is in the spool, which may have to wait for a reader.

        If the stream is busy, more of it may be taken straight from `pipe`.
        """
        rest, written = memoryview(data), 0
        # A small spool's write may be tried again, and what was taken from the pipe would be lost.
        if len(data) < _BULK or self.spool.held < _SMALL_SPOOL:
            pipe = None
        try:
            while rest:
                async with self._writing:
                    most = len(rest) if pipe is None else max(len(rest), self._longest_write())
                    write = self.spool.plan(stream, most)
                    if write.size or write.drops:
                        written = await self._write(write, rest[: write.size], pipe)
                        self.spool.commit(write, written)
                if write.size:
                    rest = rest[written:]
                    self._blocked_since.pop(stream, None)
                    self._grown.notify()
                elif not write.drops:
                    await self._wait_for_room(stream)
        finally:
            self._blocked_since.pop(stream, None)
        kept = self.spool.streams[stream]
        while kept.end - kept.read > _TERMINAL_LEAD and trio.current_time() < self._paced_until:
            with trio.move_on_at(self._paced_until):
                await self._was_read.wait()

    def make_room(self, size: int) -> None:
        """Let the spool exceed its own limit by `size`, if that spares the command a wait."""
        if self.spool.overflow == "block":
            self.spool.limit += size
            self._was_read.notify()

    def complete(self) -> None:
        self._is_complete = True
        self.spool.close()
        self._grown.notify()

    async def remove(self) -> None:
        self.spool.clear()
        await on_job_disk(self._folder.remove_output)

    async def wait_for(self, stream: Stream, offset: int) -> None:
        while self.spool.streams[stream].end <= offset and not self._is_complete:
            await self._grown.wait()

    def extent(self, stream: Stream, offset: int) -> Extent:
        return self.spool.extent(stream, offset, is_complete=self._is_complete)

    def free(self, claim: Claim, stream: Stream, offset: int) -> None:
        kept = self.spool.streams[stream]
        is_keeping_up = offset > kept.read or offset == kept.end
        if self._ownership.free(claim, stream, offset):
            self._was_read.notify()
            if self._is_terminal and stream is Stream.STDOUT and is_keeping_up:
                self._paced_until = trio.current_time() + _READING_TIMEOUT

    def _longest_write(self) -> int:
        """Readers hear of a write only afterwards, so writes grow with what there is to read."""
        return self.spool.held // _SMALL_SPOOL * _SMALL_SPOOL // 2

    async def _wait_for_room(self, stream: Stream) -> None:
        self._blocked_since.setdefault(stream, trio.current_time())
        with trio.move_on_after(_BLOCKED_POLL_INTERVAL):
            await self._was_read.wait()

    async def _write(self, write: Write, data: memoryview, pipe: int | None) -> int:
        folder = self._folder
        try:
            try:
                return await on_job_disk(folder.write, write, data, pipe)
            except OSError:
                if self.spool.held >= _SMALL_SPOOL or pipe is not None:
                    raise
            await trio.sleep(_FULL_DISK_PAUSE)
            end = self.spool.streams[write.stream].end
            await on_job_disk(folder.truncate, write.stream, write.segment, end)
            return await on_job_disk(folder.write, write, data, None)
        except OSError as error:
            # The node and the other jobs need the space more than a job that has failed.
            await self.remove()
            raise StreamError(f"its output cannot be stored: {error.strerror}") from None
