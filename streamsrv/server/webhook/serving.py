"""The webhook's port, where API servers leave notes and nodes ask for them."""

import hmac
import logging
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import h11
import msgspec
import trio

from streamsrv.common import limits
from streamsrv.common.errors import Refused
from streamsrv.server.api.exchange import JSON, TEXT, Peer
from streamsrv.server.http.asgi import response_deadline
from streamsrv.server.http.connection import PacedConnection
from streamsrv.server.http.doorway import Doorway
from streamsrv.server.http.gate import respond_and_close, response_head, wait_for_request
from streamsrv.server.http.requests import ParsedRequest, read_request
from streamsrv.server.identity.notes import QUESTION_PATH, NoteStore, Question
from streamsrv.wire.transport.pacing import Pace
from streamsrv.wire.transport.sockets import SocketLink
from . import admission

logger = logging.getLogger(__name__)

ADMISSION_PATH = "/admit/"
_MAX_REVIEW = 8 * limits.MiB  # the longest command, with each of its bytes escaped in six
_MAX_LARGE_REVIEWS = 4  # at once, of those that are over `limits.REQUEST_BODY`
_TICK = 0.25
_LONGEST_STALL = admission.TIMEOUT / 2


@dataclass(frozen=True)
class WebhookTokens:
    """The secret in the API server's path, and the nodes' bearer token. Neither does for the other.

    A managed API server shows no client certificate, so only the path tells it from a pod.
    """

    admission: str = field(repr=False)
    node: str = field(repr=False)


class Webhook(Doorway):
    """Serves one replica's connections, over HTTP/1.1. Its process runs `keep_ticking` too.

    Whenever a note may have been lost, the store is told to doubt.
    """

    def __init__(
        self, store: NoteStore, tokens: WebhookTokens, tls: Callable[[], ssl.SSLContext]
    ) -> None:
        super().__init__(tls)
        self._store = store
        self._tokens = tokens
        self._large_reviews = 0
        self._ticked_at = trio.current_time()

    async def keep_ticking(self) -> None:
        while True:
            await trio.sleep(_TICK)
            self._tick()

    def _tick(self) -> float:
        """While this process stood still, an API server may have given up on it."""
        now = trio.current_time()
        if now - self._ticked_at > _LONGEST_STALL:
            logger.warning("stood still for %.1f s, so notes may be lost", now - self._ticked_at)
            self._store.doubt(now)
        self._ticked_at = now
        return now

    def _count_refusal(self, reason: str) -> None:
        if reason == "too_many_connections":  # the one that was dropped may be an API server's
            self._store.doubt(trio.current_time())

    async def _serve_requests(self, link: SocketLink, peer: Peer, pace: Pace) -> None:
        connection = PacedConnection(link, peer, pace)
        try:
            while request := await read_request(connection, partial(self._receiving, peer)):
                await self._respond(link, request)
                if request.parser.their_state is h11.MUST_CLOSE:
                    return
                del request
                if not await wait_for_request(link, self._drain):
                    return
        except Refused as refusal:
            body, headers = str(refusal).encode(), [("Content-Type", TEXT)]
            await respond_and_close(connection, refusal.status, body, headers)

    @contextmanager
    def _receiving(self, peer: Peer, head: h11.Request) -> Iterator[int]:
        """Check a request's secret before its body is read, and give the limit of that body."""
        headers, path = dict(head.headers), head.target.partition(b"?")[0]
        if path == QUESTION_PATH.encode():
            _check(headers.get(b"authorization", b""), f"Bearer {self._tokens.node}")
            peer.on_authorized()
            yield limits.REQUEST_BODY
            return
        _check(path, ADMISSION_PATH + self._tokens.admission)
        peer.on_authorized()
        is_large = int(headers.get(b"content-length", 0)) > limits.REQUEST_BODY
        self._large_reviews += is_large
        try:
            if is_large and self._large_reviews > _MAX_LARGE_REVIEWS:
                raise Refused(429, "too many long commands at once")
            yield _MAX_REVIEW if is_large else limits.REQUEST_BODY
        except BaseException:
            self._store.doubt(trio.current_time())
            raise
        finally:
            self._large_reviews -= is_large

    async def _respond(self, link: SocketLink, request: ParsedRequest) -> None:
        is_question = request.head.target.startswith(QUESTION_PATH.encode())
        body = msgspec.json.encode((self._answer if is_question else self._admit)(request.body))
        headers = [("Content-Type", JSON), ("Content-Length", str(len(body)))]
        with response_deadline():
            await link.send_all(response_head(200, headers) + body)

    def _answer(self, body: bytes) -> object:
        try:
            return self._store.answer(self._tick(), msgspec.json.decode(body, type=Question))
        except (msgspec.DecodeError, UnicodeError) as error:
            raise Refused(400, f"the body is no question: {error}") from None

    def _admit(self, body: bytes) -> object:
        now = self._tick()
        try:
            request = admission.parse_review(body)
        except (msgspec.DecodeError, UnicodeError) as error:
            self._store.doubt(now)
            raise Refused(400, f"the body is no AdmissionReview of a session: {error}") from None
        if target := request.target():
            self._store.add(now, *target, request.user, request.object.container)
        return admission.allowing(request)


def _check(given: bytes, secret: str) -> None:
    if not hmac.compare_digest(given, secret.encode()):
        raise Refused(401, "Unauthorized")
