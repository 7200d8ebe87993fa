"""The worker: the part of a server that serves connections, apart from what must outlive it."""

import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing
from functools import partial

import trio

from streamsrv.certs.contexts import Identity
from streamsrv.common.errors import Refused, Unavailable, describe
from streamsrv.common.tasks import background
from streamsrv.server.api.access import Access
from streamsrv.server.api.app import App
from streamsrv.server.api.grants import Reviewer
from streamsrv.server.api.handoff import Handoffs
from streamsrv.server.api.index import PodIndex
from streamsrv.server.api.issuer import Issuer
from streamsrv.server.api.people import People
from streamsrv.server.api.streaming import Streaming
from streamsrv.server.http.server import HttpServer
from streamsrv.server.identity.sighting import Sighting
from streamsrv.server.jobs.calls import Jobs
from streamsrv.server.observe.ledger import Ledger
from streamsrv.server.request import PendingRequest, StreamingCall
from streamsrv.server.runtime.base import Runtime
from streamsrv.server.session.sessions import Sessions
from streamsrv.server.settings import Settings
from streamsrv.server.unix.sink import OutputSink
from streamsrv.wire.transport.accept import accept_forever
from streamsrv.wire.transport.budget import Budget
from .tls import TlsContexts

# More than a session needs, so that the kubelet gets no URL whose session would then be refused
_DESCRIPTORS_FOR_A_URL = 32
_COMMAND_POLL_INTERVAL = 1


class Worker:
    """TLS, HTTP, sessions and commands. It may be used inside its `open_worker` block only.

    Call `accept` once. To end it gently, call `retire` or `shut_down` before leaving the block.
    """

    def __init__(
        self,
        streaming: Streaming,
        access: Access,
        ledger: Ledger,
        issuer: Issuer,
        connections: trio.Nursery,
        *,
        has_tls_port: bool,
    ) -> None:
        self.sessions = streaming.sessions
        self.runtime_endpoint = ""
        self.gives_way = False  # to other workers that accept from the same sockets
        self._commands = streaming.commands
        self._issuer = issuer
        self._connections = connections
        self._accepting = trio.CancelScope()
        self._listeners_closed = trio.Event()
        app = App(streaming, access, ledger)
        self.servers: list[HttpServer] = []  # one for each socket that `accept` is to get
        if has_tls_port:
            tls = TlsContexts(streaming.settings)
            self.servers.append(HttpServer(app.handle, ledger, tls.context))
        if streaming.settings.cri_listen:
            from streamsrv.server.relay.targets import CallTargets  # late: it loads protobuf

            self._targets = CallTargets(streaming.runtime)
            self.runtime_endpoint = self._targets.endpoint
            handle = partial(app.handle_streaming_url, self._find_by_token)
            self.servers.append(HttpServer(handle, ledger, None))

    def accept(self, listeners: Sequence[socket.socket]) -> None:
        """Takes ownership of the TLS port's socket and the streaming URLs', if there are any."""

        async def accept() -> None:
            with self._accepting:
                async with trio.open_nursery() as nursery:
                    for listener, server in zip(listeners, self.servers, strict=True):
                        arguments = self._connections, server.serve, self.sessions.budget
                        nursery.start_soon(
                            accept_forever, listener, *arguments, lambda: self.gives_way
                        )
            self._listeners_closed.set()

        self._connections.start_soon(accept)

    async def stop_accepting(self) -> None:
        self._accepting.cancel()
        await self._listeners_closed.wait()

    async def check_call(self, call: StreamingCall) -> Sighting:
        try:
            self.sessions.check_available(_DESCRIPTORS_FOR_A_URL)
            return Sighting.of((await self._targets.find(call)).request)
        except (Refused, OSError) as error:
            raise Unavailable(describe(error)) from None

    async def retire(self) -> None:
        """Leave new connections to another worker. Returns when this one has nothing left."""
        await self.stop_accepting()
        async with trio.open_nursery() as nursery:
            for server in self.servers:
                nursery.start_soon(server.drain)
        await self.sessions.wait_until_idle()
        # Commands may be left, as with `--on-disconnect keep`. A nursery has no event for its end.
        while self._commands.child_tasks:
            await trio.sleep(_COMMAND_POLL_INTERVAL)

    async def shut_down(self, grace: trio.CancelScope) -> None:
        self.sessions.stop_admitting()
        await self.stop_accepting()
        await self.sessions.shut_down(grace)

    async def _find_by_token(self, segments: list[str]) -> PendingRequest:
        return await self._targets.find(await self._issuer.redeem_url(segments))


@asynccontextmanager
async def open_worker(
    settings: Settings,
    runtime: Runtime,
    ledger: Ledger,
    owner: Identity | None,
    issuer: Issuer,
    budget: Budget,
    jobs: Jobs,
    people: People,
    reviewer: Reviewer | None = None,
) -> AsyncIterator[Worker]:
    """Leaving the block cuts the connections that are left, and then hangs up their commands.

    With no `owner` there are no certificates, and the worker serves only the relay's URLs.
    """
    with closing(OutputSink()) as sink:
        async with background() as commands, background() as connections:
            index, access = PodIndex(runtime), Access(settings, owner, reviewer)
            sessions = Sessions(ledger, budget, settings.idle_timeout)
            handoffs = Handoffs(settings, issuer, index, people.cluster)
            streaming = Streaming(
                settings, runtime, index, sessions, commands, jobs, sink, people, handoffs
            )
            worker = Worker(
                streaming, access, ledger, issuer, connections, has_tls_port=bool(owner)
            )
            connections.start_soon(index.keep_current)
            connections.start_soon(sessions.keep_sweeping)
            connections.start_soon(people.keep_reviewing)
            yield worker
