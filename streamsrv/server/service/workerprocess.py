"""One worker process as the supervisor sees it: starting it, watching it, and its end."""

import logging
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Literal

import trio

from streamsrv.common.tasks import background
from streamsrv.server.control import messages
from streamsrv.server.control.socket import ControlSocket
from streamsrv.server.statemachine import StateMachine, Table
from streamsrv.server.unix.children import process_stat, wait_for_exit
from streamsrv.server.unix.pipes import PipeReader

logger = logging.getLogger(__name__)

# Both count intervals of the supervisor's loop, so a pause of the whole machine counts as one.
FROZEN_AFTER = 10
START_TIMEOUT = 60
_MAX_START_OUTPUT = 4096

# `-P` keeps the current folder off the module path, unless this very package was found there.
_FOUND_IN = Path(__file__).parents[3]
_IN_CURRENT_FOLDER = sys.path[:1] == [str(_FOUND_IN)] and _FOUND_IN.samefile(os.curdir)
COMMAND = [sys.executable, *([] if _IN_CURRENT_FOLDER else ["-P"]), "-m", "streamsrv"]
# Python's own allocator frees only whole blocks of 1 MiB, and so keeps most of a peak for good.
# The holder keeps it for its speed: jobs are far fewer and smaller than sessions.
_ENVIRONMENT = {"worker": {"PYTHONMALLOC": "malloc"}, "holder": {}}

# A bundle's `bin/streamsrv` sets this to the path that it was run by, which may have links in it.
_LAUNCHER = "STREAMSRV_LAUNCHER"

WorkerState = Literal["starting", "serving", "leaving", "ended"]
WorkerEvent = Literal["ready", "dismiss", "exit"]
WORKER: Table[WorkerState, WorkerEvent] = {
    "starting": {"ready": "serving", "exit": "ended"},
    "serving": {"dismiss": "leaving", "exit": "ended"},
    "leaving": {"exit": "ended"},  # it takes no new connections, and exits after its last
    "ended": {},  # it is reaped, and all that it sent has been handled
}


def installed_command() -> list[str]:
    """How to run the code that is installed now. For a bundle, it stays the same code for good."""
    launcher = os.environ.get(_LAUNCHER)
    return [os.path.realpath(launcher)] if launcher else COMMAND


class WorkerProcess:
    """A child that runs `command`. `WORKER` is its lifetime.

    Constructing it starts the process. The supervisor owns it, and must then call `run`.

    The child's stdin is the control socket, and its stdout is the server's log. Its stderr comes
    here until it is ready, so that the reason for a failed start can be logged as one record.
    """

    def __init__(
        self,
        command: list[str],
        on_message: Callable[["WorkerProcess", messages.Message], Awaitable[object]],
        role: Literal["worker", "holder"] = "worker",
    ):
        self.role = role
        self.title = "the job holder" if role == "holder" else "the worker"
        self.lifetime = StateMachine(WORKER)
        self.failure = ""  # once it has ended, what went wrong, if anything did
        self.release = ""
        self.was_ready = False
        self.was_frozen = False
        self._on_message = on_message
        self.silence = 0  # heartbeat intervals since its last message
        self._output = b""
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                self._child = subprocess.Popen(
                    [*command, role],
                    stdin=theirs.fileno(),
                    stdout=sys.stderr.fileno(),
                    stderr=subprocess.PIPE,
                    env=_ENVIRONMENT[role] | os.environ,
                    process_group=0,  # so that Ctrl-C reaches only the supervisor
                )
            except OSError:
                ours.close()
                raise
        self.pid = self._child.pid
        self.control = ControlSocket(ours, self.title, self._handle)

    def dismiss(self, order: messages.Retire | messages.StopAdmitting) -> None:
        self.lifetime.handle("dismiss")
        self.control.notify(order)

    def kill(self, why: str) -> None:
        if self._child.returncode is None:
            self.failure = self.failure or why
            os.kill(self.pid, signal.SIGKILL)

    async def run(self) -> None:
        """Returns once the process has ended. Cancelling this kills it."""
        assert self._child.stderr
        with self._child.stderr as pipe:
            os.set_blocking(pipe.fileno(), False)
            try:
                async with background() as nursery:
                    nursery.start_soon(self._serve_control)
                    nursery.start_soon(self._kill_if_frozen)
                    nursery.start_soon(self._read_start_output, pipe.fileno())
                    await wait_for_exit(self.pid)
                    with trio.move_on_after(1):  # its last messages may be unread
                        await self.control.closed.wait()
            except BaseException:
                self.kill("was stopped with the server")
                with trio.move_on_after(FROZEN_AFTER, shield=True):
                    await wait_for_exit(self.pid)
                raise
            finally:
                self._output += pipe.read() or b""
                self._describe_exit(self._child.poll())
                self.lifetime.handle("exit")

    async def _handle(self, message: messages.Message) -> object:
        self.silence = 0
        if isinstance(message, messages.Ready):
            self.was_ready = True
            return self.lifetime.handle("ready")
        return await self._on_message(self, message)

    async def _serve_control(self) -> None:
        try:
            await self.control.run()
        except Exception:
            logger.exception("the control socket of worker %d hit a bug", self.pid)

    async def _kill_if_frozen(self) -> None:
        while self.silence < (START_TIMEOUT if self._is_loading() else FROZEN_AFTER):
            await trio.sleep(messages.HEARTBEAT_INTERVAL)
            self.silence += 1
        self.was_frozen = True
        self.kill(f"did not answer for {self.silence * messages.HEARTBEAT_INTERVAL:g} s")

    def _is_loading(self) -> bool:
        """A worker sends no heartbeat until it has loaded its code, which may be slow."""
        if self.lifetime.state != "starting":
            return False
        with suppress(OSError):
            stat = process_stat(self.pid)
            is_stopped = stat is not None and stat.state in "tT"
            return not is_stopped
        return True

    async def _read_start_output(self, pipe: int) -> None:
        with suppress(OSError), closing(PipeReader(os.dup(pipe))) as reader:
            async for data in reader:
                self._output = (self._output + data)[-_MAX_START_OUTPUT:]

    def _describe_exit(self, code: int | None) -> None:
        if self.failure:
            return
        lines = self._output.decode(errors="replace").strip().splitlines()
        if code and code < 0:
            self.failure = f"was killed by signal {-code}"
        elif self.lifetime.state == "starting" and lines:
            self.failure = f"could not start: {lines[-1].removeprefix('Error: ')}"
        elif code or self.lifetime.state != "leaving":
            self.failure = f"exited with code {code}"
