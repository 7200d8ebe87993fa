"""The entry point of every request, whichever transport brought it."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

import trio

from streamsrv.common import limits
from streamsrv.common.errors import Refused, StreamError, describe
from streamsrv.common.tasks import STREAM_GONE
from streamsrv.protocols import spdy, ticket
from streamsrv.server.observe.ledger import SESSION_VERBS, Ledger
from streamsrv.server.request import PendingRequest
from . import apiserver
from .access import Access
from .exchange import Exchange
from .kubelet import KubeletRoutes
from .refusals import as_refusal, metric_reason, refuse
from .streaming import Streaming

logger = logging.getLogger(__name__)

_CLIENT_GO_VERSIONS = 4  # of the exec protocol, at least

# Spends the token in the segments of a URL's path, and returns what it stands for
Redeem = Callable[[list[str]], Awaitable[PendingRequest]]


class App:
    """Routes, authorizes and answers each exchange. A worker owns it.

    The two `handle` methods turn every error into a response, and audit the refusals.
    """

    def __init__(self, streaming: Streaming, access: Access, ledger: Ledger) -> None:
        async def render_metrics() -> bytes:
            streaming.sessions.sweep()
            return await ledger.render_metrics(streaming.sessions.usage)

        index, node = streaming.index, streaming.settings.node_name
        self._streaming = streaming
        self._access = access
        self._ledger = ledger
        self._kubelet = KubeletRoutes(streaming, index, node, render_metrics)
        self._apiserver = apiserver.ApiServerRoutes(streaming, index, node)

    async def handle(self, exchange: Exchange) -> None:
        kubelet = exchange.segments[0] not in apiserver.PREFIXES
        _describe_agent(exchange)
        async with self._answering_errors(exchange, kubelet=kubelet):
            if self._streaming.settings.handoff and exchange.segments == [ticket.PATH.strip("/")]:
                target = await self._streaming.handoffs.redeem(exchange)
                return await self._streaming.exec_or_attach(exchange, *target)
            route = (self._kubelet if kubelet else self._apiserver).route(exchange)
            await self._access.check(exchange, route.action)
            if kubelet and exchange.peer.identity and _has_passed_proxies(exchange, 1):
                exchange.relayed_by = "apiserver"
            if not kubelet and exchange.header("impersonate-user"):
                raise Refused(403, "this server cannot act as another user; leave out --as")
            if exchange.method not in route.methods:
                raise Refused(
                    405, "the server does not allow this method on the requested resource"
                )
            await route.handle()

    async def handle_streaming_url(self, redeem: Redeem, exchange: Exchange) -> None:
        """Serve a URL that the relay gave the kubelet. Its token replaces the access check."""
        async with self._answering_errors(exchange, kubelet=True):
            pending, seen = await redeem(exchange.segments), exchange.request
            exchange.peer.on_authorized()
            exchange.request = replace(pending.request, peer=seen.peer, transport=seen.transport)
            _describe_agent(exchange)
            exchange.relayed_by = "apiserver" if _has_passed_proxies(exchange, 2) else "kubelet"
            if pending.container:
                await self._streaming.exec_or_attach(
                    exchange, pending.pod, pending.container, under_kubelet=True
                )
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
            refusal = Refused(500, describe(error))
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
            await self._ledger.flush()
        with trio.move_on_after(limits.RESPONSE_TIMEOUT), suppress(*STREAM_GONE):
            await refuse(exchange, refusal, kubelet=kubelet)


def _has_passed_proxies(exchange: Exchange, count: int) -> bool:
    """An API server and a kubelet each add an address.

    An API server that translates makes a request of its own, with all of client-go's versions.
    """
    offers = exchange.header_list(spdy.VERSION_HEADER)
    is_translated = exchange.request.is_translated and len(offers) >= _CLIENT_GO_VERSIONS
    return is_translated or len(exchange.header_list("x-forwarded-for")) >= count


def _describe_agent(exchange: Exchange) -> None:
    """client-go ends its User-Agent with a commit of Kubernetes.

    An API server passes that on, except where it translates. Then it sends Go's own default.
    """
    agent = exchange.header("user-agent") or ""
    is_default = agent.startswith("Go-http-client/")
    exchange.describe(
        is_from_go=is_default or " kubernetes/" in agent,
        is_translated=is_default and exchange.upgrade == "spdy",
    )
