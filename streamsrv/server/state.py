"""The state folder: a lock that admits one server at a time, and a format version."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ..certs.files import write_atomically
from ..errors import ConfigError

FORMAT = "1"


@contextmanager
def lock_state(folder: Path) -> Iterator[None]:
    """Hold the folder for the block. The kernel releases the lock if the server is killed."""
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
        yield


def _acquire(lock: int, folder: Path) -> None:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise ConfigError(
            f"the state folder {folder} is in use by another streamsrv "
            f"(pid {os.read(lock, 32).decode().strip()}); "
            "stop that one, or choose another --state-dir"
        ) from None
    os.ftruncate(lock, os.write(lock, b"%d\n" % os.getpid()))


def _check_format(path: Path) -> None:
    if not path.exists():
        write_atomically(path, f"{FORMAT}\n".encode(), 0o644)
    elif (found := path.read_text().strip()) != FORMAT:
        raise ConfigError(
            f"the state folder {path.parent} has format {found!r}, and this release knows only "
            f"{FORMAT}; upgrade streamsrv, or choose another --state-dir"
        )
