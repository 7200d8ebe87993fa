"""All of a server's jobs: their names, and how long they and their output are kept."""

import hashlib
import json
import logging
import math
import os
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import cast

import trio

from streamsrv.common.errors import NotFound, StreamError, Unavailable, describe
from streamsrv.common.options import as_flags
from streamsrv.common.tasks import Notifier, background
from streamsrv.protocols.remotecommand import Stream
from streamsrv.server.observe.ledger import Ledger
from streamsrv.server.observe.refusals import cut
from streamsrv.server.runtime.base import Runtime
from streamsrv.server.settings import Settings
from streamsrv.server.unix.disk import on_job_disk
from streamsrv.server.unix.pipes import PipeWriter
from streamsrv.server.unix.sink import OutputSink
from streamsrv.wire.transport.budget import Budget
from . import calls
from .calls import InputState, JobStatus, R, Scope
from .containers import ContainerWatch, Run, run_of
from .job import Job
from .quotas import Quotas
from .runner import KEPT_COMMAND, JobRunner
from .spool import OUTPUTS, Spool
from .store import JobFolder, stored_jobs

logger = logging.getLogger(__name__)

_SWEEP_INTERVAL = 1
_STOP_TIMEOUT = 5  # for jobs to be hung up, and their results stored
# A temporary job's name is remembered this long, since a proxy may still hold a request to run it.
_TOMBSTONE_LIFE = 600
_MAX_TOMBSTONES = 50_000

# A job's name holds in the container of that name, in every pod of that name on this node.
_Name = tuple[str, str, str, str]


def _full_name(scope: Scope, name: str) -> _Name:
    return scope.namespace, scope.pod, scope.container, name


@dataclass(eq=False)
class _Entry:
    """A job, and what only the table needs to know about it."""

    job: Job
    run: Run | None = None  # of the container; None for a job that an earlier process ran
    lease_ends: float = math.inf
    start_error: StreamError | None = None
    is_logged_as_stuck: bool = False
    counted: tuple[int, int] = (0, 0)  # the bytes in and out, as the ledger has them
    deleted: trio.Event = field(default_factory=trio.Event)

    def is_seen_from(self, scope: Scope) -> bool:
        """A pod that is made anew inherits the jobs of its name, but not terminals."""
        record = self.job.record
        return record.scope.pod_uid == scope.pod_uid or not record.tty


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
        sink: OutputSink,
        nursery: trio.Nursery,
    ) -> None:
        self._settings = settings
        self._ledger = ledger
        self._budget = budget
        self._nursery = nursery
        self._containers = ContainerWatch(runtime)
        self._runner = JobRunner(settings, runtime, ledger, sink, self._containers)
        self._quotas = Quotas(settings)
        self._by_id: dict[str, _Entry] = {}
        self._by_name: dict[_Name, _Entry] = {}
        self._tombstones: dict[_Name, tuple[float, str]] = {}  # when, and why
        self._running: set[Job] = set()
        self._changed = Notifier()
        self._refusal: StreamError | None = None

    @property
    def spool_bytes(self) -> int:
        return sum(entry.job.output.spool.held for entry in self._by_id.values())

    async def call(self, call: calls.TableCall[R]) -> R:
        await trio.lowlevel.checkpoint_if_cancelled()  # a holder that is exiting starts no job
        if self._refusal and not isinstance(call, calls.JobCall):
            raise type(self._refusal)(str(self._refusal))
        return cast(R, await self._answer(call))

    async def open_input(self, call: calls.OpenInput) -> tuple[InputState, PipeWriter | None]:
        await trio.lowlevel.checkpoint()
        job = self._entry(call.id).job
        pipe = job.input.take_over(call.claim)
        return job.ownership.input, pipe

    async def dismiss(self, job_id: str, why: str) -> None:
        job = self._running_job(job_id)
        job.fail(why)
        await job.has_result.wait()

    def follow(self, job_id: str) -> int:
        """See `Followers.add`."""
        return self._running_job(job_id).followers.add()

    async def wait_until_idle(self) -> None:
        while self._running:
            await self._changed.wait()

    async def fail_all(self, why: str) -> None:
        """Start no more jobs, hang up those that run, and wait for their results to be stored."""
        self._refusal = Unavailable(why)
        for job in self._running:
            job.fail(why)
        with trio.move_on_after(_STOP_TIMEOUT):
            await self.wait_until_idle()

    async def _answer(self, call: calls.TableCall[R]) -> object:
        match call:
            case calls.StartJob():
                return await self._start(call)
            case calls.FindJob(scope, name):
                return await _once_started(self._find(scope, name))
            case calls.ListJobs(scope):
                place = _full_name(scope, "")[:-1]
                here = [entry for name, entry in self._by_name.items() if name[:-1] == place]
                return [entry.job.status for entry in here if entry.is_seen_from(scope)]
        assert isinstance(call, calls.JobCall)
        entry = self._entry(call.id)
        job = entry.job
        match call:
            case calls.WaitForEnd(_, fail_if_stuck):
                await _wait(job, job.has_result.wait, fail_if_stuck=fail_if_stuck)
                return job.status
            case calls.WaitForOutput(_, stream, offset, claim):
                if claim:
                    job.output.free(claim, stream, offset)
                # A watcher fails for the stream that is blocked, once it has had the rest of that.
                is_watcher = bool(claim and not claim.is_owner)
                waiting = partial(job.output.wait_for, stream, offset)
                await _wait(job, waiting, fail_if_stuck=is_watcher, stream=stream)
                return job.output.extent(stream, offset)
            case calls.WaitForInput(_, turn, taken):
                await _wait(job, partial(job.input.wait_for_change, turn, taken))
                return job.ownership.input
            case calls.FlushInput(_, turn, end):
                await _wait(job, partial(job.input.flush, turn, end=end))
                return job.ownership.input
            case calls.Renew(_, claim, stdout, stderr, seconds):
                job.ownership.attend(claim, trio.current_time() + seconds)
                job.output.free(claim, Stream.STDOUT, stdout)
                job.output.free(claim, Stream.STDERR, stderr)
                _extend_lease(entry)
            case calls.ResizeJob(_, size, redraw):
                await job.resize(size, redraw=redraw)
            case calls.SignalJob(_, number):
                job.kill(number)
            case calls.RemoveJob(_, hang_up):
                if not (hang_up or job.has_result.is_set()):
                    name = job.record.name
                    raise StreamError(f"job {name} is running; end it with streamsrv:kill")
                self._remove(entry, "its client has left" if hang_up else "it has been removed")
                await entry.deleted.wait()
        return None

    def _entry(self, job_id: str) -> _Entry:
        if not (entry := self._by_id.get(job_id)):
            raise NotFound("the job has been removed")
        return entry

    def _running_job(self, job_id: str) -> Job:
        if (job := self._entry(job_id).job).has_result.is_set():
            raise NotFound(f"the job {job_id} has ended")
        return job

    def _find(self, scope: Scope, name: str) -> _Entry:
        entry = self._by_name.get(_full_name(scope, name))
        if entry and entry.is_seen_from(scope):
            return entry
        if tombstone := self._tombstones.get(_full_name(scope, name)):
            raise NotFound(f"job {name} is gone: {tombstone[1]}")
        raise NotFound(f"container {scope.container} of pod {scope.pod} has no job {name}")

    async def _start(self, call: calls.StartJob) -> JobStatus:
        scope, request = Scope.of(call.pod, call.container), call.request
        name, digest = _full_name(scope, request.job), _digest(call)
        if (earlier := self._by_name.get(name)) and not earlier.is_seen_from(scope):
            self._remove(earlier, "its pod has been made anew")
        if call.must_exist or name in self._by_name or name in self._tombstones:
            entry = self._find(scope, request.job)
            if entry.job.record.command_digest != digest:
                raise StreamError(
                    f"job {request.job} exists with another command or other options; "
                    "choose another name, or remove that job with streamsrv:rm"
                )
            _extend_lease(entry)
            return await _once_started(entry)
        self._quotas.admit(scope, call.pod.ephemeral_storage_limit)
        status = JobStatus(
            id=str(uuid.uuid4()),
            name=request.job,
            scope=scope,
            user=request.user,
            started_by=request.id,
            command=cut(request, KEPT_COMMAND).command,
            command_digest=digest,
            stdin=request.stdio.stdin,
            tty=request.stdio.tty,
            overflow=call.overflow,
            lease=call.lease,
            started=datetime.now(UTC),
            input=InputState(phase="open" if request.stdio.stdin else "ended"),
            identity=request.identity,
            groups=request.groups,
            starters=request.askers,
            starting_client=call.client,
        )
        entry = self._add(status, call.pod.ephemeral_storage_limit)
        entry.run = run_of(call.container)
        self._containers.assume_listed(call.pod, call.container)
        self._running.add(entry.job)
        self._nursery.start_soon(self._run, entry, call)
        return await _once_started(entry)

    def _add(self, status: JobStatus, storage_limit: int | None) -> _Entry:
        quotas = self._quotas.add(status.scope, storage_limit)
        spool = Spool(self._settings.job_spool_size, quotas, status.overflow)
        folder = JobFolder(self._settings.state_dir, status.id)
        entry = _Entry(Job(status, folder, spool, self._budget))
        self._by_id[status.id] = self._by_name[_full_name(status.scope, status.name)] = entry
        self._changed.notify()
        return entry

    async def _run(self, entry: _Entry, call: calls.StartJob) -> None:
        def free_name(error: StreamError) -> None:
            entry.start_error = error
            self._remove(entry, "")

        try:
            await self._runner.run(entry.job, call, on_never_ran=free_name)
        finally:
            self._running.remove(entry.job)
            self._changed.notify()

    def _remove(self, entry: _Entry, why: str) -> None:
        """The name is free at once. The job is hung up if it runs, and then its files go."""
        record = entry.job.record
        if not self._by_id.pop(record.id, None):
            return
        name = _full_name(record.scope, record.name)
        if self._by_name.get(name) is entry:
            del self._by_name[name]
        if record.lease and why:
            self._tombstones[name] = trio.current_time(), why
        entry.job.fail(why)
        self._nursery.start_soon(self._delete, entry)

    async def _delete(self, entry: _Entry) -> None:
        await entry.job.has_result.wait()
        with trio.CancelScope(shield=True):
            await on_job_disk(entry.job.folder.remove)
        entry.job.output.spool.clear()
        self._quotas.release(entry.job.record.scope)
        entry.deleted.set()

    async def _restore(self) -> None:
        """Take on the jobs that an earlier process stored. Any that it was running are lost."""

        def read() -> list[tuple[JobStatus, list[tuple[list[int], int]]]]:
            jobs = sorted(stored_jobs(self._settings.state_dir), key=lambda job: job[1].started)
            return [(status, [f.find_segments(s) for s in OUTPUTS]) for f, status in jobs]

        if not os.path.lexists(self._settings.state_dir / "jobs"):
            return  # with no thread started, which would outlive an embedded server
        try:
            found = await on_job_disk(read)
        except (StreamError, OSError) as error:
            self._refusal = StreamError(f"cannot read the stored jobs: {describe(error)}")
            logger.error("%s", self._refusal)
            return
        for status, streams in found:
            job = self._add(status, None).job
            for stream, (segments, end) in zip(OUTPUTS, streams, strict=True):
                job.output.spool.restore(stream, segments, max(end, status.output_bytes(stream)))
            await job.end()

    async def _keep_sweeping(self) -> None:
        while True:
            while not (self._by_id or self._tombstones):
                await self._changed.wait()
            await trio.sleep(_SWEEP_INTERVAL)
            self._forget_old_tombstones()
            oldest_kept = datetime.now(UTC) - timedelta(seconds=self._settings.job_retention)
            for entry in list(self._by_id.values()):
                if entry.lease_ends == math.inf:
                    _extend_lease(entry)
                if trio.current_time() > entry.lease_ends:
                    self._remove(entry, "it was hung up, because its client did not return in time")
                elif entry.job.has_result.is_set():
                    await self._sweep_finished(entry, oldest_kept)
                elif entry.job.start_is_over.is_set():
                    self._sweep_running(entry)

    def _sweep_running(self, entry: _Entry) -> None:
        job, scope = entry.job, entry.job.record.scope
        if self._containers.has_stopped(scope, entry.run):
            job.fail("the container stopped while the command was running")
        status = job.status
        totals = status.stdin_bytes, status.stdout_bytes + status.stderr_bytes
        if totals != entry.counted:
            entry.counted = totals
            self._ledger.count_bytes(status.id, *totals)
        is_stuck = job.output.is_stuck
        if is_stuck and not entry.is_logged_as_stuck:
            logger.warning(
                "job %s of %s/%s is blocked: its spool is full, and no owner reads it",
                *(job.record.name, scope.namespace, scope.pod),
            )
        entry.is_logged_as_stuck = is_stuck

    async def _sweep_finished(self, entry: _Entry, oldest_kept: datetime) -> None:
        """Output lasts for the retention. The name outlives its pod by that long."""
        job, record = entry.job, entry.job.record
        is_pod_gone = self._containers.is_pod_gone(record.scope)
        if is_pod_gone and (record.tty or record.lease):
            self._remove(entry, "its pod has been deleted")
        elif is_pod_gone and record.pod_gone and record.pod_gone < oldest_kept:
            self._remove(entry, "it has expired")
        elif is_pod_gone and not record.pod_gone:
            await job.output.remove()
            await job.note_pod_gone(datetime.now(UTC))
        elif record.pod_gone and self._containers.is_pod_listed(record.scope):
            await job.note_pod_gone(None)  # it was only missing from some lists
        elif job.output.spool.held and record.finished and record.finished < oldest_kept:
            await job.output.remove()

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


def _digest(call: calls.StartJob) -> str:
    words: list[object] = [*call.request.command]
    if call.options:
        words.append(as_flags(call.options))
    return hashlib.sha256(json.dumps(words).encode()).hexdigest()


def _extend_lease(entry: _Entry) -> None:
    if entry.job.record.lease and entry.job.start_is_over.is_set():
        entry.lease_ends = trio.current_time() + entry.job.record.lease


async def _once_started(entry: _Entry) -> JobStatus:
    await entry.job.start_is_over.wait()
    if entry.start_error:
        raise entry.start_error.with_traceback(None)
    return entry.job.status


async def _wait(
    job: Job,
    event: Callable[[], Awaitable[None]],
    *,
    fail_if_stuck: bool = False,
    stream: Stream | None = None,
) -> None:
    """Wait for `event`, but no longer than a call may. With `stream`, only that can be stuck."""
    with trio.move_on_after(calls.LONGEST_WAIT):
        while True:
            with trio.move_on_after(_SWEEP_INTERVAL if fail_if_stuck else math.inf):
                return await event()
            if job.output.is_stuck and job.output.blocks(stream):
                raise StreamError(
                    f"job {job.record.name} cannot go on: its spool is full, and no owner is "
                    "reading it. Repeat its streamsrv:run line without --detach to read it, "
                    "or end it with streamsrv:kill. To run it unread, start it with --overflow drop"
                )


@asynccontextmanager
async def open_job_table(
    settings: Settings, runtime: Runtime, ledger: Ledger, budget: Budget
) -> AsyncIterator[JobTable]:
    """`runtime.run` must be running. Leaving the block kills the jobs that are left."""
    with closing(OutputSink()) as sink:
        async with background() as nursery:
            table = JobTable(settings, runtime, ledger, budget, sink, nursery)
            await table._restore()
            nursery.start_soon(table._keep_sweeping)
            nursery.start_soon(table._keep_watching_containers)
            yield table
