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
import subprocess
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

import msgspec
import trio

from streamsrv.common.errors import StreamError, Unavailable
from streamsrv.common.options import ExecOptions, as_flags
from streamsrv.common.process import Process
from streamsrv.common.tasks import Notifier
from streamsrv.protocols.remotecommand import Stdio
from streamsrv.server.runtime.toolbox import Toolbox
from streamsrv.server.unix.blocking import run_blocking
from streamsrv.server.unix.cgroups import warm_up_migration
from streamsrv.server.unix.children import (
    ChildProcess,
    as_subreaper,
    oom_score,
    own_children,
    reset_inherited_signals,
    start_process,
)
from .container import OciContainer, check_text
from .mounts import ToolboxMounts
from .plan import TOOLBOX_FD, Plan, could_stand_in
from .scratch import StartFolder, make_scratch

logger = logging.getLogger(__name__)

START_TIMEOUT = 30
# Starting a command spends the container's CPU quota, so a limit for the whole node would let one
# slow container hold up all others. In a container with `cpu: 10m`, a start takes about a second.
_STARTS_PER_CONTAINER = 8
_SWEEP_INTERVAL = 0.5
# No race: the score is set before the OCI runtime can fork. The arguments are never parsed.
_WITH_OOM_SCORE = ["/bin/sh", "-c", 'echo "$0" 2> /dev/null > /proc/self/oom_score_adj; exec "$@"']
# The runtime passes on descriptors from 3 upwards, so those below the toolbox's are copies of it.
_WITH_TOOLBOX = ["/bin/sh", "-c", 'exec "$@" 9< "$0" 3<&9 4<&9 5<&9 6<&9 7<&9 8<&9']
_KILLED = 128 + signal.SIGKILL
_STOPPED = "the container stopped while the command was running"


class _ExecChild(ChildProcess):
    """A command in a container. If it dies because the container stopped, `wait` says so."""

    def __init__(self, container: OciContainer) -> None:
        super().__init__()
        self.container = container
        self.record: str | None = None  # its file in the scratch folder

    def set_exited(self, wait_status: int) -> None:
        self._forget()
        super().set_exited(wait_status)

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
        if code == _KILLED and not await run_blocking(self.container.is_running):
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
        self._slots = WeakValueDictionary[str, trio.Semaphore]()  # by container id
        self._unclaimed: dict[int, tuple[float, int]] = {}  # when each was reaped, and its status
        self._start_began = Notifier()
        self._mounts = ToolboxMounts()

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Reap commands as they exit, and sweep for stopped containers and adopted orphans.

        The sweep polls. The only event for an orphan's exit is SIGCHLD, whose handler belongs to
        the program that embeds the server. A pidfd could report a container's exit, but would cost
        a file descriptor and a task for each, where the sweep has to run anyway.
        """
        reset_inherited_signals()
        zombies: set[int] = set()
        with (
            as_subreaper(),
            _scratch_folder(self._given_scratch) as self._scratch,
            closing(self._mounts),
        ):
            async with trio.open_nursery() as self._reapers:
                self._reapers.start_soon(self._warm_up_cgroups)
                self._reapers.start_soon(self._fail_execs_in_stopped_containers)
                task_status.started()
                while True:
                    await trio.sleep(_SWEEP_INTERVAL)
                    with suppress(OSError):  # out of file descriptors; the next sweep tries again
                        zombies = self._reap_orphans(zombies)

    @asynccontextmanager
    async def exec(
        self,
        container: OciContainer,
        command: Sequence[str],
        stdio: Stdio,
        options: ExecOptions = ExecOptions(),  # noqa: B008  # it is frozen
        toolbox: Toolbox | None = None,
    ) -> AsyncIterator[Process]:
        """`toolbox` is used if the options ask for it, or if the container lacks the program."""
        check_text([*command, *as_flags(options)])
        plan = Plan.plain(container, command, stdio)
        if toolbox and not (options.toolbox or could_stand_in(toolbox, command)):
            toolbox = None
        with closing(_ExecChild(container)) as child:
            async with self._slots.setdefault(container.id, trio.Semaphore(_STARTS_PER_CONTAINER)):
                self._starts[child] = trio.current_time()
                try:
                    if options:
                        await _in_time(partial(plan.apply, container, options, toolbox))
                    elif toolbox:
                        with suppress(OSError):  # a plain exec goes ahead as if there were none
                            await _in_time(partial(plan.apply, container, options, toolbox))
                    child.uses_toolbox = plan.uses_toolbox
                    async with self._mounts.lend(
                        container, toolbox if plan.uses_toolbox else None
                    ) as mount:
                        await self._start(child, plan, stdio, mount, options.timeout)
                finally:
                    del self._starts[child]
            yield child

    async def _start(
        self, child: _ExecChild, plan: Plan, stdio: Stdio, mount: int | None, timeout: float | None
    ) -> None:
        container, runtime = child.container, ChildProcess()
        deadline = trio.current_time() + START_TIMEOUT  # a slow fork counts too
        with ExitStack() as stack:
            folder = StartFolder.create(self._scratch, timeout)
            stack.callback(folder.remove)
            stack.callback(runtime.close)
            with open(folder.process_file, "wb") as file:
                file.write(msgspec.json.encode(plan.process))
            argv = [container.binary, f"--root={container.root}", f"--log={folder.log}"]
            argv += ["--log-format=json", "exec", "--detach", folder.pid_flag]
            argv.append(f"--process={folder.process_file}")
            if console := stack.enter_context(_console_socket(folder.console, stdio)):
                argv.append(f"--console-socket={folder.console}")
            with child.open_pipes(Stdio(stdout=False, stderr=False) if console else stdio) as fds:
                start = partial(_start_runtime, container, plan, argv, fds, mount)
                runtime.pid = await run_blocking(start)
            self._start_reaping(runtime)
            self._start_began.notify()
            try:
                with trio.move_on_at(deadline):
                    await runtime.exited.wait()
                if not runtime.exited.is_set():
                    raise Unavailable(f"{container.binary} did not answer within {START_TIMEOUT} s")
                if not (code := await runtime.wait()):
                    child.pid, child.record = folder.record_command()
            except BaseException:
                await _abort(folder, runtime)
                raise
            if code:
                if why := _last_error(folder.log):
                    raise StreamError(why)
                await _abort(folder, runtime)  # it was killed, perhaps after the command began
                raise Unavailable(f"{container.binary} exited with {code}")
            self._claim(child)
            if console:
                _receive_terminal(child, console, stdio)
            elif child.stdin and not child.exited.is_set():
                child.stdin.guard(child.pid)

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

    def _claim(self, child: _ExecChild) -> None:
        """Reap a command that has started, unless the sweep has taken it for an orphan."""
        if child.pid in self._unclaimed and not _is_child(child.pid):
            child.set_exited(self._unclaimed.pop(child.pid)[1])
        else:
            self._start_reaping(child)

    async def _fail_execs_in_stopped_containers(self) -> None:
        """Kill them, since the kernel does so only if the container has its own PID namespace."""
        while True:
            await trio.sleep(_SWEEP_INTERVAL)
            with suppress(OSError, Unavailable):  # out of descriptors or threads; try again later
                await self._check_containers()
                await self._mounts.release_stopped()

    async def _check_containers(self) -> None:
        if execs := [child for child in self._children.values() if isinstance(child, _ExecChild)]:
            containers = {child.container for child in execs}
            stopped = await run_blocking(lambda: {c for c in containers if not c.is_running()})
            for child in execs:
                if child.container in stopped:
                    child.fail(_STOPPED)

    def _reap_orphans(self, seen: set[int]) -> set[int]:
        """Reap the unknown zombies that the last sweep has `seen` too, and return the new ones.

        Most are orphans from the host's PID namespace, or are left from a start that failed, and a
        container cannot stop until they are reaped. But a command can also exit before runc has
        named it, so each status is kept until the starts that are in progress are over.
        """
        now = trio.current_time()
        oldest_start = next(iter(self._starts.values()), float("inf"))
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


async def _in_time(read_files: Callable[[], None]) -> None:
    """A container's file system may never answer. Its thread is then left behind."""
    with trio.move_on_after(START_TIMEOUT):
        return await run_blocking(read_files, abandon_on_cancel=True)
    raise Unavailable(f"the container's files did not answer within {START_TIMEOUT} s")


def _start_runtime(
    container: OciContainer, plan: Plan, argv: list[str], fds: list[int], mount: int | None
) -> int:
    """Start runc or crun. This waits until the kernel has loaded it."""
    if plan.pipe_owner:  # from inside a user namespace, the runtime cannot do this itself
        for fd in fds:
            if fd != subprocess.DEVNULL:
                os.fchown(fd, *plan.pipe_owner)
    passed = [] if mount is None else [mount]
    if mount is not None:
        argv = [*_WITH_TOOLBOX, f"/proc/self/fd/{mount}", *argv, f"--preserve-fds={TOOLBOX_FD - 2}"]
    argv = [*argv, "--", container.id]
    if container.oom_score not in (None, oom_score("self")):
        argv = [*_WITH_OOM_SCORE, str(container.oom_score), *argv]
    # runc does one thing at a time, and starts sooner with fewer threads.
    env = {"PATH": os.environ.get("PATH", os.defpath), "GOMAXPROCS": "1"}
    return start_process(
        argv, fds, env=env, umask=container.umask, inherit_oom_score=True, pass_fds=passed
    )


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
            await run_blocking(folder.abort)
    except (OSError, StreamError) as error:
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
            raise Unavailable("cannot take the terminal: too many open files")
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
