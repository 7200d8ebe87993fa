"""A worker's HTTP server: HTTP/1.1 or HTTP/2 on each connection that is let in."""

import ssl
from collections.abc import Callable
from functools import partial

import trio

from streamsrv.common.errors import Refused
from streamsrv.common.tasks import Notifier
from streamsrv.server.api.exchange import Peer
from streamsrv.server.api.refusals import metric_reason
from streamsrv.server.observe.ledger import Ledger
from streamsrv.server.request import Request
from streamsrv.wire.transport.pacing import Pace
from streamsrv.wire.transport.sockets import SocketLink
from .asgi import Handler
from .connection import HttpConnection
from .doorway import Doorway
from .gate import serve_http1
from .hypercorn import Http2Server


class HttpServer(Doorway):
    """Passes the requests of one listening socket to `handler`. A worker owns it."""

    def __init__(
        self, handler: Handler, ledger: Ledger, tls: Callable[[], ssl.SSLContext] | None
    ) -> None:
        super().__init__(tls)
        self._handler = handler
        self._ledger = ledger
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
        self._connections += 1
        try:
            await super().serve(link, address)
        finally:
            self._connections -= 1
            self._connection_ended.notify()

    async def _serve_requests(self, link: SocketLink, peer: Peer, pace: Pace) -> None:
        connection = HttpConnection(link, peer, pace, self._handler, self._drain)
        if link.alpn == "h2":
            await Http2Server(connection).run()
        else:
            await serve_http1(connection, partial(self._record_refusal, peer))

    def _count_refusal(self, reason: str) -> None:
        self._ledger.count_refusal(reason)

    def _refuse_certificate(self, address: str, why: str) -> None:
        super()._refuse_certificate(address, why)
        self._ledger.record_refusal(Request(address), "tls", why)

    def _record_refusal(self, peer: Peer, refusal: Refused) -> None:
        request = Request(peer.address)
        if who := peer.identity:
            request = Request(
                peer.address, user=who.user, groups=who.groups, identity="certificate"
            )
        self._ledger.record_refusal(request, metric_reason(refusal.status), str(refusal))
