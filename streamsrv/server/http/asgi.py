"""Requests that are not upgrades, which Hypercorn passes to us through ASGI."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

import trio

from streamsrv.common import limits
from streamsrv.common.errors import Refused
from streamsrv.common.tasks import background
from streamsrv.server.api.exchange import TEXT, Exchange, Headers, Peer, PlainExchange

Handler = Callable[[Exchange], Awaitable[None]]
Message = dict[str, Any]


class AsgiExchange(PlainExchange):
    """A plain request and its response, over HTTP/1.1 or HTTP/2.

    It lives for one ASGI call. The handler may use it only while `serve` runs.
    """

    def __init__(
        self, peer: Peer, scope: Message, send: Callable[[Message], Awaitable[None]]
    ) -> None:
        target = scope["raw_path"] + b"?" + scope["query_string"]
        super().__init__(peer, scope["method"], target, scope["headers"])
        self._send = send
        self._body = bytearray()
        self._body_complete = trio.Event()
        self._ending = False

    async def serve(self, handler: Handler, receive: Callable[[], Awaitable[Message]]) -> None:
        """Run `handler`, and cancel it if the client disconnects."""
        async with background() as nursery:
            nursery.start_soon(self._receive_request, receive, nursery.cancel_scope)
            await handler(self)

    async def _receive_request(
        self, receive: Callable[[], Awaitable[Message]], handling: trio.CancelScope
    ) -> None:
        while (message := await receive())["type"] == "http.request":
            if len(self._body) <= limits.REQUEST_BODY:
                self._body += message["body"]
            if not message["more_body"]:
                self._body_complete.set()
        if not self._ending:  # Hypercorn also reports a disconnect after a complete response
            handling.cancel()

    async def body(self) -> bytes:
        with trio.move_on_after(limits.REQUEST_TIMEOUT):
            await self._body_complete.wait()
        if len(self._body) > limits.REQUEST_BODY:
            raise body_too_large(limits.REQUEST_BODY)
        if not self._body_complete.is_set():
            raise Refused(408, f"the request body did not arrive in {limits.REQUEST_TIMEOUT} s")
        return bytes(self._body)

    async def respond(
        self, status: int, body: bytes, content_type: str = TEXT, headers: Headers = ()
    ) -> None:
        await self._start(status, content_type, [("Content-Length", str(len(body))), *headers])
        for start in range(0, len(body), limits.HTTP2_WINDOW):
            with response_deadline():
                await self.send(body[start : start + limits.HTTP2_WINDOW])
        with response_deadline():
            await self.end_body()

    async def start_body(self, content_type: str) -> None:
        await self._start(200, content_type, [])

    async def send(self, data: bytes) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def end_body(self) -> None:
        self._ending = True
        await self._send({"type": "http.response.body"})

    async def _start(self, status: int, content_type: str, headers: Headers) -> None:
        self.answered = True
        fields = [("Content-Type", content_type), ("X-Content-Type-Options", "nosniff"), *headers]
        encoded = [(name.lower().encode(), value.encode()) for name, value in fields]
        with response_deadline():
            await self._send({"type": "http.response.start", "status": status, "headers": encoded})


def body_too_large(limit: int) -> Refused:
    return Refused(413, f"the request body is over the limit of {limit} bytes")


@contextmanager
def response_deadline() -> Iterator[None]:
    """Treat a client that blocks a send for `RESPONSE_TIMEOUT` as disconnected."""
    with trio.move_on_after(limits.RESPONSE_TIMEOUT) as sending:
        yield
    if sending.cancelled_caught:
        raise trio.BrokenResourceError("the client has stopped reading")
