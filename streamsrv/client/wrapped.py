"""A folder, variables and a timeout on a node without built-in commands."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

import trio

from streamsrv.common.errors import StreamError
from streamsrv.common.options import TIMED_OUT, ExecOptions
from streamsrv.common.process import Process, ProxyProcess
from streamsrv.common.tasks import background
from streamsrv.protocols.remotecommand import Stdio
from streamsrv.wire.remote.wrapper import NotStarted, OpenCommand, WrappedProcess, open_wrapped
from .failures import explain

_SIGTERM, _SIGKILL = 15, 9  # the pod's numbers; Windows has no SIGKILL
_KILL_AFTER = 1  # seconds from SIGTERM to SIGKILL


@asynccontextmanager
async def open_timed(
    open_command: OpenCommand, command: Sequence[str], stdio: Stdio, options: ExecOptions
) -> AsyncIterator[Process]:
    """As `open_wrapped`, and the client keeps the timeout."""
    opening = open_wrapped(open_command, command, stdio, options)
    try:
        async with opening as wrapped, background() as nursery:
            process = _TimedProcess(wrapped)
            if options.timeout:
                nursery.start_soon(process.end_after, options.timeout)
            yield process
    except NotStarted as error:
        raise explain(command[0], options.workdir, str(error), StreamError) from None


class _TimedProcess(ProxyProcess):
    """A wrapped command, whose exit code says whether its time ran out. `open_timed` owns it."""

    can_signal = False
    _process: WrappedProcess

    def __init__(self, process: WrappedProcess) -> None:
        super().__init__(process)
        self._timer = trio.CancelScope()
        self._ending = trio.Lock()
        self._is_overdue = False

    async def end_after(self, seconds: float) -> None:
        with self._timer:
            await trio.sleep(seconds)
        if self._timer.cancel_called:
            return
        try:
            async with self._ending:
                self._is_overdue = await self._process.signal([_SIGTERM])
                if self._is_overdue:
                    await trio.sleep(_KILL_AFTER)
                    await self._process.signal([_SIGKILL])
        except StreamError as error:
            raise StreamError(f"the time is up, and the command may still run: {error}") from None

    async def wait(self) -> int:
        code = await self._process.wait()
        self._timer.cancel()
        async with self._ending:
            return TIMED_OUT if self._is_overdue else code
