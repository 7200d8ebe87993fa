"""The options of an exec, and their spelling as flags of `streamsrv:run`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from .errors import Refused

BUILTIN_PREFIX = "streamsrv:"  # of the first word of a command that the server answers itself
HANDOFF = f"{BUILTIN_PREFIX}handoff"
TIMED_OUT = 124  # the exit code, as timeout(1) has it


@dataclass(frozen=True, slots=True, kw_only=True)
class ExecOptions:
    """How a command is to differ from a plain exec. It is false if nothing is to differ."""

    workdir: str | None = None  # if relative, from the container's own working folder
    env: Mapping[str, str] = field(default_factory=dict, repr=False)  # added to the container's
    user: str | None = None  # USER or USER:GROUP, each a name or a number
    timeout: float | None = None  # in seconds; the server enforces it, with `Process.send_signal`
    toolbox: bool = False
    allow_root: bool = False  # set by the server: whether `user` may have the user or a group 0

    def __bool__(self) -> bool:
        return bool(as_flags(self))


def is_builtin(command: Sequence[str]) -> bool:
    return bool(command) and command[0].startswith(BUILTIN_PREFIX)


def job_name(text: str) -> str:
    """Returns `text`, or raises `ValueError` if a job cannot have that name."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}", text):
        raise ValueError(
            "use up to 128 letters, digits, '.', '_' and '-', with a letter or digit first"
        )
    return text


def as_flags(options: ExecOptions) -> list[str]:
    values = {"workdir": options.workdir, "user": options.user}
    flags = [f"--{name}={value}" for name, value in values.items() if value is not None]
    flags += [f"--env={name}={value}" for name, value in sorted(options.env.items())]
    if options.timeout is not None:
        flags.append(f"--timeout={options.timeout:f}s")
    if options.toolbox:
        flags.append("--toolbox")
    return flags


def flag_names(options: ExecOptions) -> str:
    """For a message, which must not hold the variables' values."""
    return ", ".join(dict.fromkeys(flag.partition("=")[0] for flag in as_flags(options)))


def parse_variable(text: str) -> tuple[str, str]:
    """Raises `ValueError`, which does not quote `text`."""
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise ValueError("write NAME=VALUE")
    return name, value


def root_refusal(user: str | None) -> Refused:
    return Refused(403, f"--user {user} has the user or a group 0, which needs --allow-exec-as any")
