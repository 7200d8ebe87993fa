"""From an accepted connection to its requests: the TLS handshake, then HTTP/1.1 or HTTP/2."""

import logging
import ssl
from collections.abc import Callable
from functools import partial
from itertools import chain, repeat

import trio

from streamsrv.certs.contexts import peer_identity
from streamsrv.common import limits
from streamsrv.common.errors import Refused
from streamsrv.common.tasks import Notifier
from streamsrv.server.api.exchange import Peer
from streamsrv.server.api.refusals import metric_reason
from streamsrv.server.observe.ledger import Ledger
from streamsrv.server.request import Request
from streamsrv.wire.transport.pacing import Share
from streamsrv.wire.transport.sockets import SocketLink
from . import costs
from .asgi import Handler
from .connection import HttpConnection
from .drain import Drain
from .gate import serve_http1
from .hypercorn import Http2Server

logger = logging.getLogger(__name__)


class HttpServer:
    """TLS and HTTP for the connections of one listening socket. A worker owns it.

    Until one of its requests is authorized, a connection has a deadline and counts against
    `limits.UNAUTHENTICATED_CONNECTIONS`. Such connections all share one part of each turn of the
    loop, and the authorized ones another, so that neither holds up sessions or the other.
    """

    def __init__(
        self, handler: Handler, ledger: Ledger, tls: Callable[[], ssl.SSLContext] | None
    ) -> None:
        self._handler = handler
        self._ledger = ledger
        self._tls = tls
        self._unauthenticated: dict[trio.CancelScope, None] = {}  # oldest first
        self._hellos_share, self._strangers_share, self._users_share = Share(), Share(), Share()
        self._drain = Drain()
        self._connections = 0
        self._connection_ended = Notifier()

    async def drain(self) -> None:
        """Close each connection once it is idle, and return when none is left.

        Stop accepting first. No request or session is cut, so this has no deadline.
        """
        self._drain.start()
        # The task of a connection that was just accepted reaches `serve` within two turns.
        for _ in range(2):
            await trio.lowlevel.checkpoint()
        while self._connections:
            await self._connection_ended.wait()

    async def serve(self, link: SocketLink, address: str) -> None:
        if len(self._unauthenticated) >= limits.UNAUTHENTICATED_CONNECTIONS:
            # Drop the oldest, so that idle unauthenticated connections cannot lock clients out.
            oldest = next(iter(self._unauthenticated))
            del self._unauthenticated[oldest]
            oldest.cancel()
            self._ledger.count_refusal("too_many_connections")
        with trio.move_on_after(limits.UNAUTHENTICATED_TIMEOUT) as scope:
            self._unauthenticated[scope] = None
            self._connections += 1
            try:
                await self._serve(link, address, scope)
            finally:
                self._unauthenticated.pop(scope, None)
                self._connections -= 1
                self._connection_ended.notify()

    def _on_authorized(self, scope: trio.CancelScope) -> None:
        self._unauthenticated.pop(scope, None)
        scope.deadline = float("inf")

    async def _pace(self, scope: trio.CancelScope, cost: float) -> None:
        is_stranger = scope in self._unauthenticated
        await (self._strangers_share if is_stranger else self._users_share).take(cost)

    async def _serve(self, link: SocketLink, address: str, scope: trio.CancelScope) -> None:
        if self._tls and not await self._handshake(link, self._tls(), address):
            return
        identity = peer_identity(link.socket) if isinstance(link.socket, ssl.SSLSocket) else None
        peer = Peer(address, identity, partial(self._on_authorized, scope))
        pace = partial(self._pace, scope)
        connection = HttpConnection(link, peer, self._handler, self._drain, pace)
        if link.alpn == "h2":
            await Http2Server(connection).run()
        else:
            await serve_http1(connection, partial(self._record_refusal, peer))

    async def _handshake(self, link: SocketLink, context: ssl.SSLContext, address: str) -> bool:
        # The first step has its own share, so in a flood of connections a client queues only once.
        shares = chain([self._hellos_share], repeat(self._strangers_share))

        async def take_share() -> None:
            await next(shares).take(costs.HANDSHAKE_STEP)

        try:
            with trio.fail_after(limits.HANDSHAKE_TIMEOUT):
                await link.start_tls(context, before_step=take_share)
            return True
        except ssl.SSLCertVerificationError as error:
            why = f"bad client certificate: {error.verify_message}"
            logger.info("refused %s: %s", address, why)
            self._ledger.record_refusal(Request(address), "tls", why)
        except (OSError, trio.TooSlowError) as error:
            logger.debug("no TLS handshake with %s: %r", address, error)
            self._ledger.count_refusal("tls")
        return False

    def _record_refusal(self, peer: Peer, refusal: Refused) -> None:
        user, groups = (peer.identity.user, peer.identity.groups) if peer.identity else ("", ())
        request = Request(peer.address, user=user, groups=groups)
        self._ledger.record_refusal(request, metric_reason(refusal.status), str(refusal))
