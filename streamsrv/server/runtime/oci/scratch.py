"""The scratch folder: the files of direct execs, and a record of the commands that it started.

The process that started the commands may be killed. `clean_up` then lets another process hang them
up, knowing nothing but the folder's path. The folder holds:

    start_TICKS_NANOSECONDS_DUE/   a start in progress, and its time on the boot and wall clocks
    command_PID_TICKS_TICKS_DUE    a running command, and two times between which its process began
    sandboxed_TICKS_NANOSECONDS_DUE/   a command in gVisor, from its start to its exit

DUE is the tick at which the command's timeout expires, or 0 if it has none.
A process that reuses the pid begins after the second time, so it is never taken for the command.
"""

import logging
import math
import os
import shutil
import tempfile
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from signal import SIGCONT, SIGKILL
from typing import Self

import msgspec
import trio

from streamsrv.common.errors import StreamError
from streamsrv.common.signals import signalling
from streamsrv.server.unix.blocking import run_blocking
from streamsrv.server.unix.children import process_stat
from streamsrv.server.unix.groups import ProcessGroup, terminate, terminate_after
from streamsrv.server.unix.members import find_processes, kill_processes
from .gvisor import Sandbox

logger = logging.getLogger(__name__)

# Both are in memory: runc syncs its pid file, which on a disk takes longer than the exec. /run is
# better, since a pod with `hostIPC` shares /dev/shm and could alter what runc is about to read.
_PARENT = "/run" if os.path.ismount("/run") and os.access("/run", os.W_OK) else "/dev/shm"
_TICK_NS = 10**9 // os.sysconf("SC_CLK_TCK")
_FILE_TIME_ERROR = 3  # in ticks; the kernel stamps files with a coarse clock
_START_WAIT = 5
_PID_FILE_WAIT = 0.2
_DESCRIPTOR_WAIT = 5
_POLL_INTERVAL = 0.02
_SANDBOX_POLL_INTERVAL = 5

# The tick at which a timeout expires, and what keeps it, given the seconds that are left
_Timer = tuple[int, Callable[[float], Awaitable[None]]]


def make_scratch() -> Path:
    """Create a private folder. Its owner passes it to one runtime, and at last to `clean_up`."""
    return Path(tempfile.mkdtemp(prefix="streamsrv-", dir=_PARENT))


async def clean_up(scratch: Path, signal: int | None, timers: trio.Nursery | None = None) -> None:
    """Signal each recorded command's process group, let it continue, and remove `scratch`.

    If `signal` is None, a group only continues: `PipeWriter.guard` may have stopped it. A task in
    `timers` keeps each timeout. Without that nursery, a command that has a timeout is killed.

    Call it once the process that used the folder has ended. A start in progress gets a few seconds
    to finish, and is then killed. The folder may be missing. Errors are logged, not raised.
    """
    timed: list[_Timer] = []
    try:
        await trio.to_thread.run_sync(
            _clean_up, scratch, signal, timed if timers else None, abandon_on_cancel=True
        )
    except (OSError, RuntimeError, ValueError) as error:
        logger.warning("cannot clean up after the commands in %s: %s", scratch, error)
    for due, keep in timed:
        assert timers
        timers.start_soon(keep, (due - _ticks()) * _TICK_NS / 1e9)


class StartFolder:
    """The files of one `runc exec`. Whoever calls `create` must call `remove`."""

    _KIND = "start"

    def __init__(self, path: str) -> None:
        self.path = path
        self.log, self.pid_file = f"{path}/log", f"{path}/pid"
        self.process_file, self.console = f"{path}/process", f"{path}/console"
        self.pid_flag = f"--pid-file={self.pid_file}"  # by which the runtime's process is found
        self._began, self._began_ns, self.due = _numbers(os.path.basename(path))[:3]

    @classmethod
    def create(cls, scratch: Path, timeout: float | None = None) -> Self:
        now = _ticks()
        due = now + math.ceil(timeout * 1e9 / _TICK_NS) if timeout else 0
        path = f"{scratch}/{cls._KIND}_{now}_{time.time_ns()}_{due}"
        os.mkdir(path)
        return cls(path)

    def remove(self) -> None:
        # Unlike `rmtree`, this needs no free descriptor.
        for file in self.log, self.pid_file, self.process_file, self.console:
            with suppress(FileNotFoundError):
                os.unlink(file)
        try:
            os.rmdir(self.path)
        except OSError:  # a runtime that was killed has left a temporary file
            shutil.rmtree(self.path, ignore_errors=True)

    def record_command(self) -> tuple[int, str]:
        """Record the started command, which is our unreaped child. Return its pid and record."""
        with open(self.pid_file, "rb", buffering=0) as file:
            pid = int(file.read())
        record = f"{os.path.dirname(self.path)}/command_{pid}_{self._began}_{_ticks()}_{self.due}"
        os.rename(self.pid_file, record)
        return pid, record

    def abort(self) -> None:
        """Kill every process of this start, so that the command cannot run later. It blocks."""
        self.forbid()
        _with_free_descriptor(self._kill)

    def forbid(self) -> None:
        """Make a runtime fail that has not yet read its files, and so may not yet be visible."""
        with suppress(FileNotFoundError):
            os.unlink(self.process_file)

    def is_in_progress(self) -> bool:
        return bool(find_processes(self.pid_flag, self._began))

    def signal_command(self, signal: int) -> bool:
        """Signal the command that the pid file names. False if there is no such file yet."""
        try:
            pid, written = int(Path(self.pid_file).read_bytes()), os.stat(self.pid_file).st_mtime_ns
        except (FileNotFoundError, ValueError):
            return False
        duration = (written - self._began_ns) // _TICK_NS + _FILE_TIME_ERROR
        _signal_group(pid, self._began, self._began + duration, signal)
        return True

    def _kill(self) -> None:
        # Only crun itself knows the pid of a command that has just begun, so it is killed last.
        kill_processes(self.pid_flag, self._began, only_forks=True)
        deadline = time.monotonic() + _PID_FILE_WAIT
        while self.is_in_progress() and time.monotonic() < deadline:
            time.sleep(_POLL_INTERVAL)
        kill_processes(self.pid_flag, self._began)
        self.signal_command(SIGKILL)


class SandboxedFolder(StartFolder):
    """The files of one `runsc exec`, which are kept for as long as its command runs."""

    _KIND = "sandboxed"

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.pid_flag = f"--internal-pid-file={self.pid_file}"
        self._sandbox_file = Path(path, "sandbox")

    def record_sandbox(self, sandbox: Sandbox) -> None:
        self._sandbox_file.write_bytes(msgspec.json.encode(sandbox))

    def remove(self) -> None:
        self._sandbox_file.unlink(missing_ok=True)
        super().remove()

    def group(self) -> int:
        """The command's process group, or 0 if it has not started."""
        try:
            return int(Path(self.pid_file).read_bytes())
        except (FileNotFoundError, ValueError):
            return 0

    def hang_up(self, signal: int | None, timed: list[_Timer] | None, stuck: set[str]) -> None:
        """Signal the command, and then end its runsc, which holds its stdin open. It blocks.

        `stuck` collects the sandboxes that have not answered, so that each is waited for once.
        """
        deadline = time.monotonic() + _START_WAIT
        try:
            sandbox = msgspec.json.decode(self._sandbox_file.read_bytes(), type=Sandbox)
            while not self.group() and self.is_in_progress() and time.monotonic() < deadline:
                time.sleep(_POLL_INTERVAL)
            if (group := self.group()) and sandbox.id not in stuck:
                if self.due and timed is not None:
                    timed.append((self.due, partial(_keep_timeout, sandbox, group)))
                if number := SIGKILL if self.due and timed is None else signal:
                    sandbox.signal_group(group, [number, SIGCONT])
        except TimeoutError:
            stuck.add(sandbox.id)
        except (OSError, msgspec.DecodeError) as error:
            logger.warning("cannot hang up a command in a sandbox: %s", error)
        kill_processes(self.pid_flag, self._began)


async def _keep_timeout(sandbox: Sandbox, group: int, seconds: float) -> None:
    """As `terminate_after`. It polls the group, since the id of an empty one can be used again."""

    async def deliver(signals: Sequence[int]) -> bool:
        with suppress(OSError, StreamError):
            return await run_blocking(partial(sandbox.signal_group, group, signals))
        return False

    async with signalling(deliver) as send_signal:
        try:
            with trio.move_on_after(max(0, seconds)):
                while await deliver([0]):
                    await trio.sleep(_SANDBOX_POLL_INTERVAL)
                return
            await terminate(send_signal)
        except trio.Cancelled:
            send_signal(SIGKILL)
            raise


def _clean_up(scratch: Path, signal: int | None, timed: list[_Timer] | None) -> None:
    try:
        status = scratch.lstat()
    except FileNotFoundError:
        return
    # After a reboot, any user could create a folder of this name, and list our victims in it.
    if status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise PermissionError("it is not a private folder of this user")
    try:
        names: list[str] = []
        _with_free_descriptor(lambda: names.extend(os.listdir(scratch)))
        for name in names:
            if name.startswith("command_"):
                _with_free_descriptor(partial(_signal_command, name, signal or SIGCONT, timed))
        folders = [SandboxedFolder(f"{scratch}/{n}") for n in names if n.startswith("sandboxed_")]
        for folder in folders:
            folder.forbid()
        _signal_starts(scratch, names, signal)
        stuck: set[str] = set()
        for folder in folders:
            folder.hang_up(signal, timed, stuck)
    finally:
        for _ in range(3):  # a runtime that is still starting may add a file meanwhile
            shutil.rmtree(scratch, ignore_errors=True)


def _numbers(name: str) -> list[int]:
    """The numbers in a record's name, and then a 0 for a name that has no DUE."""
    return [*map(int, name.split("_")[1:]), 0]


def _signal_command(name: str, signal: int, timed: list[_Timer] | None) -> None:
    pid, earliest, latest, due = _numbers(name)[:4]
    if due and timed is None:
        signal = SIGKILL
    elif due and timed is not None and (group := _group_of(pid, earliest, latest)):
        with suppress(ProcessLookupError):
            timed.append((due, partial(terminate_after, group=ProcessGroup(group))))
    _signal_group(pid, earliest, latest, signal)


def _signal_starts(scratch: Path, names: list[str], signal: int | None) -> None:
    """Nobody would keep the timeout of a command that is only now starting, so it is killed."""
    found = [StartFolder(f"{scratch}/{name}") for name in names if name.startswith("start_")]
    starts = [start for start in found if signal or start.due]
    for start in starts:
        start.forbid()
    deadline = time.monotonic() + _START_WAIT
    while starts and time.monotonic() < deadline:  # the runtimes are not our children, so poll
        for start in starts.copy():
            with suppress(OSError):  # out of file descriptors
                in_progress = start.is_in_progress()
                number = SIGKILL if start.due or not signal else signal
                if start.signal_command(number) or not in_progress:
                    starts.remove(start)
        time.sleep(_POLL_INTERVAL)
    for start in starts:
        start.abort()


def _group_of(pid: int, earliest: int, latest: int) -> int | None:
    """The group of `pid`, if that process began between the two times and has not exited.

    To `killpg`, the groups 0 and 1 mean our own group and every process.
    """
    stat = process_stat(pid)
    if stat and earliest <= stat.start_time <= latest and stat.state != "Z" and stat.group > 1:
        return stat.group
    return None


def _signal_group(pid: int, earliest: int, latest: int, signal: int) -> None:
    if group := _group_of(pid, earliest, latest):
        for number in signal, SIGCONT:  # a stopped process would miss SIGHUP
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(group, number)


def _with_free_descriptor(action: Callable[[], None]) -> None:
    """Repeat `action` for a while if it fails, as it does when no file descriptor is free."""
    deadline = time.monotonic() + _DESCRIPTOR_WAIT
    while time.monotonic() < deadline:
        with suppress(OSError):
            return action()
        time.sleep(_POLL_INTERVAL)
    return action()


def _ticks() -> int:
    """The time since boot, in the unit of a process's start time."""
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME) // _TICK_NS
