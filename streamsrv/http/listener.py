"""Accepting connections, and keeping any one of them from harming the server."""

import errno
import logging
import os
import socket
import ssl
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from functools import partial

import trio

from .. import limits
from ..api.exchange import Peer
from ..api.refusals import metric_reason
from ..certs.contexts import peer_identity
from ..errors import ConfigError, Refused
from ..observe.audit import Entry
from ..session.registry import Sessions
from ..settings import join_address
from ..tasks import STREAM_GONE
from ..transport.sockets import SocketLink
from .asgi import Handler
from .gate import serve_http1
from .hypercorn import Http2Server

logger = logging.getLogger(__name__)

_SPARE_DESCRIPTORS = 4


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
) -> None:
    """Owns `listener`. Connections run in their own nursery, so that they outlive it."""
    listener.setblocking(False)
    with listener, closing(_Spares()) as spares:
        while True:
            await trio.lowlevel.wait_readable(listener)
            spares.refill()
            try:
                sock, address = listener.accept()
            except OSError as error:
                if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM):
                    logger.error("cannot accept a connection: %s", error.strerror)
                    await spares.spend()
                continue
            name = join_address(*address[:2]) if isinstance(address, tuple) else "unix"
            connections.start_soon(_contain, serve, sock, name)


class _Spares:
    """Descriptors kept back, so that a client can still be told that we have run out."""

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
            await trio.sleep(0.1)

    def close(self) -> None:
        while self._held:
            os.close(self._held.pop())


async def _contain(
    serve: Callable[[SocketLink, str], Awaitable[None]], sock: socket.socket, address: str
) -> None:
    try:
        with sock, closing(SocketLink(sock)) as link:
            await serve(link, address)
    except (OSError, *STREAM_GONE) as error:
        logger.debug("lost the connection from %s: %s", address, error)
    except Exception:
        logger.exception("the connection from %s hit a bug", address)


class HttpServer:
    """Serves the connections that `accept_forever` hands over."""

    def __init__(
        self, handler: Handler, sessions: Sessions, tls: Callable[[], ssl.SSLContext] | None
    ) -> None:
        self._handler = handler
        self._sessions = sessions
        self._tls = tls
        self._strangers: dict[trio.CancelScope, None] = {}  # oldest first

    async def serve(self, link: SocketLink, address: str) -> None:
        if len(self._strangers) >= limits.UNAUTHENTICATED_CONNECTIONS:
            # Dropping the oldest, not the newest, means that idle strangers lock nobody out.
            del self._strangers[oldest := next(iter(self._strangers))]
            oldest.cancel()
            self._sessions.metrics.refusals.labels("too_many_connections").inc()
        with trio.move_on_after(limits.UNAUTHENTICATED_TIMEOUT) as scope:
            self._strangers[scope] = None
            try:
                await self._serve(link, address, partial(self._admit, scope))
            finally:
                self._strangers.pop(scope, None)

    def _admit(self, scope: trio.CancelScope) -> None:
        self._strangers.pop(scope, None)
        scope.deadline = float("inf")

    async def _serve(self, link: SocketLink, address: str, admit: Callable[[], None]) -> None:
        if self._tls and not await self._shake_hands(link, self._tls(), address):
            return
        identity = peer_identity(link.socket) if isinstance(link.socket, ssl.SSLSocket) else None
        peer = Peer(address, identity, admit)
        if link.alpn == "h2":
            await Http2Server(link, peer, self._handler).run()
        else:
            await serve_http1(link, peer, self._handler, partial(self._record_refusal, peer))

    async def _shake_hands(self, link: SocketLink, context: ssl.SSLContext, address: str) -> bool:
        try:
            with trio.fail_after(limits.HANDSHAKE_TIMEOUT):
                await link.start_tls(context)
            return True
        except ssl.SSLCertVerificationError as error:
            why = f"bad client certificate: {error.verify_message}"
            logger.info("refused %s: %s", address, why)
            self._sessions.record_refusal(Entry(address), "tls", why)
        except (OSError, trio.TooSlowError) as error:
            logger.debug("no TLS handshake with %s: %r", address, error)
            self._sessions.metrics.refusals.labels("tls").inc()
        return False

    def _record_refusal(self, peer: Peer, refusal: Refused) -> None:
        entry = Entry(peer.address)
        if peer.identity:
            entry.user, entry.groups = peer.identity.user, peer.identity.groups
        self._sessions.record_refusal(entry, metric_reason(refusal.status), str(refusal))
