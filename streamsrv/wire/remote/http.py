"""The HTTP/1.1 client: connecting to a server, sending one request, and reading its response."""

import base64
import json
import math
import re
import ssl
from collections.abc import AsyncIterator, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import SplitResult, unquote, urlsplit

import h11
import trio

from streamsrv import __version__
from streamsrv.common.errors import Refused, Unavailable, describe
from streamsrv.common.values import join_address
from streamsrv.wire.transport.nested import NestedTlsLink
from streamsrv.wire.transport.sockets import SocketLink, take_over
from .socks import open_socks_tunnel

TIMEOUT = 30  # seconds to connect, and again for the response's headers to arrive
PROXY_PORTS = {"http": 80, "https": 443, "socks5": 1080, "socks5h": 1080}
_MAX_REFUSAL = 64 * 1024

Headers = Iterable[tuple[str, str]]
HttpLink = SocketLink | NestedTlsLink
_Head = h11.Response | h11.InformationalResponse


class HttpError(Unavailable):
    """A request cannot be encoded, or a response's body is cut short, too long or unreadable."""


class NoAnswer(Unavailable):
    """A request was sent, and the server has stayed silent."""


class Dropped(NoAnswer):
    """A request was sent, and the connection was closed or reset before any answer."""


class HttpRefusal(Refused):
    """A refusal, with what else its response has said."""

    is_status = False  # whether Kubernetes has made it; if not, a gateway or a kubelet has
    retry_after: int | None = None
    location = ""


@dataclass(frozen=True)
class Endpoint:
    """A server's URL, which may end in a path prefix, and the credentials to present to it."""

    url: str
    tls: ssl.SSLContext | None = None
    headers: Sequence[tuple[str, str]] = field(default=(), repr=False)
    server_name: str | None = None
    proxy: str | None = field(default=None, repr=False)  # a URL with a scheme of `PROXY_PORTS`
    proxy_tls: ssl.SSLContext | None = None
    timeout: float = TIMEOUT
    connect_timeout: float | None = None  # in place of `timeout`, until TLS is set up
    answer_timeout: float | None = None  # in place of `timeout`, once a request has been sent
    expires: float = math.inf  # when the credentials do, on the clock of `time.time`
    files: Mapping[Path, object] = field(default_factory=dict)  # the version of each that was read

    @property
    def authority(self) -> str:
        return urlsplit(self.url).netloc

    def target(self, path: str) -> str:
        return urlsplit(self.url).path.rstrip("/") + path

    async def connect(self, alpn: str = "http/1.1") -> HttpLink:
        """Open a link, which the caller must close. Raises `Unavailable`."""
        url, proxy = urlsplit(self.url), urlsplit(self.proxy or "")
        host, port = url.hostname or "", url.port or (443 if self.tls else 80)
        first_hop = host, port
        if proxy.hostname:
            first_hop = proxy.hostname, proxy.port or PROXY_PORTS[proxy.scheme]
        with self.waiting(self.connect_timeout):
            link = take_over((await trio.open_tcp_stream(*first_hop)).socket)
            try:
                if proxy.hostname:
                    await self._pass_proxy(link, proxy, host, port)
                if self.tls and proxy.scheme == "https":
                    nested = NestedTlsLink(link, self.tls, self.server_name or host, alpn)
                    await nested.do_handshake()
                    return nested
                if self.tls:
                    await link.start_tls(self.tls, self.server_name or host, alpn)
            except BaseException:
                link.close()
                raise
        return link

    async def _pass_proxy(self, link: SocketLink, proxy: SplitResult, host: str, port: int) -> None:
        if proxy.scheme.startswith("socks"):
            return await open_socks_tunnel(link, proxy, host, port)
        if self.proxy_tls:
            await link.start_tls(self.proxy_tls, proxy.hostname)
        await _open_proxy_tunnel(link, proxy, join_address(host, port))

    @contextmanager
    def waiting(self, timeout: float | None = None) -> Iterator[None]:
        """Put a deadline on a block. A timeout or network error in it becomes `Unavailable`."""
        timeout = timeout or self.timeout
        try:
            with trio.fail_after(timeout):
                yield
        except trio.TooSlowError as error:
            raise Unavailable(f"{self.authority} did not answer within {timeout:g} s") from error
        except (OSError, trio.BrokenResourceError, h11.RemoteProtocolError) as error:
            why = describe(error.__cause__ or error)
            via = " through the proxy" if self.proxy else ""
            raise Unavailable(f"cannot talk to {self.authority}{via}: {why}") from error

    @contextmanager
    def awaiting_answer(self) -> Iterator[None]:
        """Like `waiting`, but silence is `NoAnswer`, and a lost connection is `Dropped`."""
        try:
            with self.waiting(self.answer_timeout):
                yield
        except Unavailable as error:
            cause = error.__cause__
            if isinstance(cause, trio.TooSlowError):
                raise NoAnswer(str(error)) from None
            if isinstance(cause, trio.BrokenResourceError):
                if not isinstance(cause.__cause__, ssl.SSLError):  # an alert would only come again
                    raise Dropped(str(error)) from None
            raise


class Response:
    """A response whose headers have arrived and whose body is still to be read.

    It borrows `link` from whoever opened it. One task at a time may read, until the link is closed.
    """

    def __init__(self, link: HttpLink, parser: h11.Connection, head: _Head) -> None:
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

    async def refusal(self) -> HttpRefusal:
        body = b""
        with trio.move_on_after(TIMEOUT), suppress(HttpError):
            body = await self.read(_MAX_REFUSAL)
        error = refusal(self.status, body, self.reason)
        error.location = self.header("location")
        if re.fullmatch("[0-9]{1,6}", seconds := self.header("retry-after")):
            error.retry_after = int(seconds)
        return error


def refusal(status: int, body: bytes, reason: str = "") -> HttpRefusal:
    """The error in a response's body: an API server's Status object, or a kubelet's text."""
    with suppress(ValueError, LookupError, TypeError):
        fields = json.loads(body)
        error = HttpRefusal(status, str(fields["message"]))
        error.is_status = fields.get("kind") == "Status"
        return error
    text = body.decode(errors="replace").strip()
    if not text or text.startswith("<"):  # a gateway's HTML page says no more than its status
        text = f"the server answered {status} {reason}".rstrip()
    return HttpRefusal(status, text)


@asynccontextmanager
async def request(
    endpoint: Endpoint,
    method: str,
    path: str,
    headers: Headers = (),
    body: bytes = b"",
    *,
    expect: Container[int] = (),
) -> AsyncIterator[Response]:
    """Send a request on a new link, which is closed when the block ends.

    With `expect`, any other status raises `Refused`. After a 101 response, the response's `link`
    carries the new protocol.
    """
    async with await endpoint.connect() as link:
        with endpoint.awaiting_answer():
            response = await send_request(link, endpoint, method, path, headers, body)
        if expect and response.status not in expect:
            raise await response.refusal()
        yield response


async def send_request(
    link: HttpLink, to: Endpoint, method: str, path: str, headers: Headers, body: bytes = b""
) -> Response:
    """Send a request on a new link and wait for the response's headers. Call within `waiting`."""
    fields = [("Host", to.authority), ("User-Agent", f"streamsrv/{__version__}")]
    fields += [*to.headers, *headers]
    if body or method == "POST":
        fields.append(("Content-Length", str(len(body))))
    parser = h11.Connection(h11.CLIENT)
    try:
        encoded = [(name.encode(), value.encode()) for name, value in fields]
        head = parser.send(h11.Request(method=method, target=to.target(path), headers=encoded))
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


async def _next_event(link: HttpLink, parser: h11.Connection) -> object:
    while (event := parser.next_event()) is h11.NEED_DATA:
        data = await link.receive_some()
        if not data and parser.their_state is h11.SEND_RESPONSE:
            raise trio.BrokenResourceError("it closed the connection")
        parser.receive_data(data)
    return event
