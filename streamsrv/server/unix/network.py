"""Connecting to a pod's port, from inside its network namespace."""

import ctypes
import io
import os
import re
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from ipaddress import ip_address
from pathlib import Path

import trio

from streamsrv.common.errors import NotFound, StreamError, describe
from streamsrv.wire.transport import sockets
from .listeners import address_family
from .syscalls import libc

_CLONE_NEWNET = 0x4000_0000
CONNECT_TIMEOUT = 10
LOOPBACK = ("127.0.0.1", "::1")
_MOST_ADDRESSES = 8
_OUR_NAMESPACE = "/proc/thread-self/ns/net"
_LOCAL_ROUTE = re.compile(r"\|-- (\S+)\n\s+/32 host LOCAL")


@asynccontextmanager
async def dial_pod(
    port: int, namespace: str | None = None, addresses: Sequence[str] = ()
) -> AsyncIterator[sockets.SocketLink]:
    """Try the loopback addresses, and then the pod's own `addresses`. Raises `OSError`.

    `namespace` is the path of the pod's network namespace, or None if it uses ours. Give no
    `addresses` for a pod on the node's network: what listens on those may not be the pod's.
    """
    async with await _connect_to_first([*LOOPBACK, *addresses], port, namespace) as link:
        yield link


def own_addresses(pid: int) -> list[str]:
    """The addresses of a process's network namespace, except loopback and link-local ones.

    There are none if it is our own namespace. This blocks, and raises `OSError`.
    """
    if os.path.samefile(f"/proc/{pid}/ns/net", _OUR_NAMESPACE):
        return []
    routes = Path(f"/proc/{pid}/net/fib_trie").read_text()
    found = [ip_address(text) for text in _LOCAL_ROUTE.findall(routes)]
    with suppress(FileNotFoundError):  # the kernel has no IPv6
        for line in Path(f"/proc/{pid}/net/if_inet6").read_text().splitlines():
            found.append(ip_address(bytes.fromhex(line.split()[0])))
    usable = [str(ip) for ip in dict.fromkeys(found) if not (ip.is_loopback or ip.is_link_local)]
    return usable[:_MOST_ADDRESSES]


async def _connect_to_first(
    addresses: Sequence[str], port: int, namespace: str | None
) -> sockets.SocketLink:
    tried, errors = [], []
    with trio.move_on_after(CONNECT_TIMEOUT) as connecting:
        for address in addresses:
            tried.append(address)
            try:
                sock = _socket(address_family(address), namespace)
                return await sockets.connect(sock, (address, port))
            except OSError as error:
                errors.append((type(error), describe(error)))
    # The first error counts, since a later one may only say that the pod has no IPv6.
    timed_out = TimeoutError, f"no answer within {CONNECT_TIMEOUT} s"
    kind, why = timed_out if connecting.cancelled_caught else errors[0]
    raise kind(f"{why} (tried {', '.join(tried)})")


def _socket(family: int, namespace: str | None) -> socket.socket:
    if namespace is None:
        return socket.socket(family)
    # A socket keeps the namespace it was created in. This thread enters it for just that one call,
    # which does not block, and no other task can run meanwhile.
    with _open(_OUR_NAMESPACE) as home, _open(namespace) as pod:
        _enter(home)  # changes nothing, but shows that the way back is open
        _enter(pod)
        try:
            return socket.socket(family)
        finally:
            if libc.setns(home.fileno(), _CLONE_NEWNET):
                os.abort()  # or the server's own connections would go to the pod


def _open(namespace: str) -> io.FileIO:
    try:
        return io.FileIO(namespace)
    except FileNotFoundError:
        raise NotFound(f"the pod's network namespace {namespace} is gone") from None
    except PermissionError:
        raise StreamError(f"no permission to open the network namespace {namespace}") from None


def _enter(namespace: io.FileIO) -> None:
    if libc.setns(namespace.fileno(), _CLONE_NEWNET):
        why = os.strerror(ctypes.get_errno())
        raise StreamError(f"cannot enter the pod's network namespace: {why}")
