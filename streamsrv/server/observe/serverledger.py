"""The server's account of its sessions: their number, the audit log and the metrics."""

import logging
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

import trio

from streamsrv.common.errors import Refused
from streamsrv.common.tasks import background
from streamsrv.server.request import Request
from streamsrv.server.settings import Settings
from .audit import AuditLog, audit_line, ending_line
from .auditqueue import AuditQueue
from .ledger import JOB_VERB, SESSION_VERBS, Ending, Ledger, Usage
from .metrics import Metrics
from .refusals import RefusalAudit

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class _OpenSession:
    """One session, from its admission until its release."""

    request: Request
    began: float
    bytes_in: int = 0
    bytes_out: int = 0
    toolbox: bool = False
    has_ended: bool = False


class ServerLedger(Ledger):
    """The one true ledger. The server owns it, and it outlives every worker.

    A report about a session that it does not hold is ignored: that session was refused.
    """

    def __init__(
        self, max_sessions: int, audit: AuditQueue | None, refusals: RefusalAudit | None
    ) -> None:
        self.metrics = Metrics()
        self._max_sessions = max_sessions
        self._audit = audit
        self._refusals = refusals
        self._sessions: dict[str, _OpenSession] = {}
        self._job_ids: set[str] = set()  # those of `_sessions` that are jobs

    async def admit(self, request: Request) -> None:
        if request.verb == JOB_VERB:
            self._job_ids.add(request.id)
        elif len(self._sessions) - len(self._job_ids) >= self._max_sessions:
            raise Refused(429, f"too many sessions: the limit is {self._max_sessions}")
        self._sessions[request.id] = _OpenSession(request, trio.current_time())
        if self._audit and (why := await self._audit.write(audit_line(request, "started"))):
            self.release(request.id)
            raise Refused(503, f"the audit log cannot be written: {why}")

    def record_start(self, session_id: str, seconds: float, toolbox: bool) -> None:
        if session := self._sessions.get(session_id):
            session.toolbox = toolbox
            self.metrics.start_latency.labels(session.request.verb).observe(seconds)

    def count_bytes(self, session_id: str, bytes_in: int, bytes_out: int) -> None:
        if session := self._sessions.get(session_id):
            verb = session.request.verb
            self.metrics.bytes.labels(verb, "in").inc(bytes_in - session.bytes_in)
            self.metrics.bytes.labels(verb, "out").inc(bytes_out - session.bytes_out)
            session.bytes_in, session.bytes_out = bytes_in, bytes_out

    def record_end(self, session_id: str, ending: Ending) -> None:
        if not (session := self._sessions.get(session_id)) or session.has_ended:
            return
        request, session.has_ended = session.request, True
        if request.verb == JOB_VERB:
            self.metrics.jobs.labels(ending.outcome).inc()
        else:
            labels = request.verb, request.transport, request.protocol, ending.outcome
            self.metrics.sessions.labels(*labels).inc()
        if self._audit:
            self._audit.add(ending_line(request, ending))
        logger.log(
            logging.WARNING if ending.message else logging.DEBUG,
            "%s in %s/%s by %s %s",
            *(request.verb, request.namespace, request.pod, request.user),
            f"failed: {ending.message}" if ending.message else ending.outcome,
        )

    def release(self, session_id: str) -> None:
        self._sessions.pop(session_id, None)
        self._job_ids.discard(session_id)

    def abandon(self, session_id: str, why: str) -> None:
        """Fail and release a session whose worker has died, with the bytes that it had reported."""
        if session := self._sessions.get(session_id):
            ending = Ending(
                "failed",
                why,
                ports=session.request.ports,
                bytes_in=session.bytes_in,
                bytes_out=session.bytes_out,
                duration=round(trio.current_time() - session.began, 6),
                toolbox=session.toolbox,
            )
            self.record_end(session_id, ending)
            self.release(session_id)

    def count_refusal(self, reason: str) -> None:
        self.metrics.refusals.labels(reason).inc()

    def record_refusal(self, request: Request, reason: str, message: str) -> None:
        self.count_refusal(reason)
        if self._refusals:
            self._refusals.record(request, reason, message)

    async def flush(self) -> None:
        if self._audit:
            await self._audit.flush()

    async def render_metrics(self, usage: Usage) -> bytes:
        active = Counter(s.request.verb for s in self._sessions.values() if not s.has_ended)
        for verb in SESSION_VERBS:
            self.metrics.active.labels(verb).set(active[verb])
        self.metrics.running_jobs.set(active[JOB_VERB])
        self.metrics.spool_bytes.set(usage.spool_bytes)
        self.metrics.tasks.set(usage.tasks)
        self.metrics.buffer_bytes.set(usage.buffer_bytes)
        return await self.metrics.render()


@asynccontextmanager
async def open_ledger(settings: Settings) -> AsyncIterator[ServerLedger]:
    """Raises `OSError` if the audit log cannot be opened."""
    async with AsyncExitStack() as stack:
        audit = refusals = None
        if settings.audit_log:
            audit = AuditQueue(AuditLog(settings.audit_log))
            stack.push_async_callback(audit.aclose)
            refusals = RefusalAudit(audit)
            (await stack.enter_async_context(background())).start_soon(refusals.keep_summarising)
        ledger = ServerLedger(settings.max_sessions, audit, refusals)
        ledger.metrics.buffer_budget.set(settings.buffer_budget)
        yield ledger
