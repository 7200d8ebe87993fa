"""The entry point of every request, whichever transport brought it."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

import trio

from .. import limits
from ..errors import Refused, StreamError
from ..observe.ledger import Ledger
from ..observe.metrics import SESSION_VERBS
from ..relay.tokens import Tokens
from ..tasks import STREAM_GONE
from . import apiserver
from .access import Access
from .exchange import Exchange
from .kubelet import KubeletRoutes
from .refusals import as_refusal, metric_reason, refuse
from .streaming import Streaming

logger = logging.getLogger(__name__)


class App:
    """Routes, authorizes and answers each exchange. A worker owns it.

    The two `handle` methods turn every error into a response, and audit the refusals.
    """

    def __init__(self, streaming: Streaming, access: Access, ledger: Ledger) -> None:
        def render_metrics() -> bytes:
            streaming.sessions.sweep()
            return ledger.render_metrics(trio.lowlevel.current_statistics().tasks_living)

        index, node = streaming.index, streaming.settings.node_name
        self._streaming = streaming
        self._access = access
        self._ledger = ledger
        self._kubelet = KubeletRoutes(streaming, index, node, render_metrics)
        self._apiserver = apiserver.ApiServerRoutes(streaming, index, node)

    async def handle(self, exchange: Exchange) -> None:
        kubelet = exchange.segments[0] not in apiserver.PREFIXES
        async with self._answering_errors(exchange, kubelet=kubelet):
            route = (self._kubelet if kubelet else self._apiserver).route(exchange)
            await self._access.check(exchange, route.action)
            if exchange.method not in route.methods:
                raise Refused(
                    405, "the server does not allow this method on the requested resource"
                )
            await route.handle()

    async def handle_streaming_url(self, tokens: Tokens, exchange: Exchange) -> None:
        """Serve a URL that the relay gave the kubelet. Its token replaces the access check."""
        async with self._answering_errors(exchange, kubelet=True):
            pending, seen = tokens.redeem(exchange.segments), exchange.request
            exchange.peer.on_authorized()
            exchange.request = replace(pending.request, peer=seen.peer, transport=seen.transport)
            if pending.container:
                await self._streaming.exec_or_attach(exchange, pending.pod, pending.container)
            else:
                await self._streaming.port_forward(exchange, pending.pod, pending.request.ports)

    @asynccontextmanager
    async def _answering_errors(self, exchange: Exchange, *, kubelet: bool) -> AsyncIterator[None]:
        """`kubelet` chooses the dialect of the response: plain text, or else a Status object."""
        try:
            yield
            return
        except STREAM_GONE:
            return
        except StreamError as error:
            refusal = as_refusal(error, kubelet=kubelet)
        except OSError as error:  # most likely, the server is out of descriptors
            refusal = Refused(500, str(error))
        except Exception:
            logger.exception("a request from %s hit a bug", exchange.peer.address)
            refusal = Refused(500, "unexpected error; see the server's log")
        if exchange.answered:
            return
        if refusal.status in (401, 413):
            exchange.describe(command=())  # or anyone could fill the disk through the audit log
        request = exchange.request
        if request.verb in SESSION_VERBS or refusal.status in (401, 403, 429):
            self._ledger.record_refusal(request, metric_reason(refusal.status), str(refusal))
        with trio.move_on_after(limits.RESPONSE_TIMEOUT), suppress(*STREAM_GONE):
            await refuse(exchange, refusal, kubelet=kubelet)
