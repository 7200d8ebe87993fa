"""One-time tokens: those in the kubelet's streaming URLs, and those in tickets."""

import secrets
from dataclasses import dataclass
from typing import Generic, TypeVar

import trio

from streamsrv.common import limits
from streamsrv.common.errors import Refused
from .request import AdmittedExec, StreamingCall

Call = TypeVar("Call", StreamingCall, AdmittedExec)

MAX_OUTSTANDING = 1000
_MAX_HELD = 64 * limits.MiB  # by the commands of all outstanding tokens
_ALWAYS_TAKEN = 16 * limits.KiB  # so that long commands cannot keep ordinary ones out


@dataclass(frozen=True)
class _Issued(Generic[Call]):
    """What a token stands for, and until when."""

    call: Call
    expiry: float
    size: int


class Tokens(Generic[Call]):
    """The calls that have been allowed and not yet made. A token is the only credential they need.

    The server owns it, so that any worker can serve a token.
    """

    def __init__(self, lifetime: float) -> None:
        self._lifetime = lifetime
        self._pending: dict[str, _Issued[Call]] = {}

    def issue(self, call: Call) -> str:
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
        self._pending[token] = _Issued(call, now + self._lifetime, size)
        return token

    def redeem(self, token: str) -> Call | None:
        issued = self._pending.pop(token, None)
        return issued.call if issued and issued.expiry > trio.current_time() else None
