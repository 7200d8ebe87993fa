"""Reaping the commands of direct execs, and the orphans that come with being a subreaper."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import trio

from streamsrv.common.errors import StreamError, Unavailable
from streamsrv.server.unix.blocking import run_blocking
from streamsrv.server.unix.children import ChildProcess, own_children
from .container import OciContainer

SWEEP_INTERVAL = 0.5
KILLED = 128 + signal.SIGKILL
STOPPED = "the container stopped while the command was running"


class ExecChild(ChildProcess):
    """A command in a container. If it dies because the container stopped, `wait` says so."""

    def __init__(self, container: OciContainer) -> None:
        super().__init__()
        self.container = container

    def forget(self) -> None:
        """Remove its record from the scratch folder. It is called at the exit, and at `close`."""

    def set_exited(self, wait_status: int) -> None:
        self.forget()
        super().set_exited(wait_status)

    def close(self) -> None:
        self.forget()
        super().close()

    async def wait(self) -> int:
        code = await super().wait()
        if code == KILLED and not await run_blocking(self.container.is_running):
            raise StreamError(STOPPED)
        return code


class Reaper:
    """Reaps children in tasks of `nursery`. A `Launcher` owns it, and runs its two sweeps.

    The sweeps poll. The only event for an orphan's exit is SIGCHLD, whose handler belongs to the
    program that embeds the server. A pidfd could report a container's exit, but would cost a file
    descriptor and a task for each.
    """

    def __init__(self, nursery: trio.Nursery) -> None:
        self.starts: dict[object, float] = {}  # starts in progress, and when each began
        self._nursery = nursery
        self._children: dict[int, ChildProcess] = {}
        self._unclaimed: dict[int, tuple[float, int]] = {}  # when each was reaped, and its status

    @contextmanager
    def starting(self) -> Iterator[None]:
        """Within the block, the status of an unknown child is kept for `adopt`."""
        self.starts[start := object()] = trio.current_time()
        try:
            yield
        finally:
            del self.starts[start]

    def adopt(self, child: ChildProcess) -> None:
        """Reap a process that has started, unless the sweep has taken it for an orphan."""

        async def reap() -> None:
            await child.reap()
            del self._children[child.pid]

        if child.pid in self._unclaimed and not _is_child(child.pid):
            child.set_exited(self._unclaimed.pop(child.pid)[1])
        else:
            self._children[child.pid] = child
            self._nursery.start_soon(reap)

    async def fail_execs_in_stopped_containers(self) -> None:
        """Kill them, since the kernel does so only if the container has its own PID namespace."""
        while True:
            await trio.sleep(SWEEP_INTERVAL)
            with suppress(OSError, Unavailable):  # out of descriptors or threads; try again later
                await self._check_containers()

    async def reap_orphans(self) -> None:
        zombies: set[int] = set()
        while True:
            await trio.sleep(SWEEP_INTERVAL)
            with suppress(OSError):  # out of file descriptors; the next sweep tries again
                zombies = self._reap_orphans(zombies)

    async def _check_containers(self) -> None:
        if execs := [child for child in self._children.values() if isinstance(child, ExecChild)]:
            containers = {child.container for child in execs}
            stopped = await run_blocking(lambda: {c for c in containers if not c.is_running()})
            for child in execs:
                if child.container in stopped:
                    child.fail(STOPPED)

    def _reap_orphans(self, seen: set[int]) -> set[int]:
        """Reap the unknown zombies that the last sweep has `seen` too, and return the new ones.

        Most are orphans from the host's PID namespace, or are left from a start that failed, and a
        container cannot stop until they are reaped. But a command can also exit before runc has
        named it, so each status is kept until the starts that are in progress are over.
        """
        now = trio.current_time()
        oldest_start = next(iter(self.starts.values()), float("inf"))
        self._unclaimed = {pid: it for pid, it in self._unclaimed.items() if it[0] >= oldest_start}
        zombies = set()
        for pid in own_children() - self._children.keys():
            with suppress(ChildProcessError):  # a thread that started it has just reaped it
                if not os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                    continue
                if pid in seen:
                    self._unclaimed[pid] = now, os.waitpid(pid, 0)[1]
                else:
                    zombies.add(pid)
        return zombies


def _is_child(pid: int) -> bool:
    try:
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True
