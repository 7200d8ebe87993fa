"""The grammar of the built-in commands, and their help."""

import re
import secrets
import signal
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import get_args

from streamsrv.common.options import BUILTIN_PREFIX as PREFIX
from streamsrv.common.options import SWITCHES, ExecOptions, is_builtin, job_name, parse_variable
from streamsrv.common.values import parse_duration
from streamsrv.server.jobs.calls import Overflow

from .flags import Flags, UsageError, converted, split_flags

_MAX_ERROR = 200
_MAX_OPTIONS = 1000  # words before the command
_EXEC_OPTIONS = "workdir", "env", "user", "timeout", "toolbox"

HELP = """\
These commands are answered by streamsrv, and need nothing in the container's image.

streamsrv:run [--job NAME] [--detach] [OPTION]... -- COMMAND [ARG]...
    Run COMMAND. With --job it outlives the connection, and is started only if that job does not
    exist. Either way you get the output that is kept, then the rest, then the exit code.
      --workdir DIR        start in that folder
      --env NAME=VALUE     add a variable; repeatable
      --user USER[:GROUP]  run as that user of the container, if the node allows it
      --timeout DURATION   end the process group after that long, with exit code 124
      --toolbox            put the node's busybox last on PATH, if the node has one
      --detach             return once it has started; without --job, print a new job's name
      --overflow block     block the command if its spool is full of unread output (the default)
      --overflow drop      drop the oldest output instead (the default with a terminal)
      --append-stdin       add this input to the job's; otherwise a retry must repeat the input
streamsrv:jobs [--json]
    List this container's jobs.
streamsrv:attach [--stdout-offset BYTES] [--stderr-offset BYTES] NAME
    Watch a job's output, and exit with its code.
streamsrv:wait NAME
    Exit with a job's code, and print nothing.
streamsrv:kill [--signal TERM] NAME
    Signal a job's process group.
streamsrv:rm NAME
    Remove a finished job and its output. Its name can then be run again.
streamsrv:help
    Print this.

Examples:
  kubectl exec db -- streamsrv:run --job migrate-42 -- ./migrate up
  kubectl exec -it web -- streamsrv:run --job desk -- sh
  kubectl exec web -- streamsrv:run --job backup --detach -- ./backup
  kubectl exec web -- streamsrv:run --workdir /srv --env DEBUG=1 --timeout 5m -- make check
  kubectl exec web -- streamsrv:attach backup
  kubectl exec web -- streamsrv:kill --signal INT backup
"""


@dataclass(frozen=True, kw_only=True)
class Verb:
    """A parsed built-in command. `job` is the name of the job that it is about, if any."""

    job: str = ""


@dataclass(frozen=True, kw_only=True)
class RunVerb(Verb):
    """`streamsrv:run`. The flags from `resumable` to `tty` are for `protocols/resumable.py`."""

    command: Sequence[str]
    options: ExecOptions
    detach: bool = False
    overflow: Overflow | None = None
    append_stdin: bool = False
    resumable: bool = False
    temporary: bool = False  # hang the job up, and remove it, when its client does not return
    stdin: bool = False  # these two describe the command, since the exec's own streams carry frames
    tty: bool = False
    has_made_up_name: bool = False


@dataclass(frozen=True, kw_only=True)
class JobsVerb(Verb):
    """`streamsrv:jobs`"""

    json: bool = False


@dataclass(frozen=True, kw_only=True)
class AttachVerb(Verb):
    """`streamsrv:attach`"""

    stdout_offset: int = 0
    stderr_offset: int = 0


@dataclass(frozen=True, kw_only=True)
class WaitVerb(Verb):
    """`streamsrv:wait`"""


@dataclass(frozen=True, kw_only=True)
class KillVerb(Verb):
    """`streamsrv:kill`"""

    signal: int = int(signal.SIGTERM)


@dataclass(frozen=True, kw_only=True)
class RemoveVerb(Verb):
    """`streamsrv:rm`"""


@dataclass(frozen=True, kw_only=True)
class HelpVerb(Verb):
    """`streamsrv:help`, or `--help` after any verb."""


@dataclass(frozen=True, kw_only=True)
class Mistake(Verb):
    """A command with the reserved prefix that cannot be parsed.

    It is reported as the session's status, since proxies garble or hide the text of an HTTP error.
    """

    message: str


def _signal_number(text: str) -> int:
    if text.isdecimal() and 0 < int(text) < signal.NSIG:
        return int(text)
    if number := signal.Signals.__members__.get(f"SIG{text.upper().removeprefix('SIG')}"):
        return int(number)
    raise ValueError(f"{text!r} is not a signal such as TERM, KILL or 15")


def _not_empty(text: str) -> str:
    if not text:
        raise ValueError("it is empty")
    return text


def _user(text: str) -> str:
    if not re.fullmatch(r"[^:\s]{1,256}(:[^:\s]{1,256})?", text):
        raise ValueError("write USER or USER:GROUP, each a name or a number")
    return text


def _timeout(text: str) -> float:
    if not (seconds := parse_duration(text)):
        raise ValueError("it must be more than 0")
    return seconds


def _overflow(text: str) -> str:
    if text not in get_args(Overflow):
        raise ValueError(f"{text!r} is neither block nor drop")
    return text


def _offset(text: str) -> int:
    with suppress(ValueError):
        if 0 <= (offset := int(text)) <= 2**62:
            return offset
    raise ValueError(f"{text!r} is not a number of bytes")


_RUN_FLAGS: Flags = {
    "--job": job_name,
    "--overflow": _overflow,
    "--workdir": _not_empty,
    "--env": parse_variable,
    "--user": _user,
    "--timeout": _timeout,
    **dict.fromkeys(SWITCHES),
}
_VERBS: dict[str, tuple[type[Verb], Flags]] = {
    "run": (RunVerb, _RUN_FLAGS),
    "jobs": (JobsVerb, {"--json": None}),
    "attach": (AttachVerb, {"--stdout-offset": _offset, "--stderr-offset": _offset}),
    "wait": (WaitVerb, {}),
    "kill": (KillVerb, {"--signal": _signal_number}),
    "rm": (RemoveVerb, {}),
    "help": (HelpVerb, {}),
}


def parse(command: Sequence[str]) -> Verb | None:
    """None if `command` is an ordinary one."""
    if not is_builtin(command):
        return None
    name = command[0].removeprefix(PREFIX)
    try:
        return _parse(name, list(command[1:]))
    except UsageError as error:
        why = " ".join(str(error)[:_MAX_ERROR].split()).rstrip(".")
        printable = "".join(c if c.isprintable() else "?" for c in why)
        return Mistake(message=f"{printable}; see {PREFIX}help")


def _parse(name: str, words: list[str]) -> Verb:
    if name not in _VERBS:
        raise UsageError(f"there is no command {PREFIX}{name}")
    kind, flags = _VERBS[name]
    if words[:1] in (["--help"], ["-h"]):
        return HelpVerb()
    if len(words) > _MAX_OPTIONS and "--" not in words[:_MAX_OPTIONS]:
        raise UsageError(f"there are over {_MAX_OPTIONS} words before --")
    # The flags of `run` end at the command, so that the command's own are never taken for them.
    given, arguments = split_flags(words, flags, stop_at_argument=kind is RunVerb)
    fields = {flag.removeprefix("--").replace("-", "_"): value for flag, value in given}
    if kind is RunVerb:
        options = {key: fields.pop(key) for key in _EXEC_OPTIONS if key in fields}
        options["env"] = dict(value for flag, value in given if flag == "--env")
        verb = RunVerb(**fields, command=tuple(arguments), options=ExecOptions(**options))
        _check_run(verb)
        if verb.detach and not verb.job:
            return replace(verb, job=f"job-{secrets.token_hex(6)}", has_made_up_name=True)
        return verb
    if kind not in (JobsVerb, HelpVerb):
        if not arguments:
            raise UsageError(f"{PREFIX}{name} needs a job's NAME")
        fields["job"] = converted("NAME", job_name, arguments.pop(0))
    if arguments:
        raise UsageError(f"{PREFIX}{name} has no use for {arguments[0]!r}")
    return kind(**fields)


def _check_run(verb: RunVerb) -> None:
    if not verb.command:
        raise UsageError(f"{PREFIX}run needs a command after --")
    if is_builtin(verb.command):
        raise UsageError(f"{PREFIX}run cannot run another built-in command")
    if (verb.overflow or verb.append_stdin or verb.resumable) and not (verb.job or verb.detach):
        raise UsageError("--overflow, --append-stdin and --resumable need --job")
    if (verb.temporary or verb.stdin or verb.tty) and not verb.resumable:
        raise UsageError("give -i and -t to kubectl; --stdin and --tty go with --resumable")
    if verb.resumable and verb.detach:
        raise UsageError("--resumable cannot go with --detach")
