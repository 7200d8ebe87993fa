"""Reaching a server, and the HTTP/1.1 exchange that starts every request and upgrade."""

import base64
import json
import os
import ssl
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from urllib.parse import SplitResult, unquote, urlsplit

import h11
import trio

from ..errors import Refused, StreamError, Unavailable
from ..settings import join_address
from ..transport import sockets

TIMEOUT = 30  # for a connection, and for the head of an answer
_MAX_REFUSAL = 64 * 1024

Headers = Iterable[tuple[str, str]]


@dataclass(frozen=True)
class Endpoint:
    """A server, and what it takes to be let in. The URL may end in a path prefix."""

    url: str
    tls: ssl.SSLContext | None = None
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    server_name: str | None = None
    proxy: str | None = field(default=None, repr=False)  # an http:// URL that takes CONNECT

    @property
    def authority(self) -> str:
        return urlsplit(self.url).netloc

    def target(self, path: str) -> str:
        return urlsplit(self.url).path.rstrip("/") + path

    async def connect(self, alpn: str = "http/1.1") -> sockets.SocketLink:
        url = urlsplit(self.url)
        host, port = url.hostname or "", url.port or (443 if self.tls else 80)
        with self.waiting():
            proxy = urlsplit(self.proxy or "")
            first_hop = (proxy.hostname, proxy.port or 80) if proxy.hostname else (host, port)
            async with await trio.open_tcp_stream(*first_hop) as stream:
                link = sockets.take_over(stream.socket)
            try:
                if proxy.hostname:
                    await _pass_proxy(link, proxy, join_address(host, port))
                if self.tls:
                    self.tls.set_alpn_protocols([alpn])
                    await link.start_tls(self.tls, self.server_name or host)
            except BaseException:
                link.close()
                raise
        return link

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Give the server `TIMEOUT` to answer, and name it in any failure."""
        try:
            with trio.fail_after(TIMEOUT):
                yield
        except trio.TooSlowError:
            raise Unavailable(f"{self.authority} did not answer within {TIMEOUT} s") from None
        except (OSError, trio.BrokenResourceError, h11.RemoteProtocolError) as error:
            cause = error.__cause__ or error
            while isinstance(cause, BaseExceptionGroup):
                cause = cause.exceptions[0]
            why = getattr(cause, "strerror", None) or cause
            if isinstance(cause, ConnectionError) and cause.errno:
                why = os.strerror(cause.errno)  # trio's text repeats the address
            via = " through the proxy" if self.proxy else ""
            raise Unavailable(f"cannot talk to {self.authority}{via}: {why}") from error


class Response:
    def __init__(
        self,
        link: sockets.SocketLink,
        parser: h11.Connection,
        head: h11.Response | h11.InformationalResponse,
    ) -> None:
        self.link = link
        self.status = head.status_code
        self.headers = [(name.decode(), value.decode("latin-1")) for name, value in head.headers]
        self._parser = parser

    def header(self, name: str) -> str:
        return ", ".join(value for key, value in self.headers if key == name.lower())

    async def receive_some(self) -> bytes:
        """The next part of the body; empty at its end, an error if it was cut short."""
        if self._parser.their_state is not h11.SEND_BODY:
            return b""
        try:
            event = await _next_event(self.link, self._parser)
        except (trio.BrokenResourceError, h11.RemoteProtocolError):
            raise StreamError("the connection was lost before the end of the answer") from None
        return bytes(event.data) if isinstance(event, h11.Data) else b""

    async def read(self, limit: int) -> bytes:
        body = bytearray()
        while data := await self.receive_some():
            body += data
            if len(body) > limit:
                raise StreamError(f"the answer is longer than {limit} bytes")
        return bytes(body)

    async def refusal(self) -> Refused:
        body = b""
        with trio.move_on_after(TIMEOUT):
            body = await self.read(_MAX_REFUSAL)
        return refusal(self.status, body)


def refusal(status: int, body: bytes) -> Refused:
    """The error in a body, which is a Status from an API server and text from a kubelet."""
    try:
        message = str(json.loads(body)["message"])
    except (ValueError, LookupError, TypeError):
        message = body.decode(errors="replace").strip()
    return Refused(status, message or f"the server answered {status}")


@asynccontextmanager
async def request(
    endpoint: Endpoint, method: str, path: str, headers: Headers = ()
) -> AsyncIterator[Response]:
    """Send a request without a body. After a 101, `link` carries the new protocol."""
    fields = [("Host", endpoint.authority), ("User-Agent", "streamsrv")]
    fields += [*endpoint.headers.items(), *headers]
    if method == "POST":
        fields.append(("Content-Length", "0"))
    parser = h11.Connection(h11.CLIENT)
    try:
        head = parser.send(h11.Request(method=method, target=endpoint.target(path), headers=fields))
    except (h11.LocalProtocolError, UnicodeError):
        # The library's message would quote the header, which may be a token.
        raise StreamError("the path or a credential has characters that HTTP forbids") from None
    parser.send(h11.EndOfMessage())
    async with await endpoint.connect() as link:
        with endpoint.waiting():
            await link.send_all(head)
            while True:
                event = await _next_event(link, parser)
                assert isinstance(event, h11.Response | h11.InformationalResponse)
                if event.status_code == 101 or event.status_code >= 200:
                    break
        if event.status_code == 101:
            link.unread(parser.trailing_data[0])
        yield Response(link, parser, event)


async def _pass_proxy(link: sockets.SocketLink, proxy: SplitResult, address: str) -> None:
    headers = [("Host", address)]
    if proxy.username:
        credentials = unquote(f"{proxy.username}:{proxy.password or ''}").encode()
        headers.append(("Proxy-Authorization", f"Basic {base64.b64encode(credentials).decode()}"))
    parser = h11.Connection(h11.CLIENT)
    await link.send_all(parser.send(h11.Request(method="CONNECT", target=address, headers=headers)))
    parser.send(h11.EndOfMessage())
    if (status := getattr(await _next_event(link, parser), "status_code", None)) != 200:
        raise OSError(f"it answered {status}")


async def _next_event(link: sockets.SocketLink, parser: h11.Connection) -> object:
    while (event := parser.next_event()) is h11.NEED_DATA:
        parser.receive_data(await link.receive_some())
    return event
