"""Telling the flags of a built-in command from its arguments, for the parser and the audit log.

`getopt` and `argparse` accept abbreviations, which an admission rule that looks for `--user` would
miss.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from streamsrv.common import cpscripts
from streamsrv.common.options import HANDOFF, is_builtin

# The flags that take no value
SWITCHES = (
    "--append-stdin",
    "--detach",
    "--json",
    "--resumable",
    "--stdin",
    "--temporary",
    "--toolbox",
    "--tty",
    "--udp",
)
_NEVER_SECRET = "--workdir", "--user", "--job"
_SCRIPT_NAMES = {script: f"[streamsrv cp: {what}]" for script, what in cpscripts.PURPOSES.items()}


class Word(NamedTuple):
    """A flag and its value, or an argument, whose `flag` is empty."""

    flag: str
    value: str | None
    position: int  # of the word that ends with the value


def scan(words: Sequence[str], *, stop_at_argument: bool) -> Iterator[Word]:
    """Any flag that is not one of `SWITCHES` is taken to have a value."""
    rest, takes_flags = enumerate(words), True
    for position, word in rest:
        if takes_flags and word == "--":
            takes_flags = False
        elif takes_flags and word.startswith("-") and word != "-":
            flag, equals, value = word.partition("=")
            if equals:
                yield Word(flag, value, position)
            elif flag in SWITCHES or position + 1 == len(words):
                yield Word(flag, None, position)
            else:
                value_position, value = next(rest)
                yield Word(flag, value, value_position)
        else:
            if stop_at_argument:
                takes_flags = False
            yield Word("", word, position)


def as_shown(command: Sequence[str]) -> Sequence[str]:
    """`command` as the audit log, recordings and the list of sessions give it.

    Only a word that is exactly one of `cp`'s scripts is named, so no other script can hide as one.
    """
    return [_SCRIPT_NAMES.get(word, word) for word in _redacted(command)]


def _redacted(command: Sequence[str]) -> Sequence[str]:
    """`command` without the values of `--env`, or of what looks like a misspelling of it."""
    if not is_builtin(command):
        return command
    if [*command[:2]] == [HANDOFF, "--"] and HANDOFF not in command[2:3]:
        return [*command[:2], *_redacted(command[2:])]
    words = list(command[1:])
    for flag, value, position in scan(command[1:], stop_at_argument=True):
        if not flag:
            break
        if not value:
            continue
        before = words[position].removesuffix(value)
        if "=" in value and flag not in _NEVER_SECRET:
            words[position] = f"{before}{value.partition('=')[0]}=[hidden]"
        elif flag == "--env" or not flag.startswith("--"):
            words[position] = f"{before}[hidden]"
    return [command[0], *words]
