"""Unix sockets that only the server's own user may open."""

import os
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from streamsrv.common.errors import ConfigError

_CREDENTIALS = struct.Struct("iII")  # pid, uid and gid
_LONGEST_ADDRESS = 107


@contextmanager
def listen_unix(path: Path) -> Iterator[socket.socket]:
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with socket_address(path) as address:
                if path.is_socket() and _is_abandoned(address):
                    path.unlink()
                os.fchmod(listener.fileno(), 0o600)  # the file is made with the socket's mode
                listener.bind(address)
        except OSError as error:
            raise ConfigError(f"cannot listen on {path}: {error.strerror or error}") from None
        try:
            listener.listen(socket.SOMAXCONN)
            yield listener
        finally:
            path.unlink(missing_ok=True)


@contextmanager
def socket_address(path: Path) -> Iterator[str]:
    """A name for `path` that fits into a socket's address, which holds 107 bytes."""
    if len(os.fsencode(path)) <= _LONGEST_ADDRESS:
        yield str(path)
        return
    folder = os.open(path.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


def _is_abandoned(address: str) -> bool:
    """Whether the socket file was left behind by a server that no longer listens."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(address)
        except ConnectionRefusedError:
            return True
    return False


def peer_process(sock: socket.socket) -> tuple[int, int]:
    """The pid and the uid of the process at the other end."""
    credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, uid, _ = _CREDENTIALS.unpack(credentials)
    return pid, uid
