"""The admin sockets, for `streamsrv status`, `reload` and `sessions`.

One is in the state folder. A server with a relay has another beside that, which needs no disk.
"""

import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple

import trio

from streamsrv.common.errors import ConfigError, Unavailable
from streamsrv.common.tasks import background
from streamsrv.common.values import socket_path
from streamsrv.server.unix.sockets import listen_unix, peer_process, socket_address
from streamsrv.wire.transport.accept import accept_forever
from streamsrv.wire.transport.sockets import SocketLink
from .messages import Message
from .socket import ControlSocket


class AdminPeer(NamedTuple):
    """The operator's process."""

    pid: int
    uid: int


def beside_relay(cri_listen: str) -> Path:
    return Path(socket_path(cri_listen)).with_suffix(".adm")


def in_state_dir(state_dir: Path) -> Path:
    return state_dir / "admin.sock"


async def serve_admin(
    path: Path,
    handle: Callable[[Message, AdminPeer], Awaitable[object]],
    task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
) -> None:
    async def serve(link: SocketLink, address: str) -> None:
        peer = AdminPeer(*peer_process(link.socket))
        await ControlSocket(link.socket.dup(), "an operator", lambda m: handle(m, peer)).run()

    with listen_unix(path) as listener:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(accept_forever, listener, nursery, serve)
            task_status.started()


@asynccontextmanager
async def open_admin(path: Path) -> AsyncIterator[ControlSocket]:
    """A way to the server that listens at `path`. Raises `Unavailable` if none does."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as sock:
        try:
            with socket_address(path) as address:
                sock.connect(address)
        except PermissionError:
            why = "only the server's own user may ask it, which on a node is root"
            raise ConfigError(why) from None
        except OSError as error:
            raise Unavailable(f"no server answers at {path}: {error.strerror}") from None
        control = ControlSocket(sock, "the server")
        async with background() as nursery:
            nursery.start_soon(control.run)
            yield control
