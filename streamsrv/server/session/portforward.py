"""Port-forward sessions: pairing channels, and keeping one connection from blocking the rest."""

import logging
from collections.abc import Sequence
from functools import partial

import trio

from streamsrv.common import limits
from streamsrv.common.pods import Pod
from streamsrv.protocols import portforward, websocket
from streamsrv.protocols.errors import ProtocolError
from streamsrv.protocols.status import Failed
from streamsrv.server.runtime.base import Runtime
from streamsrv.server.settings import Settings
from streamsrv.wire.transport.channel import Channel
from streamsrv.wire.transport.connection import Connection
from streamsrv.wire.transport.spdy import SpdyConnection
from streamsrv.wire.transport.websocket import WebSocketConnection
from .forwarded import ForwardedConnection
from .outcomes import Completed, Outcome
from .sessions import Session

logger = logging.getLogger(__name__)


class Forwarder:
    """One port-forward session, which owns its forwarded connections.

    The request's handler calls one of the two `serve` methods, once.
    """

    def __init__(self, session: Session, runtime: Runtime, pod: Pod, settings: Settings) -> None:
        self._session = session
        self._runtime = runtime
        self._pod = pod
        self._settings = settings
        self._forwarded: dict[str, ForwardedConnection] = {}  # by the client's request id

    async def serve_spdy(self, connection: SpdyConnection) -> None:
        """The client opens a data stream and an error stream for each connection."""
        self._follow(connection)
        async with trio.open_nursery() as nursery:
            connection.on_stream = partial(self._accept, connection, nursery)
            async with connection.running():
                await self._close(connection, await self._session.wait())

    async def serve_channels(self, connection: WebSocketConnection, ports: Sequence[int]) -> None:
        """Open one connection to each port at once. The session ends when all of them have."""

        async def forward(name: str) -> None:
            await self._forward(name)
            if not self._forwarded:
                self._session.end(Completed())

        self._follow(connection)
        async with trio.open_nursery() as nursery, connection.running():
            for index, port in enumerate(ports):
                forwarded = self._add(str(index), port)
                forwarded.can_half_close = False
                for number, kind in enumerate(("data", "error"), 2 * index):
                    channel = connection.open_channel(number)
                    forwarded.add(kind, channel)
                    channel.write(portforward.port_prefix(port))
                nursery.start_soon(forward, str(index))
            if isinstance(outcome := await self._session.wait(), Failed):
                connection.close_frame = websocket.Close(websocket.INTERNAL_ERROR, outcome.message)
            await self._close(connection, outcome)

    def _accept(self, connection: SpdyConnection, nursery: trio.Nursery, channel: Channel) -> bool:
        async def forward(name: str) -> None:
            for ended in (await self._forward(name)).channels.values():
                ended.write_eof()
                connection.forget(ended)

        try:
            role = portforward.parse_role(channel.number, channel.headers)
        except ProtocolError as error:
            logger.info("refused a port-forward stream: %.200s", error)
            return False
        if self._session.outcome:
            return False
        if not (forwarded := self._forwarded.get(role.request_id)):
            if len(self._forwarded) >= limits.SPDY_STREAMS // 2:
                return False
            forwarded = self._add(role.request_id, role.port)
            forwarded.client_handles_cuts = role.handles_cuts
            forwarded.quiet = self._settings.forward_errors == "quiet" and not role.handles_cuts
            nursery.start_soon(forward, role.request_id)
        if role.kind in forwarded.channels:
            if errors := forwarded.channels.get("error"):
                why = f"request {role.request_id}: {role.kind} stream already assigned"
                errors.write(f"error processing stream for {why}".encode())
            return False
        forwarded.add(role.kind, channel)
        return True

    def _add(self, name: str, port: int) -> ForwardedConnection:
        ports = self._session.ports
        if port not in ports and len(ports) < portforward.MAX_CHANNEL_PORTS:
            ports.append(port)
        forwarded = ForwardedConnection(
            self._session, self._runtime, self._pod, port, self._settings
        )
        self._forwarded[name] = forwarded
        return forwarded

    async def _forward(self, name: str) -> ForwardedConnection:
        await self._forwarded[name].forward()
        return self._forwarded.pop(name)

    def _follow(self, connection: Connection) -> None:
        connection.on_stall = self._on_stall
        self._session.end_with(connection)

    async def _close(self, connection: Connection, outcome: Outcome) -> None:
        for forwarded in self._forwarded.values():
            if isinstance(outcome, Failed):
                forwarded.report(outcome.message)
                forwarded.cut()
            forwarded.cancel_soon()
        await self._session.close(connection)

    def _on_stall(self, channel: Channel, seconds: float) -> None:
        """Reset a connection that blocks others. A lone one may be a slow, healthy upload."""
        if len(self._forwarded) > 1 and 0 < self._settings.forward_stall_timeout <= seconds:
            for forwarded in self._forwarded.values():
                if forwarded.channels.get("data") is channel:
                    why = f"reset a connection that held up the others for {seconds:.0f}s"
                    forwarded.reset(why)
