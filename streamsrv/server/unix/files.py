"""Moving bulk data to and from files with few copies and few changes of thread."""

import os
import select
import time

from .syscalls import AT_FDCWD, RESOLVE_CACHED, openat2

_RWF_NOWAIT = 8
_SPLICE_WAIT_MS = 5
_LONGEST_SPLICE = 0.05  # readers hear of the data only afterwards


def read_cached(path: str, offset: int, size: int) -> bytearray:
    """It never waits on the disk. It is empty after any failure, so then read in a thread.

    It is also empty if, by the end of the read, the file no longer has that name.
    """
    data = bytearray(size)
    try:
        file = openat2(AT_FDCWD, path, os.O_RDONLY, RESOLVE_CACHED)
        try:
            del data[os.preadv(file, [data], offset, _RWF_NOWAIT) :]
            name = os.readlink(f"/proc/self/fd/{file}").rpartition("/")[2]
        finally:
            os.close(file)
    except (OSError, NotImplementedError):
        return bytearray()
    return data if name == path.rpartition("/")[2] else bytearray()


def splice_ready(pipe: int, file: int, most: int) -> int:
    """Move data from a non-blocking pipe to a file until the pipe runs dry. Call it in a thread."""
    poll = select.poll()
    poll.register(pipe, select.POLLIN)
    moved, deadline = 0, time.monotonic() + _LONGEST_SPLICE
    while moved < most and time.monotonic() < deadline and poll.poll(_SPLICE_WAIT_MS):
        try:
            size = os.splice(pipe, file, most - moved)
        except (AttributeError, BlockingIOError):  # not every build of Python has the call
            break
        if not size:
            break
        moved += size
    return moved
