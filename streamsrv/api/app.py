"""Where every request goes, whichever transport brought it."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import trio

from .. import limits
from ..errors import Refused, StreamError
from ..observe.metrics import SESSION_VERBS
from ..session.registry import Sessions
from ..tasks import STREAM_GONE
from . import apiserver
from .access import Access
from .exchange import Exchange
from .kubelet import KubeletRoutes
from .refusals import as_refusal, metric_reason, refuse
from .streaming import Streaming

logger = logging.getLogger(__name__)


class App:
    def __init__(self, streaming: Streaming, access: Access, node: str) -> None:
        self._sessions = streaming.sessions
        self._access = access
        self._kubelet = KubeletRoutes(streaming, node)
        self._apiserver = apiserver.ApiServerRoutes(streaming, node)

    async def handle(self, exchange: Exchange) -> None:
        kubelet = exchange.segments[0] not in apiserver.PREFIXES
        async with answering_errors(exchange, self._sessions, kubelet=kubelet):
            route = (self._kubelet if kubelet else self._apiserver).route(exchange)
            await self._access.check(exchange, route.action)
            if exchange.method not in route.methods:
                raise Refused(
                    405, "the server does not allow this method on the requested resource"
                )
            await route.handle()


@asynccontextmanager
async def answering_errors(
    exchange: Exchange, sessions: Sessions, *, kubelet: bool
) -> AsyncIterator[None]:
    try:
        yield
        return
    except STREAM_GONE:
        return
    except StreamError as error:
        refusal = as_refusal(error, kubelet=kubelet)
    except OSError as error:  # out of descriptors, most likely
        refusal = Refused(500, str(error))
    except Exception:
        logger.exception("a request from %s hit a bug", exchange.peer.address)
        refusal = Refused(500, "unexpected error; see the server's log")
    if exchange.answered:
        return
    entry = exchange.entry
    if entry.verb in SESSION_VERBS or refusal.status in (401, 403, 429):
        if refusal.status in (401, 413):
            entry.command = ()  # a stranger must not be able to fill the disk a page at a time
        sessions.record_refusal(entry, metric_reason(refusal.status), str(refusal))
    with trio.move_on_after(limits.RESPONSE_TIMEOUT), suppress(*STREAM_GONE):
        await refuse(exchange, refusal, kubelet=kubelet)
