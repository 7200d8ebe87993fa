"""Starting a command with `runsc exec`.

The command is a process of the sandbox's kernel. Our child is runsc, which hands it the server's
pipes, waits for it, and exits with its code. runsc's own stdout and stderr are kept apart from the
command's, so that a failure of runsc cannot pass for the command's output or exit code.
"""

import io
import logging
import os
import signal
import subprocess
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import (
    AsyncExitStack,
    ExitStack,
    asynccontextmanager,
    closing,
    contextmanager,
)
from functools import partial
from pathlib import Path
from weakref import WeakSet

import msgspec
import trio

from streamsrv.common.errors import StreamError, Unavailable, Unsupported, describe
from streamsrv.common.options import ExecOptions
from streamsrv.common.process import Process
from streamsrv.common.signals import signalling
from streamsrv.protocols import status
from streamsrv.protocols.remotecommand import Stdio
from streamsrv.server.runtime.toolbox import Toolbox
from streamsrv.server.unix.blocking import run_blocking
from streamsrv.server.unix.children import ChildProcess, start_process, wait_for_exit
from streamsrv.server.unix.pipes import PipeReader, set_terminal_size
from .container import OciContainer
from .gvisor import RUNSC_ENV, TOOLBOX_FOLDER, Sandbox, runsc_error
from .plan import START_TIMEOUT, Plan, in_time
from .reaper import KILLED, STOPPED, ExecChild, Reaper
from .scratch import SandboxedFolder
from .syscallprogram import open_program

logger = logging.getLogger(__name__)

# A terminal becomes the controlling one of a session's leader that opens it. runsc then gets the
# terminal's signals, and passes them on to the foreground group in the sandbox.
_ON_TERMINAL = ["/bin/sh", "-c", ': <> "$0"; exec "$@"']
_ENDING_SIGNALS = (signal.SIGHUP, signal.SIGTERM)
_RUNSC_FAILURES = (2, 128)  # the exit codes of a crash, and of an error
_MAX_ERROR = 1 << 20
_STOP_DELAY = 0.5  # the host learns of a container's end only after its commands have been killed
_ABORT_TIMEOUT = 5


class _RunscChild(ExecChild):
    """A `runsc exec`, which stands for its command. A `RunscStarter` owns it."""

    queue_signal: Callable[[int], None]

    def __init__(self, container: OciContainer, sandbox: Sandbox, folder: SandboxedFolder) -> None:
        super().__init__(container)
        self.group = 0  # the command's, in the sandbox
        self.folder = folder
        self.errors: io.FileIO | None = None  # runsc's stderr
        self._sandbox = sandbox
        self._is_recorded = True
        self._was_killed_by_us = False

    def forget(self) -> None:
        if self._is_recorded:
            self._is_recorded = False
            self.group = self.group or self.folder.group()
            self.folder.remove()

    def close(self) -> None:
        super().close()
        if self.errors:
            self.errors.close()

    def set_exited(self, wait_status: int) -> None:
        code, why = os.waitstatus_to_exitcode(wait_status), ""
        if code < 0:
            why = f"runsc was killed by signal {-code}"
        elif code in _RUNSC_FAILURES and self.errors and not self.errors.closed:
            why = runsc_error(os.pread(self.errors.fileno(), _MAX_ERROR, 0))
        self._failure = self._failure or why or None
        super().set_exited(wait_status)
        if code < 0 or why:  # the command may still run, and nobody could tell its end
            self.send_signal(signal.SIGKILL)

    async def wait(self) -> int:
        await self.exited.wait()
        if self._failure or (self._code == KILLED and not self._was_killed_by_us):
            with trio.move_on_after(_STOP_DELAY):
                await wait_for_exit(self.container.init.pid)
                raise StreamError(STOPPED)
        return await super().wait()

    def failure_to_start(self) -> StreamError:
        """Only after an error from the sandbox is it certain that the command has not begun."""
        why = self._failure or f"runsc exited with {self._code}"
        _, is_from_sandbox, cause = why.rpartition(" in sandbox: ")
        return StreamError(cause) if is_from_sandbox else Unavailable(why)

    def fail(self, why: str) -> None:
        super().fail(why)
        self.signal_runsc(signal.SIGKILL)

    def send_signal(self, signal: int) -> None:
        """On a terminal, only runsc can reach the foreground group, and not with SIGKILL."""
        if self._terminal and signal in _ENDING_SIGNALS:
            self.signal_runsc(signal)
        if self.group and not self._is_closed:
            self.queue_signal(signal)

    def signal_runsc(self, number: int) -> None:
        if self.pid and not self.exited.is_set():
            os.kill(self.pid, number)

    async def deliver(self, signals: Sequence[int]) -> None:
        self._was_killed_by_us |= signal.SIGKILL in signals
        try:
            await run_blocking(partial(self._sandbox.signal_group, self.group, signals))
        except (OSError, StreamError) as error:
            if not self.exited.is_set():
                logger.warning("cannot signal a command in a sandbox: %s", describe(error))
                if signal.SIGKILL in signals:
                    self._failure = self._failure or f"it cannot be killed: {describe(error)}"
                    self.signal_runsc(signal.SIGKILL)


class RunscStarter:
    """Starts commands in gVisor's sandboxes. A `Launcher` owns it."""

    def __init__(self, scratch: Path, reaper: Reaper) -> None:
        self._scratch = scratch
        self._reaper = reaper
        self._have_toolbox = WeakSet[OciContainer]()

    async def start(
        self, stack: AsyncExitStack, plan: Plan, options: ExecOptions, toolbox: Toolbox | None
    ) -> Process:
        """`stack` owns the result. Trying the image's program costs less than looking for it."""
        sandbox = plan.container.sandbox
        assert sandbox
        if options:
            await in_time(partial(plan.apply, options, sandbox))
        if toolbox and options.toolbox:
            await self._add_toolbox(plan, sandbox, toolbox, stands_in=False)
        try:
            return await stack.enter_async_context(self._running(plan, sandbox, options.timeout))
        except StreamError as error:
            is_missing = status.shell_code(str(error)) == 127
            if not (toolbox and is_missing and plan.can_stand_in(toolbox)):
                raise
        await self._add_toolbox(plan, sandbox, toolbox, stands_in=True)
        return await stack.enter_async_context(self._running(plan, sandbox, options.timeout))

    async def _add_toolbox(
        self, plan: Plan, sandbox: Sandbox, toolbox: Toolbox, *, stands_in: bool
    ) -> None:
        if not plan.container.has_own_dev:
            raise Unsupported("under gVisor the toolbox goes into /dev, which here is a volume")
        if plan.container not in self._have_toolbox:
            try:
                await in_time(partial(sandbox.install, toolbox))
            except OSError as error:
                raise StreamError(f"cannot make the toolbox: {error.strerror}") from None
            self._have_toolbox.add(plan.container)
        plan.add_toolbox(TOOLBOX_FOLDER, stands_in=stands_in)

    @asynccontextmanager
    async def _running(
        self, plan: Plan, sandbox: Sandbox, timeout: float | None
    ) -> AsyncIterator[Process]:
        folder = SandboxedFolder.create(self._scratch, timeout)
        with closing(_RunscChild(plan.container, sandbox, folder)) as child:
            child.uses_toolbox = plan.uses_toolbox
            folder.record_sandbox(sandbox)
            Path(folder.process_file).write_bytes(msgspec.json.encode(plan.process))
            async with signalling(child.deliver) as child.queue_signal:
                with closing(await self._start_runsc(child, plan, sandbox)) as started:
                    await _wait_until_started(child, started)
                yield child

    async def _start_runsc(self, child: _RunscChild, plan: Plan, sandbox: Sandbox) -> PipeReader:
        """Returns runsc's stdout, on which it writes its own pid once the command has started."""
        folder, argv = child.folder, [*sandbox.runsc, "exec", "--pid-file=/dev/stdout"]
        argv += [folder.pid_flag, f"--process={folder.process_file}"]
        child.errors = io.FileIO(folder.log, "w+")
        with ExitStack() as stack, ExitStack() as on_error:
            read, write = os.pipe()
            stack.callback(os.close, write)
            started = on_error.enter_context(closing(PipeReader(read)))
            given = dict(enumerate(stack.enter_context(_streams_for(child, plan.stdio))))
            for number, calls in plan.programs.items():
                given[number] = stack.enter_context(open_program(calls)).fileno()
            argv += [f"--pass-fd={fd}:{number}" for number, fd in given.items()]
            passed = list(given.values())
            if plan.stdio.tty:
                argv = [*_ON_TERMINAL, os.ttyname(passed[0]), *argv]
            elif child.stdin:
                passed.append(child.stdin.lend_copy())
            own = subprocess.DEVNULL, write, child.errors.fileno()
            argv += ["--", sandbox.container_id]
            child.pid = await run_blocking(
                lambda: start_process(
                    argv, own, env=RUNSC_ENV, inherit_oom_score=True, pass_fds=passed
                )
            )
            self._reaper.adopt(child)
            on_error.pop_all()
            return started


@contextmanager
def _streams_for(child: ChildProcess, stdio: Stdio) -> Iterator[list[int]]:
    """The command's three descriptors. They differ, since runsc closes each one."""
    with ExitStack() as stack:

        def owned(fd: int) -> int:
            stack.callback(os.close, fd)
            return fd

        if stdio.tty:
            master, slave = os.openpty()
            owned(slave)
            child.take_terminal(master, stdio)
            if stdio.size:
                set_terminal_size(master, stdio.size)
            yield [slave, owned(os.dup(slave)), owned(os.dup(slave))]
        else:
            fds, nowhere = stack.enter_context(child.open_pipes(stdio)), subprocess.DEVNULL
            yield [owned(os.open(os.devnull, os.O_RDWR)) if fd == nowhere else fd for fd in fds]


async def _wait_until_started(child: _RunscChild, started: PipeReader) -> None:
    """After a timeout or a cancellation, the command is killed if it starts soon all the same."""
    has_started = None
    try:
        with trio.move_on_after(START_TIMEOUT):
            has_started = bool(await started.receive_some())
    finally:
        if has_started is None:
            child.folder.forbid()
            with trio.move_on_after(_ABORT_TIMEOUT, shield=True):
                await started.receive_some()
        child.group = child.group or child.folder.group()
        if has_started is None:
            child.fail("its start was given up")
    if has_started is None:
        raise Unavailable(f"runsc did not answer within {START_TIMEOUT} s")
    if not has_started:
        await child.exited.wait()
        raise child.failure_to_start()
