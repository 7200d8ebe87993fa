"""The tokens in the one-time streaming URLs that a CRI runtime hands to the kubelet."""

import secrets
from dataclasses import dataclass

import trio

from streamsrv.common.errors import Refused
from streamsrv.common.pods import Container, Pod
from streamsrv.server.request import Request, StreamingCall

LIFETIME = 60
MAX_OUTSTANDING = 1000


@dataclass(frozen=True)
class PendingRequest:
    """A streaming call whose target a worker has found. A port-forward has no container."""

    request: Request
    pod: Pod
    container: Container | None = None


class Tokens:
    """The URLs that are handed out and not yet used. A token is the only credential they need.

    The server owns this. The relay calls `issue`, and the worker that gets the URL, `redeem`.
    """

    def __init__(self) -> None:
        self._pending: dict[str, tuple[float, StreamingCall]] = {}  # each with its expiry

    def issue(self, call: StreamingCall) -> str:
        """Return the path of the URL."""
        now = trio.current_time()
        self._pending = {token: entry for token, entry in self._pending.items() if entry[0] > now}
        if len(self._pending) >= MAX_OUTSTANDING:
            raise Refused(429, "maximum number of in-flight requests exceeded")
        self._pending[token := secrets.token_urlsafe(24)] = now + LIFETIME, call
        return f"/{call.request.verb}/{token}"

    def redeem(self, segments: list[str]) -> StreamingCall:
        """Take the segments of a path. Its token is spent even if the rest of it is wrong."""
        expiry, call = self._pending.pop(segments[-1], (0, None))
        if not call or expiry <= trio.current_time() or segments[:-1] != [call.request.verb]:
            raise Refused(404, "404 page not found")
        return call
