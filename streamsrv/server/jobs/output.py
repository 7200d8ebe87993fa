"""A named job's output: writing it to the spool, and telling readers where it is."""

import trio

from streamsrv.common import limits
from streamsrv.common.errors import StreamError
from streamsrv.common.tasks import Notifier
from streamsrv.protocols.remotecommand import Stream

from .calls import Extent, Renew, WaitForOutput
from .spool import OUTPUTS, Spool, Write
from .store import JobFolder, on_job_disk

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
    """The spool of one job, with its files. The job owns it, and one task appends to each stream.

    `changed` is notified when there is more output, when `is_blocked` changes, and at the end.
    """

    def __init__(self, spool: Spool, folder: JobFolder, *, is_terminal: bool) -> None:
        self.spool = spool
        self.is_complete = False
        self.changed = Notifier()
        self._folder = folder
        self._is_terminal = is_terminal
        self._blocked: set[Stream] = set()
        self._writing = trio.Lock()
        self._was_read = Notifier()
        self._reserved_until = 0.0  # until then, only a resumable client's reading makes room
        self._paced_until = 0.0

    @property
    def is_blocked(self) -> bool:
        return bool(self._blocked)

    async def append(self, stream: Stream, data: bytes | bytearray, pipe: int | None) -> None:
        """Returns when all of `data` is in the spool, which may have to wait for a reader.

        If the stream is busy, more of it may be taken straight from `pipe`.
        """
        rest, written = memoryview(data), 0
        if len(data) < _BULK or self.spool.held < _SMALL_SPOOL:  # whose write may be tried again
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
                    self._blocked.discard(stream)
                    self.changed.notify()
                elif not write.drops:
                    await self._wait_for_room(stream)
        finally:
            self._blocked.discard(stream)
        kept = self.spool.streams[stream]
        while kept.end - kept.read > _TERMINAL_LEAD and trio.current_time() < self._paced_until:
            with trio.move_on_at(self._paced_until):
                await self._was_read.wait()

    def complete(self) -> None:
        self.is_complete = True
        self.changed.notify()

    async def wait_for(self, call: WaitForOutput) -> Extent:
        if call.reader == "owner":
            self._mark_read(call.stream, call.offset)
            self._keep_pace()
        elif call.reader == "watcher" and trio.current_time() > self._reserved_until:
            self._mark_read(call.stream, call.offset)
        while self.spool.streams[call.stream].end <= call.offset and not self.is_complete:
            await self.changed.wait()
        return self.spool.extent(call.stream, call.offset, is_complete=self.is_complete)

    def renew(self, call: Renew) -> None:
        self._reserved_until = trio.current_time() + call.seconds
        for stream, offset in zip(OUTPUTS, (call.stdout, call.stderr), strict=True):
            self._mark_read(stream, offset)
        self._keep_pace()

    def _longest_write(self) -> int:
        """Readers hear of a write only afterwards, so writes grow with what there is to read."""
        return self.spool.held // _SMALL_SPOOL * _SMALL_SPOOL // 2

    def _keep_pace(self) -> None:
        if self._is_terminal:
            self._paced_until = trio.current_time() + _READING_TIMEOUT

    def _mark_read(self, stream: Stream, offset: int) -> None:
        self.spool.mark_read(stream, offset)
        self._was_read.notify()

    async def _wait_for_room(self, stream: Stream) -> None:
        if stream not in self._blocked:
            self._blocked.add(stream)
            self.changed.notify()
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
            self.spool.clear()
            await on_job_disk(folder.remove_output)
            raise StreamError(f"its output cannot be stored: {error.strerror}") from None
