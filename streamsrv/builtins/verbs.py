"""The grammar of the built-in commands, and their help."""

import re
import secrets
import signal
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import click

from ..jobs.calls import Overflow
from ..options import SWITCHES, ExecOptions, parse_variable
from ..request import BUILTIN_PREFIX as PREFIX
from ..request import is_builtin, job_name
from ..settings import parse_duration

_MAX_ERROR = 200
_MAX_OPTIONS = 1000  # words before the command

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
    detach: bool
    overflow: Overflow | None
    append_stdin: bool
    resumable: bool
    temporary: bool  # hang the job up, and remove it, when its client does not return
    stdin: bool  # these two describe the command, since the exec's own streams carry frames
    tty: bool
    has_made_up_name: bool = False


@dataclass(frozen=True, kw_only=True)
class JobsVerb(Verb):
    """`streamsrv:jobs`"""

    json: bool


@dataclass(frozen=True, kw_only=True)
class AttachVerb(Verb):
    """`streamsrv:attach`"""

    stdout_offset: int
    stderr_offset: int


@dataclass(frozen=True, kw_only=True)
class WaitVerb(Verb):
    """`streamsrv:wait`"""


@dataclass(frozen=True, kw_only=True)
class KillVerb(Verb):
    """`streamsrv:kill`"""

    signal: int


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


def _flags(*names: str) -> list[click.Parameter]:
    return [click.Option([name], is_flag=True) for name in names]


def _offset(name: str) -> click.Option:
    return click.Option([name], type=click.IntRange(0, 2**62), default=0)


_NAME = click.Argument(["job"], type=job_name, metavar="NAME")
_PARAMETERS: dict[str, tuple[type[Verb], list[click.Parameter]]] = {
    "run": (
        RunVerb,
        [
            click.Option(["--job"], type=job_name),
            click.Option(["--overflow"], type=click.Choice(["block", "drop"])),
            click.Option(["--workdir"], type=_not_empty),
            click.Option(["--env"], type=parse_variable, multiple=True),
            click.Option(["--user"], type=_user),
            click.Option(["--timeout"], type=_timeout),
            *_flags(*SWITCHES),
            click.Argument(["command"], nargs=-1),
        ],
    ),
    "jobs": (JobsVerb, _flags("--json")),
    "attach": (AttachVerb, [_offset("--stdout-offset"), _offset("--stderr-offset"), _NAME]),
    "wait": (WaitVerb, [_NAME]),
    "kill": (KillVerb, [click.Option(["--signal"], type=_signal_number, default="TERM"), _NAME]),
    "rm": (RemoveVerb, [_NAME]),
    "help": (HelpVerb, []),
}


def parse(command: Sequence[str]) -> Verb | None:
    """None if `command` is an ordinary one."""
    if not is_builtin(command):
        return None
    name = command[0].removeprefix(PREFIX)
    try:
        return _parse(name, list(command[1:]))
    except click.UsageError as error:
        why = " ".join(error.format_message()[:_MAX_ERROR].split()).rstrip(".")
        printable = "".join(c if c.isprintable() else "?" for c in why)
        return Mistake(message=f"{printable}; see {PREFIX}help")


def _parse(name: str, words: list[str]) -> Verb:
    if name not in _PARAMETERS:
        raise click.UsageError(f"there is no command {PREFIX}{name}")
    kind, parameters = _PARAMETERS[name]
    if words[:1] in (["--help"], ["-h"]):
        return HelpVerb()
    if len(words) > _MAX_OPTIONS and "--" not in words[:_MAX_OPTIONS]:
        raise click.UsageError(f"there are over {_MAX_OPTIONS} words before --")
    parser = click.Command(name, params=parameters, add_help_option=False)
    # The options of `run` end at the command, so that the command's own are never taken for them.
    context = parser.make_context(name, words, allow_interspersed_args=kind is not RunVerb)
    values: dict[str, Any] = {**context.params, "job": context.params.get("job") or ""}
    if kind is RunVerb:
        given = {key: values.pop(key) for key in ("workdir", "user", "timeout", "toolbox")}
        values["options"] = ExecOptions(env=dict(values.pop("env")), **given)
    verb = kind(**values)
    if isinstance(verb, RunVerb):
        _check_run(verb)
        if verb.detach and not verb.job:
            return replace(verb, job=f"job-{secrets.token_hex(6)}", has_made_up_name=True)
    return verb


def _check_run(verb: RunVerb) -> None:
    if not verb.command:
        raise click.UsageError(f"{PREFIX}run needs a command after --")
    if is_builtin(verb.command):
        raise click.UsageError(f"{PREFIX}run cannot run another built-in command")
    if (verb.overflow or verb.append_stdin or verb.resumable) and not (verb.job or verb.detach):
        raise click.UsageError("--overflow, --append-stdin and --resumable need --job")
    if (verb.temporary or verb.stdin or verb.tty) and not verb.resumable:
        raise click.UsageError("give -i and -t to kubectl; --stdin and --tty go with --resumable")
    if verb.resumable and verb.detach:
        raise click.UsageError("--resumable cannot go with --detach")
