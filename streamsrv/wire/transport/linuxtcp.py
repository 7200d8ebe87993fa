"""What only Linux can do with a socket. On any other system, importing this raises `ImportError`.

The server depends on all of it. A client does without.
"""

import struct
from fcntl import ioctl
from socket import (
    IPPROTO_TCP,
    SO_RCVLOWAT,
    SOL_SOCKET,
    TCP_CORK,
    TCP_INFO,
    TCP_KEEPCNT,
    TCP_KEEPIDLE,
    TCP_KEEPINTVL,
    socket,
)
from termios import FIONREAD, TIOCOUTQ

from streamsrv.common import limits

_TCP_NOTSENT_LOWAT = 25  # the socket module of conda-forge's and uv's Pythons lacks the name
_UNSENT_LIMIT = 512 * limits.KiB
# Retransmissions, unanswered probes and milliseconds since the last ACK, in `struct tcp_info`
_TCP_INFO = struct.Struct("2xBB52xI")
_SIOCOUTQNSD = 0x894B  # the ioctl for the bytes that TCP has not sent yet
_SO_MEMINFO = 55
_MEMINFO = struct.Struct("12xI4xI")  # the send buffer's size, and how much of it is in use
_ZERO = bytes(4)


def tune(sock: socket) -> None:
    # With megabytes unsent in the kernel, a slow reader would look like a stalled one.
    sock.setsockopt(IPPROTO_TCP, _TCP_NOTSENT_LOWAT, _UNSENT_LIMIT)
    sock.setsockopt(IPPROTO_TCP, TCP_KEEPIDLE, limits.DEAD_PEER_TIMEOUT)


def probe_when_quiet(sock: socket) -> None:
    for option, value in (TCP_KEEPIDLE, 30), (TCP_KEEPINTVL, 5), (TCP_KEEPCNT, 3):
        sock.setsockopt(IPPROTO_TCP, option, value)


def lift_unsent_limit(sock: socket) -> None:
    sock.setsockopt(IPPROTO_TCP, _TCP_NOTSENT_LOWAT, 2**31 - 1)


def cork(sock: socket, on: bool) -> None:
    sock.setsockopt(IPPROTO_TCP, TCP_CORK, on)


def set_readable_at(sock: socket, size: int) -> None:
    """The socket counts as readable once it holds `size` bytes, is full, or has ended."""
    sock.setsockopt(SOL_SOCKET, SO_RCVLOWAT, size)


def send_room(sock: socket) -> int:
    """Raises `OSError` if the socket is closed, or if a sandbox's kernel does not say."""
    capacity, queued = _MEMINFO.unpack(sock.getsockopt(SOL_SOCKET, _SO_MEMINFO, _MEMINFO.size))
    unsent: int = struct.unpack("i", ioctl(sock, _SIOCOUTQNSD, _ZERO))[0]
    return max(0, min(int(capacity - queued), _UNSENT_LIMIT - unsent))


def has_unread(sock: socket) -> bool:
    return ioctl(sock, FIONREAD, _ZERO) != _ZERO


def has_undelivered(sock: socket) -> bool:
    return ioctl(sock, TIOCOUTQ, _ZERO) != _ZERO


def is_dead(sock: socket) -> bool:
    """Whether retransmissions or probes have gone unanswered for `DEAD_PEER_TIMEOUT`.

    Callers have to poll this. The kernel's own timer, TCP_USER_TIMEOUT, would also disconnect a
    live peer that is merely not reading.
    """
    info = sock.getsockopt(IPPROTO_TCP, TCP_INFO, _TCP_INFO.size)
    retransmissions, probes, silence = _TCP_INFO.unpack(info)
    return bool(max(retransmissions, probes) > 1 and silence > limits.DEAD_PEER_TIMEOUT * 1000)
