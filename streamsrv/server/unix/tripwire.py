"""Having the kernel signal a process group for us, as when we die with its stdin open.

A dying process closes its pipes before anyone can signal their readers. So a copy of the pipe waits
inside a socket pair, which is set to signal the command when it closes.
"""

import fcntl
import os
import socket


class Tripwire:
    """Signals a process group when it closes, and only then lets go of its copy of `fd`.

    It is a pair of Unix sockets with O_ASYNC, so the kernel sends the signal as soon as one of them
    closes. The copy waits unread inside the pair, and the kernel drops it only after that. Unlike
    `killpg`, this cannot hit a group that has reused the id. Its creator must call `close`.
    """

    def __init__(self, fd: int, group: int, signal: int) -> None:
        self._ends = socket.socketpair()
        try:
            socket.send_fds(self._ends[0], [b"\0"], [fd])
            self.set_signal(signal)
            for end in self._ends:
                fcntl.fcntl(end, fcntl.F_SETOWN, -group)
                fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
        except OSError:
            self.close(trip=False)
            raise

    def set_signal(self, signal: int) -> None:
        self.signal = signal
        for end in self._ends:
            fcntl.fcntl(end, fcntl.F_SETSIG, signal)

    def close(self, *, trip: bool) -> None:
        """The signal is sent only with `trip`."""
        if not trip:
            for end in self._ends:
                fcntl.fcntl(end, fcntl.F_SETFL, 0)
        for end in self._ends:
            end.close()
