"""Every session's life: admission, its one result, the idle timeout and shutdown."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import trio

from .. import limits
from ..errors import Refused, StreamError
from ..observe.audit import AuditLog, Entry
from ..observe.metrics import Metrics
from ..protocols.status import Exited, Failed
from ..settings import Settings
from ..tasks import Notifier
from ..transport.connection import Connection
from .memory import Reclaimer

logger = logging.getLogger(__name__)

_MAX_MESSAGE = 1024  # in the audit log
_LAST_WORDS_TIMEOUT = 2  # at shutdown, for clients to take their failure status


@dataclass(frozen=True, slots=True)
class Completed:
    """The session reached its own end, and that has no exit code."""


@dataclass(frozen=True, slots=True)
class Disconnected:
    """The client left first."""


Result = Exited | Completed | Failed | Disconnected


class Session:
    def __init__(self, sessions: "Sessions", entry: Entry) -> None:
        self.sessions = sessions
        self.settings = sessions.settings
        self.entry = entry
        self.result: Result | None = None
        self.bytes_in = 0
        self.bytes_out = 0
        self.began = trio.current_time()
        self._counted = (0, 0)
        self._active_at = self.began
        self._ended = trio.Event()
        self._scopes: set[trio.CancelScope] = set()

    def end(self, result: Result) -> None:
        """The first result stands."""
        if self.result is None:
            self.result = result
            self._ended.set()
            for scope in self._scopes:
                scope.cancel()
            self.sessions.record_end(self, result)

    def fail(self, message: str) -> None:
        self.end(Failed(message))

    def follow(self, connection: Connection) -> None:
        """End when the connection does."""
        connection.on_end = lambda: self.end(
            Failed(str(connection.violation)) if connection.violation else Disconnected()
        )

    @property
    def patience(self) -> float:
        """A reader that has paused gets as long for the last bytes as for any others."""
        return max(self.settings.idle_timeout or math.inf, limits.CLOSE_TIMEOUT)

    async def close(self, connection: Connection) -> None:
        with trio.move_on_after(self.patience):
            await connection.close()

    async def wait(self) -> Result:
        await self._ended.wait()
        assert self.result
        return self.result

    @contextmanager
    def while_alive(self) -> Iterator[None]:
        """Cancel the block when the session ends."""
        with trio.CancelScope() as scope:
            if self.result:
                scope.cancel()
            self._scopes.add(scope)
            try:
                yield
            finally:
                self._scopes.discard(scope)

    @contextmanager
    def failing_on_error(self, context: str) -> Iterator[None]:
        """Turn an exception into the session's result."""
        try:
            yield
        except (StreamError, OSError) as error:
            self.fail(f"{context}: {error}")
        except Exception as error:
            logger.exception("session %s hit a bug", self.entry.id)
            self.fail(f"{context}: unexpected {type(error).__name__}; see the server's log")

    def tally(self) -> float:
        """Add the bytes carried since the last call to the metrics; return the time idle."""
        now, totals = trio.current_time(), (self.bytes_in, self.bytes_out)
        if totals != self._counted:
            for direction, total, counted in zip(("in", "out"), totals, self._counted, strict=True):
                self.sessions.metrics.bytes.labels(self.entry.verb, direction).inc(total - counted)
            self._counted, self._active_at = totals, now
        return now - self._active_at


class Sessions:
    def __init__(self, settings: Settings, workers: trio.Nursery) -> None:
        self.settings = settings
        self.workers = workers  # for what may outlive a connection
        self.metrics = Metrics()
        self._audit = AuditLog(settings.audit_log) if settings.audit_log else None
        self._active: set[Session] = set()
        self._busy = 0
        self._quieter = Notifier()
        self._closed = False

    def close(self) -> None:
        if self._audit:
            self._audit.close()

    @contextmanager
    def open(self, entry: Entry) -> Iterator[Session]:
        """Raises `Refused` if there is no room for the session, or no record of it can be kept."""
        if self._closed:
            raise Refused(503, "the server is shutting down")
        if len(self._active) >= self.settings.max_sessions:
            raise Refused(429, f"too many sessions: the limit is {self.settings.max_sessions}")
        if why := self._write_audit(entry, "started"):
            raise Refused(503, f"the audit log cannot be written: {why}")
        session = Session(self, entry)
        self._active.add(session)
        self.metrics.active.labels(entry.verb).inc()
        try:
            with self.busy():
                yield session
        finally:
            session.end(Disconnected())

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Mark work that shutdown should wait for."""
        self._busy += 1
        try:
            yield
        finally:
            self._busy -= 1
            self._quieter.notify()

    def record_refusal(self, entry: Entry, reason: str, message: str) -> None:
        self.metrics.refusals.labels(reason).inc()
        self._write_audit(entry, "refused", reason=reason, message=message[:_MAX_MESSAGE])

    def record_end(self, session: Session, result: Result) -> None:
        entry = session.entry
        outcome = {Failed: "failed", Disconnected: "disconnected"}.get(type(result), "completed")
        message = result.message if isinstance(result, Failed) else ""
        self._active.discard(session)
        session.tally()
        self.metrics.active.labels(entry.verb).dec()
        self.metrics.sessions.labels(entry.verb, entry.transport, entry.protocol, outcome).inc()
        self._write_audit(
            entry,
            outcome,
            exit_code=result.code if isinstance(result, Exited) else None,
            bytes_in=session.bytes_in,
            bytes_out=session.bytes_out,
            duration=round(trio.current_time() - session.began, 6),
            message=message[:_MAX_MESSAGE],
        )
        logger.log(
            logging.WARNING if message else logging.DEBUG,
            "%s in %s/%s by %s %s",
            *(entry.verb, entry.namespace, entry.pod, entry.user),
            f"failed: {message}" if message else outcome,
        )

    def _write_audit(self, entry: Entry, outcome: str, **details: object) -> str | None:
        """Return why the line could not be written, if so."""
        if self._audit:
            try:
                self._audit.write(entry, outcome, **details)
            except OSError as error:
                logger.error(
                    "cannot write the %s line of %s to %s: %s",
                    *(outcome, entry.id, self._audit.path, error.strerror),
                )
                return error.strerror
        return None

    def sweep(self) -> None:
        """One pass over all sessions is cheaper than a timer on each one's data path."""
        timeout = self.settings.idle_timeout
        for session in list(self._active):
            if session.tally() >= timeout > 0:
                session.fail(f"the session was idle for {timeout:g}s and timed out")

    async def keep_sweeping(self) -> None:
        reclaimer = Reclaimer()
        while True:
            await trio.sleep(min(1, self.settings.idle_timeout / 4 or 1))
            self.sweep()
            reclaimer.observe(self._busy)

    async def shut_down(self, grace: trio.CancelScope) -> None:
        """Let sessions run until `grace` is cancelled, then fail the rest."""
        self._closed = True
        with grace:
            await self._wait_until_quiet()
        for session in list(self._active):
            session.fail("the server is shutting down")
        with trio.move_on_after(_LAST_WORDS_TIMEOUT):
            await self._wait_until_quiet()

    async def _wait_until_quiet(self) -> None:
        while self._busy:
            await self._quieter.wait()
