"""Child processes: starting them, holding their streams, and reaping them."""

import ctypes
import os
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import trio

from ..errors import StreamError
from ..process import Process
from ..protocols.remotecommand import Stdio, TerminalSize
from .pipes import PipeReader, PipeWriter, set_terminal_size

_PR_SET_CHILD_SUBREAPER = 36
_PF_EXITING = 4


class ChildProcess(Process):
    """A process with a group of its own, which we must reap. Owns its streams until `close`."""

    stdin: PipeWriter | None
    stdout: PipeReader | None
    stderr: PipeReader | None

    def __init__(self) -> None:
        self.pid = 0
        self.exited = trio.Event()
        self._code = 0
        self._failure: str | None = None
        self._terminal = False

    @contextmanager
    def open_pipes(self, stdio: Stdio) -> Iterator[list[int]]:
        """Yield the child's three descriptors, which are closed when the block ends."""
        with ExitStack() as theirs:

            def their_end(fd: int) -> int:
                theirs.callback(os.close, fd)
                return fd

            fds = [subprocess.DEVNULL] * 3
            if stdio.stdin:
                read, write = os.pipe()
                fds[0], self.stdin = their_end(read), PipeWriter(write)
            if stdio.stdout:
                read, write = os.pipe()
                self.stdout, fds[1] = PipeReader(read), their_end(write)
            if stdio.stderr:
                read, write = os.pipe()
                self.stderr, fds[2] = PipeReader(read), their_end(write)
            yield fds

    def take_terminal(self, master: int, stdio: Stdio) -> None:
        self.stdout, self._terminal = PipeReader(master), True
        if stdio.stdin:
            self.stdin = PipeWriter(os.dup(master))  # so that closing stdin hangs nothing up

    async def reap(self) -> None:
        """Wait for the exit. Run it apart from the session, which may end first."""
        while True:
            try:
                pidfd = os.pidfd_open(self.pid)
                break
            except ProcessLookupError:
                return self._lose_track()
            except OSError:
                await trio.sleep(0.1)  # out of descriptors, which must not take the server down
        try:
            await trio.lowlevel.wait_readable(pidfd)
            code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        except ChildProcessError:
            return self._lose_track()
        finally:
            os.close(pidfd)
        self._code = code if code >= 0 else 128 - code
        self.exited.set()

    def _lose_track(self) -> None:
        self._failure = "the command's exit code was taken by another process"
        self.exited.set()

    async def wait(self) -> int:
        await self.exited.wait()
        if self._failure:
            raise StreamError(self._failure)
        return self._code

    def fail(self, why: str) -> None:
        """Kill it, and have `wait` give the reason instead of an exit code."""
        if not self.exited.is_set():
            self._failure = why
            self.send_signal(signal.SIGKILL)

    async def resize(self, size: TerminalSize) -> None:
        if self._terminal and self.stdout:
            set_terminal_size(self.stdout.fileno(), size)

    def send_signal(self, signal: int) -> None:
        if not self.pid or self.exited.is_set():  # once reaped, the number may be another's
            return
        groups = {self.pid}
        with suppress(OSError):
            groups.add(os.getpgid(self.pid))  # under crun, a process that has gone led it
        if self._terminal and self.stdout:
            with suppress(OSError, trio.ClosedResourceError):  # a shell's foreground job
                groups.add(os.tcgetpgrp(self.stdout.fileno()) or self.pid)
        if os.getpgrp() in groups:  # so young that it has no group of its own yet
            groups.remove(os.getpgrp())
            os.kill(self.pid, signal)
        for group in groups:
            with suppress(OSError):
                os.killpg(group, signal)

    def close(self) -> None:
        for stream in (self.stdin, self.stdout, self.stderr):
            if stream:
                stream.close()


def start_process(
    argv: Sequence[str],
    fds: Sequence[int],
    *,
    env: Mapping[str, str],
    cwd: str = "/",
    new_session: bool = True,
    umask: int = -1,
) -> int:
    """Start a process with no descriptors but those given. The caller must reap it."""
    process = subprocess.Popen(
        argv,
        stdin=fds[0],
        stdout=fds[1],
        stderr=fds[2],
        env=env,
        cwd=cwd,
        start_new_session=new_session,
        umask=umask,
    )
    process.returncode = 0  # or `subprocess` would reap it behind our back
    return process.pid


def stop_passing_on_signal_state() -> None:
    """Signals that we were started ignoring or blocking would be so in every child."""
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:  # Popen resets those
        if signal.getsignal(number) is signal.SIG_IGN:
            with suppress(ValueError):  # only the main thread may
                signal.signal(number, lambda *_: None)  # a handler, unlike ignoring, ends at exec


class ProcessStat(NamedTuple):
    pid: int
    state: str
    parent: int
    session: int
    start_time: int
    exiting: bool


def process_stat(pid: int) -> ProcessStat | None:
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None
    state, parent, session, start_time = fields[0], fields[1], fields[3], fields[19]
    exiting = bool(int(fields[6]) & _PF_EXITING)
    return ProcessStat(pid, state.decode(), int(parent), int(session), int(start_time), exiting)


def all_processes() -> Iterator[ProcessStat]:
    return filter(None, (process_stat(int(name)) for name in os.listdir("/proc") if name.isdigit()))


@contextmanager
def adopting_orphans() -> Iterator[None]:
    """Within the block, a descendant whose parent exits becomes our child."""
    prctl = ctypes.CDLL(None, use_errno=True).prctl
    if prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise StreamError(f"cannot become a subreaper: {os.strerror(ctypes.get_errno())}")
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def own_children() -> set[int]:
    """Those of the main thread, which is the one that adopts."""
    return set(map(int, Path(f"/proc/self/task/{os.getpid()}/children").read_bytes().split()))
