"""The state folder: a lock that admits one server at a time, and a format version."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from streamsrv.certs.files import write_atomically
from streamsrv.common.errors import ConfigError
from streamsrv.server.unix.children import process_stat

FORMAT = "1"
_WORKER_EXIT_TIMEOUT = 5


@contextmanager
def lock_state(folder: Path) -> Iterator[int]:
    """Hold the folder for the block, and yield the descriptor that holds it.

    The kernel releases the lock if the server is killed. A worker keeps a copy of the descriptor
    for as long as it has the listening sockets, so whoever gets the lock can also listen.
    """
    with ExitStack() as stack:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
            stack.callback(os.close, lock)
            _acquire(lock, folder)
            _check_format(folder / "format")
            # The kubeconfig is the sign that the server is ready, so remove an old one.
            (folder / "kubeconfig").unlink(missing_ok=True)
        except OSError as error:
            raise ConfigError(f"cannot use the state folder {folder}: {error.strerror}") from None
        yield lock


def _acquire(lock: int, folder: Path) -> None:
    deadline = time.monotonic() + _WORKER_EXIT_TIMEOUT
    while True:
        with suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        holder = os.pread(lock, 32, 0).decode().strip()
        stat = process_stat(int(holder)) if holder.isdecimal() else None
        if (stat and not stat.exiting) or time.monotonic() > deadline:
            raise ConfigError(
                f"the state folder {folder} is in use by another streamsrv (pid {holder}); "
                "stop that one, or choose another --state-dir"
            )
        time.sleep(0.02)  # the server was killed, and its workers are about to notice
    os.ftruncate(lock, os.write(lock, b"%d\n" % os.getpid()))


def _check_format(path: Path) -> None:
    if not path.exists():
        write_atomically(path, f"{FORMAT}\n".encode(), 0o644)
    elif (found := path.read_text().strip()) != FORMAT:
        raise ConfigError(
            f"the state folder {path.parent} has format {found!r}, and this release knows only "
            f"{FORMAT}; upgrade streamsrv, or choose another --state-dir"
        )
