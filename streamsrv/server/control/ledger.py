"""The supervisor's ledger, as a worker reaches it. `WorkerHost` is the other end."""

from contextlib import closing, suppress
from pathlib import Path

from streamsrv.common.errors import StreamError
from streamsrv.server.observe.audit import AuditLine, AuditLog, ending_line
from streamsrv.server.observe.ledger import JOB_VERB, TICKET_VERB, Ending, Ledger, Usage
from streamsrv.server.observe.refusals import cut
from streamsrv.server.request import Request
from . import messages
from .socket import ControlSocket


class RemoteLedger(Ledger):
    """A worker's way to the ledger. The worker process owns it.

    If the supervisor is killed, the ends of the open sessions can no longer be reported. They are
    kept instead, and the worker calls `audit_unreported` just before it exits.
    """

    def __init__(self, control: ControlSocket, audit_log: Path | None) -> None:
        self._control = control
        self._audit_log = audit_log
        self._audited: dict[str, Request] = {}
        self._unreported: list[AuditLine] = []

    async def admit(self, request: Request) -> None:
        if self._audit_log and request.verb != TICKET_VERB:
            await self._control.call(messages.Admit(request))
            self._audited[request.id] = request
            return
        message = messages.Admit(cut(request))
        if request.verb == JOB_VERB:  # only the audit log could refuse a job
            self._control.notify(message)
        else:
            await self._control.call(message)

    def record_start(self, session_id: str, seconds: float, toolbox: bool) -> None:
        self._control.notify(messages.RecordStart(session_id, seconds, toolbox))

    def count_bytes(self, session_id: str, bytes_in: int, bytes_out: int) -> None:
        self._control.notify(messages.CountBytes(session_id, bytes_in, bytes_out))

    def record_end(self, session_id: str, ending: Ending) -> None:
        self._control.notify(messages.RecordEnd(session_id, ending))
        if (request := self._audited.pop(session_id, None)) and self._control.closed.is_set():
            self._unreported.append(ending_line(request, ending))

    def release(self, session_id: str) -> None:
        self._control.notify(messages.Release(session_id))

    def count_refusal(self, reason: str) -> None:
        self._control.notify(messages.CountRefusal(reason))

    def record_refusal(self, request: Request, reason: str, message: str) -> None:
        if self._audit_log:
            self._control.notify(messages.RecordRefusal(cut(request), reason, message))
        else:
            self.count_refusal(reason)

    async def flush(self) -> None:
        if self._audit_log:
            with suppress(StreamError):
                await self._control.call(messages.Flush(), timeout=2)

    async def render_metrics(self, usage: Usage) -> bytes:
        text: bytes = await self._control.call(messages.RenderMetrics(usage), bytes)
        return text

    def audit_unreported(self) -> None:
        """This blocks, so call it when nothing else is left to do."""
        if self._audit_log and self._unreported:
            with suppress(OSError), closing(AuditLog(self._audit_log)) as log:
                for line in self._unreported:
                    log.append(line)
