"""What the supervisor lends to its workers, and takes back from one that has ended."""

import signal
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

import trio

from streamsrv.common.errors import NotFound, Unsupported
from streamsrv.server.control import messages
from streamsrv.server.control.runtimehost import RuntimeHost
from streamsrv.server.control.socket import WithDescriptors
from streamsrv.server.observe.ledger import Usage
from streamsrv.server.observe.logqueue import LogQueue
from streamsrv.server.runtime.base import Runtime
from streamsrv.server.runtime.oci.scratch import clean_up
from .parts import Parts
from .resources import Resources
from .scratch import ScratchRoot
from .workerprocess import WorkerProcess, installed_command


@dataclass
class _Loan:
    """All that one worker holds of the server's."""

    runtime: RuntimeHost | None
    scratch: Path | None
    session_ids: set[str] = field(default_factory=set)
    usage: Usage = Usage()  # noqa: RUF009
    dropped_log_lines: int = 0


class WorkerHost:
    """Answers the workers' messages. The supervisor owns it, and calls `take_back` for each worker.

    It has a `runtime` to lend if the pods are local, and otherwise a `scratch` folder.
    """

    def __init__(
        self,
        resources: Resources,
        parts: Parts,
        options: messages.WorkerOptions,
        log: LogQueue,
        runtime: Runtime | None,
        scratch: ScratchRoot | None,
        timers: trio.Nursery,
    ) -> None:
        self.command = installed_command()  # as of the last reload that has succeeded
        self._resources = resources
        self._ledger = resources.ledger
        self._parts = parts
        self._options = options
        self._log = log
        self._runtime = runtime
        self._scratch = scratch
        self._scratch_numbers = count()
        self._timers = timers  # for the timeouts of dead workers' commands
        self._loans: dict[WorkerProcess, _Loan] = {}
        self._own_dropped_log_lines = 0

    async def handle(self, worker: WorkerProcess, message: messages.Message) -> object:
        if isinstance(message, messages.Hello):
            return self._greet(worker, message)
        loan = self._loans[worker]
        match message:
            case messages.RuntimeMessage() if loan.runtime:
                return await loan.runtime.handle(message)
            case messages.RedeemToken(segments):
                return await self._resources.issuer.redeem_url(segments)
            case messages.IssueTicket(admitted, node_ip):
                return await self._resources.issuer.issue_ticket(admitted, node_ip)
            case messages.RedeemTicket(token):
                return await self._resources.issuer.redeem_ticket(token)
            case messages.IdentifySession(sighting):
                return await self._resources.identify(sighting)
            case messages.Heartbeat(usage, dropped):
                self._ledger.metrics.dropped_log_lines.inc(dropped - loan.dropped_log_lines)
                loan.usage, loan.dropped_log_lines = usage, dropped
                return self._total_usage().buffer_bytes - usage.buffer_bytes
            case messages.RenderMetrics(usage):
                loan.usage = usage
                return await self.render_metrics()
            case messages.Admit(request):
                loan.session_ids.add(request.id)
                await self._ledger.admit(request)
            case messages.RecordStart(session_id, seconds, toolbox):
                self._ledger.record_start(session_id, seconds, toolbox)
            case messages.CountBytes(session_id, bytes_in, bytes_out):
                self._ledger.count_bytes(session_id, bytes_in, bytes_out)
            case messages.RecordEnd(session_id, ending):
                self._ledger.record_end(session_id, ending)
            case messages.Release(session_id):
                loan.session_ids.discard(session_id)
                self._ledger.release(session_id)
            case messages.CountRefusal(reason):
                self._ledger.count_refusal(reason)
            case messages.RecordRefusal(request, reason, text):
                self._ledger.record_refusal(request, reason, text)
            case messages.Flush():
                await self._ledger.flush()
        return None

    async def render_metrics(self) -> bytes:
        dropped = self._log.dropped
        self._ledger.metrics.dropped_log_lines.inc(dropped - self._own_dropped_log_lines)
        self._own_dropped_log_lines = dropped
        return await self._ledger.render_metrics(self._total_usage())

    async def pass_on(self, call: messages.Dismiss | messages.Follow) -> object:
        for worker, loan in self._loans.items():
            if call.session_id in loan.session_ids:
                return await worker.control.call_for_descriptors(call)
        raise NotFound(f"the session {call.session_id} has ended")

    def count_sessions(self, worker: WorkerProcess) -> int:
        return len(self._loans[worker].session_ids)

    async def take_back(self, worker: WorkerProcess) -> None:
        """Fail the sessions that the worker has left open, and hang up their commands."""
        if not (loan := self._loans.pop(worker, None)):
            return
        for session_id in loan.session_ids:
            self._ledger.abandon(session_id, f"{worker.title} {worker.failure or 'has exited'}")
        policy = self._resources.settings.disconnect_signal
        if worker.role == "holder":  # its jobs will be reported as failed, so they must not go on
            policy = signal.SIGKILL
        if loan.runtime:
            await loan.runtime.close_all(policy, self._timers)
        if loan.scratch:
            await clean_up(loan.scratch, policy, self._timers)

    def _greet(self, worker: WorkerProcess, hello: messages.Hello) -> WithDescriptors:
        if messages.VERSION not in hello.versions:
            raise Unsupported("this release cannot work under the running one; restart the server")
        resources = self._resources
        scratch = None
        if self._scratch:
            scratch = self._scratch.path / str(next(self._scratch_numbers))
            scratch.mkdir(mode=0o700)
        runtime = RuntimeHost(self._runtime) if self._runtime else None
        self._loans[worker] = _Loan(runtime, scratch)
        worker.release = hello.release
        owner = resources.trust.owner if resources.trust and resources.tls_listener else None
        locks = [] if self._parts.state_lock is None else [self._parts.state_lock]
        config = messages.WorkerConfig(
            resources.settings, self._options, owner, scratch, has_state_lock=bool(locks)
        )
        listeners = [each.fileno() for each in resources.listeners if worker.role == "worker"]
        return WithDescriptors.copying(config, [*locks, *listeners])

    def _total_usage(self) -> Usage:
        usages = [loan.usage for loan in self._loans.values()]
        return Usage(
            trio.lowlevel.current_statistics().tasks_living + sum(u.tasks for u in usages),
            sum(usage.buffer_bytes for usage in usages),
            sum(usage.spool_bytes for usage in usages),
        )
