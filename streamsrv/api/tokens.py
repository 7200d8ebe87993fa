"""One-time URLs, as a CRI runtime hands them to the kubelet. The token is the only credential."""

import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

import trio

from ..errors import Refused
from ..observe.audit import Entry
from ..session.registry import Sessions
from .app import answering_errors
from .exchange import Exchange

LIFETIME = 60
MAX_OUTSTANDING = 1000


@dataclass(frozen=True)
class _Ticket:
    entry: Entry
    serve: Callable[[Exchange], Awaitable[None]]
    expires_at: float


class Tokens:
    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions
        self._tickets: dict[str, _Ticket] = {}

    def mint(self, entry: Entry, serve: Callable[[Exchange], Awaitable[None]]) -> str:
        """The path that will run `serve`, once."""
        now = trio.current_time()
        self._tickets = {
            k: ticket for k, ticket in self._tickets.items() if ticket.expires_at > now
        }
        if len(self._tickets) >= MAX_OUTSTANDING:
            raise Refused(429, "maximum number of in-flight requests exceeded")
        token = secrets.token_urlsafe(24)
        self._tickets[token] = _Ticket(entry, serve, now + LIFETIME)
        return f"/{entry.verb}/{token}"

    async def handle(self, exchange: Exchange) -> None:
        async with answering_errors(exchange, self._sessions, kubelet=True):
            ticket = self._tickets.pop(exchange.segments[-1], None)  # spent, whatever comes next
            if not (
                ticket
                and ticket.expires_at > trio.current_time()
                and exchange.segments[:-1] == [ticket.entry.verb]
            ):
                raise Refused(404, "404 page not found")
            exchange.peer.on_admitted()
            seen = exchange.entry
            exchange.entry = replace(ticket.entry, peer=seen.peer, transport=seen.transport)
            await ticket.serve(exchange)
