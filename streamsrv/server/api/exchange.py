"""An HTTP request and its response, the same over HTTP/1.1, HTTP/2 and upgrades."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal
from urllib.parse import unquote

from streamsrv.certs.contexts import Identity
from streamsrv.common.errors import Refused
from streamsrv.server.request import Action, Request
from streamsrv.wire.transport.link import Link
from .grants import Grant

Headers = Sequence[tuple[str, str]]
TEXT = "text/plain; charset=utf-8"
JSON = "application/json"
MAX_PARAMETERS = 120_000  # more than the arguments of any command that fits in a request's head
_ORIGIN = re.compile(rb"^https?://[^/?]*")  # RFC 9112 section 3.2.2: a target may be a whole URL


@dataclass(frozen=True)
class Peer:
    """The other end of a connection. `identity` is that of its client certificate, if any."""

    address: str
    identity: Identity | None = None
    on_authorized: Callable[[], None] = lambda: None  # lifts the limits on unauthenticated peers


class Exchange(ABC):
    """One HTTP request and its response. The connection owns it, and lends it to one handler.

    The handler responds once. Sending raises `trio.BrokenResourceError` if the client has gone.
    """

    may: Callable[[Action], Awaitable[bool]]  # asks about its user; the access check sets it
    # Whom its user has asked, if not this server. It rests on headers, so it grants nothing.
    relayed_by: Literal["kubelet", "apiserver"] | None = None

    def __init__(
        self,
        peer: Peer,
        method: str,
        target: bytes,
        headers: Iterable[tuple[bytes, bytes]],
        upgrade: Literal["spdy", "websocket", "h2"] | None = None,
    ) -> None:
        self.peer = peer
        self.method = method
        self.upgrade = upgrade
        self.request = Request(peer.address, transport=upgrade or "http")
        self.grant = Grant()
        self.answered = False
        path, _, self._query = _ORIGIN.sub(b"", target).partition(b"?")
        self.segments = [unquote(part) for part in path.strip(b"/").split(b"/")]
        self._headers = [
            (name.decode("latin-1"), value.decode("latin-1")) for name, value in headers
        ]

    @cached_property
    def query(self) -> dict[str, list[str]]:
        """Parsed on first use, so that the handler is there to answer if it raises `Refused`."""
        return parse_query(self._query)

    def describe(self, **fields: Any) -> None:
        """Replace `request` with a copy that has these fields, for the session or the refusal."""
        self.request = replace(self.request, **fields)

    def header(self, name: str) -> str | None:
        values = [value for key, value in self._headers if key == name.lower()]
        return ", ".join(values) if values else None

    def header_list(self, name: str) -> list[str]:
        return [item.strip() for item in (self.header(name) or "").split(",") if item.strip()]

    def parameter(self, name: str) -> str | None:
        return self.query.get(name, [None])[0]

    async def respond_json(self, body: object, status: int = 200, headers: Headers = ()) -> None:
        await self.respond(status, json.dumps(body).encode() + b"\n", JSON, headers)

    async def body(self) -> bytes:
        return b""

    @abstractmethod
    async def respond(
        self, status: int, body: bytes, content_type: str = TEXT, headers: Headers = ()
    ) -> None: ...


class PlainExchange(Exchange):
    """An exchange that asks for no upgrade. Its handler is cancelled if the client leaves."""

    @abstractmethod
    async def start_body(self, content_type: str) -> None:
        """Answer 200 with a streamed body. Without `end_body`, the client sees it cut short."""

    @abstractmethod
    async def send(self, data: bytes) -> None: ...

    @abstractmethod
    async def end_body(self) -> None: ...


class UpgradeExchange(Exchange):
    """An exchange that asks for SPDY or WebSocket. Either refuse with `respond`, or `switch`."""

    @abstractmethod
    async def switch(self, protocol: str) -> Link:
        """Accept the upgrade, naming `protocol` unless it is empty."""


def parse_query(query: bytes) -> dict[str, list[str]]:
    """Like `urllib.parse.parse_qs`, but raises `Refused` for a query that is malformed or too long.

    `parse_qs` loops over the escapes in Python, so a long command would hold up the event loop.
    Here all the names and values are joined by NUL, and decoded in one call.
    """
    if query.count(b"&") >= MAX_PARAMETERS:
        raise Refused(413, f"the query has more than {MAX_PARAMETERS} parameters")
    if b"%00" in query or b"\0" in query:
        raise Refused(400, "a command or other parameter cannot contain a NUL byte")
    fields = [field.partition(b"=") for field in query.split(b"&") if field]
    joined = b"\0".join([word for name, _, value in fields for word in (name, value)])
    # A command's arguments may be any bytes, so those that are not UTF-8 must be preserved.
    words = _unescape(joined).decode(errors="surrogateescape").split("\0")
    parameters: dict[str, list[str]] = {}
    for name, value in zip(words[::2], words[1::2], strict=False):
        parameters.setdefault(name, []).append(value)
    return parameters


def _unescape(text: bytes) -> bytes:
    """Turn each %XX into Python's own escape for that byte, which a codec decodes in C."""
    escaped = text.replace(b"+", b" ").replace(b"\\", b"\\\\").replace(b"%", b"\\x")
    try:
        return escaped.decode("unicode_escape").encode("latin-1")
    except UnicodeDecodeError:
        raise Refused(400, "the query has a % that is not followed by two hex digits") from None
