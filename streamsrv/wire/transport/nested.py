"""TLS inside TLS, as through an HTTPS proxy."""

import ssl

import trio

from .link import Buffer, Link
from .sockets import READ_SIZE, SocketLink, offering


class NestedTlsLink(Link):
    """A client's TLS connection inside `outer`, which it owns from then on.

    OpenSSL cannot read another TLS socket by itself, so this is slower than a `SocketLink`.
    """

    def __init__(
        self, outer: SocketLink, context: ssl.SSLContext, hostname: str, alpn: str
    ) -> None:
        self._outer = outer
        self._unread = b""
        with offering(context, alpn):
            self._tls = trio.SSLStream(
                outer, context, server_hostname=hostname, https_compatible=True
            )

    async def do_handshake(self) -> None:
        await self._tls.do_handshake()

    @property
    def alpn(self) -> str | None:
        chosen: str | None = self._tls.selected_alpn_protocol()
        return chosen

    def unread(self, data: bytes) -> None:
        self._unread = data + self._unread

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        size = max_bytes or READ_SIZE
        if not self._unread:
            return bytes(await self._tls.receive_some(size))
        await trio.lowlevel.checkpoint()
        data, self._unread = self._unread[:size], self._unread[size:]
        return data

    async def send_all(self, data: Buffer) -> None:
        await self._tls.send_all(data)

    def has_undelivered(self) -> bool:
        return self._outer.has_undelivered()

    def is_dead(self) -> bool:
        return self._outer.is_dead()

    def probe_when_quiet(self) -> None:
        self._outer.probe_when_quiet()

    def close(self) -> None:
        self._outer.close()

    async def aclose(self) -> None:
        await self._outer.aclose()
