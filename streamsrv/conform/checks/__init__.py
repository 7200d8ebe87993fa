"""All the checks. Each module holds one family, and collects it in a `Family` named `check`."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from importlib import import_module

from ..check import Check

# In the order in which they run. `flood` is last, as it rotates away the log that `logs` reads.
_MODULES = """
    versions handshake requests spdy websocket stdin output exits tty lifetime
    attach forward channels logs flood
"""

CHECKS: Sequence[Check] = [
    check for name in _MODULES.split() for check in import_module(f".{name}", __name__).check.checks
]


def matching(pattern: str) -> list[Check]:
    """The checks that a glob (`*.eof`) or a prefix that ends before a dot (`tty`) selects."""
    return [c for c in CHECKS if fnmatchcase(c.name, pattern) or c.name.startswith(f"{pattern}.")]
