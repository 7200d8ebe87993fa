"""Running a command in a container through the OCI runtime's own `exec`.

Detached, the runtime hands our pipes straight to the command and leaves. As a subreaper we
then become the command's parent, so its exit code is ours to collect and it is ours to hang up.
"""

import json
import os
import signal
import socket
import tempfile
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from pathlib import Path

import msgspec
import trio

from ...errors import StreamError, Unavailable
from ...process import Process
from ...protocols.remotecommand import Stdio
from ...tasks import Notifier
from ...unix.cgroups import rehearse_move
from ...unix.children import (
    ChildProcess,
    adopting_orphans,
    own_children,
    process_stat,
    start_process,
    stop_passing_on_signal_state,
)
from .container import OciContainer, check_text

START_TIMEOUT = 30
_STARTS_AT_ONCE = 32
_SWEEP_INTERVAL = 0.5
_SCRATCH = "/dev/shm"  # runc syncs its pid file, which on a disk takes longer than the exec
_KILLED = 128 + signal.SIGKILL
_STOPPED = "the container stopped while the command was running"


class _Exec(ChildProcess):
    def __init__(self, container: OciContainer) -> None:
        super().__init__()
        self.container = container

    async def wait(self) -> int:
        code = await super().wait()
        if code == _KILLED and not self.container.is_running():
            raise StreamError(_STOPPED)
        return code


class Launcher:
    """Starts commands, and reaps them for as long as `run` runs."""

    def __init__(self) -> None:
        self._children: dict[int, ChildProcess] = {}
        self._starts: dict[ChildProcess, float] = {}  # when each began, oldest first
        self._limiter = trio.CapacityLimiter(_STARTS_AT_ONCE)
        self._starting = Notifier()

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        stop_passing_on_signal_state()
        strays: dict[int, float] = {}
        with adopting_orphans():
            async with trio.open_nursery() as self._reapers:
                self._reapers.start_soon(self._prepare_cgroups)
                task_status.started()
                while True:
                    await trio.sleep(_SWEEP_INTERVAL)
                    with suppress(OSError):  # out of descriptors; the next sweep will do
                        self._fail_those_without_container()
                        strays = self._reap_strays(strays)

    @asynccontextmanager
    async def exec(
        self, container: OciContainer, command: Sequence[str], stdio: Stdio
    ) -> AsyncIterator[Process]:
        check_text(command)
        with closing(_Exec(container)) as child:
            async with self._limiter:
                self._starts[child] = trio.current_time()
                try:
                    with tempfile.TemporaryDirectory(prefix="streamsrv-", dir=_SCRATCH) as folder:
                        await self._start(child, command, stdio, folder)
                finally:
                    del self._starts[child]
            yield child

    async def _start(self, child: _Exec, command: Sequence[str], stdio: Stdio, folder: str) -> None:
        container, runtime = child.container, ChildProcess()
        log, pid_file, process_file = (f"{folder}/{name}" for name in ("log", "pid", "process"))
        with open(process_file, "wb") as file:
            file.write(msgspec.json.encode(container.process_for(command, stdio)))
        argv = [container.binary, f"--root={container.root}", f"--log={log}", "--log-format=json"]
        argv += ["exec", "--detach", f"--pid-file={pid_file}", f"--process={process_file}"]
        with _console_socket(folder, stdio) as console:
            if console:
                argv.append(f"--console-socket={console.getsockname()}")
            with child.open_pipes(Stdio(stdout=False, stderr=False) if console else stdio) as fds:
                env = {"PATH": os.environ.get("PATH", os.defpath)}
                argv += ["--", container.id]
                runtime.pid = start_process(argv, fds, env=env, umask=container.umask)
            self._own(runtime)
            self._starting.notify()
            try:
                with trio.move_on_after(START_TIMEOUT):
                    await runtime.exited.wait()
            finally:
                runtime.send_signal(signal.SIGKILL)
            if not runtime.exited.is_set():
                raise Unavailable(f"{container.binary} did not answer within {START_TIMEOUT} s")
            if code := await runtime.wait():
                raise StreamError(_last_error(log) or f"{container.binary} exited with {code}")
            with open(pid_file, "rb") as file:
                child.pid = int(file.read())
            self._own(child)
            if console:
                _take_terminal(child, console, stdio)

    async def _prepare_cgroups(self) -> None:
        while True:
            await self._starting.wait()
            with suppress(RuntimeError):  # no thread is to be had
                await trio.to_thread.run_sync(rehearse_move, lambda: self._starts)

    def _own(self, child: ChildProcess) -> None:
        async def reap() -> None:
            await child.reap()
            del self._children[child.pid]

        self._children[child.pid] = child
        self._reapers.start_soon(reap)

    def _fail_those_without_container(self) -> None:
        """The kernel kills them only if the container has a PID namespace of its own."""
        execs = [child for child in self._children.values() if isinstance(child, _Exec)]
        stopped = {c for c in {child.container for child in execs} if not c.is_running()}
        for child in execs:
            if child.container in stopped:
                child.fail(_STOPPED)

    def _reap_strays(self, known: dict[int, float]) -> dict[int, float]:
        """Orphans of commands in the host's PID namespace come to us. Returns those to watch."""
        # A dead child that nobody owns yet may be a command whose runtime is still leaving.
        now = trio.current_time()
        unclaimed_before = next(iter(self._starts.values()), now)
        strays = {}
        for pid in own_children() - self._children.keys():
            if known.get(pid, now) < unclaimed_before:
                os.waitpid(pid, os.WNOHANG)
            elif (stat := process_stat(pid)) and stat.state == "Z":
                strays[pid] = known.get(pid, now)
        return strays


@contextmanager
def _console_socket(folder: str, stdio: Stdio) -> Iterator[socket.socket | None]:
    if not stdio.tty:
        yield None
        return
    with socket.create_server(f"{folder}/console", family=socket.AF_UNIX) as listener:
        listener.setblocking(False)
        yield listener


def _take_terminal(child: ChildProcess, console: socket.socket, stdio: Stdio) -> None:
    """The runtime has sent the terminal's master before it left."""
    try:
        with console.accept()[0] as connection:
            _, fds, _, _ = socket.recv_fds(connection, 4096, 1, socket.MSG_DONTWAIT)
        if not fds:
            raise StreamError("cannot take the terminal: too many open files")
        os.set_inheritable(fds[0], False)
        child.take_terminal(fds[0], stdio)
    except BaseException:
        child.fail("it has no terminal")
        raise


def _last_error(log: str) -> str:
    try:
        lines = [json.loads(line) for line in Path(log).read_bytes().splitlines()]
    except (FileNotFoundError, ValueError):
        return ""
    return next((line["msg"] for line in reversed(lines) if line.get("level") == "error"), "")
