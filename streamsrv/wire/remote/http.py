"""The HTTP/1.1 client: connecting to a server, sending one request, and reading its response.

The command-line client, the library and node mode all reach the Kubernetes API through it.
"""

import base64
import json
import ssl
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from urllib.parse import SplitResult, unquote, urlsplit

import h11
import trio

from streamsrv.common.errors import Refused, StreamError, Unavailable, describe
from streamsrv.common.values import join_address
from streamsrv.wire.transport.sockets import SocketLink, take_over
from .socks import open_socks_tunnel

TIMEOUT = 30  # seconds to connect, and again for the response's headers to arrive
_MAX_REFUSAL = 64 * 1024

Headers = Iterable[tuple[str, str]]
_Head = h11.Response | h11.InformationalResponse


class HttpError(StreamError):
    """A request cannot be encoded, or a response's body is cut short or too long."""


@dataclass(frozen=True)
class Endpoint:
    """A server's URL, which may end in a path prefix, and the credentials to present to it."""

    url: str
    tls: ssl.SSLContext | None = None
    headers: Sequence[tuple[str, str]] = field(default=(), repr=False)
    server_name: str | None = None
    proxy: str | None = field(default=None, repr=False)  # a URL with http:// or socks5://
    user_agent: str = "streamsrv"
    timeout: float = TIMEOUT

    @property
    def authority(self) -> str:
        return urlsplit(self.url).netloc

    def target(self, path: str) -> str:
        return urlsplit(self.url).path.rstrip("/") + path

    async def connect(self, alpn: str = "http/1.1", timeout: float | None = None) -> SocketLink:
        """Open a link, which the caller must close. Raises `Unavailable`."""
        url = urlsplit(self.url)
        host, port = url.hostname or "", url.port or (443 if self.tls else 80)
        with self.waiting(timeout):
            proxy = urlsplit(self.proxy or "")
            is_socks = proxy.scheme == "socks5"
            proxy_port = proxy.port or (1080 if is_socks else 80)
            first_hop = (proxy.hostname, proxy_port) if proxy.hostname else (host, port)
            link = take_over((await trio.open_tcp_stream(*first_hop)).socket)
            try:
                if is_socks:
                    await open_socks_tunnel(link, proxy, host, port)
                elif proxy.hostname:
                    await _open_proxy_tunnel(link, proxy, join_address(host, port))
                if self.tls:
                    await link.start_tls(self.tls, self.server_name or host, alpn)
            except BaseException:
                link.close()
                raise
        return link

    @contextmanager
    def waiting(self, timeout: float | None = None) -> Iterator[None]:
        """Put a deadline on a block. A timeout or network error in it becomes `Unavailable`."""
        timeout = timeout or self.timeout
        try:
            with trio.fail_after(timeout):
                yield
        except trio.TooSlowError:
            raise Unavailable(f"{self.authority} did not answer within {timeout:g} s") from None
        except (OSError, trio.BrokenResourceError, h11.RemoteProtocolError) as error:
            why = describe(error.__cause__ or error)
            via = " through the proxy" if self.proxy else ""
            raise Unavailable(f"cannot talk to {self.authority}{via}: {why}") from error


class Response:
    """A response whose headers have arrived and whose body is still to be read.

    It borrows `link` from whoever opened it. One task at a time may read, until the link is closed.
    """

    def __init__(self, link: SocketLink, parser: h11.Connection, head: _Head) -> None:
        self.link = link
        self.status, self.reason = head.status_code, head.reason.decode("latin-1")
        self.headers = [(name.decode(), value.decode("latin-1")) for name, value in head.headers]
        self._parser = parser

    def header(self, name: str) -> str:
        return ", ".join(value for key, value in self.headers if key == name.lower())

    async def receive_some(self) -> bytes:
        """The next part of the body, or b"" at its end. Raises `HttpError` if it is cut short."""
        if self._parser.their_state is not h11.SEND_BODY:
            return b""
        try:
            event = await _next_event(self.link, self._parser)
        except (trio.BrokenResourceError, h11.RemoteProtocolError):
            raise HttpError("the connection was lost before the end of the answer") from None
        return bytes(event.data) if isinstance(event, h11.Data) else b""

    async def read(self, limit: int) -> bytes:
        body = bytearray()
        while data := await self.receive_some():
            body += data
            if len(body) > limit:
                raise HttpError(f"the answer is longer than {limit} bytes")
        return bytes(body)

    async def refusal(self) -> Refused:
        body = b""
        with trio.move_on_after(TIMEOUT):
            body = await self.read(_MAX_REFUSAL)
        return refusal(self.status, body)


def refusal(status: int, body: bytes, fallback: str = "") -> Refused:
    """The error in a response's body: a Status object from an API server, or text from a kubelet.

    With `fallback`, that is the message for any body that is not a Status.
    """
    try:
        message = str(json.loads(body)["message"])
    except (ValueError, LookupError, TypeError):
        message = fallback or body.decode(errors="replace").strip()
    return Refused(status, message or f"the server answered {status}")


@asynccontextmanager
async def request(
    endpoint: Endpoint, method: str, path: str, headers: Headers = (), *, expect: int | None = None
) -> AsyncIterator[Response]:
    """Send a request without a body, on a new link that is closed when the block ends.

    With `expect`, any other status raises `Refused`. After a 101 response, the response's `link`
    carries the new protocol.
    """
    async with await endpoint.connect() as link:
        with endpoint.waiting():
            response = await send_request(link, endpoint, method, path, headers)
        if expect and response.status != expect:
            raise await response.refusal()
        yield response


async def send_request(
    link: SocketLink, to: Endpoint, method: str, path: str, headers: Headers, body: bytes = b""
) -> Response:
    """Send a request on a new link and wait for the response's headers. Call within `waiting`."""
    fields = [("Host", to.authority), ("User-Agent", to.user_agent), *to.headers, *headers]
    if body or method == "POST":
        fields.append(("Content-Length", str(len(body))))
    parser = h11.Connection(h11.CLIENT)
    try:
        head = parser.send(h11.Request(method=method, target=to.target(path), headers=fields))
    except (h11.LocalProtocolError, UnicodeError):
        # h11's own message would quote the header, which may hold a token.
        raise HttpError("the path or a credential has characters that HTTP forbids") from None
    await link.send_all(head + parser.send(h11.Data(body)) + parser.send(h11.EndOfMessage()))
    while True:
        event = await _next_event(link, parser)
        assert isinstance(event, _Head)
        if event.status_code == 101:
            link.unread(parser.trailing_data[0])
        if event.status_code == 101 or event.status_code >= 200:
            return Response(link, parser, event)


async def _open_proxy_tunnel(link: SocketLink, proxy: SplitResult, address: str) -> None:
    headers = [("Host", address)]
    if proxy.username:
        credentials = unquote(f"{proxy.username}:{proxy.password or ''}").encode()
        headers.append(("Proxy-Authorization", f"Basic {base64.b64encode(credentials).decode()}"))
    parser = h11.Connection(h11.CLIENT)
    await link.send_all(parser.send(h11.Request(method="CONNECT", target=address, headers=headers)))
    parser.send(h11.EndOfMessage())
    if (status := getattr(await _next_event(link, parser), "status_code", None)) != 200:
        raise OSError(f"it answered {status}")


async def _next_event(link: SocketLink, parser: h11.Connection) -> object:
    while (event := parser.next_event()) is h11.NEED_DATA:
        parser.receive_data(await link.receive_some())
    return event
