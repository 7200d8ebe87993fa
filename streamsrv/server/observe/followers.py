"""The operators who follow one session's output live."""

import socket
from contextlib import suppress
from dataclasses import dataclass

from streamsrv.common.errors import StreamError

MAX_FOLLOWERS = 8


@dataclass(slots=True)
class _Follower:
    """The sending end of one operator's socket, and how much that had no room for."""

    sock: socket.socket
    missed: int = 0


class Followers:
    """Copies output to sockets, and never waits. A session or a job owns it, and calls `close`.

    The kernel has the only buffer. What does not fit into it is left out, and the gap is told.
    """

    __slots__ = ("_followers",)

    def __init__(self) -> None:
        self._followers: tuple[_Follower, ...] = ()

    def __bool__(self) -> bool:
        return bool(self._followers)

    def add(self) -> int:
        """The descriptor of a new follower, which the caller owns. It ends with the output."""
        self.send(b"")  # which finds those that have left
        if len(self._followers) >= MAX_FOLLOWERS:
            raise StreamError(f"{MAX_FOLLOWERS} others are watching it, which is the limit")
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        self._followers += (_Follower(ours),)
        return theirs.detach()

    def send(self, data: bytes | bytearray) -> None:
        for follower in self._followers:
            try:
                if follower.missed:
                    follower.sock.send(_gap(follower.missed))  # so short that it goes whole or not
                    follower.missed = 0
                follower.missed = len(data) - follower.sock.send(data)
            except BlockingIOError:
                follower.missed += len(data)
            except OSError:
                follower.sock.close()
                self._followers = tuple(each for each in self._followers if each is not follower)

    def close(self) -> None:
        for follower in self._followers:
            with follower.sock as sock, suppress(OSError):
                if follower.missed:
                    room = sock.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF)
                    sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, room)  # Linux doubles it
                    sock.send(_gap(follower.missed))
        self._followers = ()


def _gap(size: int) -> bytes:
    return b"\r\n[streamsrv: this watcher was too slow, and has missed %d bytes]\r\n" % size
