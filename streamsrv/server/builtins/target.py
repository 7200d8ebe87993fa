"""The container that a built-in command was sent to, and its jobs."""

from dataclasses import dataclass, replace

from streamsrv.common.pods import Container, Pod
from streamsrv.protocols.remotecommand import Stdio
from streamsrv.server.jobs import calls
from streamsrv.server.jobs.calls import Jobs, JobStatus, Scope
from streamsrv.server.session.sessions import Session
from streamsrv.server.settings import Settings

from .streams import JobHandle
from .verbs import RunVerb


@dataclass(frozen=True)
class JobTarget:
    """Finds and starts jobs on behalf of one session. It can reach no other container's."""

    jobs: Jobs
    session: Session
    pod: Pod
    container: Container
    settings: Settings

    async def list(self) -> list[JobStatus]:
        return await self.jobs.call(calls.ListJobs(Scope.of(self.pod, self.container)))

    async def find(self, name: str) -> JobHandle:
        call = calls.FindJob(Scope.of(self.pod, self.container), name)
        return self._handle(await self.jobs.call(call))

    async def start(
        self, verb: RunVerb, stdio: Stdio, *, lease: float = 0, must_exist: bool = False
    ) -> JobHandle:
        """Start the job unless it exists. Both outputs are spooled, whichever this client reads."""
        stdio = replace(stdio, stdout=True, stderr=not stdio.tty)
        request = replace(self.session.request, command=verb.command, job=verb.job, stdio=stdio)
        # A temporary job has one reader, who is promised every byte.
        overflow = verb.overflow or ("drop" if stdio.tty and not verb.temporary else "block")
        call = calls.StartJob(
            request, self.pod, self.container, overflow, lease, must_exist, verb.options
        )
        return self._handle(await self.jobs.call(call))

    def _handle(self, status: JobStatus) -> JobHandle:
        session, state_dir = self.session, self.settings.state_dir
        return JobHandle(self.jobs, status, session.request.id, state_dir, session.budget)
