"""A folder, variables and a timeout on a node without built-in commands."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager

import trio

from streamsrv.common.errors import StreamError
from streamsrv.common.options import TIMED_OUT, ExecOptions
from streamsrv.common.process import Process, ProxyProcess
from streamsrv.common.tasks import background
from streamsrv.protocols.remotecommand import Stdio
from streamsrv.wire.remote.wrapper import NotStarted, OpenCommand, open_wrapped
from .failures import explain

SIGTERM, SIGKILL = 15, 9  # the pod's numbers; Windows has no SIGKILL
_KILL_AFTER = 1  # seconds from SIGTERM to SIGKILL

SignalGroup = Callable[[Sequence[int]], Awaitable[bool]]  # False if the command has ended


@asynccontextmanager
async def open_timed(
    open_command: OpenCommand, command: Sequence[str], stdio: Stdio, options: ExecOptions
) -> AsyncIterator[Process]:
    """As `open_wrapped`, and the client keeps the timeout."""
    opening = open_wrapped(open_command, command, stdio, options)
    try:
        async with opening as wrapped, timed(wrapped, wrapped.signal, options.timeout) as process:
            yield process
    except NotStarted as error:
        raise explain(command[0], options.workdir, str(error), StreamError) from None


@asynccontextmanager
async def timed(
    process: Process, signal: SignalGroup, timeout: float | None
) -> AsyncIterator["TimedProcess"]:
    async with background() as nursery:
        wrapper = TimedProcess(process, signal)
        if timeout:
            nursery.start_soon(wrapper.end_after, timeout)
        yield wrapper


class TimedProcess(ProxyProcess):
    """A command whose exit code says whether its time ran out. `timed` owns it."""

    can_signal = False

    def __init__(self, process: Process, signal: SignalGroup) -> None:
        super().__init__(process)
        self._signal = signal
        self._timer = trio.CancelScope()
        self._ending = trio.Lock()
        self.is_overdue = False

    async def end_after(self, seconds: float) -> None:
        with self._timer:
            await trio.sleep(seconds)
        if self._timer.cancel_called:
            return
        try:
            async with self._ending:
                self.is_overdue = await self._signal([SIGTERM])
                if self.is_overdue:
                    await trio.sleep(_KILL_AFTER)
                    await self._signal([SIGKILL])
        except StreamError as error:
            raise StreamError(f"the time is up, and the command may still run: {error}") from None

    async def wait(self) -> int:
        code = await self._process.wait()
        self._timer.cancel()
        async with self._ending:
            return TIMED_OUT if self.is_overdue else code
