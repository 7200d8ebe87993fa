"""From an accepted connection to its requests: the TLS handshake, then HTTP/1.1 or HTTP/2."""

import logging
import ssl
from collections.abc import Callable
from functools import partial

import trio

from .. import limits
from ..api.exchange import Peer
from ..api.refusals import metric_reason
from ..certs.contexts import peer_identity
from ..errors import Refused
from ..observe.ledger import Ledger
from ..request import Request
from ..tasks import Notifier
from ..transport.sockets import SocketLink
from .asgi import Handler
from .closing import Drain
from .gate import serve_http1
from .hypercorn import Http2Server

logger = logging.getLogger(__name__)


class HttpServer:
    """TLS and HTTP for the connections of one listening socket. A worker owns it.

    Until one of its requests is authorized, a connection has a deadline and counts against
    `limits.UNAUTHENTICATED_CONNECTIONS`.
    """

    def __init__(
        self, handler: Handler, ledger: Ledger, tls: Callable[[], ssl.SSLContext] | None
    ) -> None:
        self._handler = handler
        self._ledger = ledger
        self._tls = tls
        self._unauthenticated: dict[trio.CancelScope, None] = {}  # oldest first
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
            del self._unauthenticated[oldest := next(iter(self._unauthenticated))]
            oldest.cancel()
            self._ledger.count_refusal("too_many_connections")
        with trio.move_on_after(limits.UNAUTHENTICATED_TIMEOUT) as scope:
            self._unauthenticated[scope] = None
            self._connections += 1
            try:
                await self._serve(link, address, partial(self._on_authorized, scope))
            finally:
                self._unauthenticated.pop(scope, None)
                self._connections -= 1
                self._connection_ended.notify()

    def _on_authorized(self, scope: trio.CancelScope) -> None:
        self._unauthenticated.pop(scope, None)
        scope.deadline = float("inf")

    async def _serve(
        self, link: SocketLink, address: str, on_authorized: Callable[[], None]
    ) -> None:
        if self._tls and not await self._handshake(link, self._tls(), address):
            return
        identity = peer_identity(link.socket) if isinstance(link.socket, ssl.SSLSocket) else None
        peer = Peer(address, identity, on_authorized)
        if link.alpn == "h2":
            await Http2Server(link, peer, self._handler, self._drain).run()
        else:
            on_refusal = partial(self._record_refusal, peer)
            await serve_http1(link, peer, self._handler, self._drain, on_refusal)

    async def _handshake(self, link: SocketLink, context: ssl.SSLContext, address: str) -> bool:
        try:
            with trio.fail_after(limits.HANDSHAKE_TIMEOUT):
                await link.start_tls(context)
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
