"""Writing the audit log from a thread, so that a slow disk never blocks the event loop."""

import logging
import threading
from contextlib import closing, suppress
from dataclasses import dataclass, field
from queue import SimpleQueue

import trio

from streamsrv.common import limits
from .audit import AuditLine, AuditLog

logger = logging.getLogger(__name__)

WRITE_TIMEOUT = 5
FLUSH_TIMEOUT = 1
MAX_BACKLOG = 16 * limits.MiB


@dataclass
class _QueuedLine:
    """A line on its way to the disk. `done` is set once it is written, or has an `error`."""

    line: AuditLine
    done: trio.Event = field(default_factory=trio.Event)
    error: str | None = None


class AuditQueue:
    """The lines that wait for the audit log's thread, in order. The ledger owns it.

    While the queue `is_full`, no session is admitted and refusals are only counted. The end of an
    open session is always queued, so the backlog is bounded by `MAX_BACKLOG` and `--max-sessions`.
    """

    def __init__(self, log: AuditLog) -> None:
        self._lines: SimpleQueue[_QueuedLine | None] = SimpleQueue()
        self._backlog = 0
        self._last: _QueuedLine | None = None
        # The thread is started now, as none may be available when a session ends. It is a daemon,
        # so that a stuck disk does not keep the server from exiting.
        arguments = log, trio.lowlevel.current_trio_token()
        threading.Thread(target=self._write_all, args=arguments, daemon=True).start()

    @property
    def is_full(self) -> bool:
        return self._backlog > MAX_BACKLOG

    def add(self, line: AuditLine) -> _QueuedLine:
        """Queue a line. If it cannot be written, the server's log says so."""
        self._backlog += len(line.text)
        self._last = queued = _QueuedLine(line)
        self._lines.put(queued)
        return queued

    async def write(self, line: AuditLine) -> str | None:
        """Return None once the line is in the file, or else the reason why it is not."""
        if self.is_full:
            return "the disk is too slow"
        queued = self.add(line)
        with trio.move_on_after(WRITE_TIMEOUT):
            await queued.done.wait()
            return queued.error
        return f"the disk did not answer within {WRITE_TIMEOUT} s"

    async def flush(self, timeout: float = FLUSH_TIMEOUT) -> None:
        if self._last:
            with trio.move_on_after(timeout):
                await self._last.done.wait()

    async def aclose(self) -> None:
        self._lines.put(None)
        with trio.CancelScope(shield=True):
            await self.flush(WRITE_TIMEOUT)
        if self._backlog:
            logger.error("%d bytes of the audit log may be lost: the disk is stuck", self._backlog)

    def _write_all(self, log: AuditLog, token: trio.lowlevel.TrioToken) -> None:
        """Runs in the thread, which owns `log`."""
        with closing(log), suppress(trio.RunFinishedError):
            while queued := self._lines.get():
                try:
                    log.append(queued.line)
                except OSError as error:
                    queued.error = error.strerror or str(error)
                token.run_sync_soon(self._finish, queued)

    def _finish(self, queued: _QueuedLine) -> None:
        self._backlog -= len(queued.line.text)
        if self._last is queued:
            self._last = None
        queued.done.set()
