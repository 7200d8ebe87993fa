"""One container of the process runtime: its runs, its restarts and the commands run in it."""

import logging
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import trio

from streamsrv.common import limits
from streamsrv.common.errors import StreamError
from streamsrv.common.options import ExecOptions
from streamsrv.common.pauses import Pauses
from streamsrv.common.pods import Container, Port
from streamsrv.common.process import Process
from streamsrv.protocols.remotecommand import Stdio
from streamsrv.server.unix import orphans
from streamsrv.server.unix.children import ChildProcess
from streamsrv.server.unix.disk import on_log_disk
from streamsrv.server.unix.drain import OutputDrain
from .console import Console
from .launch import Launch
from .logwriter import LogWriter, Rotation
from .manifests import ContainerSpec, Manifest, environment, expand

logger = logging.getLogger(__name__)

_FIRST_BACKOFF, _MAX_BACKOFF = 1, 300
_BACKOFF_RESET = 600  # after a run this long, the back-off starts over
_PARTIAL_LINE_TIMEOUT = 0.05  # after this, a line with no newline yet is logged as partial
_DRAIN_TIMEOUT = 2  # for EOF after a run, since a daemon that it started may hold its output open
_READ_SIZE = 32 * limits.KiB


@dataclass(frozen=True)
class RuntimeContext:
    """What `ProcessRuntime` shares with all of its pods and containers, while its `run` runs."""

    nursery: trio.Nursery  # for tasks that must outlive a session, such as reaping
    markers: Path  # the folder for `orphans.write_marker`
    rotation: Rotation
    ip: str
    on_change: Callable[[], None]


class LocalContainer:
    """One container of a local pod: its main process, its restarts, its logs and its execs.

    The pod owns it and calls `supervise` once. Only that task changes `status.state`:

        From        To          When
        waiting     running     the main process starts
        waiting     terminated  it cannot start, or `stop` is called during the back-off
        running     terminated  it has exited, all else is killed, and its output is logged
        terminated  waiting     the restart policy asks for another run, and `stop` was not called

    `exec` and `attach` raise `StreamError` unless the main process is alive. The other methods may
    be called in any state.
    """

    def __init__(
        self, context: RuntimeContext, manifest: Manifest, spec: ContainerSpec, logs: Path
    ) -> None:
        self.status = Container(
            spec.name,
            image=spec.image,
            state="waiting",
            reason="PodInitializing" if manifest.spec.init_containers else "ContainerCreating",
            init=spec in manifest.spec.init_containers,
            sidecar=spec in manifest.spec.init_containers and spec.restart_policy == "Always",
            ports=tuple(Port(p.container_port, p.name, p.protocol) for p in spec.ports),
            stdin=spec.stdin,
            stdin_once=spec.stdin_once,
            tty=spec.tty,
        )
        self.spec = spec
        self.start_attempted = trio.Event()  # the first run has started, or failed to
        self._context = context
        self._logs = logs
        # Continue the numbering of an earlier server's logs, so `logs --previous` finds its last.
        earlier = [int(path.stem) for path in logs.glob("*.log") if path.stem.isdecimal()]
        self._first_run = max(earlier, default=-1) + 1
        self._title = f"container {spec.name} of pod {'/'.join(manifest.key)}"
        env = environment(manifest, spec, context.ip)
        self._command = [expand(word, env) for word in spec.command + spec.args]
        self._launch = Launch.of(manifest, spec, env)
        self.rights = self._launch.rights
        self._console: Console | None = None  # set exactly while the main process is alive
        self._execs: set[ChildProcess] = set()
        self._orphans = orphans.OrphanTracker(context.nursery)
        self._stop_requested = trio.Event()

    def log_file(self, previous: bool) -> Path | None:
        # During a restart back-off, `previous` means the run that has just ended.
        run = self._first_run + self.status.restart_count
        if previous and self.status.state != "waiting":
            run -= 1
        path = self._logs / f"{run}.log"
        return path if path.exists() else None

    @contextmanager
    def exec(
        self, command: Sequence[str], stdio: Stdio, options: ExecOptions, tools: Path | None
    ) -> Iterator[Process]:
        """`tools` is the toolbox's folder, if the pod may use it."""
        self._require_console()
        launch = self._launch.with_options(options) if options else self._launch
        if uses_toolbox := tools and (options.toolbox or launch.lacks(command[0], tools)):
            launch = launch.with_tools(tools)
        child = launch.start(command, stdio)
        child.uses_toolbox = bool(uses_toolbox)
        self._execs.add(child)
        self._context.nursery.start_soon(self._reap_command, child, stdio.tty)
        with closing(child):
            yield child

    async def _reap_command(self, child: ChildProcess, tty: bool) -> None:
        await child.reap()
        self._execs.remove(child)
        with suppress(OSError):
            if not tty:  # on a terminal, shell jobs have their own groups, so always track it
                os.killpg(child.pid, 0)  # raises if the command left nothing in its group
            self._orphans.add(child.pid)

    def attach(self, stdio: Stdio) -> AbstractContextManager[Process]:
        return self._require_console().attach(stdio)

    def unix_sessions(self) -> set[int]:
        """The Unix sessions of the main process, of the execs, and of what those left running."""
        if not self._console:
            return set()
        leaders = {child.pid for child in (self._console.child, *self._execs)}
        return leaders | self._orphans.session_ids()

    def stop(self, signal: int) -> None:
        """Signal the current run, and start no other."""
        self._stop_requested.set()
        self.send_signal(signal)

    def send_signal(self, signal: int) -> None:
        if self._console:
            self._console.child.send_signal(signal)

    async def supervise(self, restart_policy: str) -> None:
        """Run the container, and restart it by `restart_policy` until `stop` is called."""
        pauses, runs = Pauses(_FIRST_BACKOFF, _MAX_BACKOFF), 0
        while not self._stop_requested.is_set():
            began = trio.current_time()
            code, reason, message = await self._run(runs)
            self._update(state="terminated", exit_code=code, reason=reason, message=message)
            self.start_attempted.set()
            finished = restart_policy == "Never" or (restart_policy == "OnFailure" and code == 0)
            if finished or self._stop_requested.is_set():
                break
            if trio.current_time() - began > _BACKOFF_RESET:
                pauses.reset()
            ended, before = replace(self.status, last_run=None), self.status.last_run
            self._update(state="waiting", reason="CrashLoopBackOff", last_run=ended)
            with trio.move_on_after(pauses.take()):
                await self._stop_requested.wait()
                self._update(state="terminated", reason=reason, last_run=before)
            runs += 1
        self.start_attempted.set()

    async def _run(self, restarts: int) -> tuple[int, str, str]:
        """Run the main process once. Return the exit code, reason and message for its status."""
        number = self._first_run + restarts
        self._update(restart_count=restarts, started=datetime.now(UTC), finished=None)
        try:
            with closing(await on_log_disk(self._open_log, number)) as log:
                if self._stop_requested.is_set():
                    raise StreamError("it was stopped first")
                code = await self._run_logged(log)
        except (StreamError, OSError, RuntimeError) as error:  # the last is for lack of a thread
            logger.error("%s cannot run: %s", self._title, error)
            return 128, "StartError", str(error)
        finally:
            self._update(finished=datetime.now(UTC))
        logger.info("%s exited with code %d", self._title, code)
        return code, "Error" if code else "Completed", ""

    def _open_log(self, number: int) -> LogWriter:
        """Open the log of this run, and delete that of the run before last. This blocks."""
        self._logs.mkdir(parents=True, exist_ok=True)
        for stale in self._logs.glob(f"{number - 2}.log*"):
            stale.unlink()
        return LogWriter(self._logs / f"{number}.log", self._context.rotation)

    async def _run_logged(self, log: LogWriter) -> int:
        child = self._launch.start(self._command, Stdio(stdin=self.spec.stdin, tty=self.spec.tty))
        self._context.nursery.start_soon(child.reap)
        with closing(Console(child, stdin_once=self.spec.stdin_once)) as console:
            try:
                marker = orphans.write_marker(self._context.markers, child.pid)
            except OSError:
                await self._kill_all(child)
                raise
            self._console = console
            run_id = f"process://{child.pid}"
            self._update(state="running", id=run_id, reason="", message="", exit_code=None)
            self.start_attempted.set()
            async with trio.open_nursery() as nursery:
                readers = {b"stdout": child.stdout, b"stderr": child.stderr}
                outputs = {name: OutputDrain(reader) for name, reader in readers.items() if reader}
                for name, output in outputs.items():
                    nursery.start_soon(_copy_output, name, output, log, console)
                try:
                    await child.exited.wait()
                finally:
                    self._console = None
                    await self._kill_all(child)
                for output in outputs.values():
                    output.limit(_DRAIN_TIMEOUT)
        marker.unlink(missing_ok=True)
        return await child.wait()

    async def _kill_all(self, main: ChildProcess) -> None:
        """Kill every process of this run: as in a real container, none outlives the main one.

        If no file descriptor is free for reading /proc, only the process groups are killed.
        """
        for child in self._execs:
            child.fail(f"{self._title} stopped while the command was running")
        main.send_signal(signal.SIGKILL)
        session_ids = {child.pid for child in (main, *self._execs)}
        with trio.CancelScope(shield=True), suppress(OSError):
            await orphans.kill_unix_sessions(session_ids | self._orphans.session_ids())

    def _require_console(self) -> Console:
        if not self._console:
            raise StreamError(f"{self._title} is not running")
        return self._console

    def _update(self, **changes: Any) -> None:
        self.status = replace(self.status, **changes)
        self._context.on_change()


async def _copy_output(
    stream: bytes, output: OutputDrain, log: LogWriter, console: Console
) -> None:
    """Copy one output to attached clients at once, and to the log in whole lines if possible."""
    unlogged = b""
    while True:
        with trio.move_on_after(_PARTIAL_LINE_TIMEOUT if unlogged else float("inf")) as pause:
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
