"""One container of the process runtime: its runs, its restarts and the commands run in it."""

import errno
import logging
import os
import shutil
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import trio

from ... import limits
from ...errors import StreamError
from ...pods import Container
from ...process import Process
from ...protocols.remotecommand import Stdio
from ...unix import leftovers
from ...unix.children import ChildProcess, start_process
from ...unix.drain import OutputDrain
from ...unix.pipes import set_terminal_size
from .console import Console
from .logwriter import LogWriter, Rotation
from .manifests import ContainerSpec, Manifest, environment, expand

logger = logging.getLogger(__name__)

_INHERITED_VARIABLES = ("PATH", "HOME", "LANG", "TZ")
_FIRST_BACKOFF, _LONGEST_BACKOFF = 1, 300
_HEALTHY_RUN = 600  # after a run this long, the back-off starts over
_LINE_WAIT = 0.05  # for the rest of a line, before it is logged in parts
_OUTPUT_WAIT = 2  # for the last output of a run, which a daemon it started could hold open
_READ_SIZE = 32 * limits.KiB


@dataclass(frozen=True)
class Host:
    """What the containers of one runtime share."""

    reapers: trio.Nursery
    notes: Path
    rotation: Rotation
    ip: str
    on_change: Callable[[], None]


class LocalContainer:
    def __init__(self, host: Host, manifest: Manifest, spec: ContainerSpec, logs: Path) -> None:
        self.status = Container(
            spec.name,
            image=spec.image,
            state="waiting",
            reason="PodInitializing" if manifest.spec.init_containers else "ContainerCreating",
            init=spec in manifest.spec.init_containers,
            stdin=spec.stdin,
            stdin_once=spec.stdin_once,
            tty=spec.tty,
        )
        self.spec = spec
        self.tried = trio.Event()  # the first run has started, or failed to
        self._host = host
        self._logs = logs
        # Numbering goes on from an earlier server's logs, so its last run is still `previous`.
        earlier = [int(path.stem) for path in logs.glob("*.log") if path.stem.isdecimal()]
        self._first_run = max(earlier, default=-1) + 1
        self._title = f"container {spec.name} of pod {'/'.join(manifest.key)}"
        own = environment(manifest, spec, host.ip)
        self._command = [expand(word, own) for word in spec.command + spec.args]
        inherited = {name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ}
        self._env = {"PATH": os.defpath, **inherited, "HOSTNAME": manifest.metadata.name, **own}
        self._cwd = os.path.abspath(spec.working_dir)
        self._console: Console | None = None
        self._execs: set[ChildProcess] = set()
        self._strays = leftovers.Strays(host.reapers)
        self._stopping = trio.Event()

    def log_file(self, previous: bool) -> Path | None:
        # While it waits to be restarted, the newest run is also the previous one.
        run = self._first_run + self.status.restart_count
        run -= previous and self.status.state != "waiting"
        return path if (path := self._logs / f"{run}.log").exists() else None

    @contextmanager
    def exec(self, command: Sequence[str], stdio: Stdio) -> Iterator[Process]:
        self._running()
        child = self._start(command, stdio)
        self._execs.add(child)
        self._host.reapers.start_soon(self._reap_command, child, stdio.tty)
        with closing(child):
            yield child

    async def _reap_command(self, child: ChildProcess, tty: bool) -> None:
        await child.reap()
        self._execs.remove(child)
        with suppress(OSError):
            if not tty:  # on a terminal, a shell gives each job a group of its own
                os.killpg(child.pid, 0)
            self._strays.add(child.pid)

    @contextmanager
    def attach(self, stdio: Stdio) -> Iterator[Process]:
        with self._running().attach(stdio) as attachment:
            yield attachment

    def stop(self, signal: int) -> None:
        """Signal the current run, and start no other."""
        self._stopping.set()
        self.send_signal(signal)

    def send_signal(self, signal: int) -> None:
        if self._console:
            self._console.child.send_signal(signal)

    async def supervise(self, restart_policy: str) -> None:
        backoff, runs = _FIRST_BACKOFF, 0
        while not self._stopping.is_set():
            began = trio.current_time()
            code, reason, message = await self._run(runs)
            self._update(state="terminated", exit_code=code, reason=reason, message=message)
            self.tried.set()
            if restart_policy == "Never" or (restart_policy == "OnFailure" and code == 0):
                break
            if trio.current_time() - began > _HEALTHY_RUN:
                backoff = _FIRST_BACKOFF
            if not self._stopping.is_set():
                self._update(state="waiting", reason="CrashLoopBackOff")
            with trio.move_on_after(backoff):
                await self._stopping.wait()
                self._update(state="terminated", reason=reason)
            backoff, runs = min(2 * backoff, _LONGEST_BACKOFF), runs + 1
        self.tried.set()

    async def _run(self, restarts: int) -> tuple[int, str, str]:
        number = self._first_run + restarts
        self._update(restart_count=restarts, started=datetime.now(UTC), finished=None)
        try:
            self._logs.mkdir(parents=True, exist_ok=True)
            for stale in self._logs.glob(f"{number - 2}.log*"):
                stale.unlink()
            log = LogWriter(self._logs / f"{number}.log", self._host.rotation)
            try:
                code = await self._run_logged(log)
            finally:
                log.close()
        except (StreamError, OSError) as error:
            logger.error("%s cannot run: %s", self._title, error)
            return 128, "StartError", str(error)
        finally:
            self._update(finished=datetime.now(UTC))
        logger.info("%s exited with code %d", self._title, code)
        return code, "Error" if code else "Completed", ""

    async def _run_logged(self, log: LogWriter) -> int:
        child = self._start(self._command, Stdio(stdin=self.spec.stdin, tty=self.spec.tty))
        self._host.reapers.start_soon(child.reap)
        console = Console(child, stdin_once=self.spec.stdin_once)
        note = None
        try:
            note = leftovers.remember(self._host.notes, child.pid)
            self._console = console
            run_id = f"process://{child.pid}"
            self._update(state="running", id=run_id, reason="", message="", exit_code=None)
            self.tried.set()
            async with trio.open_nursery() as nursery:
                readers = {b"stdout": child.stdout, b"stderr": child.stderr}
                outputs = {name: OutputDrain(reader) for name, reader in readers.items() if reader}
                for name, output in outputs.items():
                    nursery.start_soon(_copy_output, name, output, log, console)
                await child.exited.wait()
                await self._kill_everything(child)
                for output in outputs.values():
                    output.limit(_OUTPUT_WAIT)
            return await child.wait()
        finally:
            with trio.CancelScope(shield=True):
                if self._console or not child.exited.is_set():
                    await self._kill_everything(child)
            console.close()
            if note:
                note.unlink(missing_ok=True)

    async def _kill_everything(self, main: ChildProcess) -> None:
        """As in a real container, nothing outlives the main process."""
        self._console = None
        for child in self._execs:
            child.fail(f"{self._title} stopped while the command was running")
        main.send_signal(signal.SIGKILL)
        with suppress(OSError):  # out of descriptors: the groups above must do
            leaders = {child.pid for child in (main, *self._execs)}
            await leftovers.kill_sessions(leaders | self._strays.sessions())

    def _start(self, command: Sequence[str], stdio: Stdio) -> ChildProcess:
        child = ChildProcess()
        try:
            self._check_startable(command[0])
            if stdio.tty:
                child.pid = self._start_on_terminal(child, command, stdio)
            else:
                with child.open_pipes(stdio) as fds:
                    child.pid = start_process(command, fds, env=self._env, cwd=self._cwd)
        except (OSError, ValueError) as error:
            child.close()
            why = getattr(error, "strerror", None) or error
            raise StreamError(f'cannot start "{command[0]}": {why}') from None
        return child

    def _check_startable(self, program: str) -> None:
        # On a terminal `setsid` would report these, as if they were the command's own output.
        if not os.path.isdir(self._cwd):
            raise OSError(errno.ENOENT, f"the working directory {self._cwd} does not exist")
        if "/" not in program:
            folders = (os.path.join(self._cwd, part) for part in self._env["PATH"].split(":"))
            if not shutil.which(program, path=":".join(folders)):
                raise OSError(errno.ENOENT, "executable file not found in $PATH")
        elif not shutil.which(path := os.path.join(self._cwd, program)):
            number = errno.EACCES if os.path.exists(path) else errno.ENOENT
            raise OSError(number, os.strerror(number))

    def _start_on_terminal(self, child: ChildProcess, command: Sequence[str], stdio: Stdio) -> int:
        # Claiming the terminal in a `preexec_fn` would force a full fork, five times slower.
        if not (setsid := shutil.which("setsid") or shutil.which("setsid", path=os.defpath)):
            raise OSError(errno.ENOENT, "terminals need the setsid program of util-linux")
        try:
            master, slave = os.openpty()
        except OSError as error:
            raise OSError(error.errno, f"cannot open a terminal: {error.strerror}") from None
        try:
            child.take_terminal(master, stdio)
            if stdio.size:
                set_terminal_size(master, stdio.size)
            argv, env = [setsid, "-c", "--", *command], {"TERM": "xterm", **self._env}
            return start_process(argv, [slave] * 3, env=env, cwd=self._cwd, new_session=False)
        finally:
            os.close(slave)

    def _running(self) -> Console:
        if not self._console:
            raise StreamError(f"{self._title} is not running")
        return self._console

    def _update(self, **changes: Any) -> None:
        self.status = replace(self.status, **changes)
        self._host.on_change()


async def _copy_output(
    stream: bytes, output: OutputDrain, log: LogWriter, console: Console
) -> None:
    unlogged = b""
    while True:
        with trio.move_on_after(_LINE_WAIT if unlogged else float("inf")) as pause:
            data = bytes(await output.receive_some(_READ_SIZE))
        if pause.cancelled_caught or not data:
            ready, unlogged = unlogged, b""
        else:
            await console.broadcast(stream, data)
            unlogged += data
            end = len(unlogged) if len(unlogged) > _READ_SIZE * 2 else unlogged.rfind(b"\n") + 1
            ready, unlogged = unlogged[:end], unlogged[end:]
        if ready:
            await log.write(stream, ready)
        if not pause.cancelled_caught and not data:
            return
