"""Starting a command in a container with its options, or joining the container's own process."""

import signal
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import replace

import trio

from streamsrv.common.errors import Refused, StreamError
from streamsrv.common.options import ExecOptions, root_refusal
from streamsrv.common.pods import Container, Pod
from streamsrv.common.process import Process
from streamsrv.common.tasks import STREAM_GONE
from streamsrv.protocols.remotecommand import Stdio, TerminalSize
from streamsrv.server.runtime.base import Runtime
from streamsrv.server.settings import Settings


def start_process(
    runtime: Runtime,
    settings: Settings,
    pod: Pod,
    container: Container,
    command: Sequence[str],
    stdio: Stdio,
    options: ExecOptions,
    *,
    is_job: bool = False,
) -> AbstractAsyncContextManager[Process]:
    """`Runtime.exec`, or with any option `Runtime.exec_with`. The pump keeps the timeout."""
    if not options:
        return (runtime.exec_for_job if is_job else runtime.exec)(pod, container, command, stdio)
    if options.user is not None:
        if settings.allow_exec_as == "none":
            raise Refused(403, "--user is off on this node; it needs serve --allow-exec-as")
        options = replace(options, allow_root=settings.allow_exec_as == "any")
        # Only the runtime can look names up. This much holds even for one that forgets to check.
        parts = (options.user or "").split(":")
        if not options.allow_root and any(part == "root" or not part.strip("0") for part in parts):
            raise root_refusal(options.user)
    return runtime.exec_with(pod, container, command, stdio, options)


@asynccontextmanager
async def join_container(
    runtime: Runtime, pod: Pod, container: Container, stdio: Stdio
) -> AsyncIterator[Process]:
    """Whether there is a terminal depends on the container, not on what the client asked for."""
    stdio = replace(stdio, tty=container.tty, stderr=stdio.stderr and not container.tty)
    async with runtime.attach(pod, container, stdio) as process:
        yield _ContainerProcess(process, container)


class _ContainerProcess(Process):
    """A container's own process, as `kubectl attach` sees it. `join_container` owns it."""

    can_signal = False

    def __init__(self, process: Process, container: Container) -> None:
        self.stdin, self.stdout, self.stderr = process.stdin, process.stdout, process.stderr
        self._process = process
        self._waiting = trio.CancelScope()
        if container.tty or not container.stdin_once:
            self.stdin = _LastingStdin(process.stdin, self._waiting)

    async def wait(self) -> int:
        """Only a kill is a failure, because `kubectl run -i` replays the log after one.

        130 counts as an ordinary exit: a shell returns it on `exit` after Ctrl-C.
        """
        with self._waiting:
            code = await self._process.wait()
            if 128 < code < 128 + signal.NSIG and code != 128 + signal.SIGINT:
                raise StreamError(f"the container was killed (exit code {code})")
        return 0

    async def resize(self, size: TerminalSize) -> None:
        await self._process.resize(size)


class _LastingStdin(trio.abc.SendStream):
    """The stdin of a container without `stdinOnce`. It stays open, and EOF ends the attach."""

    def __init__(self, stdin: trio.abc.SendStream | None, attach: trio.CancelScope) -> None:
        self._stdin = stdin
        self._attach = attach

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        if self._stdin:
            with suppress(*STREAM_GONE):  # so that the end of the input still gets here
                await self._stdin.send_all(data)

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.checkpoint()

    async def aclose(self) -> None:
        self._attach.cancel()
        await trio.lowlevel.checkpoint()
