"""Larger pipes for the client's standard streams."""

from contextlib import suppress
from functools import cache

PIPE_SIZE, USUAL_PIPE_SIZE = 1024 * 1024, 64 * 1024


@cache
def grow_pipe(fd: int) -> None:
    """Each read or write costs a switch of threads, so bulk data should take few."""
    # Only Linux can. `fd` may be no pipe, and its user may have no more room for pipes.
    with suppress(ImportError, OSError):
        from fcntl import F_SETPIPE_SZ, fcntl

        fcntl(fd, F_SETPIPE_SZ, PIPE_SIZE)
