"""From an accepted connection to the end of its TLS handshake, and the limits on strangers."""

import logging
import ssl
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from itertools import chain, repeat

import trio

from streamsrv.certs.contexts import peer_identity
from streamsrv.common import limits
from streamsrv.server.api.exchange import Peer
from streamsrv.wire.transport.pacing import Pace, Share
from streamsrv.wire.transport.sockets import SocketLink
from . import costs
from .drain import Drain

logger = logging.getLogger(__name__)


class Doorway(ABC):
    """Lets in the connections of one listening socket, for a subclass to serve.

    Until one of its requests is authorized, a connection has a deadline and counts against
    `limits.UNAUTHENTICATED_CONNECTIONS`. Such connections all share one part of each turn of the
    loop, and the authorized ones another, so that neither holds up sessions or the other.
    """

    def __init__(self, tls: Callable[[], ssl.SSLContext] | None) -> None:
        self._tls = tls
        self._drain = Drain()
        self._unauthenticated: dict[trio.CancelScope, None] = {}  # oldest first
        self._hellos_share, self._strangers_share, self._users_share = Share(), Share(), Share()

    async def serve(self, link: SocketLink, address: str) -> None:
        if len(self._unauthenticated) >= limits.UNAUTHENTICATED_CONNECTIONS:
            # Drop the oldest, so that idle unauthenticated connections cannot lock clients out.
            oldest = next(iter(self._unauthenticated))
            del self._unauthenticated[oldest]
            oldest.cancel()
            self._count_refusal("too_many_connections")
        with trio.move_on_after(limits.UNAUTHENTICATED_TIMEOUT) as scope:
            self._unauthenticated[scope] = None
            try:
                if self._tls and not await self._handshake(link, self._tls(), address):
                    return
                sock = link.socket
                identity = peer_identity(sock) if isinstance(sock, ssl.SSLSocket) else None
                peer = Peer(address, identity, partial(self._on_authorized, scope))
                await self._serve_requests(link, peer, partial(self._pace, scope))
            finally:
                self._unauthenticated.pop(scope, None)

    @abstractmethod
    async def _serve_requests(self, link: SocketLink, peer: Peer, pace: Pace) -> None: ...

    @abstractmethod
    def _count_refusal(self, reason: str) -> None: ...

    def _refuse_certificate(self, address: str, why: str) -> None:
        logger.info("refused %s: %s", address, why)

    def _on_authorized(self, scope: trio.CancelScope) -> None:
        self._unauthenticated.pop(scope, None)
        scope.deadline = float("inf")

    async def _pace(self, scope: trio.CancelScope, cost: float) -> None:
        is_stranger = scope in self._unauthenticated
        await (self._strangers_share if is_stranger else self._users_share).take(cost)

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
            self._refuse_certificate(address, f"bad client certificate: {error.verify_message}")
        except (OSError, trio.TooSlowError) as error:
            logger.debug("no TLS handshake with %s: %r", address, error)
            self._count_refusal("tls")
        return False
