"""Running a command in a container with `runc exec` or `crun exec`.

With `--detach`, runc passes the server's pipes straight to the command and exits. The server is a
subreaper, so it then becomes the command's parent: it can reap the command for its exit code, and
can signal it without the risk that the pid has been reused.
"""

import json
import logging
import os
import shutil
import signal
import socket
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager, suppress
from pathlib import Path

import msgspec
import trio

from ...errors import StreamError, Unavailable
from ...process import Process
from ...protocols.remotecommand import Stdio
from ...tasks import Notifier
from ...unix.cgroups import warm_up_migration
from ...unix.children import (
    ChildProcess,
    as_subreaper,
    own_children,
    process_stat,
    reset_inherited_signals,
    start_process,
)
from .container import OciContainer, check_text
from .scratch import StartFolder, make_scratch

logger = logging.getLogger(__name__)

START_TIMEOUT = 30
_MAX_CONCURRENT_STARTS = 32
_SWEEP_INTERVAL = 0.5
_KILLED = 128 + signal.SIGKILL
_STOPPED = "the container stopped while the command was running"


class _ExecChild(ChildProcess):
    """A command in a container. If it dies because the container stopped, `wait` says so."""

    def __init__(self, container: OciContainer) -> None:
        super().__init__()
        self.container = container
        self.record: str | None = None  # its file in the scratch folder

    async def reap(self) -> None:
        await super().reap()
        self._forget()

    def close(self) -> None:
        self._forget()
        super().close()

    def _forget(self) -> None:
        if record := self.record:
            self.record = None
            with suppress(FileNotFoundError):
                os.unlink(record)

    async def wait(self) -> int:
        code = await super().wait()
        if code == _KILLED and not self.container.is_running():
            raise StreamError(_STOPPED)
        return code


class Launcher:
    """Starts commands in OCI containers, and reaps them.

    A runtime owns one, and may call `exec` only while `run` is running. During that time the whole
    server process is a subreaper, and the launcher also reaps dead children that it did not start.
    It records its commands in `scratch`. If that is None, `run` makes and removes a folder itself.
    """

    def __init__(self, scratch: Path | None = None) -> None:
        self._given_scratch = scratch
        self._children: dict[int, ChildProcess] = {}
        self._starts: dict[ChildProcess, float] = {}  # starts in progress and when each began
        self._limiter = trio.CapacityLimiter(_MAX_CONCURRENT_STARTS)
        self._start_began = Notifier()

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Reap commands as they exit, and sweep for stopped containers and adopted orphans.

        The sweep polls. The only event for an orphan's exit is SIGCHLD, whose handler belongs to
        the program that embeds the server. A pidfd could report a container's exit, but would cost
        a file descriptor and a task for each, where the sweep has to run anyway.
        """
        reset_inherited_signals()
        zombies: dict[int, float] = {}
        with as_subreaper(), _scratch_folder(self._given_scratch) as self._scratch:
            async with trio.open_nursery() as self._reapers:
                self._reapers.start_soon(self._warm_up_cgroups)
                task_status.started()
                while True:
                    await trio.sleep(_SWEEP_INTERVAL)
                    with suppress(OSError):  # out of file descriptors; the next sweep tries again
                        self._fail_execs_in_stopped_containers()
                        zombies = self._reap_orphans(zombies)

    @asynccontextmanager
    async def exec(
        self, container: OciContainer, command: Sequence[str], stdio: Stdio
    ) -> AsyncIterator[Process]:
        check_text(command)
        with closing(_ExecChild(container)) as child:
            async with self._limiter:
                self._starts[child] = trio.current_time()
                try:
                    await self._start(child, command, stdio)
                finally:
                    del self._starts[child]
            yield child

    async def _start(self, child: _ExecChild, command: Sequence[str], stdio: Stdio) -> None:
        container, runtime = child.container, ChildProcess()
        with ExitStack() as stack:
            stack.callback((folder := StartFolder.create(self._scratch)).remove)
            with open(folder.process_file, "wb") as file:
                file.write(msgspec.json.encode(container.process_for(command, stdio)))
            argv = [container.binary, f"--root={container.root}", f"--log={folder.log}"]
            argv += ["--log-format=json", "exec", "--detach", folder.pid_flag]
            argv.append(f"--process={folder.process_file}")
            if console := stack.enter_context(_console_socket(folder.console, stdio)):
                argv.append(f"--console-socket={folder.console}")
            with child.open_pipes(Stdio(stdout=False, stderr=False) if console else stdio) as fds:
                env = {"PATH": os.environ.get("PATH", os.defpath)}
                argv += ["--", container.id]
                runtime.pid = start_process(argv, fds, env=env, umask=container.umask)
            self._start_reaping(runtime)
            self._start_began.notify()
            try:
                with trio.move_on_after(START_TIMEOUT):
                    await runtime.exited.wait()
                if not runtime.exited.is_set():
                    raise Unavailable(f"{container.binary} did not answer within {START_TIMEOUT} s")
                if not (code := await runtime.wait()):
                    child.pid, child.record = folder.record_command()
            except BaseException:
                await _abort(folder, runtime)
                raise
            if code:
                why = _last_error(folder.log)
                raise StreamError(why or f"{container.binary} exited with {code}")
            self._start_reaping(child)
            if console:
                _receive_terminal(child, console, stdio)

    async def _warm_up_cgroups(self) -> None:
        while True:
            await self._start_began.wait()
            with suppress(RuntimeError):  # no thread could be started
                await trio.to_thread.run_sync(warm_up_migration, lambda: self._starts)

    def _start_reaping(self, child: ChildProcess) -> None:
        async def reap() -> None:
            await child.reap()
            del self._children[child.pid]

        self._children[child.pid] = child
        self._reapers.start_soon(reap)

    def _fail_execs_in_stopped_containers(self) -> None:
        """Kill them, since the kernel does so only if the container has its own PID namespace."""
        execs = [child for child in self._children.values() if isinstance(child, _ExecChild)]
        stopped = {c for c in {child.container for child in execs} if not c.is_running()}
        for child in execs:
            if child.container in stopped:
                child.fail(_STOPPED)

    def _reap_orphans(self, known: dict[int, float]) -> dict[int, float]:
        """Reap the processes that commands in the host's PID namespace have orphaned.

        An unknown zombie may also be a command that exited before runc did, whose exit code
        `_start` has yet to claim. So a zombie is reaped only when all starts that began before it
        was first seen are over. `known` and the result map each waiting zombie to that time.
        """
        now = trio.current_time()
        oldest_start = next(iter(self._starts.values()), now)
        zombies = {}
        for pid in own_children() - self._children.keys():
            if known.get(pid, now) < oldest_start:
                os.waitpid(pid, os.WNOHANG)
            elif (stat := process_stat(pid)) and stat.state == "Z":
                zombies[pid] = known.get(pid, now)
        return zombies


@contextmanager
def _scratch_folder(given: Path | None) -> Iterator[Path]:
    scratch = given or make_scratch()
    try:
        yield scratch
    finally:
        if not given:
            shutil.rmtree(scratch, ignore_errors=True)


async def _abort(folder: StartFolder, runtime: ChildProcess) -> None:
    """Killing runc is not enough: the child that it has sent into the container would go on."""
    try:
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(folder.abort)
    except (OSError, RuntimeError) as error:
        logger.warning("cannot find the processes of a command that failed to start: %s", error)
    runtime.send_signal(signal.SIGKILL)


@contextmanager
def _console_socket(path: str, stdio: Stdio) -> Iterator[socket.socket | None]:
    """Listen on the socket for runc's `--console-socket`, if the command has a terminal."""
    if not stdio.tty:
        yield None
        return
    with socket.create_server(path, family=socket.AF_UNIX) as listener:
        listener.setblocking(False)
        yield listener


def _receive_terminal(child: ChildProcess, console: socket.socket, stdio: Stdio) -> None:
    """Receive the terminal's master descriptor. runc sent it before exiting, so nothing blocks."""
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
