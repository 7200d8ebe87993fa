"""Giving a child process a host name of its own."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager

_CLONE_NEWUTS = 0x04000000
_libc = ctypes.CDLL(None, use_errno=True)


@contextmanager
def with_hostname(name: str) -> Iterator[None]:
    """A process started within the block has this host name, if the server may give it one."""
    with open("/proc/thread-self/ns/uts", "rb", buffering=0) as own:
        # Entering the namespace that the thread is in already proves that it can come back.
        if _libc.setns(own.fileno(), _CLONE_NEWUTS) or _libc.unshare(_CLONE_NEWUTS):
            yield
            return
        try:
            _libc.sethostname(os.fsencode(name), len(name))
            yield
        finally:
            _libc.setns(own.fileno(), _CLONE_NEWUTS)
