"""The server's one-time tokens, and the tickets that it makes of them."""

import ipaddress
import socket

from streamsrv.common.errors import Refused, StreamError
from streamsrv.protocols import ticket
from streamsrv.server.request import AdmittedExec, StreamingCall
from streamsrv.server.tokens import Tokens
from .trust import Trust

URL_LIFETIME = 60  # as in a stock runtime


class ServerIssuer:
    """The one true `Issuer`. `Resources` owns it, and calls `offer_handoff` when the port opens."""

    def __init__(self) -> None:
        self.urls = Tokens[StreamingCall](URL_LIFETIME)
        self._tickets = Tokens[AdmittedExec](ticket.LIFETIME)
        self._port: tuple[str, int, Trust] | None = None

    def offer_handoff(self, listener: socket.socket, trust: Trust) -> None:
        host, port, *_ = listener.getsockname()
        self._port = host, port, trust

    async def redeem_url(self, segments: list[str]) -> StreamingCall:
        call = self.urls.redeem(segments[-1])
        if not call or segments[:-1] != [call.request.verb]:
            raise Refused(404, "404 page not found")
        return call

    async def issue_ticket(self, admitted: AdmittedExec, node_ip: str) -> str:
        if not self._port:
            raise StreamError("this node's port for handoff is down")
        host, port, trust = self._port
        if not (host := node_ip if ipaddress.ip_address(host).is_unspecified else host):
            raise StreamError("this node does not know its address; give one in --listen")
        token = self._tickets.issue(admitted)
        return ticket.encode(ticket.Ticket(host, port, token, trust.server_certificate))

    async def redeem_ticket(self, token: str) -> AdmittedExec:
        if not (admitted := self._tickets.redeem(token)):
            raise Refused(401, "the ticket is unknown, used or expired")
        return admitted
