"""Asking the kernel which listening socket would accept a TCP connection. See sock_diag(7).

This is the lookup that the kernel makes for a SYN. So it accounts for wildcard addresses, for IPv6
sockets that also take IPv4, and for the choice among sockets that share a port by SO_REUSEPORT.
"""

import errno
import ipaddress
import os
import socket
import struct

_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_NLMSG_ERROR = 2
_LOOPBACK_INTERFACE = 1
_ANY = 0xFFFF_FFFF  # as a mask of TCP states, and as each half of a socket's cookie
_HEADER = struct.Struct("IHH8x")  # `struct nlmsghdr`: length, type and flags
# `struct inet_diag_req_v2` has three parts, since the middle one is in network byte order.
_QUERY = struct.Struct("BB2xI")
_ENDPOINTS = struct.Struct("!HH16s16s")
_SCOPE = struct.Struct("III")
_ERROR = struct.Struct("i")
_INODE = struct.Struct("68xI")  # of `struct inet_diag_msg`


def address_family(ip: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


def find_listener(ip: str, port: int, client_port: int = 0) -> int | None:
    """The inode of the socket that would get a connection from `client_port` of the same address.

    This does not block: the kernel has queued its answer by the time that `send` returns.
    """
    address = ipaddress.ip_address(ip).packed
    query = (
        _QUERY.pack(address_family(ip), socket.IPPROTO_TCP, _ANY)
        + _ENDPOINTS.pack(port, client_port, address, address)
        + _SCOPE.pack(_LOOPBACK_INTERFACE, _ANY, _ANY)
    )
    header = _HEADER.pack(_HEADER.size + len(query), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(header + query)
        answer = kernel.recv(4096, socket.MSG_DONTWAIT)
    if _HEADER.unpack_from(answer)[1] != _NLMSG_ERROR:
        return int(_INODE.unpack_from(answer, _HEADER.size)[0])
    code = -_ERROR.unpack_from(answer, _HEADER.size)[0]
    if code in (errno.ENOENT, errno.EINVAL):  # the second is from a kernel without IPv6
        return None
    raise OSError(code, os.strerror(code))


def can_find_listeners() -> bool:
    """A kernel without CONFIG_INET_TCP_DIAG answers as if nothing listened, so try a known case."""
    try:
        with socket.create_server(("127.0.0.1", 0)) as known:
            return find_listener(*known.getsockname()) == os.fstat(known.fileno()).st_ino
    except OSError:
        return False
