"""Telling a pod's processes and sockets from the others on the machine.

A pod here has no namespaces. During a rolling update, the port that the new pod's probe names may
well be served by the old pod.
"""

import signal
import socket
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, suppress

import trio

from streamsrv.common.errors import StreamError
from streamsrv.server.unix.blocking import run_blocking
from streamsrv.server.unix.children import signal_process
from streamsrv.server.unix.listeners import address_family, find_listener
from streamsrv.server.unix.members import find_members, socket_inodes

# Admission gives each container this variable, with the pod's UID as its value.
POD_VARIABLE = "STREAMSRV_POD_UID"

# Among sockets that share a port, the kernel chooses by a hash of the client's port. If one in ten
# is the pod's, this many client ports all miss it less than once in a billion probes.
_CLIENT_PORTS = 200


class PodSockets:
    """Finds a way to one pod's own listening sockets, whichever of its containers holds them.

    The pod's `ContainerMonitor` owns it, and shares it among the probes. `session_ids` gives the
    Unix sessions of the containers that run now.
    """

    def __init__(self, uid: str, session_ids: Callable[[], Collection[int]]) -> None:
        self._variable = f"{POD_VARIABLE}={uid}"
        self._session_ids = session_ids
        self._inodes: set[int] = set()  # remembered, so that a passing probe need not scan /proc

    async def bind_client(self, ips: Sequence[str], port: int) -> socket.socket:
        """A socket that will reach the pod if it connects to `port` of its own address.

        That address is one of `ips`. The caller must connect at once, and close the socket.
        """
        if not (ips := [ip for ip in ips if find_listener(ip, port) is not None]):
            raise StreamError(f"nothing listens on port {port}")
        if client := await self._try_client_ports(ips, port):
            return client
        sessions = self._session_ids()
        self._inodes = await run_blocking(
            lambda: socket_inodes(find_members(sessions, self._variable))
        )
        if client := await self._try_client_ports(ips, port):
            return client
        raise StreamError(f"port {port} is in use, but not by a process of this pod")

    async def _try_client_ports(self, ips: Sequence[str], port: int) -> socket.socket | None:
        for _ in range(_CLIENT_PORTS if self._inodes else 0):
            await trio.lowlevel.checkpoint()
            for ip in ips:
                with ExitStack() as unless_returned:
                    client = unless_returned.enter_context(socket.socket(address_family(ip)))
                    with suppress(OSError):  # the machine may lack the address, such as ::1
                        client.bind((ip, 0))
                        if find_listener(ip, port, client.getsockname()[1]) in self._inodes:
                            unless_returned.pop_all()
                            return client
        return None


async def kill_daemons(uid: str) -> None:
    """Kill what outlived a stopped pod's containers by leaving their Unix sessions."""

    def kill() -> None:
        killed: set[int] = set()
        for _ in range(10):  # a process can fork between the scan and its signal
            members = find_members((), f"{POD_VARIABLE}={uid}")
            if not (new := [member for member in members if member.pid not in killed]):
                break
            for member in new:
                signal_process(member, signal.SIGKILL)
                killed.add(member.pid)

    await run_blocking(kill)
