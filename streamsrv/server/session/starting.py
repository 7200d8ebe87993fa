"""Starting a command with its options: what the server allows, and the timeout."""

import signal
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import replace

import trio

from streamsrv.common.errors import Refused
from streamsrv.common.options import TIMED_OUT, ExecOptions, root_refusal
from streamsrv.common.pods import Container, Pod
from streamsrv.common.process import Process
from streamsrv.common.tasks import background
from streamsrv.protocols.remotecommand import Stdio, TerminalSize
from streamsrv.server.runtime.base import Runtime
from streamsrv.server.settings import Settings

_KILL_AFTER = 1.5


def start_command(
    runtime: Runtime,
    settings: Settings,
    pod: Pod,
    container: Container,
    command: Sequence[str],
    stdio: Stdio,
    options: ExecOptions,
) -> AbstractAsyncContextManager[Process]:
    """`Runtime.exec`, or with any option `Runtime.exec_with`."""
    if not options:
        return runtime.exec(pod, container, command, stdio)
    if options.user is not None:
        if settings.allow_exec_as == "none":
            raise Refused(403, "--user is off on this node; it needs serve --allow-exec-as")
        options = replace(options, allow_root=settings.allow_exec_as == "any")
        # Only the runtime can look names up. This much holds even for one that forgets to check.
        parts = (options.user or "").split(":")
        if not options.allow_root and any(part == "root" or not part.strip("0") for part in parts):
            raise root_refusal(options.user)
    opening = runtime.exec_with(pod, container, command, stdio, options)
    return _with_timeout(opening, options.timeout) if options.timeout else opening


@asynccontextmanager
async def _with_timeout(
    opening: AbstractAsyncContextManager[Process], seconds: float
) -> AsyncIterator[Process]:
    """Leaving the block kills a command that still runs, since nothing else would end it."""
    async with opening as process, background() as nursery:
        timed = _TimedProcess(process)
        nursery.start_soon(timed.enforce, seconds)
        try:
            yield timed
        finally:
            if timed.is_overdue or not timed.has_exited:
                process.send_signal(signal.SIGKILL)


class _TimedProcess(Process):
    """A command whose exit code is 124 once its time is up. `_with_timeout` owns it."""

    def __init__(self, process: Process) -> None:
        self.stdin, self.stdout, self.stderr = process.stdin, process.stdout, process.stderr
        self.uses_toolbox = process.uses_toolbox
        self.has_exited = self.is_overdue = False
        self._process = process

    async def enforce(self, seconds: float) -> None:
        await trio.sleep(seconds)
        if not self.has_exited:
            self.is_overdue = True
            self.send_signal(signal.SIGTERM)
            self.send_signal(signal.SIGCONT)  # or a stopped one would miss SIGTERM
            await trio.sleep(_KILL_AFTER)
            self.send_signal(signal.SIGKILL)

    async def wait(self) -> int:
        code = await self._process.wait()
        self.has_exited = True
        return TIMED_OUT if self.is_overdue else code

    async def resize(self, size: TerminalSize) -> None:
        await self._process.resize(size)

    def send_signal(self, signal: int) -> None:
        self._process.send_signal(signal)
