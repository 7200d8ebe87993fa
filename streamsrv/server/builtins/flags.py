"""Telling the flags of a built-in command from its arguments.

This runs before each start of a job. click takes half a millisecond for it, and `getopt` accepts
abbreviations, which an admission rule that looks for `--user` would miss.
"""

from collections.abc import Callable, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

# For each flag, the function that converts its value, or None if it takes no value
Flags = Mapping[str, Callable[[str], object] | None]
_LONGEST_SHOWN = 40  # of an unknown flag, which also bounds the search for a similar one


class UsageError(Exception):
    """A built-in command is written wrongly. The text is for its user."""


def split_flags(
    words: Sequence[str], flags: Flags, *, stop_at_argument: bool
) -> tuple[list[tuple[str, Any]], list[str]]:
    """Return the flags that are given, in order and with their values, and the arguments."""
    given: list[tuple[str, Any]] = []
    arguments, rest = [], iter(words)
    for word in rest:
        if word == "--":
            break
        if word == "-" or not word.startswith("-"):
            arguments.append(word)
            if stop_at_argument:
                break
            continue
        name, equals, text = word.partition("=")
        if name not in flags:
            raise _unknown(name, flags)
        if not (convert := flags[name]):
            if equals:
                raise UsageError(f"{name} takes no value")
            given.append((name, True))
        elif (value := text if equals else next(rest, None)) is None:
            raise UsageError(f"{name} needs a value")
        else:
            given.append((name, converted(name, convert, value)))
    return given, [*arguments, *rest]


def converted(name: str, convert: Callable[[str], object], text: str) -> object:
    try:
        return convert(text)
    except ValueError as error:
        raise UsageError(f"invalid value for {name}: {error}") from None


def _unknown(name: str, flags: Flags) -> UsageError:
    # What follows a short flag may be a secret, as in `-eTOKEN`.
    name = name[: _LONGEST_SHOWN if name.startswith("--") else 2]
    hints = [f" (did you mean {near}?)" for near in get_close_matches(name, flags, n=1)]
    return UsageError(f"there is no flag {name}{''.join(hints)}")
