"""Connecting to a pod's port, from inside its network namespace."""

import ctypes
import io
import os
import re
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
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
OUR_NAMESPACE = "/proc/thread-self/ns/net"
_LOCAL_ROUTE = re.compile(r"\|-- (\S+)\n\s+/32 host LOCAL")


@asynccontextmanager
async def dial_pod(
    port: int, namespace: str | None = None, addresses: Sequence[str] = ()
) -> AsyncIterator[sockets.SocketLink]:
    """Try the loopback addresses, and then the pod's own `addresses`. Raises `OSError`.

    `namespace` is the path of the pod's network namespace, or None if it uses ours. Give no
    `addresses` for a pod on the node's network: what listens on those may not be the pod's.
    """

    async def new_socket(family: int) -> socket.socket:
        # This does not block, and no other task can run while the thread is in the namespace.
        with ExitStack() as stack:
            if namespace:
                stack.enter_context(inside(stack.enter_context(open_namespace(namespace))))
            return socket.socket(family)

    async with await connect_to_first([*LOOPBACK, *addresses], port, new_socket) as link:
        yield link


def own_addresses(pid: int) -> list[str]:
    """The addresses of a process's network namespace, except loopback and link-local ones.

    There are none if it is our own namespace. This blocks, and raises `OSError`.
    """
    if os.path.samefile(f"/proc/{pid}/ns/net", OUR_NAMESPACE):
        return []
    routes = Path(f"/proc/{pid}/net/fib_trie").read_text()
    found = [ip_address(text) for text in _LOCAL_ROUTE.findall(routes)]
    with suppress(FileNotFoundError):  # the kernel has no IPv6
        for line in Path(f"/proc/{pid}/net/if_inet6").read_text().splitlines():
            found.append(ip_address(bytes.fromhex(line.split()[0])))
    usable = [str(ip) for ip in dict.fromkeys(found) if not (ip.is_loopback or ip.is_link_local)]
    return usable[:_MOST_ADDRESSES]


async def connect_to_first(
    addresses: Sequence[str], port: int, new_socket: Callable[[int], Awaitable[socket.socket]]
) -> sockets.SocketLink:
    tried, errors = [], []
    with trio.move_on_after(CONNECT_TIMEOUT) as connecting:
        for address in addresses:
            tried.append(address)
            try:
                sock = await new_socket(address_family(address))
                return await sockets.connect(sock, (address, port))
            except OSError as error:
                errors.append((type(error), describe(error)))
    # The first error counts, since a later one may only say that the pod has no IPv6.
    timed_out = TimeoutError, f"no answer within {CONNECT_TIMEOUT} s"
    kind, why = timed_out if connecting.cancelled_caught else errors[0]
    raise kind(f"{why} (tried {', '.join(tried)})")


@contextmanager
def inside(namespace: io.FileIO) -> Iterator[None]:
    """Put this thread into a network namespace. A socket keeps the one that it was created in."""
    with open_namespace(OUR_NAMESPACE) as home:
        _enter(home)  # changes nothing, but shows that the way back is open
        _enter(namespace)
        try:
            yield
        finally:
            if libc.setns(home.fileno(), _CLONE_NEWNET):
                os.abort()  # or the server's own connections would go to the pod


@contextmanager
def owning_as(uid: int, gid: int) -> Iterator[None]:
    """Sockets that this thread makes are that user's, as firewall rules and routes see it.

    Do not use it in the main thread, which would lose its signal for the parent's death.
    """
    own_uid, own_gid = libc.setfsuid(uid), libc.setfsgid(gid)
    try:
        if (libc.setfsuid(-1) % 2**32, libc.setfsgid(-1) % 2**32) != (uid, gid):
            raise PermissionError(f"the server cannot act as the user {uid}")
        yield
    finally:
        libc.setfsuid(own_uid)
        libc.setfsgid(own_gid)


def open_namespace(namespace: str) -> io.FileIO:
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
