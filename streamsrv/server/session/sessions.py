"""Sessions: their admission, their one outcome, the idle timeout and shutdown."""

import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

import trio

from streamsrv.common import limits
from streamsrv.common.errors import NotFound, Refused, StreamError
from streamsrv.common.tasks import Notifier
from streamsrv.protocols.status import Exited, Failed
from streamsrv.server.observe.followers import Followers
from streamsrv.server.observe.ledger import Ending, Ledger, Usage
from streamsrv.server.request import Request
from streamsrv.server.unix.descriptors import check_spare_descriptors
from streamsrv.wire.transport.budget import Account, Budget
from streamsrv.wire.transport.connection import Connection
from .memory import Reclaimer
from .outcomes import Disconnected, Dismissed, Forbidden, Outcome, failure_of

logger = logging.getLogger(__name__)

_SHUTTING_DOWN = "the server is shutting down"
_FINAL_STATUS_TIMEOUT = 2  # at shutdown, for clients to receive their failure status
_DISMISSAL_TIMEOUT = 1  # for a resumable client to confirm that it will not come back
# A session is refused unless this many descriptors are free, so that it does not run out of them
# halfway, and so that open sessions, metrics and calls to the runtime still find some.
_SPARE_DESCRIPTORS = 16


class Session:
    """An admitted exec, attach, run, port-forward or logs request.

    The request's handler owns it, through `Sessions.open`. Anyone may call `end` at any time,
    and the first call decides the outcome. Whoever carries its data adds to the byte counts.
    """

    def __init__(
        self, request: Request, ledger: Ledger, budget: Budget, idle_timeout: float
    ) -> None:
        self.request = request
        self.budget = budget
        self.held = Account(budget, request.command_size)  # for what lasts as long as the session
        self.outcome: Outcome | None = None
        self.ended_at = math.inf
        self.bytes_in = 0
        self.bytes_out = 0
        self.ports = list(request.ports)  # over SPDY, a port-forward names its ports as it goes
        # A client that has paused gets as long to read the last bytes as to read any others.
        self.close_timeout = max(idle_timeout or math.inf, limits.CLOSE_TIMEOUT)
        self.followers = Followers()
        self.tell_dismissal: Callable[[Outcome], Awaitable[None]] | None = None
        self._ledger = ledger
        self._ended = trio.Event()
        self._uses_toolbox = False
        self._reported = (0, 0)
        self._began = self._active_at = trio.current_time()
        self._scopes: set[trio.CancelScope] = set()

    def end(self, outcome: Outcome) -> None:
        if self.outcome:
            return
        self.outcome, self.ended_at = outcome, trio.current_time()
        self._ended.set()
        self.followers.close()
        for scope in self._scopes:
            scope.cancel()
        self.report_bytes()
        ending = Ending(
            _name_of(outcome),
            outcome.message if isinstance(outcome, Failed) else "",
            exit_code=outcome.code if isinstance(outcome, Exited) else None,
            ports=self.ports,
            bytes_in=self.bytes_in,
            bytes_out=self.bytes_out,
            duration=round(trio.current_time() - self._began, 6),
            toolbox=self._uses_toolbox,
        )
        if isinstance(outcome, Forbidden):
            self._ledger.record_refusal(self.request, "forbidden", outcome.message)
        self._ledger.record_end(self.request.id, ending)

    def fail(self, message: str) -> None:
        self.end(Failed(message))

    async def dismiss(self, why: str) -> None:
        outcome = Dismissed(why)
        try:
            if self.tell_dismissal:
                with trio.move_on_after(_DISMISSAL_TIMEOUT):
                    await self.tell_dismissal(outcome)
        finally:
            self.end(outcome)

    def end_with(self, connection: Connection) -> None:
        """Have the session end when `connection` does."""
        connection.on_end = lambda: self.end(
            Failed(str(connection.violation)) if connection.violation else Disconnected()
        )

    async def wait_audited(self) -> None:
        """Call it before telling the client the outcome, so that the audit log has it first."""
        await self._ledger.flush()

    async def close(self, connection: Connection) -> None:
        with trio.move_on_after(self.close_timeout):
            await connection.close()

    async def wait(self) -> Outcome:
        await self._ended.wait()
        assert self.outcome
        return self.outcome

    @contextmanager
    def while_active(self) -> Iterator[None]:
        """Cancel the block when the session ends."""
        with trio.CancelScope() as scope:
            if self.outcome:
                scope.cancel()
            self._scopes.add(scope)
            try:
                yield
            finally:
                self._scopes.discard(scope)

    @contextmanager
    def failing_on_error(self, context: str) -> Iterator[None]:
        """Turn an exception in the block into a failure whose message starts with `context`."""
        try:
            yield
        except (StreamError, OSError) as error:
            self.end(failure_of(error, f"{context}: "))
        except Exception:
            logger.exception("session %s hit a bug", self.request.id)
            self.fail(f"{context}: unexpected error; see the server's log")

    def record_start(self, *, uses_toolbox: bool) -> None:
        """Call it when the session's command is running."""
        self._uses_toolbox = uses_toolbox
        self._ledger.record_start(self.request.id, trio.current_time() - self._began, uses_toolbox)

    def report_bytes(self) -> float:
        """Tell the ledger of the bytes carried so far. Returns the time idle."""
        now = trio.current_time()
        if (totals := (self.bytes_in, self.bytes_out)) != self._reported:
            self._ledger.count_bytes(self.request.id, *totals)
            self._reported, self._active_at = totals, now
        return now - self._active_at


def _name_of(outcome: Outcome) -> str:
    """The value of `outcome` in the audit log and the metrics."""
    if isinstance(outcome, Failed):
        return "failed"
    return "disconnected" if isinstance(outcome, Disconnected) else "completed"


class Sessions:
    """The sessions of one worker, which owns this object and runs `keep_sweeping`."""

    def __init__(self, ledger: Ledger, budget: Budget, idle_timeout: float) -> None:
        self._ledger = ledger
        self.budget = budget
        self._idle_timeout = idle_timeout
        self._open: dict[str, Session] = {}
        self._busy = 0  # how many handlers and attachments shutdown must wait for
        self._less_busy = Notifier()
        self._shutting_down = False

    @property
    def usage(self) -> Usage:
        return Usage(trio.lowlevel.current_statistics().tasks_living, self.budget.used)

    def check_available(self, descriptors: int = _SPARE_DESCRIPTORS) -> None:
        """Raises `Refused` if this worker can take no session, whatever the server's limits say."""
        if self._shutting_down:
            raise Refused(503, _SHUTTING_DOWN)
        try:
            check_spare_descriptors(descriptors)
        except OSError as error:
            raise Refused(503, f"the server cannot take a session now: {error.strerror}") from None

    @asynccontextmanager
    async def open(self, request: Request) -> AsyncIterator[Session]:
        """Raises `Refused` if the session is not admitted. Leaving the block ends the session."""
        self.check_available()
        session = Session(request, self._ledger, self.budget, self._idle_timeout)
        self._open[request.id] = session
        try:
            with self.delaying_shutdown():
                await self._ledger.admit(request)
                yield session
        finally:
            self._open.pop(request.id, None)
            session.end(Disconnected())
            session.held.close()
            self._ledger.release(request.id)

    async def dismiss(self, session_id: str, why: str) -> None:
        await self._find(session_id).dismiss(why)

    def follow(self, session_id: str) -> int:
        """See `Followers.add`."""
        return self._find(session_id).followers.add()

    def _find(self, session_id: str) -> Session:
        if not (session := self._open.get(session_id)) or session.outcome:
            raise NotFound(f"the session {session_id} has ended")
        return session

    @contextmanager
    def delaying_shutdown(self) -> Iterator[None]:
        """Shutdown waits for the block, which may outlast its session, as for a session."""
        self._busy += 1
        try:
            yield
        finally:
            self._busy -= 1
            self._less_busy.notify()

    def sweep(self) -> None:
        """Bring the byte metrics up to date, and fail the sessions that have been idle too long."""
        timeout = self._idle_timeout
        for session in self._open.values():
            if session.outcome:
                continue
            idle_time = session.report_bytes()
            if timeout > 0 and idle_time >= timeout:
                session.fail(f"the session was idle for {timeout:g}s and timed out")

    async def keep_sweeping(self) -> None:
        """One periodic pass costs less than moving a timer for every frame of every session."""
        reclaimer = Reclaimer()
        while True:
            await trio.sleep(min(1, self._idle_timeout / 4 or 1))
            self.sweep()
            reclaimer.observe(self._busy)

    def stop_admitting(self) -> None:
        self._shutting_down = True

    async def shut_down(self, grace: trio.CancelScope) -> None:
        """Admit no more sessions, let the open ones run until `grace` ends, then fail the rest."""
        self.stop_admitting()
        with grace:
            await self.wait_until_idle()
        await self.fail_all(_SHUTTING_DOWN)

    async def fail_all(self, why: str) -> None:
        """Admit no more sessions, fail the open ones, and give their clients time to hear of it."""
        self.stop_admitting()
        for session in self._open.values():
            session.fail(why)
        with trio.move_on_after(_FINAL_STATUS_TIMEOUT):
            await self.wait_until_idle()

    async def wait_until_idle(self) -> None:
        while self._busy:
            await self._less_busy.wait()
