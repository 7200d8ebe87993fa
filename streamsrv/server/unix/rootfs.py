"""Looking at a container's files from outside. They are a tenant's, so any may be a trap."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from .syscalls import RESOLVE_IN_ROOT, RESOLVE_NO_MAGICLINKS, openat2


class RootFs:
    """A root folder, which no path or link leads out of. Its methods block, and raise `OSError`.

    Its creator must call `close`.
    """

    def __init__(self, path: str) -> None:
        self._root = os.open(path, os.O_PATH | os.O_DIRECTORY)

    def close(self) -> None:
        os.close(self._root)

    def check_folder(self, path: str) -> None:
        with self._locate(path, os.O_DIRECTORY):
            pass

    def has_program(self, path: str) -> bool:
        with suppress(FileNotFoundError, NotADirectoryError), self._locate(path) as found:
            mode = os.fstat(found).st_mode
            return stat.S_ISREG(mode) and bool(mode & 0o111)
        return False

    def read(self, path: str, most: int) -> bytes:
        """Only a plain file is opened, and only its stated size is read, which in /proc is 0."""
        with self._locate(path) as found:
            if not stat.S_ISREG((status := os.fstat(found)).st_mode):
                raise OSError(errno.EINVAL, "it is not a plain file")
            if status.st_size > most:
                raise OSError(errno.EFBIG, f"it is over {most >> 20} MiB")
            if not status.st_size:
                return b""
            # Without O_NONBLOCK, a lease on the file would hold the open up.
            with open(os.open(f"/proc/self/fd/{found}", os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                return file.read(status.st_size)

    @contextmanager
    def _locate(self, path: str, flags: int = 0) -> Iterator[int]:
        resolve = RESOLVE_IN_ROOT | RESOLVE_NO_MAGICLINKS
        for tries_left in reversed(range(100)):
            try:
                found = openat2(self._root, path, os.O_PATH | flags, resolve)
                break
            except BlockingIOError:  # a rename or a mount, anywhere, has raced with a `..`
                if not tries_left:
                    raise
        try:
            yield found
        finally:
            os.close(found)
