"""The state folder: one server at a time, and a format that later releases can tell."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .certs.files import write_atomically
from .errors import ConfigError

FORMAT = "1"


@contextmanager
def lock_state(folder: Path) -> Iterator[None]:
    """The lock dies with the process, so a killed server leaves none behind."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = open(os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600), "r+")  # noqa: SIM115
    except OSError as error:
        raise ConfigError(f"cannot use the state folder {folder}: {error.strerror}") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(
                f"the state folder {folder} is in use by another streamsrv "
                f"(pid {lock.read().strip()}); stop that one, or choose another --state-dir"
            ) from None
        lock.truncate()
        print(os.getpid(), file=lock, flush=True)
        _check_format(folder / "format")
        # Its presence says that a server is ready, so an earlier one's must not linger.
        (folder / "kubeconfig").unlink(missing_ok=True)
        yield


def _check_format(path: Path) -> None:
    if not path.exists():
        write_atomically(path, f"{FORMAT}\n".encode(), 0o644)
    elif (found := path.read_text().strip()) != FORMAT:
        raise ConfigError(
            f"the state folder {path.parent} has format {found!r}, and this release knows only "
            f"{FORMAT}; upgrade streamsrv, or choose another --state-dir"
        )
