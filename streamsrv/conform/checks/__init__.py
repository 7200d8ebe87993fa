"""All the checks of a server. Each module collects one family in a `Family` named `check`."""

from collections.abc import Sequence
from importlib import import_module

from streamsrv.conform.check import Check
from streamsrv.conform.probe import Probe

# In the order in which they run. `flood` is last, as it rotates away the log that `logs` reads.
_MODULES = """
    versions handshake requests pods spdy websocket stdin output exits tty process lifetime
    attach forward channels logs cri jobs options resumable flood
"""

CHECKS: Sequence[Check[Probe]] = [
    check for name in _MODULES.split() for check in import_module(f".{name}", __name__).check.checks
]
