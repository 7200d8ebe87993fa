"""How a follower of a log keeps our own log writer from deleting files that it has not opened yet.

The follower claims the newest file that it has open. The writer deletes the oldest file first, so
waiting for a claimed one keeps all later ones too. A claim is a shared flock, because the two are
in different processes. Other runtimes' writers ignore it, so a failure to lock is no error.
"""

import fcntl
from contextlib import suppress
from io import BufferedIOBase
from pathlib import Path


def set_claim(file: BufferedIOBase, claimed: bool) -> None:
    """Closing the file ends its claim too."""
    with suppress(OSError):
        fcntl.flock(file, (fcntl.LOCK_SH if claimed else fcntl.LOCK_UN) | fcntl.LOCK_NB)


def is_claimed(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
