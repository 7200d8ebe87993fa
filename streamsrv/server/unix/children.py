"""Child processes: starting them, holding their streams, and reaping them."""

import ctypes
import os
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from signal import SIGTERM
from typing import Literal, NamedTuple

import trio

from streamsrv.common.errors import StreamError
from streamsrv.common.process import Process
from streamsrv.protocols.remotecommand import Stdio, TerminalSize
from .groups import ProcessGroup
from .pipes import PipeReader, PipeWriter, set_terminal_size
from .syscalls import syscall

_PR_SET_CHILD_SUBREAPER = 36
_PF_EXITING = 4
_PF_FORKNOEXEC = 0x40
# Not every build of Python wraps these calls. Their numbers are the same on x86, Arm, POWER and Z.
_SYS_PIDFD_SEND_SIGNAL = 424
_SYS_PIDFD_OPEN = 434
_libc = ctypes.CDLL(None, use_errno=True)


class ChildProcess(Process):
    """A child process that leads its own process group, and our ends of its pipes or terminal.

    Its creator opens the streams with `open_pipes` or `take_terminal`, starts the process, sets
    `pid`, and runs `reap` in a task. The process and its streams have separate lifetimes: `exited`
    is set once it is reaped, and the streams stay open until the creator calls `close`.
    """

    stdin: PipeWriter | None
    stdout: PipeReader | None
    stderr: PipeReader | None

    def __init__(self) -> None:
        self.pid = 0
        self.exited = trio.Event()
        self._code = 0
        self._failure: str | None = None
        self._terminal = False
        self._is_closed = False
        self._groups: dict[int, ProcessGroup] = {}  # by id: what is signalled after the exit

    @contextmanager
    def open_pipes(self, stdio: Stdio) -> Iterator[list[int]]:
        """Yield the child's three descriptors, which are closed when the block ends."""
        with ExitStack() as child_ends:

            def child_end(fd: int) -> int:
                child_ends.callback(os.close, fd)
                return fd

            fds = [subprocess.DEVNULL] * 3
            if stdio.stdin:
                read, write = os.pipe()
                fds[0], self.stdin = child_end(read), PipeWriter(write)
            if stdio.stdout:
                read, write = os.pipe()
                self.stdout, fds[1] = PipeReader(read), child_end(write)
            if stdio.stderr:
                read, write = os.pipe()
                self.stderr, fds[2] = PipeReader(read), child_end(write)
            yield fds

    def take_terminal(self, master: int, stdio: Stdio) -> None:
        """Take ownership of a terminal's master descriptor, and use it for stdout and stdin."""
        self.stdout, self._terminal = PipeReader(master), True
        if stdio.stdin:
            self.stdin = PipeWriter(os.dup(master))  # closing stdin must not hang up the terminal

    async def reap(self) -> None:
        """Collect the exit code. Run this outside the session's tasks, which may end first."""
        await wait_for_exit(self.pid)
        try:
            group = os.getpgid(self.pid)  # under crun, the group's leader is another pid
            self.set_exited(os.waitpid(self.pid, 0)[1])
            self._remember_group(group)
        except (ChildProcessError, ProcessLookupError):
            self._failure = "the command's exit code was taken by another process"
            self.exited.set()

    def set_exited(self, wait_status: int) -> None:
        """Take the place of `reap` for a process that has been reaped already."""
        code = os.waitstatus_to_exitcode(wait_status)
        self._code = code if code >= 0 else 128 - code
        self.exited.set()

    async def wait(self) -> int:
        await self.exited.wait()
        if self._failure:
            raise StreamError(self._failure)
        return self._code

    def fail(self, why: str) -> None:
        """Kill the process, and make `wait` raise `StreamError(why)` instead of giving a code."""
        if not self.exited.is_set():
            self._failure = why
            self.send_signal(signal.SIGKILL)

    async def resize(self, size: TerminalSize) -> None:
        if self._terminal and self.stdout:
            set_terminal_size(self.stdout.fileno(), size)

    def send_signal(self, signal: int) -> None:
        """After the exit, and until `close`, it reaches what is left of the process group."""
        if not self.pid or self.exited.is_set():  # once reaped, the pid may be reused
            for remembered in self._groups.values():
                remembered.send_signal(signal)
            return
        groups = {self.pid}
        with suppress(OSError):
            groups.add(os.getpgid(self.pid))
        if self._terminal and self.stdout:
            with suppress(OSError, trio.ClosedResourceError):  # the foreground shell job
                groups.add(os.tcgetpgrp(self.stdout.fileno()) or self.pid)
        if os.getpgrp() in groups:  # the child has not left the server's group yet
            groups.remove(os.getpgrp())
            os.kill(self.pid, signal)
        for group in groups:
            with suppress(OSError):
                os.killpg(group, signal)
            if signal == SIGTERM:  # a shell job that ignores it may outlive its shell
                self._remember_group(group)

    def _remember_group(self, group: int) -> None:
        if self._is_closed or group in self._groups or group == os.getpgrp():
            return
        with suppress(OSError):  # the group is empty, or no descriptor is free
            os.killpg(group, 0)
            self._groups[group] = ProcessGroup(group)

    def close(self) -> None:
        self._is_closed = True
        while self._groups:
            self._groups.popitem()[1].close()
        for stream in (self.stdin, self.stdout, self.stderr):
            if stream:
                stream.close()


class UnixUser(NamedTuple):
    """Whom a process runs as."""

    uid: int
    gid: int
    groups: Sequence[int]


def start_process(
    argv: Sequence[str],
    fds: Sequence[int],
    *,
    env: Mapping[str, str],
    cwd: str = "/",
    new_session: bool = True,
    umask: int = -1,
    inherit_oom_score: bool = False,
    user: UnixUser | None = None,
    pass_fds: Sequence[int] = (),
) -> int:
    """Start a process with no descriptors but those given. The caller must reap it.

    It has the default OOM score, 0. Only with `inherit_oom_score` may this be called in a thread.
    """
    with nullcontext() if inherit_oom_score else _default_oom_score():
        process = subprocess.Popen(
            argv,
            stdin=fds[0],
            stdout=fds[1],
            stderr=fds[2],
            env=env,
            cwd=cwd,
            start_new_session=new_session,
            umask=umask,
            pass_fds=pass_fds,
            user=user and user.uid,
            group=user and user.gid,
            extra_groups=user and user.groups,
        )
    process.returncode = 0  # otherwise `subprocess` would reap it, and take the exit code
    return process.pid


@contextmanager
def _default_oom_score() -> Iterator[None]:
    """Give this process the score 0 within the block, if the kernel allows, for a child to inherit.

    Setting the child's score afterwards would miss whatever it had forked by then.
    """
    if not (own := oom_score("self")):
        yield
        return
    with open("/proc/self/oom_score_adj", "wb", buffering=0) as file:
        with suppress(PermissionError):  # as in a container, which cannot lower its score
            file.write(b"0")
        try:
            yield
        finally:
            file.write(b"%d" % own)


def oom_score(pid: int | str) -> int:
    with open(f"/proc/{pid}/oom_score_adj", "rb", buffering=0) as file:
        return int(file.read(16))


async def wait_for_exit(pid: int) -> None:
    """Return once the process has exited, without reaping it. It need not be our child."""
    while True:
        try:
            pidfd = syscall(_SYS_PIDFD_OPEN, pid, 0)
            break
        except ProcessLookupError:
            return
        except OSError:  # out of file descriptors; no event says when one is free, so poll
            await trio.sleep(0.1)
    try:
        await trio.lowlevel.wait_readable(pidfd)
    finally:
        os.close(pidfd)


def reset_inherited_signals() -> None:
    """Make sure that children start with default signal handling.

    A child inherits ignored and blocked signals, such as the SIGHUP of a server run by `nohup`.
    """
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:  # Popen resets those
        if signal.getsignal(number) is signal.SIG_IGN:
            with suppress(ValueError):  # only the main thread may set a handler
                signal.signal(number, lambda *_: None)  # execve resets handlers, not SIG_IGN


class ProcessStat(NamedTuple):
    """Fields of /proc/PID/stat. `pid` and `start_time` together identify a process."""

    pid: int
    state: str
    parent: int
    session: int  # the Unix session's id
    start_time: int
    exiting: bool
    group: int
    forked: bool  # it still runs its parent's program


def process_stat(pid: int) -> ProcessStat | None:
    """None if there is no such process, or it is hidden from us."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None
    parent, group, session, flags, start_time = (int(fields[i]) for i in (1, 2, 3, 6, 19))
    exiting, forked = bool(flags & _PF_EXITING), bool(flags & _PF_FORKNOEXEC)
    return ProcessStat(pid, fields[0].decode(), parent, session, start_time, exiting, group, forked)


def process_words(pid: int, file: Literal["cmdline", "environ"]) -> list[str]:
    """Empty if there is no such process, or it is hidden from us."""
    try:
        return os.fsdecode(Path(f"/proc/{pid}/{file}").read_bytes()).removesuffix("\0").split("\0")
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return []


def process_ids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def signal_process(process: ProcessStat, signal: int) -> None:
    """Signal a process that is not our child, unless it is gone and its pid may be another's."""
    with suppress(ProcessLookupError, PermissionError):
        pidfd = syscall(_SYS_PIDFD_OPEN, process.pid, 0)
        try:
            if (now := process_stat(process.pid)) and now.start_time == process.start_time:
                syscall(_SYS_PIDFD_SEND_SIGNAL, pidfd, signal, 0, 0)
        finally:
            os.close(pidfd)


@contextmanager
def as_subreaper() -> Iterator[None]:
    """Within the block, a descendant whose parent exits becomes our child."""
    prctl = _libc.prctl
    if prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise StreamError(f"cannot become a subreaper: {os.strerror(ctypes.get_errno())}")
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def own_children() -> set[int]:
    """The pids of the main thread's children. Adopted orphans are always among these."""
    return set(map(int, Path(f"/proc/self/task/{os.getpid()}/children").read_bytes().split()))
