"""The admin socket, for `streamsrv status` and `reload`. It needs no worker, port or disk."""

import errno
import os
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import trio

from streamsrv.common.errors import ConfigError, Unavailable
from streamsrv.common.tasks import background
from streamsrv.common.values import socket_path
from streamsrv.server.unix.sockets import listen_unix
from streamsrv.wire.transport.accept import accept_forever
from streamsrv.wire.transport.sockets import SocketLink
from .socket import ControlSocket, Handler


def _admin_path(cri_listen: str) -> Path:
    return Path(socket_path(cri_listen)).with_suffix(".adm")


async def serve_admin(cri_listen: str, handle: Handler, task_status: trio.TaskStatus[None]) -> None:
    async def serve(link: SocketLink, address: str) -> None:
        await ControlSocket(link.socket.dup(), "an operator", handle).run()

    with listen_unix(_admin_path(cri_listen)) as listener:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(accept_forever, listener, nursery, serve)
            task_status.started()


@asynccontextmanager
async def open_admin(cri_listen: str) -> AsyncIterator[ControlSocket]:
    """A way to the server whose relay is at `cri_listen`. Raises `Unavailable` if none is."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as sock:
        number = sock.connect_ex(str(_admin_path(cri_listen)))
        if number == errno.EACCES:
            raise ConfigError("only the server's own user may ask it, which on a node is root")
        if number:
            raise Unavailable(f"no server answers beside {cri_listen}: {os.strerror(number)}")
        control = ControlSocket(sock, "the server")
        async with background() as nursery:
            nursery.start_soon(control.run)
            yield control
