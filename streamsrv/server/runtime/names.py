"""Looking a name up as a container's processes would: by its /etc/hosts and /etc/resolv.conf.

The node's own resolver is never asked. The files and the answers are a tenant's, so all is bounded.
"""

import socket
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_address
from typing import Self

import trio

from streamsrv.common import limits
from streamsrv.server.unix.network import LOOPBACK
from .users import ContainerFiles

# Gives a UDP socket of the container's network, connected to that address and port
OpenDatagrams = Callable[[str, int], Awaitable[trio.socket.SocketType]]

_MAX_FILE = 1 * limits.MiB
_MAX_ANSWER = 4096
_MOST_SERVERS, _MOST_DOMAINS, _MOST_ADDRESSES = 3, 32, 8
_QUERY_TIMEOUT = 2
_LOOKUP_TIMEOUT = 15


@dataclass(frozen=True)
class NameLookup:
    """What a container's files say about finding one host."""

    host: str
    listed: Sequence[str]  # its addresses, if they are known without asking
    servers: Sequence[str] = ()
    names: Sequence[str] = ()  # to ask for, in this order

    @classmethod
    def prepare(cls, files: ContainerFiles, host: str) -> Self:
        """This blocks."""
        if _is_address(host):
            return cls(host, [host])
        rows = _rows(files, "/etc/hosts")
        listed = [row[0] for row in rows if host.lower() in row[1:] and _is_address(row[0])]
        if listed or host == "localhost":
            return cls(host, listed[:_MOST_ADDRESSES] or LOOPBACK)
        servers, domains, ndots = list[str](), list[str](), 1
        for key, *values in _rows(files, "/etc/resolv.conf"):
            if key == "nameserver":
                servers += filter(_is_address, values[:1])
            elif key in ("search", "domain"):
                domains = values[:_MOST_DOMAINS]
            elif key == "options":
                for name, _, number in (value.partition(":") for value in values):
                    ndots = int(number[:2]) if name == "ndots" and number.isdecimal() else ndots
        searched = [] if host.endswith(".") else [f"{host}.{domain}" for domain in domains]
        names = [host, *searched] if host.count(".") >= ndots else [*searched, host]
        return cls(host, [], servers[:_MOST_SERVERS] or LOOPBACK[:1], names)

    async def addresses(self, open_datagrams: OpenDatagrams) -> Sequence[str]:
        """Raises `OSError` if there is none."""
        if self.listed:
            return self.listed
        with trio.move_on_after(_LOOKUP_TIMEOUT):
            for name in self.names:
                for kind in "A", "AAAA":
                    if found := await self._ask_any(open_datagrams, name, kind):
                        return found[:_MOST_ADDRESSES]
            raise socket.gaierror(f"the pod's DNS does not know {self.host}")
        raise TimeoutError(f"the pod's DNS gave no answer for {self.host} in {_LOOKUP_TIMEOUT} s")

    async def _ask_any(self, open_datagrams: OpenDatagrams, name: str, kind: str) -> list[str]:
        """A server that is silent fails the lookup, or a later name might find another host."""
        for server in [*self.servers] * 2:
            with (
                trio.move_on_after(_QUERY_TIMEOUT),
                suppress(OSError),
                await open_datagrams(server, 53) as sock,
            ):
                return await _ask(sock, name, kind)
        raise ConnectionError(f"the pod's DNS ({', '.join(self.servers)}) does not answer")


async def _ask(sock: trio.socket.SocketType, name: str, kind: str) -> list[str]:
    # These take memory, and most servers never need them.
    from dns import exception, message, rcode

    try:
        query = message.make_query(name, kind, use_edns=0, payload=_MAX_ANSWER)
    except exception.DNSException:  # with its search domain the name is too long
        return []
    await sock.send(query.to_wire())
    try:
        answer = message.from_wire(await sock.recv(_MAX_ANSWER))
    except exception.DNSException:
        raise OSError("its answer cannot be read") from None
    if not query.is_response(answer) or answer.rcode() not in (rcode.NOERROR, rcode.NXDOMAIN):
        raise OSError("it has failed")
    wanted = query.question[0].rdtype
    found = [record.to_text() for each in answer.answer if each.rdtype == wanted for record in each]
    return [*filter(_is_address, found)]


def _is_address(text: str) -> bool:
    """One with a zone does not count, since the interface would be looked up on the node."""
    with suppress(ValueError):
        ip_address(text)
        return "%" not in text
    return False


def _rows(files: ContainerFiles, path: str) -> Iterator[list[str]]:
    with suppress(FileNotFoundError):
        for line in files.read(path, _MAX_FILE).decode("ascii", "replace").lower().splitlines():
            if row := line.partition("#")[0].split():
                yield row
