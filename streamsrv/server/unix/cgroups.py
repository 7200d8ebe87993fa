"""Speeding up the cgroup migration that `runc exec` is about to make.

Before the kernel moves a process into a cgroup, it waits for an RCU grace period, unless another
process was moved just before. That wait is a third of the time of an exec. The server therefore
moves itself into the cgroup that it is already in. That changes nothing, and lets the grace period
pass while runc is still loading.
"""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

_INTERVAL = 0.003  # shorter than a grace period, which is how long one migration's effect lasts
_MAX_DURATION = 0.04


def warm_up_migration(still_needed: Callable[[], object]) -> None:
    """Repeat the no-op migration while `still_needed()` is true. Blocks, so run it in a thread."""
    until = time.monotonic() + _MAX_DURATION
    with suppress(OSError):  # this is only an optimization
        if procs := _own_procs_file(Path("/proc/self/cgroup").read_bytes()):
            with open(procs, "wb", buffering=0) as file:
                while still_needed() and time.monotonic() < until:
                    file.write(b"0")
                    time.sleep(_INTERVAL)


@lru_cache(1)
def _own_procs_file(memberships: bytes) -> Path | None:
    """The `cgroup.procs` file of this process's cgroup, given the text of /proc/self/cgroup."""
    for line in os.fsdecode(memberships).splitlines():
        _, controller, cgroup = line.split(":", 2)
        procs = Path(f"/sys/fs/cgroup/{controller}{cgroup}/cgroup.procs")
        with suppress(OSError):
            # In a cgroup namespace the path may name another cgroup, and we would really move.
            if controller in ("", "pids") and str(os.getpid()) in procs.read_text().split():
                return procs
    return None
