"""All of a server's named jobs: their names, their limits, and how long they are kept."""

import hashlib
import json
import logging
import math
import os
import uuid
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from typing import cast

import trio

from streamsrv.common.errors import NotFound, StreamError, Unavailable, describe
from streamsrv.common.options import as_flags
from streamsrv.common.process import Process
from streamsrv.common.tasks import Notifier, background
from streamsrv.server.observe.ledger import JOB_VERB, Ending, Ledger
from streamsrv.server.observe.recording import Recording
from streamsrv.server.observe.refusals import cut
from streamsrv.server.runtime.base import Runtime
from streamsrv.server.session.buffers import JobBuffers
from streamsrv.server.session.starting import start_command
from streamsrv.server.settings import Settings
from streamsrv.server.unix.pipes import PipeWriter
from streamsrv.wire.transport.budget import Budget

from . import calls
from .calls import JobStatus, R, Scope
from .containers import ContainerWatch, Run, run_of
from .job import NamedJob
from .spool import OUTPUTS, Quota, Spool
from .store import JobFolder, on_job_disk, stored_jobs

logger = logging.getLogger(__name__)

_SWEEP_INTERVAL = 1
_KEPT_COMMAND = 4096  # characters
# A record is synced while runc loads. Any sooner, the sync would delay the thread that forks runc.
_SYNC_DELAY = 0.002
_STOP_TIMEOUT = 3  # beyond `--drain-timeout`, for the jobs' results to be stored
# A temporary job's name is remembered this long, since a proxy may still hold a request to run it.
_TOMBSTONE_LIFE = 600
_MAX_TOMBSTONES = 50_000


@dataclass(eq=False)
class _Entry:
    """A job, and what only the table needs to know about it."""

    job: NamedJob
    id: str
    scope: Scope
    name: str
    lease: float
    run: Run | None = None  # of the container; None for a job that an earlier process ran
    lease_ends: float = math.inf
    uses_toolbox: bool = False
    start_error: StreamError | None = None
    deleted: trio.Event = field(default_factory=trio.Event)


class JobTable:
    """The one true list of jobs, and the owner of each. Use it inside `open_job_table`.

    A server has one: in its job holder, or with `open_server` in its only process.
    """

    def __init__(
        self,
        settings: Settings,
        runtime: Runtime,
        ledger: Ledger,
        budget: Budget,
        nursery: trio.Nursery,
    ) -> None:
        self._settings = settings
        self._runtime = runtime
        self._ledger = ledger
        self._budget = budget
        self._nursery = nursery
        self._containers = ContainerWatch(runtime)
        self._by_id: dict[str, _Entry] = {}
        self._by_name: dict[tuple[Scope, str], _Entry] = {}
        self._tombstones: dict[tuple[Scope, str], tuple[float, str]] = {}  # when, and why
        self._running: set[NamedJob] = set()
        self._counts: Counter[tuple[str, str, str]] = Counter()
        self._pod_quotas: dict[tuple[str, str, str], Quota] = {}
        self._quota = Quota(settings.job_spool_total)
        self._changed = Notifier()
        self._refusal: StreamError | None = None

    @property
    def spool_bytes(self) -> int:
        return self._quota.used

    async def call(self, call: calls.TableCall[R]) -> R:
        await trio.lowlevel.checkpoint_if_cancelled()  # a holder that is exiting starts no job
        if self._refusal and not isinstance(call, calls.JobCall):
            raise type(self._refusal)(str(self._refusal))
        return cast(R, await self._answer(call))

    async def open_input(self, call: calls.OpenInput) -> tuple[calls.InputState, PipeWriter]:
        job_input = self._entry(call.id).job.input
        pipe = PipeWriter(job_input.take_over(call.writer, append=call.append))
        return job_input.state, pipe

    async def wait_until_idle(self) -> None:
        while self._running:
            await self._changed.wait()

    async def fail_all(self, why: str) -> None:
        """Start no more jobs, hang up those that run, and wait for their results to be stored."""
        self._refusal = Unavailable(why)
        for job in self._running:
            job.fail(why)
        with trio.move_on_after(self._settings.drain_timeout + _STOP_TIMEOUT):
            await self.wait_until_idle()

    async def _answer(self, call: calls.TableCall[R]) -> object:
        match call:
            case calls.StartJob():
                return await self._start(call)
            case calls.FindJob(scope, name):
                return await _once_started(self._find(scope, name))
            case calls.ListJobs(scope):
                return [entry.job.status for entry in self._by_id.values() if entry.scope == scope]
        assert isinstance(call, calls.JobCall)
        job = (entry := self._entry(call.id)).job
        match call:
            case calls.WaitForEnd():
                with trio.move_on_after(calls.LONGEST_WAIT):
                    await job.has_result.wait()
                return job.status
            case calls.WaitForOutput(_, stream, offset):
                with trio.move_on_after(calls.LONGEST_WAIT):
                    return await job.output.wait_for(call)
                return job.output.spool.extent(stream, offset, is_complete=False)
            case calls.WaitForInput(_, turn, taken):
                with trio.move_on_after(calls.LONGEST_WAIT):
                    await job.input.wait_for_change(turn, taken)
                return job.input.state
            case calls.Renew():
                job.output.renew(call)
                self._extend_lease(entry)
            case calls.EndInput(_, turn):
                job.input.end_after(turn)
            case calls.ResizeJob(_, size, redraw):
                await job.resize(size, redraw=redraw)
            case calls.SignalJob(_, number):
                job.send_signal(number)
            case calls.RemoveJob(_, hang_up):
                if not (hang_up or job.has_result.is_set()):
                    raise StreamError(f"job {entry.name} is running; end it with streamsrv:kill")
                self._remove(entry, "its client has left" if hang_up else "it has been removed")
                await entry.deleted.wait()
        return None

    def _entry(self, job_id: str) -> _Entry:
        if not (entry := self._by_id.get(job_id)):
            raise NotFound("the job has been removed")
        return entry

    def _find(self, scope: Scope, name: str) -> _Entry:
        if entry := self._by_name.get((scope, name)):
            return entry
        if tombstone := self._tombstones.get((scope, name)):
            raise NotFound(f"job {name} is gone: {tombstone[1]}")
        raise NotFound(f"container {scope.container} of pod {scope.pod} has no job {name}")

    async def _start(self, call: calls.StartJob) -> JobStatus:
        key = scope, name = Scope.of(call.pod, call.container), call.request.job
        words = [*call.request.command, *([as_flags(call.options)] if call.options else [])]
        digest = hashlib.sha256(json.dumps(words).encode()).hexdigest()
        if call.must_exist or key in self._by_name or key in self._tombstones:
            entry = self._find(scope, name)
            if entry.job.status.command_digest != digest:
                raise StreamError(
                    f"job {name} exists with another command or other options; "
                    "choose another name, or remove that job with streamsrv:rm"
                )
            self._extend_lease(entry)
            return await _once_started(entry)
        self._check_limits(scope)
        request = call.request
        status = JobStatus(
            id=str(uuid.uuid4()),
            name=name,
            scope=scope,
            user=request.user,
            started_by=request.id,
            command=cut(request, _KEPT_COMMAND).command,
            command_digest=digest,
            stdin=request.stdio.stdin,
            tty=request.stdio.tty,
            overflow=call.overflow,
            lease=call.lease,
            started=datetime.now(UTC),
        )
        entry = self._add(status, JobFolder(self._settings.state_dir, status.id))
        entry.run = run_of(call.container)
        self._running.add(entry.job)
        self._nursery.start_soon(self._run, entry, call)
        return await _once_started(entry)

    def _check_limits(self, scope: Scope) -> None:
        def refusal(who: str, limit: int, what: str, flag: str) -> StreamError:
            return StreamError(
                f"{who} has {limit} {what}, which is the limit of --{flag}; "
                "remove finished jobs with streamsrv:rm"
            )

        settings, pod = self._settings, f"pod {scope.pod}"
        if self._counts[scope.pod_key] >= settings.max_jobs_per_pod:
            raise refusal(pod, settings.max_jobs_per_pod, "jobs", "max-jobs-per-pod")
        if (quota := self._pod_quotas.get(scope.pod_key)) and quota.is_full:
            raise refusal(pod, quota.limit, "bytes of output", "job-spool-per-pod")
        if len(self._by_id) >= settings.max_jobs:
            raise refusal("this node", settings.max_jobs, "jobs", "max-jobs")
        if self._quota.is_full:
            raise refusal("this node", self._quota.limit, "bytes of output", "job-spool-total")

    def _add(self, status: JobStatus, folder: JobFolder) -> _Entry:
        pod, settings = status.scope.pod_key, self._settings
        pod_quota = self._pod_quotas.setdefault(pod, Quota(settings.job_spool_per_pod))
        spool = Spool(settings.job_spool_size, [pod_quota, self._quota], status.overflow)
        job = NamedJob(status, folder, spool)
        entry = _Entry(job, status.id, status.scope, status.name, status.lease)
        self._by_id[entry.id] = self._by_name[entry.scope, entry.name] = entry
        self._counts[pod] += 1
        self._changed.notify()
        return entry

    def _extend_lease(self, entry: _Entry) -> None:
        if entry.lease and entry.job.lifetime.state != "starting":
            entry.lease_ends = trio.current_time() + entry.lease

    async def _run(self, entry: _Entry, call: calls.StartJob) -> None:
        job, began = entry.job, trio.current_time()
        try:
            await self._run_command(entry, call)
        except Exception as error:
            self._take_error(entry, error)
        finally:
            with trio.CancelScope(shield=True):
                await job.end()
            status = job.status
            ending = Ending(
                "completed" if status.state == "exited" else "failed",
                status.message,
                status.exit_code,
                bytes_in=status.stdin_bytes,
                bytes_out=status.stdout_bytes + status.stderr_bytes,
                duration=round(trio.current_time() - began, 6),
                toolbox=entry.uses_toolbox,
            )
            self._ledger.record_end(entry.id, ending)
            self._ledger.release(entry.id)
            self._running.remove(job)
            self._changed.notify()

    async def _run_command(self, entry: _Entry, call: calls.StartJob) -> None:
        job, settings, stdio = entry.job, self._settings, call.request.stdio
        request = replace(cut(call.request, _KEPT_COMMAND), id=entry.id, verb=JOB_VERB)
        await _store(job)
        await self._ledger.admit(request)
        self._nursery.start_soon(_sync_record, job)
        await self._containers.make_known(call.pod, call.container)
        recording = None
        if stdio.tty and settings.record_dir:
            recording = Recording(settings.record_dir, request, with_input=settings.record_input)

        @asynccontextmanager
        async def start() -> AsyncIterator[Process]:
            target, began = (self._runtime, settings, call.pod, call.container), trio.current_time()
            async with start_command(*target, call.request.command, stdio, call.options) as process:
                entry.uses_toolbox = process.uses_toolbox
                self._ledger.record_start(entry.id, trio.current_time() - began, entry.uses_toolbox)
                yield process

        with JobBuffers(self._budget) as buffers:
            await job.run(start, stdio.size, recording, buffers, settings.drain_timeout)

    def _take_error(self, entry: _Entry, error: Exception) -> None:
        if isinstance(error, OSError):
            error = StreamError(describe(error))
        elif not isinstance(error, StreamError):
            logger.error("job %s hit a bug", entry.id, exc_info=error)
            error = StreamError("unexpected error; see the server's log")
        entry.job.fail(str(error))
        # A command that never ran leaves no job, so it can be tried again. But when the runtime has
        # not answered, nobody knows whether it ran.
        if entry.job.lifetime.state == "starting" and not isinstance(error, Unavailable):
            entry.start_error = error
            self._remove(entry, "")

    def _remove(self, entry: _Entry, why: str) -> None:
        """The name is free at once. The job is hung up if it runs, and then its files go."""
        if not self._by_id.pop(entry.id, None):
            return
        if self._by_name.get(key := (entry.scope, entry.name)) is entry:
            del self._by_name[key]
        if entry.lease and why:
            self._tombstones[key] = trio.current_time(), why
        entry.job.fail(why)
        self._nursery.start_soon(self._delete, entry)

    async def _delete(self, entry: _Entry) -> None:
        await entry.job.lifetime.wait_until("ended")
        with trio.CancelScope(shield=True):
            await on_job_disk(entry.job.folder.remove)
        entry.job.output.spool.clear()
        self._counts[pod := entry.scope.pod_key] -= 1
        if not self._counts[pod]:
            del self._counts[pod], self._pod_quotas[pod]
        entry.deleted.set()

    async def _restore(self) -> None:
        """Take on the jobs that an earlier process stored. Any that it was running are lost."""

        def read() -> list[tuple[JobFolder, JobStatus, list[tuple[list[int], int]]]]:
            jobs = sorted(stored_jobs(self._settings.state_dir), key=lambda job: job[1].started)
            return [(f, status, [f.find_segments(s) for s in OUTPUTS]) for f, status in jobs]

        if not os.path.lexists(self._settings.state_dir / "jobs"):
            return None  # with no thread started, which would outlive an embedded server
        try:
            found = await on_job_disk(read)
        except (StreamError, OSError) as error:
            self._refusal = StreamError(f"cannot read the stored jobs: {describe(error)}")
            return logger.error("%s", self._refusal)
        for folder, status, streams in found:
            entry = self._add(status, folder)
            for stream, (segments, end) in zip(OUTPUTS, streams, strict=True):
                entry.job.output.spool.restore(
                    stream, segments, max(end, status.output_bytes(stream))
                )
            await entry.job.end()

    async def _keep_sweeping(self) -> None:
        while True:
            while not (self._by_id or self._tombstones):
                await self._changed.wait()
            await trio.sleep(_SWEEP_INTERVAL)
            self._forget_old_tombstones()
            oldest_kept = datetime.now(UTC) - timedelta(seconds=self._settings.job_retention)
            for entry in list(self._by_id.values()):
                self._sweep(entry, oldest_kept)

    def _sweep(self, entry: _Entry, oldest_kept: datetime) -> None:
        job = entry.job
        if entry.lease_ends == math.inf:
            self._extend_lease(entry)
        if trio.current_time() > entry.lease_ends:
            self._remove(entry, "it was hung up, because its client did not return in time")
        elif job.finished and job.finished < oldest_kept:
            self._remove(entry, "it has expired")
        elif self._containers.is_pod_gone(entry.scope):
            self._remove(entry, "its pod has been deleted")
        elif job.lifetime.state == "running" and self._containers.has_stopped(
            entry.scope, entry.run
        ):
            job.fail("the container stopped while the command was running")

    def _forget_old_tombstones(self) -> None:
        oldest_kept = trio.current_time() - _TOMBSTONE_LIFE
        for key, (made, _) in list(self._tombstones.items()):
            if made > oldest_kept and len(self._tombstones) <= _MAX_TOMBSTONES:
                break
            del self._tombstones[key]

    async def _keep_watching_containers(self) -> None:
        while True:
            while not self._by_id:
                await self._changed.wait()
            with suppress(StreamError, OSError):
                await self._containers.refresh()
            await trio.sleep(ContainerWatch.INTERVAL)


async def _store(job: NamedJob) -> None:
    try:
        await on_job_disk(job.folder.create, job.status)
    except OSError as error:
        raise StreamError(f"the job cannot be stored: {error.strerror}") from None


async def _sync_record(job: NamedJob) -> None:
    with trio.CancelScope(shield=True):
        await trio.sleep(_SYNC_DELAY)
        await on_job_disk(job.folder.sync_record)


async def _once_started(entry: _Entry) -> JobStatus:
    await entry.job.lifetime.wait_while("starting")
    if entry.start_error:
        raise entry.start_error.with_traceback(None)
    return entry.job.status


@asynccontextmanager
async def open_job_table(
    settings: Settings, runtime: Runtime, ledger: Ledger, budget: Budget
) -> AsyncIterator[JobTable]:
    """`runtime.run` must be running. Leaving the block kills the jobs that are left."""
    async with background() as nursery:
        table = JobTable(settings, runtime, ledger, budget, nursery)
        await table._restore()
        nursery.start_soon(table._keep_sweeping)
        nursery.start_soon(table._keep_watching_containers)
        yield table
