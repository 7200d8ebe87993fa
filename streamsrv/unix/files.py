"""Moving bulk data to and from files with few copies and few changes of thread."""

import ctypes
import os
import select
import struct
import time
from io import FileIO

_SYS_OPENAT2 = 437  # the same on every architecture; Linux 5.12 added RESOLVE_CACHED
_AT_FDCWD = -100
_RESOLVE_CACHED = 0x20
_OPEN_HOW = struct.pack("QQQ", os.O_RDONLY | os.O_CLOEXEC, 0, _RESOLVE_CACHED)
_RWF_NOWAIT = 8
_SPLICE_WAIT_MS = 5
_LONGEST_SPLICE = 0.05  # readers hear of the data only afterwards
_libc = ctypes.CDLL(None)


def read_cached(path: str, offset: int, size: int) -> bytearray:
    """It never waits on the disk. It is empty after any failure, so then read in a thread.

    It is also empty if, by the end of the read, the file no longer has that name.
    """
    data = bytearray(size)
    try:
        with _open_cached(path) as file:
            del data[os.preadv(file.fileno(), [data], offset, _RWF_NOWAIT) :]
        _open_cached(path).close()
    except (OSError, NotImplementedError):
        return bytearray()
    return data


def _open_cached(path: str) -> FileIO:
    number, folder, how_size = map(ctypes.c_long, (_SYS_OPENAT2, _AT_FDCWD, len(_OPEN_HOW)))
    if (descriptor := _libc.syscall(number, folder, os.fsencode(path), _OPEN_HOW, how_size)) < 0:
        raise BlockingIOError
    return FileIO(descriptor)


def splice_ready(pipe: int, file: int, most: int) -> int:
    """Move data from a non-blocking pipe to a file until the pipe runs dry. Call it in a thread."""
    (poll := select.poll()).register(pipe, select.POLLIN)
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
