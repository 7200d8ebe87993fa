"""The server's account of its sessions: their number, the audit log and the metrics."""

import logging

from ..errors import Refused
from ..request import Request
from ..settings import Settings
from .audit import AuditLog
from .metrics import Metrics

logger = logging.getLogger(__name__)

_MAX_MESSAGE = 1024  # characters, in the audit log


class Ledger:
    """What must be counted for the whole server, however many workers come and go.

    The server owns it, and closes it after its worker has stopped. Its methods take only plain
    values and never wait. Each `admit` that succeeds must be followed by one `record_end`.
    """

    def __init__(self, settings: Settings) -> None:
        self._max_sessions = settings.max_sessions
        self._sessions = 0
        self._metrics = Metrics()
        self._audit = AuditLog(settings.audit_log) if settings.audit_log else None

    def close(self) -> None:
        if self._audit:
            self._audit.close()

    def admit(self, request: Request) -> None:
        """Raises `Refused` if there is no room for the session, or it cannot be audited."""
        if self._sessions >= self._max_sessions:
            raise Refused(429, f"too many sessions: the limit is {self._max_sessions}")
        if why := self._write_audit(request, "started"):
            raise Refused(503, f"the audit log cannot be written: {why}")
        self._sessions += 1
        self._metrics.active.labels(request.verb).inc()

    def record_start(self, request: Request, seconds: float) -> None:
        self._metrics.start_latency.labels(request.verb).observe(seconds)

    def count_bytes(self, request: Request, bytes_in: int, bytes_out: int) -> None:
        self._metrics.bytes.labels(request.verb, "in").inc(bytes_in)
        self._metrics.bytes.labels(request.verb, "out").inc(bytes_out)

    def record_end(self, request: Request, outcome: str, message: str, **details: object) -> None:
        """`details` are further fields of the audit line."""
        verb = request.verb
        self._sessions -= 1
        self._metrics.active.labels(verb).dec()
        self._metrics.sessions.labels(verb, request.transport, request.protocol, outcome).inc()
        self._write_audit(request, outcome, message=message[:_MAX_MESSAGE], **details)
        logger.log(
            logging.WARNING if message else logging.DEBUG,
            "%s in %s/%s by %s %s",
            *(verb, request.namespace, request.pod, request.user),
            f"failed: {message}" if message else outcome,
        )

    def count_refusal(self, reason: str) -> None:
        """For a refused connection that is not worth an audit line."""
        self._metrics.refusals.labels(reason).inc()

    def record_refusal(self, request: Request, reason: str, message: str) -> None:
        self.count_refusal(reason)
        self._write_audit(request, "refused", reason=reason, message=message[:_MAX_MESSAGE])

    def render_metrics(self, live_tasks: int) -> bytes:
        self._metrics.tasks.set(live_tasks)
        return self._metrics.render()

    def _write_audit(self, request: Request, outcome: str, **details: object) -> str | None:
        """Return None, or the reason why the line could not be written."""
        if self._audit:
            try:
                self._audit.write(request, outcome, **details)
            except OSError as error:
                logger.error(
                    "cannot write the %s line of %s to %s: %s",
                    *(outcome, request.id, self._audit.path, error.strerror),
                )
                return error.strerror
        return None
