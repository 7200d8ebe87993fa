"""Running a job: its record, its command, and its lines in the ledger."""

import logging
import signal
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

import trio

from streamsrv.common.errors import StreamError, Unavailable, describe
from streamsrv.common.process import Process
from streamsrv.server.exec.command import Rules
from streamsrv.server.exec.starting import start_process
from streamsrv.server.observe.ledger import JOB_VERB, Ending, Ledger
from streamsrv.server.observe.recording import open_recording
from streamsrv.server.observe.refusals import cut
from streamsrv.server.runtime.base import Runtime
from streamsrv.server.settings import Settings
from streamsrv.server.unix.disk import on_job_disk
from streamsrv.server.unix.sink import OutputSink
from .calls import StartJob
from .containers import ContainerWatch
from .job import Job

logger = logging.getLogger(__name__)

KEPT_COMMAND = 4096  # characters


@dataclass(frozen=True)
class JobRunner:
    """What a job needs from the server to run. The job table owns it."""

    settings: Settings
    runtime: Runtime
    ledger: Ledger
    sink: OutputSink
    containers: ContainerWatch

    async def run(
        self, job: Job, call: StartJob, *, on_never_ran: Callable[[StreamError], None]
    ) -> None:
        """Returns when the job has its result.

        `on_never_ran` is called first if the command surely did not start. A runtime says so with
        a `StreamError` other than `Unavailable`. After any other error from it, such as a lack of
        descriptors, nobody knows.
        """
        began, has_asked_runtime = trio.current_time(), trio.Event()
        try:
            await self._run_command(job, call, has_asked_runtime)
        except Exception as error:
            failure = _as_failure(job, error)
            job.fail(str(failure))
            is_refusal = isinstance(error, StreamError) and not isinstance(error, Unavailable)
            if not job.start_is_over.is_set() and (is_refusal or not has_asked_runtime.is_set()):
                on_never_ran(failure)
        finally:
            with trio.CancelScope(shield=True):
                await job.end()
            self.ledger.record_end(job.record.id, _ending(job, trio.current_time() - began))
            self.ledger.release(job.record.id)

    async def _run_command(self, job: Job, call: StartJob, has_asked_runtime: trio.Event) -> None:
        settings, stdio = self.settings, call.request.stdio
        request = replace(cut(call.request, KEPT_COMMAND), id=job.record.id, verb=JOB_VERB)
        try:
            await on_job_disk(job.folder.create, job.record)
        except OSError as error:
            raise StreamError(f"the job cannot be stored: {error.strerror}") from None
        await self.ledger.admit(request)
        await self.containers.make_known(call.pod, call.container)

        @asynccontextmanager
        async def start() -> AsyncIterator[Process]:
            target, began = (self.runtime, settings, call.pod, call.container), trio.current_time()
            has_asked_runtime.set()
            opening = start_process(*target, call.request.command, stdio, call.options, is_job=True)
            async with opening as process:
                seconds = trio.current_time() - began
                self.ledger.record_start(request.id, seconds, process.uses_toolbox)
                yield process

        rules = Rules(
            reads_input=stdio.stdin,
            has_terminal=stdio.tty,
            ends_at_exit=stdio.tty,
            timeout=call.options.timeout,
            drain_timeout=settings.drain_timeout,
            hangup_signal=signal.SIGHUP,
        )
        async with open_recording(
            settings, request, stdio.size, has_terminal=stdio.tty
        ) as recording:
            await job.run(start(), rules, stdio.size, recording, self.sink)


def _as_failure(job: Job, error: Exception) -> StreamError:
    if isinstance(error, StreamError):
        return error
    if isinstance(error, OSError):
        return StreamError(describe(error))
    logger.error("job %s hit a bug", job.record.id, exc_info=error)
    return StreamError("unexpected error; see the server's log")


def _ending(job: Job, duration: float) -> Ending:
    status = job.status
    return Ending(
        "completed" if status.state == "exited" else "failed",
        status.message,
        status.exit_code,
        bytes_in=status.stdin_bytes,
        bytes_out=status.stdout_bytes + status.stderr_bytes,
        duration=round(duration, 6),
        toolbox=job.uses_toolbox,
    )
