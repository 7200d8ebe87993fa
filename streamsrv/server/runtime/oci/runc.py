"""Starting a command with `runc exec` or `crun exec`.

With `--detach`, runc passes the server's pipes straight to the command and exits. The server is a
subreaper, so it then becomes the command's parent: it can reap the command for its exit code, and
can signal it without the risk that the pid has been reused.
"""

import json
import logging
import os
import signal
import socket
import subprocess
from collections.abc import Iterator
from contextlib import AsyncExitStack, ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path

import msgspec
import trio

from streamsrv.common.errors import NotFound, StreamError, Unavailable
from streamsrv.common.options import ExecOptions
from streamsrv.common.process import Process
from streamsrv.common.tasks import Notifier
from streamsrv.protocols.remotecommand import Stdio
from streamsrv.server.runtime.toolbox import Toolbox
from streamsrv.server.unix.blocking import run_blocking
from streamsrv.server.unix.cgroups import warm_up_migration
from streamsrv.server.unix.children import ChildProcess, oom_score, start_process
from streamsrv.server.unix.rootfs import RootFs
from .container import OciContainer
from .mounts import ToolboxMounts
from .plan import START_TIMEOUT, Plan, in_time
from .reaper import SWEEP_INTERVAL, ExecChild, Reaper
from .scratch import StartFolder

logger = logging.getLogger(__name__)

# The last descriptor that `sh` can name, since scripts take theirs from 3 upwards.
_TOOLBOX_FD = 9
# No race: the score is set before the OCI runtime can fork. The arguments are never parsed.
_WITH_OOM_SCORE = ["/bin/sh", "-c", 'echo "$0" 2> /dev/null > /proc/self/oom_score_adj; exec "$@"']
# The runtime passes on descriptors from 3 upwards, so those below the toolbox's are copies of it.
_WITH_TOOLBOX = ["/bin/sh", "-c", 'exec "$@" 9< "$0" 3<&9 4<&9 5<&9 6<&9 7<&9 8<&9']


class _RuncChild(ExecChild):
    """A command that runc or crun has started, and whose parent we have become."""

    record: str | None = None  # its file in the scratch folder

    def forget(self) -> None:
        if record := self.record:
            self.record = None
            with suppress(FileNotFoundError):
                os.unlink(record)


class RuncStarter:
    """Starts commands with runc or crun. A `Launcher` owns it, and runs `run` in a task."""

    def __init__(self, scratch: Path, reaper: Reaper) -> None:
        self._scratch = scratch
        self._reaper = reaper
        self._start_began = Notifier()
        self._mounts = ToolboxMounts()

    async def run(self) -> None:
        with closing(self._mounts):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._warm_up_cgroups)
                while True:
                    await trio.sleep(SWEEP_INTERVAL)
                    with suppress(OSError, Unavailable):  # out of descriptors or threads
                        await self._mounts.release_stopped()

    async def start(
        self, stack: AsyncExitStack, plan: Plan, options: ExecOptions, toolbox: Toolbox | None
    ) -> Process:
        """`stack` owns the result."""
        child = stack.enter_context(closing(_RuncChild(plan.container)))
        if options:
            await in_time(partial(_prepare, plan, options, toolbox))
        elif toolbox:
            with suppress(OSError):  # a plain exec goes ahead as if there were none
                await in_time(partial(_prepare, plan, options, toolbox))
        child.uses_toolbox = plan.uses_toolbox
        lending = self._mounts.lend(plan.container, toolbox if plan.uses_toolbox else None)
        async with lending as mount:
            await self._start(child, plan, mount, options.timeout)
        return child

    async def _start(
        self, child: _RuncChild, plan: Plan, mount: int | None, timeout: float | None
    ) -> None:
        container, stdio, runtime = plan.container, plan.stdio, ChildProcess()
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
                start = partial(_start_runtime, plan, argv, fds, mount)
                runtime.pid = await run_blocking(start)
            self._reaper.adopt(runtime)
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
            self._reaper.adopt(child)
            if console:
                _receive_terminal(child, console, stdio)
            elif child.stdin and not child.exited.is_set():
                child.stdin.guard(child.pid)

    async def _warm_up_cgroups(self) -> None:
        while True:
            await self._start_began.wait()
            with suppress(RuntimeError):  # no thread could be started
                await trio.to_thread.run_sync(warm_up_migration, lambda: self._reaper.starts)


def _prepare(plan: Plan, options: ExecOptions, toolbox: Toolbox | None) -> None:
    """This reads the container's files, and so blocks."""
    with closing(files_of(plan.container)) as files:
        plan.apply(options, files)
        if toolbox:
            stands_in = plan.can_stand_in(toolbox) and not any(map(files.has_program, plan.paths()))
            if stands_in or options.toolbox:
                plan.add_toolbox(f"/proc/self/fd/{_TOOLBOX_FD}", stands_in=stands_in)


def files_of(container: OciContainer) -> RootFs:
    with suppress(FileNotFoundError, ProcessLookupError):
        files = RootFs(f"/proc/{container.init.pid}/root")
        if container.is_running():  # so the pid was still the container's
            return files
        files.close()
    raise NotFound("the container is not running")


def _start_runtime(plan: Plan, argv: list[str], fds: list[int], mount: int | None) -> int:
    """Start runc or crun. This waits until the kernel has loaded it."""
    container = plan.container
    if plan.pipe_owner:  # from inside a user namespace, the runtime cannot do this itself
        for fd in fds:
            if fd != subprocess.DEVNULL:
                os.fchown(fd, *plan.pipe_owner)
    passed = [] if mount is None else [mount]
    if mount is not None:
        argv = [
            *_WITH_TOOLBOX,
            f"/proc/self/fd/{mount}",
            *argv,
            f"--preserve-fds={_TOOLBOX_FD - 2}",
        ]
    argv = [*argv, "--", container.id]
    if container.oom_score not in (None, oom_score("self")):
        argv = [*_WITH_OOM_SCORE, str(container.oom_score), *argv]
    # runc does one thing at a time, and starts sooner with fewer threads.
    env = {"PATH": os.environ.get("PATH", os.defpath), "GOMAXPROCS": "1"}
    return start_process(
        argv, fds, env=env, umask=container.umask, inherit_oom_score=True, pass_fds=passed
    )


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
