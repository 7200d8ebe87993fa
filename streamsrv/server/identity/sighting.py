"""A session, as a worker describes it to learn its user."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Self

from streamsrv.server.request import Request, User
from .notes import request_key


@dataclass(frozen=True)
class Sighting:
    """A request that has reached this node by way of an API server."""

    id: str  # the request's
    key: str
    namespace: str
    pod: str
    container: str

    @classmethod
    def of(cls, request: Request) -> Self:
        target = request.namespace, request.pod
        key = request_key(request.verb, *target, request.command, request.stdio.stdin)
        return cls(request.id, key, *target, request.container)


# The users of whom one has asked for the session. Empty if that cannot be known. It never raises.
Identify = Callable[[Sighting], Awaitable[list[User]]]
