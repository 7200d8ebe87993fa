"""The worker: the part of a server that serves connections, apart from what must outlive it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

import trio

from ..api.access import Access, Reviewer
from ..api.app import App
from ..api.index import PodIndex
from ..api.streaming import Streaming
from ..http.server import HttpServer
from ..observe.ledger import Ledger
from ..relay.tokens import Tokens
from ..runtime.base import Runtime
from ..session.sessions import Sessions
from ..settings import Settings
from ..tasks import background
from ..transport.budget import Budget
from .trust import Trust


@dataclass(frozen=True)
class Resources:
    """What a worker borrows from its server. None of these refers back to a worker."""

    runtime: Runtime
    trust: Trust
    ledger: Ledger
    tokens: Tokens


@dataclass(frozen=True)
class Worker:
    """TLS, HTTP, sessions and jobs. It may be used inside its `open_worker` block only.

    The server owns the listening sockets. It runs each accepted connection in `connections`,
    through `https` for the main port and through `streaming_urls` for the relay's URLs.
    """

    connections: trio.Nursery
    https: HttpServer
    streaming_urls: HttpServer
    sessions: Sessions
    budget: Budget


@asynccontextmanager
async def open_worker(
    settings: Settings, resources: Resources, reviewer: Reviewer | None = None
) -> AsyncIterator[Worker]:
    """Leaving the block cuts the connections that are left, and then hangs up their jobs."""
    runtime, trust, ledger = resources.runtime, resources.trust, resources.ledger
    async with background() as jobs, background() as connections:
        budget = Budget(settings.buffer_budget)
        index, sessions = PodIndex(runtime), Sessions(ledger, budget, settings.idle_timeout)
        connections.start_soon(index.keep_current)
        connections.start_soon(sessions.keep_sweeping)
        streaming = Streaming(settings, runtime, index, sessions, jobs)
        app = App(streaming, Access(settings, trust.owner, reviewer), ledger)
        yield Worker(
            connections,
            HttpServer(app.handle, ledger, trust.context),
            HttpServer(partial(app.handle_streaming_url, resources.tokens), ledger, None),
            sessions,
            budget,
        )
