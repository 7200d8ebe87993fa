"""A folder, variables and a timeout on a node without streamsrv, through the image's shell.

The scripts are constants. The user's text reaches them only as arguments.
"""

import posixpath
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace

import trio

from streamsrv.common.errors import ConfigError, StreamError, Unsupported
from streamsrv.common.options import TIMED_OUT, ExecOptions, flag_names
from streamsrv.common.process import Process
from streamsrv.common.tasks import background
from streamsrv.protocols import status
from streamsrv.protocols.remotecommand import Stdio, TerminalSize
from streamsrv.wire.remote.command import RemoteProcess
from .conversation import CheckedOutput, OutputHead, converse
from .jobs import ContainerJobs

# Its first line of output is the command's pid, or else says why the command cannot start.
_START = r"""
{
    [ -z "$1" ] || cd -P "$1" || exit
    shift
    while [ "$1" != -- ]; do export "$1" || exit; shift; done
    shift
    command -v -- "$1" >/dev/null || { printf '%s: executable file not found\n' "$1"; exit 127; }
    echo $$
} 2>&1
exec "$@"
"""
# An OCI runtime makes each exec the leader of a process group.
_END = r"""
kill -TERM "-$1" || kill -TERM "$1" || exit
sleep 1
kill -KILL "-$1" || kill -KILL "$1" || true
"""
_SHELL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_MAX_LINE = 8192


def can_wrap(options: ExecOptions) -> bool:
    return options.user is None and not options.toolbox


@asynccontextmanager
async def open_wrapped(
    place: ContainerJobs, command: Sequence[str], stdio: Stdio, options: ExecOptions
) -> AsyncIterator[Process]:
    """Raises `StreamError` at once, with nothing run, if the folder or the program is missing."""
    argv = ["sh", "-c", _START, "sh", *_arguments(command, options)]
    opening = place.command(argv, replace(stdio, stdout=True))
    async with opening as process, background() as nursery:
        wrapped = _WrappedProcess(process)
        pid = await _read_pid(process, options)
        if not stdio.stdout and wrapped.stdout:
            await wrapped.stdout.aclose()
            wrapped.stdout = None
        if options.timeout:
            nursery.start_soon(wrapped.end_after, options.timeout, place, pid)
        yield wrapped


def _arguments(command: Sequence[str], options: ExecOptions) -> list[str]:
    exported, others = list[str](), list[str]()
    for name, value in options.env.items():
        (exported if _SHELL_NAME.fullmatch(name) else others).append(f"{name}={value}")
    if not command:
        raise ConfigError("the command is empty")
    if others and "=" in command[0]:
        raise ConfigError(f"env would take the program {command[0]} for one more variable")
    # With ./ before it, a folder's name is no option of cd, and is not looked up in CDPATH.
    folder = posixpath.join(".", options.workdir) if options.workdir else ""
    return [folder, *exported, "--", *(["env", "--", *others] if others else []), *command]


async def _read_pid(process: RemoteProcess, options: ExecOptions) -> str:
    assert process.stdout
    stdout, line = CheckedOutput(process.stdout, process), b""
    while len(line) < _MAX_LINE and not line.endswith(b"\n"):
        if not (byte := await stdout.receive_some(1)):
            break
        line += byte
    if (text := line.decode(errors="replace").strip()).isdecimal():
        return text
    try:
        if not text:
            text = f"sh exited with code {await process.wait()}"
    except StreamError as error:
        if status.shell_code(str(error)) != 127:
            raise
        needs = "streamsrv on the pod's node, or sh in its image"
        raise Unsupported(f"{flag_names(options)} needs {needs}; nothing was run") from None
    raise StreamError(f"the command could not start: {text}")


class _WrappedProcess(Process):
    """A command that the shell has started. `open_wrapped` owns it."""

    can_signal = False

    def __init__(self, process: RemoteProcess) -> None:
        self.stdin, self.stdout, self.stderr = process.stdin, process.stdout, process.stderr
        self._process = process
        self._timer = trio.CancelScope()
        self._ending = trio.Lock()
        self._is_overdue = False

    async def end_after(self, seconds: float, place: ContainerJobs, pid: str) -> None:
        with self._timer:
            await trio.sleep(seconds)
        if self._timer.cancel_called:
            return
        argv, ignored = ["sh", "-c", _END, "sh", pid], OutputHead()
        try:
            async with self._ending, place.command(argv, Stdio()) as killer:
                self._is_overdue = not await converse(killer, None, ignored.add, ignored.add)
        except StreamError as error:
            raise StreamError(f"the time is up, and the command may still run: {error}") from None

    async def wait(self) -> int:
        code = await self._process.wait()
        self._timer.cancel()
        async with self._ending:
            return TIMED_OUT if self._is_overdue else code

    async def resize(self, size: TerminalSize) -> None:
        await self._process.resize(size)

    def send_signal(self, signal: int) -> None:
        self._process.send_signal(signal)
