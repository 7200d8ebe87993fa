"""Giving a child process a host name of its own."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from .syscalls import libc

_CLONE_NEWUTS = 0x04000000


@contextmanager
def with_hostname(name: str) -> Iterator[None]:
    """A process started within the block has this host name, if the server may give it one."""
    with open("/proc/thread-self/ns/uts", "rb", buffering=0) as own:
        # Entering the namespace that the thread is in already proves that it can come back.
        if libc.setns(own.fileno(), _CLONE_NEWUTS) or libc.unshare(_CLONE_NEWUTS):
            yield
            return
        try:
            libc.sethostname(os.fsencode(name), len(name))
            yield
        finally:
            libc.setns(own.fileno(), _CLONE_NEWUTS)
