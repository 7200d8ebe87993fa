"""Unix sockets that only the server's own user may open."""

import os
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from streamsrv.common.errors import ConfigError

_CREDENTIALS = struct.Struct("iII")  # pid, uid and gid


@contextmanager
def listen_unix(path: Path) -> Iterator[socket.socket]:
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            if path.is_socket() and _is_abandoned(path):
                path.unlink()
            os.fchmod(listener.fileno(), 0o600)  # the file is made with the socket's mode
            listener.bind(str(path))
        except OSError as error:
            raise ConfigError(f"cannot listen on {path}: {error.strerror or error}") from None
        try:
            listener.listen(socket.SOMAXCONN)
            yield listener
        finally:
            path.unlink(missing_ok=True)


def _is_abandoned(path: Path) -> bool:
    """Whether the socket file was left behind by a server that no longer listens."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(str(path))
        except ConnectionRefusedError:
            return True
    return False


def peer_pid(sock: socket.socket) -> int:
    credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid: int = _CREDENTIALS.unpack(credentials)[0]
    return pid
