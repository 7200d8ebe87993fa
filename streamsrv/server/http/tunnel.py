"""A WebSocket upgrade over HTTP/2: an extended CONNECT, RFC 8441."""

from streamsrv.server.api.exchange import TEXT, Headers, Peer, UpgradeExchange
from streamsrv.wire.transport.http2 import Http2Stream
from streamsrv.wire.transport.link import Link


class TunnelExchange(UpgradeExchange):
    """A request for a WebSocket on one HTTP/2 stream. The routes see it as a GET.

    The handler calls `switch` or `respond`, once. `Http2Server` closes the stream when the handler
    returns.
    """

    def __init__(self, peer: Peer, stream: Http2Stream) -> None:
        headers = stream.headers or []
        fields = dict(headers)
        host = (b"host", fields.get(b":authority", b""))
        headers = [host, *(header for header in headers if header[0] != b"host")]
        super().__init__(peer, "GET", fields.get(b":path", b""), headers, "h2")
        self._stream = stream

    async def respond(
        self, status: int, body: bytes, content_type: str = TEXT, headers: Headers = ()
    ) -> None:
        # In response to a CONNECT, any 2xx status would mean that the tunnel is open.
        if status == 200:
            status, body, content_type = 400, b"this route has no WebSocket form", TEXT
        self._answer(status, [("content-type", content_type), *headers])
        await self._stream.send_all(body)

    async def switch(self, protocol: str) -> Link:
        self._answer(200, [("sec-websocket-protocol", protocol)] if protocol else [])
        return self._stream

    def _answer(self, status: int, headers: Headers) -> None:
        self.answered = True
        fields = [(":status", str(status)), *headers]
        self._stream.send_headers((name.lower().encode(), value.encode()) for name, value in fields)
