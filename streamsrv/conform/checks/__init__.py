"""All the checks, one family to a module."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from ..check import Check
from . import (
    attach,
    channels,
    exits,
    flood,
    forward,
    handshake,
    lifetime,
    logs,
    output,
    requests,
    spdy,
    stdin,
    tty,
    versions,
    websocket,
)

CHECKS: Sequence[Check] = [
    *versions.CHECKS,
    *handshake.check.checks,
    *requests.check.checks,
    *spdy.check.checks,
    *websocket.check.checks,
    *stdin.check.checks,
    *output.check.checks,
    *exits.check.checks,
    *tty.check.checks,
    *lifetime.check.checks,
    *attach.check.checks,
    *forward.check.checks,
    *channels.check.checks,
    *logs.check.checks,
    *flood.check.checks,  # last, or the rotations that they cause would lose the others' lines
]


def matching(pattern: str) -> list[Check]:
    """A pattern is a glob for whole names, or the start of some up to a dot: `tty`, `*.eof`."""
    return [c for c in CHECKS if fnmatchcase(c.name, pattern) or c.name.startswith(f"{pattern}.")]
