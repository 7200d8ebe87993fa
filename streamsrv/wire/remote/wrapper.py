"""A folder, variables and signals for an exec that has none of them, through the image's shell.

A client uses this on a node without built-in commands, and the server in a container that it cannot
enter. The scripts are constants. The user's text reaches them only as arguments.
"""

import posixpath
import re
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import replace

from streamsrv.common.errors import (
    ConfigError,
    NoExitCode,
    NoSuchProgram,
    StreamError,
    Unavailable,
    Unsupported,
)
from streamsrv.common.options import ExecOptions, flag_names
from streamsrv.common.process import Process, ProxyProcess
from streamsrv.protocols import status
from streamsrv.protocols.remotecommand import Stdio
from .conversation import OutputHead, converse, read_line

OpenCommand = Callable[[Sequence[str], Stdio], AbstractAsyncContextManager[Process]]

# It takes `start_arguments`, and leaves the command in "$@". Its one line of output is the shell's
# pid, or else says why the command cannot start.
PREPARE = r"""
{
    if [ -n "$1" ] && ! cd -P "$1" 2>/dev/null; then
        if [ -d "$1" ]; then why="Permission denied"; elif [ -e "$1" ]; then why="Not a directory"
        else why="No such file or directory"; fi
        printf '%s %s: %s\n' --workdir "${1#./}" "$why"; exit 1
    fi
    shift
    while [ "$1" != -- ]; do export "$1" || exit; shift; done
    shift
    case $1 in
    */*) [ ! -e "$1" ] || { [ -f "$1" ] && [ -x "$1" ]; } ||
        { printf 'executable file %s: permission denied\n' "$1"; exit 126; };;
    esac
    command -v -- "$1" >/dev/null || { printf '%s: executable file not found\n' "$1"; exit 127; }
    echo $$
} 2>&1
"""
_START = PREPARE + 'exec "$@"\n'
# An OCI runtime makes each exec the leader of a process group.
_SIGNAL = r"""
pid=$1
shift
for signal; do kill "-$signal" "-$pid" || kill "-$signal" "$pid" || exit 3; done
"""
_NO_SUCH_PROCESS = 3
_NO_SHELL = re.compile(r"""["`]sh\\?["`]""")
_SHELL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


class NotStarted(StreamError):
    """The shell has found that the command's folder or program is missing or out of reach."""


def can_wrap(options: ExecOptions) -> bool:
    return options.user is None and not options.toolbox


class WrappedProcess(ProxyProcess):
    """A command that the shell has started. `open_wrapped` owns it."""

    can_signal = False  # at least not without waiting

    def __init__(self, process: Process, pid: str, open_command: OpenCommand) -> None:
        super().__init__(process)
        self._pid = pid
        self._open_command = open_command

    async def signal(self, signals: Sequence[int]) -> bool:
        """Signal its process group, with an exec. False if that has ended."""
        return await signal_group(self._open_command, self._pid, signals)


async def signal_group(open_command: OpenCommand, pid: str, signals: Sequence[int]) -> bool:
    """False if that process group has ended."""
    argv = ["sh", "-c", _SIGNAL, "sh", pid, *(f"{number:d}" for number in signals)]
    output = OutputHead()
    async with open_command(argv, Stdio()) as shell:
        code = await converse(shell, None, output.add, output.add)
    if code not in (0, _NO_SUCH_PROCESS):
        raise output.failure("sh", code)
    return code == 0


@asynccontextmanager
async def open_wrapped(
    open_command: OpenCommand, command: Sequence[str], stdio: Stdio, options: ExecOptions
) -> AsyncIterator[WrappedProcess]:
    """Raises `NotStarted` at once, with nothing run, if the folder or the program is missing."""
    argv = ["sh", "-c", _START, "sh", *start_arguments(command, options)]
    async with open_command(argv, replace(stdio, stdout=True)) as process:
        wrapped = WrappedProcess(process, await _read_pid(process, options), open_command)
        if not stdio.stdout and wrapped.stdout:
            await wrapped.stdout.aclose()
            wrapped.stdout = None
        yield wrapped


def start_arguments(command: Sequence[str], options: ExecOptions) -> list[str]:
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


async def _read_pid(process: Process, options: ExecOptions) -> str:
    if (text := await read_line(process)).isdecimal():
        return text
    errors, failure = OutputHead(), None
    try:
        code = await converse(process, None, errors.add, errors.add)
    except (NoExitCode, NoSuchProgram) as error:
        failure = error
    # containerd tells of a missing shell in its status, and CRI-O on stderr or the terminal.
    why = str(failure or "; ".join([text, *errors.lines]))
    is_missing = _NO_SHELL.search(why) and status.shell_code(why) == 127
    if is_missing or isinstance(failure, NoSuchProgram):
        needs = "streamsrv on the pod's node, or sh in its image"
        raise Unsupported(f"{flag_names(options)} needs {needs}; nothing was run")
    if text:
        raise NotStarted(f"the command could not start: {text}")
    # A runtime can lose output, so the command may have run.
    raise Unavailable(str(failure or errors.failure("sh", code)))
