"""The tokens in the one-time streaming URLs that a CRI runtime hands to the kubelet."""

import secrets
from dataclasses import dataclass
from typing import NamedTuple

import trio

from streamsrv.common import limits
from streamsrv.common.errors import Refused
from streamsrv.common.pods import Container, Pod
from streamsrv.server.request import Request, StreamingCall

LIFETIME = 60
MAX_OUTSTANDING = 1000
_MAX_HELD = 64 * limits.MiB  # by the commands of all outstanding tokens
_ALWAYS_TAKEN = 16 * limits.KiB  # so that long commands cannot keep ordinary ones out


@dataclass(frozen=True)
class PendingRequest:
    """A streaming call whose target a worker has found. A port-forward has no container."""

    request: Request
    pod: Pod
    container: Container | None = None


class _Issued(NamedTuple):
    """What a token stands for, and until when."""

    call: StreamingCall
    expiry: float
    size: int


class Tokens:
    """The URLs that are handed out and not yet used. A token is the only credential they need.

    The server owns this. The relay calls `issue`, and the worker that gets the URL, `redeem`.
    """

    def __init__(self) -> None:
        self._pending: dict[str, _Issued] = {}

    def issue(self, call: StreamingCall) -> str:
        """Return the path of the URL."""
        now = trio.current_time()
        self._pending = {token: it for token, it in self._pending.items() if it.expiry > now}
        if len(self._pending) >= MAX_OUTSTANDING:
            raise Refused(429, "maximum number of in-flight requests exceeded")
        size = call.request.command_size
        if (
            size > _ALWAYS_TAKEN
            and size + sum(it.size for it in self._pending.values()) > _MAX_HELD
        ):
            raise Refused(429, "too many long commands are in flight")
        token = secrets.token_urlsafe(24)
        self._pending[token] = _Issued(call, now + LIFETIME, size)
        return f"/{call.request.verb}/{token}"

    def redeem(self, segments: list[str]) -> StreamingCall:
        """Take the segments of a path. Its token is spent even if the rest of it is wrong."""
        issued = self._pending.pop(segments[-1], None)
        is_live = issued and issued.expiry > trio.current_time()
        if issued and is_live and segments[:-1] == [issued.call.request.verb]:
            return issued.call
        raise Refused(404, "404 page not found")
