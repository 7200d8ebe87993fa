"""What HTTP/1.1 and HTTP/2 are given to serve."""

from contextlib import suppress
from dataclasses import dataclass

import trio

from streamsrv.common import limits
from streamsrv.common.tasks import STREAM_GONE
from streamsrv.server.api.exchange import Peer
from streamsrv.wire.transport.pacing import Pace
from streamsrv.wire.transport.sockets import SocketLink
from . import costs
from .asgi import Handler
from .drain import Drain

LINGER_TIMEOUT = 2


@dataclass(frozen=True, slots=True)
class PacedConnection:
    """An accepted connection, after its TLS handshake. `Doorway.serve` owns it and its link.

    Await `pace` with the cost of any work that the peer causes, before doing that work.
    """

    link: SocketLink
    peer: Peer
    pace: Pace

    async def receive(self, most: int = 64 * limits.KiB) -> bytes:
        data = await self.link.receive_some(most)
        try:
            await self.pace(costs.of_read(len(data)))
        except BaseException:
            self.link.unread(data)  # so that a cancellation loses nothing
            raise
        return data

    async def linger(self) -> None:
        """Half-close, then discard input until the client closes too.

        Closing a socket with unread input sends a TCP reset, which may destroy the response before
        the client has read it. So a client that is still receiving gets more time.
        """
        self.link.stop_sending()
        with trio.move_on_after(limits.CLOSE_TIMEOUT), suppress(*STREAM_GONE):
            while True:
                with trio.move_on_after(LINGER_TIMEOUT):
                    while await self.receive():
                        pass
                    return
                if not self.link.has_undelivered():
                    return


@dataclass(frozen=True, slots=True)
class HttpConnection(PacedConnection):
    """A connection of a worker, and what its requests are for."""

    handler: Handler
    drain: Drain
