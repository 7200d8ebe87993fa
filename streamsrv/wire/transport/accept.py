"""Listening and accepting, so that no one connection's error can stop the server."""

import errno
import logging
import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress

import trio

from streamsrv.common.errors import ConfigError
from streamsrv.common.tasks import STREAM_GONE
from streamsrv.common.values import join_address
from .budget import Budget
from .sockets import SocketLink

logger = logging.getLogger(__name__)

_SPARE_DESCRIPTORS = 4
_GIVE_WAY_TIME = 0.003


def listen_tcp(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server(
            (host, port), family=family, backlog=4096, dualstack_ipv6=host == "::"
        )
    except OSError as error:
        why = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise ConfigError(f"cannot listen on {join_address(host, port)}: {why}") from None


async def accept_forever(
    listener: socket.socket,
    connections: trio.Nursery,
    serve: Callable[[SocketLink, str], Awaitable[None]],
    budget: Budget | None = None,
    gives_way: Callable[[], bool] = lambda: False,
) -> None:
    """Takes ownership of `listener`. Connections run in `connections`, so they outlive it.

    While `gives_way()`, other processes get a moment to accept first. If none does, they may be
    frozen, so for a while this one does not wait again.
    """
    listener.setblocking(False)
    impatient_until = 0.0
    with listener, closing(_SpareDescriptors()) as spares:
        while True:
            await trio.lowlevel.wait_readable(listener)
            if has_waited := gives_way() and trio.current_time() > impatient_until:
                await trio.sleep(_GIVE_WAY_TIME)
            spares.refill()
            try:
                sock, address = listener.accept()
            except OSError as error:  # BlockingIOError: another process took the connection
                if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM):
                    logger.error("cannot accept a connection: %s", error.strerror)
                    await spares.spend()
                continue
            if has_waited:
                impatient_until = trio.current_time() + _GIVE_WAY_TIME
            name = join_address(*address[:2]) if isinstance(address, tuple) else "unix"
            connections.start_soon(_serve_and_log_errors, serve, sock, name, budget)


class _SpareDescriptors:
    """Descriptors held in reserve, so that a server with none left can still accept a client.

    That client then gets an error instead of waiting in the backlog. `accept_forever` owns them.
    """

    def __init__(self) -> None:
        self._held: list[int] = []
        self._spent_at = -float("inf")

    def refill(self) -> None:
        with suppress(OSError):
            while len(self._held) < _SPARE_DESCRIPTORS and trio.current_time() > self._spent_at + 1:
                self._held.append(os.open(os.devnull, os.O_RDONLY))

    async def spend(self) -> None:
        self._spent_at = trio.current_time()
        if self._held:
            os.close(self._held.pop())
        else:
            await trio.sleep(0.1)  # no event tells when a descriptor becomes free

    def close(self) -> None:
        while self._held:
            os.close(self._held.pop())


async def _serve_and_log_errors(
    serve: Callable[[SocketLink, str], Awaitable[None]],
    sock: socket.socket,
    address: str,
    budget: Budget | None,
) -> None:
    try:
        with sock, closing(SocketLink(sock)) as link:
            link.budget = budget
            await serve(link, address)
    except (OSError, *STREAM_GONE) as error:
        logger.debug("lost the connection from %s: %s", address, error)
    except Exception:
        logger.exception("the connection from %s hit a bug", address)
