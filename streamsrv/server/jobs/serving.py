"""Carrying out a built-in command: each becomes something that an attachment can be joined to."""

import io
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import trio

from streamsrv.common import limits
from streamsrv.common.errors import NotFound, Refused, StreamError
from streamsrv.common.pods import Container, Pod
from streamsrv.common.process import Process
from streamsrv.common.tasks import background
from streamsrv.protocols import resumable
from streamsrv.protocols.remotecommand import Stdio, Stream, TerminalSize
from streamsrv.server.exec.attachment import Attachable
from streamsrv.server.exec.framing import ClientFraming, ClientStreams, StockFraming
from streamsrv.server.exec.resumable import ResumableFraming
from streamsrv.server.session.sessions import Session
from streamsrv.server.settings import Settings
from . import calls, listing, verbs
from .calls import Jobs, JobStatus, Scope
from .handle import JobHandle, Visit, open_handle
from .ownership import Wish
from .spool import OUTPUTS

_RECENT = 256 * limits.KiB  # how much a terminal is shown of what came before it joined


@dataclass(frozen=True)
class BuiltinCommand:
    """One session's built-in command. It can reach the jobs of no other container.

    `check_access` raises `StreamError` unless the session's user may do more than list that job.
    """

    verb: verbs.Verb
    session: Session
    pod: Pod
    container: Container
    jobs: Jobs
    settings: Settings
    check_access: Callable[[JobStatus], Awaitable[None]]

    def framing(self, streams: ClientStreams) -> ClientFraming:
        verb = self.verb
        if not (isinstance(verb, verbs.RunVerb) and verb.resumable):
            return StockFraming(self.session, streams)
        return ResumableFraming(
            self.session,
            streams,
            has_input=verb.stdin,
            has_terminal=verb.tty,
            hello_timeout=self.settings.stream_creation_timeout,
            on_goodbye=partial(self._remove_if_temporary, verb),
        )

    async def carry_out(self, framing: ClientFraming) -> Attachable:
        with self.session.while_active():
            self.verb.check_pod(self.pod)
            return await self._carry_out(framing)
        raise StreamError("the session has ended")

    async def _carry_out(self, framing: ClientFraming) -> Attachable:
        verb, watcher = self.verb, Wish(client=self.session.request.id)
        match verb:
            case verbs.RunVerb() if isinstance(framing, ResumableFraming):
                return await self._resume(verb, framing)
            case verbs.RunVerb():
                return await self._run(verb, framing)
            case verbs.AttachVerb():
                offsets = {Stream.STDOUT: verb.stdout_offset, Stream.STDERR: verb.stderr_offset}
                wanted = {kind: at for kind, at in offsets.items() if kind not in self._unwanted}
                visit = self._visit(framing, await self._find(), replace(watcher, offsets=wanted))
                return _joining(replace(visit, is_glance=isinstance(verb, verbs.LogsVerb)))
            case verbs.WaitVerb():
                return _joining(self._visit(framing, await self._find(), watcher))
            case verbs.JobsVerb():
                listed = await self.jobs.call(calls.ListJobs(self._scope))
                return _printing(listing.as_json(listed) if verb.json else listing.as_table(listed))
            case verbs.KillVerb():
                await self.jobs.call(calls.SignalJob((await self._find()).id, verb.signal))
            case verbs.RemoveVerb():
                await self.jobs.call(calls.RemoveJob((await self._find()).id))
            case verbs.HelpVerb():
                return _printing(verbs.HELP)
        return _printing("")

    async def _run(self, verb: verbs.RunVerb, framing: ClientFraming) -> Attachable:
        stdio = replace(self.session.request.stdio, size=await framing.first_size())
        status = await self._start(verb, stdio)
        wish = Wish(
            client=self.session.request.id,
            is_owner=True,
            unwanted=self._unwanted,
            overflow=verb.overflow,
            input=_kind_of_input(verb, framing, status),
        )
        if verb.detach:
            wish = replace(wish, input=None) if wish.input == "type" else wish
            visit = replace(self._visit(framing, status, wish), is_detached=True)
            name = f"{verb.job}\n" if verb.has_made_up_name else ""
            return Attachable(kind="built-in", open=partial(_detaching, visit, name))
        if wish.input == "type" and not status.stdin:
            await framing.notify(f"job {verb.job} was started without -i, so it reads no input")
        offsets = dict.fromkeys(OUTPUTS, 0)
        offsets[Stream.STDOUT] = await _skip_earlier_output(framing, status)
        return _joining(self._visit(framing, status, replace(wish, offsets=offsets), stdio.size))

    async def _resume(self, verb: verbs.RunVerb, framing: ResumableFraming) -> Attachable:
        hello = framing.hello
        lease = hello.reconnect + 2 * resumable.heartbeat_interval(hello.reconnect)
        stdio = Stdio(stdin=verb.stdin, tty=verb.tty, size=hello.size)
        status = await self._start(
            verb,
            stdio,
            hello.writer,
            lease=lease if verb.temporary else 0,
            must_exist=hello.resuming,
        )
        offsets = {Stream.STDOUT: hello.stdout, Stream.STDERR: hello.stderr}
        if not (hello.resuming or verb.temporary or hello.stdout):
            offsets[Stream.STDOUT] = await _skip_earlier_output(framing, status)
        wish = Wish(
            client=hello.writer,
            is_owner=True,
            offsets=offsets,
            overflow=verb.overflow,
            input=_kind_of_input(verb, framing, status),
            is_resuming=hello.resuming,
            input_offset=hello.stdin,
            input_checksum=hello.checksum,
        )
        visit = self._visit(framing, status, wish, hello.size)
        return replace(_joining(visit), open=partial(_resuming, visit, framing, lease))

    async def _start(
        self,
        verb: verbs.RunVerb,
        stdio: Stdio,
        client: str = "",
        *,
        lease: float = 0,
        must_exist: bool = False,
    ) -> JobStatus:
        """Start the job unless it exists. Both outputs are spooled, whichever this client reads."""
        stdio = replace(stdio, stdout=True, stderr=not stdio.tty)
        request = replace(self.session.request, command=verb.command, job=verb.job, stdio=stdio)
        # A temporary job has one reader, who is promised every byte.
        overflow = verb.overflow or ("drop" if stdio.tty and not verb.temporary else "block")
        call = calls.StartJob(
            request, self.pod, self.container, overflow, lease, must_exist, verb.options, client
        )
        return await self._checked(await self.jobs.call(call), client)

    async def _find(self, client: str = "") -> JobStatus:
        status = await self.jobs.call(calls.FindJob(self._scope, self.verb.job))
        return await self._checked(status, client)

    async def _checked(self, status: JobStatus, client: str) -> JobStatus:
        """The client that started a job can come back even while nobody can tell its user."""
        is_starting_client = client and client == status.starting_client
        if not (is_starting_client or status.started_by == self.session.request.id):
            await self.check_access(status)
        return status

    async def _remove_if_temporary(self, verb: verbs.RunVerb, client: str) -> None:
        if verb.temporary:
            with suppress(NotFound, Refused):
                await self.jobs.call(calls.RemoveJob((await self._find(client)).id, hang_up=True))

    def _visit(
        self,
        framing: ClientFraming,
        status: JobStatus,
        wish: Wish,
        size: TerminalSize | None = None,
    ) -> Visit:
        state_dir = self.settings.state_dir
        return Visit(
            jobs=self.jobs,
            state_dir=state_dir,
            framing=framing,
            status=status,
            wish=wish,
            size=size,
        )

    @property
    def _scope(self) -> Scope:
        return Scope.of(self.pod, self.container)

    @property
    def _unwanted(self) -> list[Stream]:
        stdio = self.session.request.stdio
        has_stderr = stdio.stdout if stdio.tty else stdio.stderr
        is_wanted = {Stream.STDOUT: stdio.stdout, Stream.STDERR: has_stderr}
        return [stream for stream in OUTPUTS if not is_wanted[stream]]


def _kind_of_input(
    verb: verbs.RunVerb, framing: ClientFraming, status: JobStatus
) -> Literal["repeat", "append", "type"] | None:
    if not framing.has_input:
        return None
    if framing.has_terminal:
        return "type"
    return "append" if verb.append_stdin or status.tty else "repeat"


async def _skip_earlier_output(framing: ClientFraming, status: JobStatus) -> int:
    """Return where the output begins for a terminal that joins a terminal's job."""
    if not (framing.has_terminal and status.tty and status.stdout_bytes > _RECENT):
        return 0
    await framing.report_gap(Stream.STDOUT, status.stdout_bytes - _RECENT)
    return status.stdout_bytes - _RECENT


def _joining(visit: Visit) -> Attachable:
    has_terminal = visit.status.tty and bool(visit.wish.offsets)
    opening = partial(open_handle, visit)
    return Attachable(kind="built-in", open=opening, has_terminal=has_terminal, size=visit.size)


@asynccontextmanager
async def _detaching(visit: Visit, text: str) -> AsyncIterator[Process]:
    async with open_handle(visit) as handle:
        handle.stdout = _TextStream(text)
        yield handle


@asynccontextmanager
async def _resuming(
    visit: Visit, framing: ResumableFraming, lease: float
) -> AsyncIterator[Process]:
    """Pass on what only this framing has: acknowledgements both ways, and signals."""

    async def pass_acks(handle: JobHandle) -> None:
        while True:
            acks = framing.acks
            await handle.renew(framing.acked[Stream.STDOUT], framing.acked[Stream.STDERR], lease)
            while acks == framing.acks:
                await framing.changed.wait()

    async def pass_credits(handle: JobHandle) -> None:
        while True:
            confirmed = handle.seat.confirmed
            await framing.confirm_input(*confirmed)
            while confirmed == handle.seat.confirmed:
                await handle.changed.wait()

    async def pass_signals() -> None:
        while True:
            while not framing.signals:
                await framing.changed.wait()
            await visit.jobs.call(calls.SignalJob(visit.status.id, framing.signals.pop()))

    async with open_handle(visit) as handle, background() as nursery:
        if visit.size and visit.wish.is_resuming:  # it may have changed during the cut
            await handle.resize(visit.size)
        await framing.confirm_start()
        nursery.start_soon(pass_acks, handle)
        nursery.start_soon(pass_signals)
        if framing.has_input:
            nursery.start_soon(pass_credits, handle)
        yield handle


def _printing(text: str) -> Attachable:
    return Attachable(kind="built-in", open=lambda: nullcontext(_Text(text)))


class _Text(Process):
    """A command that prints a text, and exits with 0."""

    can_signal = False

    def __init__(self, text: str) -> None:
        self.stdout = _TextStream(text)

    async def wait(self) -> int:
        await trio.lowlevel.checkpoint()
        return 0


class _TextStream(trio.abc.ReceiveStream):
    """Gives a text, and then EOF."""

    def __init__(self, text: str) -> None:
        self._rest = io.BytesIO(text.encode())

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        await trio.lowlevel.checkpoint()
        return self._rest.read(max_bytes or limits.FRAME)

    async def aclose(self) -> None:
        await trio.lowlevel.checkpoint()
