"""The grammar of the built-in commands, and their help."""

import re
import secrets
import signal
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any, get_args

from streamsrv.common.errors import StreamError
from streamsrv.common.options import BUILTIN_PREFIX as PREFIX
from streamsrv.common.options import HANDOFF, ExecOptions, is_builtin, job_name, parse_variable
from streamsrv.common.pods import Pod, uid_of
from streamsrv.common.values import parse_duration
from streamsrv.server.builtinflags import SWITCHES, scan
from .calls import Overflow

# For each flag, the function that converts its value, or None for one of `SWITCHES`
Flags = Mapping[str, Callable[[str], object] | None]

_LONGEST_SHOWN = 40  # of an unknown flag, which also bounds the search for a similar one
_MAX_ERROR = 200
_MAX_OPTIONS = 1000  # words before the command
_EXEC_OPTIONS = "workdir", "env", "user", "timeout", "toolbox"

HELP = """\
These commands are answered by streamsrv, and need nothing in the container's image.

streamsrv:run [--job NAME] [--detach] [OPTION]... -- COMMAND [ARG]...
    Run COMMAND. With --job it outlives the connection, and is started only if that job does not
    exist. Either way you get all of its output and then its exit code, or a failure. On a
    terminal, Ctrl-P Ctrl-Q detaches.
      --workdir DIR        start in that folder
      --env NAME=VALUE     add a variable; repeatable
      --user USER[:GROUP]  run as that user of the container, if the node allows it
      --timeout DURATION   end the process group after that long, with exit code 124
      --toolbox            put the node's busybox last on PATH, if the node has one
      --pod-uid UID        refuse any other pod of this name; the other commands take it too
      --detach             return once it has started; without --job, print a new job's name
      --overflow block     block the command if its spool is full of unread output (the default)
      --overflow drop      drop the oldest output, and accept gaps (the default with a terminal)
      --append-stdin       add this input to the job's; otherwise a retry must repeat the input
streamsrv:jobs [--json]
    List this container's jobs.
streamsrv:attach [--stdout-offset BYTES] [--stderr-offset BYTES] NAME
    Watch a job's output, and exit with its code.
streamsrv:logs [--stdout-offset BYTES] [--stderr-offset BYTES] NAME
    Print a job's output so far, and exit with 0.
streamsrv:wait NAME
    Exit with a job's code, and print nothing.
streamsrv:kill [--signal SIGNAL] NAME
    Signal a job's process group: by default with TERM, and on a terminal also with HUP.
streamsrv:rm NAME
    Remove a finished job and its output. Its name can then be run again.
streamsrv:connect [--udp] HOST PORT
streamsrv:listen PORT
    The pod's end of a tunnel. They carry frames, and are for streamsrv port-forward and ssh.
streamsrv:handoff -- COMMAND [ARG]...
    Run nothing, and fail with a ticket for COMMAND. It is for streamsrv exec --handoff.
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
    pod_uid: str = ""

    def check_pod(self, pod: Pod) -> None:
        if self.pod_uid and self.pod_uid != uid_of(pod):
            raise StreamError(
                f"pod {pod.name} has the UID {uid_of(pod)}, so it is not the pod that --pod-uid "
                "names; nothing was run in it"
            )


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
class LogsVerb(AttachVerb):
    """`streamsrv:logs`"""


@dataclass(frozen=True, kw_only=True)
class WaitVerb(Verb):
    """`streamsrv:wait`"""


@dataclass(frozen=True, kw_only=True)
class KillVerb(Verb):
    """`streamsrv:kill`"""

    signal: int | None = None


@dataclass(frozen=True, kw_only=True)
class RemoveVerb(Verb):
    """`streamsrv:rm`"""


@dataclass(frozen=True, kw_only=True)
class ConnectVerb(Verb):
    """`streamsrv:connect`"""

    host: str
    port: int
    udp: bool = False


@dataclass(frozen=True, kw_only=True)
class ListenVerb(Verb):
    """`streamsrv:listen`. The port 0 picks a free one."""

    port: int


@dataclass(frozen=True, kw_only=True)
class HandoffVerb(Verb):
    """`streamsrv:handoff`. Its `command` may be another built-in one."""

    command: Sequence[str]


@dataclass(frozen=True, kw_only=True)
class HelpVerb(Verb):
    """`streamsrv:help`, or `--help` after any verb."""


@dataclass(frozen=True, kw_only=True)
class Mistake(Verb):
    """A command with the reserved prefix that cannot be parsed.

    It is reported as the session's status, since proxies garble or hide the text of an HTTP error.
    """

    message: str


class _UsageError(Exception):
    """A built-in command is written wrongly. The text is for its user."""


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


def _host(text: str) -> str:
    if not re.fullmatch(r"[\w:][\w.:-]{0,253}", text, re.ASCII):
        raise ValueError(f"{text!r} is not a host's name or address")
    return text


def _port(text: str) -> int:
    if not re.fullmatch("[0-9]{1,5}", text) or int(text) > 0xFFFF:
        raise ValueError(f"{text!r} is not a port")
    return int(text)


_RUN_FLAGS: Flags = {
    "--job": job_name,
    "--overflow": _overflow,
    "--workdir": _not_empty,
    "--env": parse_variable,
    "--user": _user,
    "--timeout": _timeout,
    **{flag: None for flag in SWITCHES if flag not in ("--json", "--udp")},
}
_OFFSET_FLAGS: Flags = {"--stdout-offset": _offset, "--stderr-offset": _offset}
_VERBS: dict[str, tuple[type[Verb], Flags]] = {
    "run": (RunVerb, _RUN_FLAGS),
    "jobs": (JobsVerb, {"--json": None}),
    "attach": (AttachVerb, _OFFSET_FLAGS),
    "logs": (LogsVerb, _OFFSET_FLAGS),
    "wait": (WaitVerb, {}),
    "kill": (KillVerb, {"--signal": _signal_number}),
    "rm": (RemoveVerb, {}),
    "connect": (ConnectVerb, {"--udp": None}),
    "listen": (ListenVerb, {}),
    "handoff": (HandoffVerb, {}),
    "help": (HelpVerb, {}),
}
# For each verb that takes no job's name: its arguments, each a field and what converts it
_ARGUMENTS: dict[type[Verb], Mapping[str, Callable[[str], object]]] = {
    JobsVerb: {},
    HelpVerb: {},
    ConnectVerb: {"host": _host, "port": _port},
    ListenVerb: {"port": _port},
}


def parse(command: Sequence[str]) -> Verb | None:
    """None if `command` is an ordinary one."""
    if not is_builtin(command):
        return None
    name = command[0].removeprefix(PREFIX)
    try:
        return _parse(name, list(command[1:]))
    except _UsageError as error:
        why = " ".join(str(error)[:_MAX_ERROR].split()).rstrip(".")
        printable = "".join(c if c.isprintable() else "?" for c in why)
        return Mistake(message=f"{printable}; see {PREFIX}help")


def _parse(name: str, words: list[str]) -> Verb:
    if name not in _VERBS:
        raise _UsageError(f"there is no command {PREFIX}{name}")
    kind, flags = _VERBS[name]
    if words[:1] in (["--help"], ["-h"]):
        return HelpVerb()
    if kind is HandoffVerb:
        if words[:1] != ["--"] or words[1:2] in ([], [HANDOFF]):
            raise _UsageError(f"{HANDOFF} takes -- and another command")
        return HandoffVerb(command=words[1:])
    if len(words) > _MAX_OPTIONS and "--" not in words[:_MAX_OPTIONS]:
        raise _UsageError(f"there are over {_MAX_OPTIONS} words before --")
    # The flags of `run` end at the command, so that the command's own are never taken for them.
    scanned = scan(words, stop_at_argument=kind is RunVerb)
    flags = {**flags, "--pod-uid": _not_empty}
    given: list[tuple[str, Any]] = []
    arguments: list[str] = []
    for flag, value, _ in scanned:
        if flag:
            given.append((flag, _value_of(flag, value, flags)))
        else:
            arguments.append(value or "")
    fields = {flag.removeprefix("--").replace("-", "_"): value for flag, value in given}
    if kind is RunVerb:
        options = {key: fields.pop(key) for key in _EXEC_OPTIONS if key in fields}
        options["env"] = dict(value for flag, value in given if flag == "--env")
        verb = RunVerb(**fields, command=tuple(arguments), options=ExecOptions(**options))
        _check_run(verb)
        if verb.detach and not verb.job:
            return replace(verb, job=f"job-{secrets.token_hex(6)}", has_made_up_name=True)
        return verb
    for field, convert in _ARGUMENTS.get(kind, {"job": job_name}).items():
        shown = "job's NAME" if field == "job" else field.upper()
        if not arguments:
            raise _UsageError(f"{PREFIX}{name} needs a {shown}")
        fields[field] = _converted(shown.split()[-1], convert, arguments.pop(0))
    if arguments:
        raise _UsageError(f"{PREFIX}{name} has no use for {arguments[0]!r}")
    return kind(**fields)


def _value_of(flag: str, text: str | None, flags: Flags) -> object:
    if flag not in flags:
        # What follows a short flag may be a secret, as in `-eTOKEN`.
        shown = flag[: _LONGEST_SHOWN if flag.startswith("--") else 2]
        hints = [f" (did you mean {near}?)" for near in get_close_matches(shown, flags, n=1)]
        raise _UsageError(f"there is no flag {shown}{''.join(hints)}")
    if not (convert := flags[flag]):
        if text is not None:
            raise _UsageError(f"{flag} takes no value")
        return True
    if text is None:
        raise _UsageError(f"{flag} needs a value")
    return _converted(flag, convert, text)


def _converted(name: str, convert: Callable[[str], object], text: str) -> object:
    try:
        return convert(text)
    except ValueError as error:
        raise _UsageError(f"invalid value for {name}: {error}") from None


def _check_run(verb: RunVerb) -> None:
    if not verb.command:
        raise _UsageError(f"{PREFIX}run needs a command after --")
    if is_builtin(verb.command):
        raise _UsageError(f"{PREFIX}run cannot run another built-in command")
    if (verb.overflow or verb.append_stdin or verb.resumable) and not (verb.job or verb.detach):
        raise _UsageError("--overflow, --append-stdin and --resumable need --job")
    if (verb.temporary or verb.stdin or verb.tty) and not verb.resumable:
        raise _UsageError("give -i and -t to kubectl; --stdin and --tty go with --resumable")
    if verb.resumable and verb.detach:
        raise _UsageError("--resumable cannot go with --detach")
