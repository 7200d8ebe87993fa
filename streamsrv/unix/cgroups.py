"""Getting the kernel ready for the move that an OCI runtime is about to make.

Moving a process into a cgroup first waits out an RCU grace period, unless another move came
just before. That wait is a third of an exec. Moving ourselves to where we already are changes
nothing, and lets it pass while the runtime is still loading.
"""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

_INTERVAL = 0.003  # the kernel stays ready for one more grace period, which is longer than this
_LONGEST = 0.04


def rehearse_move(awaited: Callable[[], object]) -> None:
    """Blocks, and keeps the kernel ready while the real move is `awaited`."""
    until = time.monotonic() + _LONGEST
    with suppress(OSError):  # it only ever saves time
        if members := _own_member_list(Path("/proc/self/cgroup").read_bytes()):
            while awaited() and time.monotonic() < until:
                members.write_bytes(b"0")
                time.sleep(_INTERVAL)


@lru_cache(1)
def _own_member_list(memberships: bytes) -> Path | None:
    for line in os.fsdecode(memberships).splitlines():
        _, controller, cgroup = line.split(":", 2)
        members = Path(f"/sys/fs/cgroup/{controller}{cgroup}/cgroup.procs")
        with suppress(OSError):
            # In a cgroup namespace that path may be another's, and the move would be real.
            if controller in ("", "pids") and str(os.getpid()) in members.read_text().split():
                return members
    return None
