"""A container's network, as its tunnels use it: they can do nothing that its processes cannot."""

import errno
import io
import socket
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager, closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Self

import trio

from streamsrv.common.errors import Unsupported
from streamsrv.server.unix.blocking import run_blocking
from streamsrv.server.unix.listeners import address_family
from streamsrv.server.unix.network import LOOPBACK, connect_to_first, inside, owning_as
from streamsrv.server.unix.rootfs import RootFs
from .names import NameLookup

OPT_OUT = "streamsrv/tunnels"  # the annotation, with the value "false"
_FIRST_FREE_PORT = Path("/proc/sys/net/ipv4/ip_unprivileged_port_start")
_FILES_TIMEOUT = 10
_BACKLOG = 128


def check_tunnels_allowed(annotations: Mapping[str, str]) -> None:
    if annotations.get(OPT_OUT, "").lower() == "false":
        raise Unsupported(f'the pod has {OPT_OUT}: "false"')


class Network(ABC):
    """The network of one container, for one tunnel. Its methods raise `OSError`."""

    @abstractmethod
    def connect(
        self, host: str, port: int
    ) -> AbstractAsyncContextManager[trio.abc.HalfCloseableStream]: ...

    def whole(self, what: str) -> "KernelNetwork":
        """For `what`, which needs more than `connect`."""
        raise Unsupported(f"{what} is not possible in a sandbox such as gVisor or Kata")


@dataclass
class KernelNetwork(Network):
    """A network of the node's kernel, in which the server makes sockets as the container's user.

    No socket is shared with the container, which could otherwise make the server block on it.
    """

    namespace: io.FileIO | None  # its creator owns it; None for the server's own
    user: tuple[int, int] | None  # the host's ids; None for the server's own
    may_bind_low_ports: bool
    open_files: Callable[[], RootFs]  # it blocks
    _lookups: dict[str, NameLookup] = field(default_factory=dict)
    _reading: trio.Lock = field(default_factory=trio.Lock)

    @classmethod
    def of_server(cls, user: tuple[int, int] | None, may_bind_low_ports: bool) -> Self:
        """For a local pod, which has the server's own network and files."""
        return cls(None, user, may_bind_low_ports, partial(RootFs, "/"))

    def whole(self, what: str) -> "KernelNetwork":
        return self

    @asynccontextmanager
    async def connect(self, host: str, port: int) -> AsyncIterator[trio.abc.HalfCloseableStream]:
        addresses = await (await self._lookup(host)).addresses(self._datagrams_to)
        async with await connect_to_first(addresses, port, self._new_socket) as link:
            yield link

    async def open_datagrams(self, host: str, port: int) -> trio.socket.SocketType:
        """A connected UDP socket, which the caller owns."""
        addresses = await (await self._lookup(host)).addresses(self._datagrams_to)
        return await self._datagrams_to(addresses[0], port)

    async def listen(self, port: int, stack: ExitStack) -> list[socket.socket]:
        """Listen on the loopback, over IPv6 too if there is that. `stack` owns the sockets."""
        if not self.may_bind_low_ports and 0 < port < await run_blocking(self._first_free_port):
            raise PermissionError(errno.EACCES, f"the container may not listen on port {port}")
        listeners = list[socket.socket]()
        for address in LOOPBACK:
            try:
                sock = stack.enter_context(await self._new_socket(address_family(address)))
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                sock.bind((address, listeners[0].getsockname()[1] if listeners else port))
                sock.listen(_BACKLOG)
                sock.setblocking(False)
                listeners.append(sock)
            except OSError as error:
                if not listeners or error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                    raise
        return listeners

    async def _lookup(self, host: str) -> NameLookup:
        def prepare() -> NameLookup:
            with closing(self.open_files()) as files:
                return NameLookup.prepare(files, host)

        # A container's file system may never answer, and must not take a thread for each flow.
        async with self._reading:
            if host not in self._lookups:
                self._lookups[host] = NameLookup(host, [])
                with trio.move_on_after(_FILES_TIMEOUT):
                    self._lookups[host] = await run_blocking(prepare, abandon_on_cancel=True)
        return self._lookups[host]

    async def _datagrams_to(self, address: str, port: int) -> trio.socket.SocketType:
        made = await self._new_socket(address_family(address), socket.SOCK_DGRAM)
        with ExitStack() as on_error:
            sock = on_error.enter_context(trio.socket.from_stdlib_socket(made))
            await sock.connect((address, port))
            on_error.pop_all()
        return sock

    async def _new_socket(self, family: int, kind: int = socket.SOCK_STREAM) -> socket.socket:
        def make() -> socket.socket:
            with self._entering() as stack:
                if self.user:
                    stack.enter_context(owning_as(*self.user))
                return socket.socket(family, kind)

        return await run_blocking(make)

    def _first_free_port(self) -> int:
        with self._entering():
            return int(_FIRST_FREE_PORT.read_text())

    def _entering(self) -> ExitStack:
        stack = ExitStack()
        if self.namespace:
            stack.enter_context(inside(self.namespace))
        return stack
