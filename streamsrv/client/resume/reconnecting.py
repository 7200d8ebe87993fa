"""`--reconnect`: connecting again after each cut, for as long as the user allows."""

import secrets
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial

import trio

from streamsrv.client.container import PodContainer
from streamsrv.client.cuts import FIRST_PAUSE, LONGEST_PAUSE, Notice, is_cut
from streamsrv.client.failures import NoBuiltins, explain
from streamsrv.common.errors import (
    ConfigError,
    NotFound,
    Refused,
    StreamError,
    Unavailable,
)
from streamsrv.common.options import ExecOptions
from streamsrv.common.pauses import Pauses
from streamsrv.common.process import Process
from streamsrv.common.tasks import STREAM_GONE, background
from streamsrv.protocols import resumable
from streamsrv.protocols.remotecommand import Stdio
from .process import NotGreeted, ResumingProcess

_CONNECT_TIMEOUT = 10
_GOODBYE_TIMEOUT = 3
_FRAMES = Stdio(stdin=True, stderr=False)


@asynccontextmanager
async def open_resuming(
    container: PodContainer,
    command: Sequence[str],
    stdio: Stdio,
    job: str | None,
    options: ExecOptions,
    reconnect: float,
    notice: Notice,
) -> AsyncIterator[Process]:
    """Start a command, or join `job`. Leaving the block hangs up a command that is no named job."""
    name = f"reconnect-{secrets.token_hex(12)}" if job is None else job
    flags = {"--temporary": not job, "--stdin": stdio.stdin, "--tty": stdio.tty}
    switches = [flag for flag, is_on in flags.items() if is_on]
    connect = partial(container.run, name, command, options, _FRAMES, "--resumable", *switches)
    on_failure = partial(explain, next(iter(command), None), options.workdir, otherwise=StreamError)
    process = ResumingProcess(stdio, reconnect, notice, on_failure)
    connector = _Connector(container, connect, reconnect, notice, is_temporary=not job)
    async with background() as nursery:
        nursery.start_soon(connector.run, process)
        try:
            while not (process.starts or process.result):
                await process.changed.wait()
            if not process.starts:
                await process.wait()
            yield process
        finally:
            process.leave()
            connector.scope.relative_deadline = _GOODBYE_TIMEOUT


class _Connector:
    """Makes the connections of one `ResumingProcess`. `open_resuming` runs `run` in a task.

    `scope` shields that task, so that a client which is cancelled can still say goodbye.
    """

    def __init__(
        self,
        container: PodContainer,
        connect: Callable[[], AbstractAsyncContextManager[Process]],
        reconnect: float,
        notice: Notice,
        *,
        is_temporary: bool,
    ) -> None:
        self.scope = trio.CancelScope(shield=True)
        self._container = container
        self._open_exec = connect
        self._is_temporary = is_temporary
        self._reconnect = reconnect
        self._notice = notice

    async def run(self, process: ResumingProcess) -> None:
        deadline = trio.current_time() + self._reconnect
        pauses = Pauses(FIRST_PAUSE, LONGEST_PAUSE)
        has_told_of_cut = False
        with self.scope:
            while True:
                starts, began = process.starts, trio.current_time()
                try:
                    await self._connect(process, deadline)
                    return
                except StreamError as error:
                    if process.result or process.is_leaving:
                        return
                    await self._raise_if_final(error, process)
                    why = str(error)
                if process.starts > starts:  # the attempt reached the command, so this cut is new
                    deadline = trio.current_time() + self._reconnect
                    has_told_of_cut = False
                    if process.heard_at - began > pauses.upcoming:
                        pauses.reset()
                if not has_told_of_cut:
                    has_told_of_cut = True
                    self._notice(f"cut off ({why}); reconnecting for up to {self._reconnect:g} s")
                if trio.current_time() + pauses.upcoming > deadline:
                    process.finish(resumable.Result(failure=self._gave_up(why)))
                    return
                await trio.sleep(pauses.take())

    async def _connect(self, process: ResumingProcess, deadline: float) -> None:
        timeout = min(_CONNECT_TIMEOUT, max(1, deadline - trio.current_time()))
        with trio.move_on_after(timeout) as connecting, suppress(*STREAM_GONE):
            async with self._open_exec() as exec_:
                connecting.deadline = float("inf")
                await process.carry(exec_)
                return
        raise Unavailable("the server did not answer")

    async def _raise_if_final(self, error: StreamError, process: ResumingProcess) -> None:
        if not process.was_greeted:
            if isinstance(error, NotGreeted | NoBuiltins):
                raise NoBuiltins from None
            if "; see streamsrv:help" in str(error):  # a flag is wrong
                raise error
            if _is_final(error) and not process.starts:
                raise error
        if isinstance(error, NotFound):  # a kubelet that has just started says so of any pod
            try:
                with trio.move_on_after(_CONNECT_TIMEOUT):
                    await self._container.client.pod(self._container.pod)
            except NotFound:
                raise NotFound(f"the pod {self._container.pod} is gone") from None
            except StreamError:
                pass

    def _gave_up(self, why: str) -> str:
        fate = "the server hangs the command up" if self._is_temporary else "the job goes on"
        return f"could not reconnect within {self._reconnect:g} s ({why}); {fate}"


def _is_final(error: StreamError) -> bool:
    return isinstance(error, Refused | ConfigError | NotFound) and not is_cut(error)
