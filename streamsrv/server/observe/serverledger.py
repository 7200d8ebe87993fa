"""The server's account of its sessions: their number, the audit log and the metrics."""

import logging
from collections import Counter
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass, replace

import trio

from streamsrv.common.errors import Refused
from streamsrv.server.request import Request
from .audit import AuditLog, audit_line, ending_line
from .auditqueue import AuditQueue
from .ledger import JOB_VERB, SESSION_VERBS, TICKET_VERB, Ending, Ledger, Usage
from .metrics import Metrics
from .refusals import RefusalAudit

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class LedgerEntry:
    """One session or job, from its admission until its release."""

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

    def __init__(self, max_sessions: int, node: str = "", *, must_audit: bool = False) -> None:
        """With `must_audit`, sessions are refused until `keep_auditing` runs."""
        self.metrics = Metrics()
        self.on_admit: Callable[[Request], None] = lambda request: None
        self._max_sessions = max_sessions
        self.node = node  # until a session brings the cluster's name for it
        self._must_audit = must_audit
        self._audit: AuditQueue | None = None
        self._refusals: RefusalAudit | None = None
        self._sessions: dict[str, LedgerEntry] = {}
        self._job_ids: set[str] = set()  # those of `_sessions` that are jobs

    @property
    def open_entries(self) -> list[LedgerEntry]:
        """The sessions and jobs that have no outcome yet, oldest first."""
        return [session for session in self._sessions.values() if not session.has_ended]

    def holds(self, session_id: str) -> bool:
        return session_id in self._sessions

    async def keep_auditing(self, log: AuditLog, task_status: trio.TaskStatus[None]) -> None:
        """Takes ownership of `log`."""
        async with aclosing(AuditQueue(log)) as self._audit:
            self._refusals = RefusalAudit(self._audit, self._on_this_node)
            task_status.started()
            await self._refusals.keep_summarising()

    async def admit(self, request: Request) -> None:
        self._check_is_auditing()
        self.node = request.node or self.node
        if request.verb == JOB_VERB:
            self._job_ids.add(request.id)
        elif len(self._sessions) - len(self._job_ids) >= self._max_sessions:
            raise Refused(429, f"too many sessions: the limit is {self._max_sessions}")
        self._sessions[request.id] = LedgerEntry(request, trio.current_time())
        if request.verb == TICKET_VERB:
            return
        if self._audit and (why := await self._audit.write(audit_line(request, "started"))):
            self.release(request.id)
            raise Refused(503, f"the audit log cannot be written: {why}")
        self.on_admit(request)

    async def record_operator(self, request: Request, session_id: str) -> None:
        """Audit what an operator does to a session. Raises `Refused` if that cannot be done."""
        self._check_is_auditing()
        line = audit_line(request, "completed", session=session_id)
        if self._audit and (why := await self._audit.write(line)):
            raise Refused(503, f"the audit log cannot be written: {why}")

    def record_start(self, session_id: str, seconds: float, toolbox: bool) -> None:
        if session := self._sessions.get(session_id):
            session.toolbox = toolbox
            self.metrics.start_latency.labels(session.request.verb).observe(seconds)

    def count_bytes(self, session_id: str, bytes_in: int, bytes_out: int) -> None:
        if session := self._sessions.get(session_id):
            if (verb := session.request.verb) != JOB_VERB:  # a job's clients count its bytes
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
        if self._audit and request.verb != TICKET_VERB:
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
        active = Counter(entry.request.verb for entry in self.open_entries)
        for verb in SESSION_VERBS:
            self.metrics.active.labels(verb).set(active[verb])
        self.metrics.running_jobs.set(active[JOB_VERB])
        self.metrics.spool_bytes.set(usage.spool_bytes)
        self.metrics.tasks.set(usage.tasks)
        self.metrics.buffer_bytes.set(usage.buffer_bytes)
        return await self.metrics.render()

    def _check_is_auditing(self) -> None:
        if self._must_audit and not self._audit:
            raise Refused(503, "the audit log cannot be opened; see the server's log")

    def _on_this_node(self, request: Request) -> Request:
        return replace(request, node=request.node or self.node)
