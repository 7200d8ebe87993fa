"""Connecting to a pod's loopback address."""

import ctypes
import io
import os
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from streamsrv.common.errors import NotFound, StreamError
from streamsrv.wire.transport import sockets

_CLONE_NEWNET = 0x4000_0000
_CONNECT_TIMEOUT = 10
_libc = ctypes.CDLL(None, use_errno=True)


@asynccontextmanager
async def dial_loopback(
    port: int, namespace: str | None = None
) -> AsyncIterator[sockets.SocketLink]:
    """Try IPv4, then IPv6. `namespace` is a network namespace's path, or None for our own."""
    with trio.move_on_after(_CONNECT_TIMEOUT) as connecting:
        try:
            link = await sockets.connect(_socket(socket.AF_INET, namespace), ("127.0.0.1", port))
        except OSError as error:
            try:
                link = await sockets.connect(_socket(socket.AF_INET6, namespace), ("::1", port))
            except OSError:
                raise error from None
    if connecting.cancelled_caught:
        raise TimeoutError(f"no answer within {_CONNECT_TIMEOUT} s")
    async with link:
        yield link


def _socket(family: int, namespace: str | None) -> socket.socket:
    if namespace is None:
        return socket.socket(family)
    # A socket keeps the namespace it was created in. This thread enters it for just that one call,
    # which does not block, and no other task can run meanwhile.
    with _open("/proc/thread-self/ns/net") as home, _open(namespace) as pod:
        _enter(home)  # changes nothing, but shows that the way back is open
        _enter(pod)
        try:
            return socket.socket(family)
        finally:
            if _libc.setns(home.fileno(), _CLONE_NEWNET):
                os.abort()  # or the server's own connections would go to the pod


def _open(namespace: str) -> io.FileIO:
    try:
        return io.FileIO(namespace)
    except FileNotFoundError:
        raise NotFound(f"the pod's network namespace {namespace} is gone") from None
    except PermissionError:
        raise StreamError(f"no permission to open the network namespace {namespace}") from None


def _enter(namespace: io.FileIO) -> None:
    if _libc.setns(namespace.fileno(), _CLONE_NEWNET):
        why = os.strerror(ctypes.get_errno())
        raise StreamError(f"cannot enter the pod's network namespace: {why}")
