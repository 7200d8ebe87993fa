"""Port-forward sessions: which channels make a pair, and keeping pairs out of each other's way."""

import logging
from collections.abc import Sequence

from .. import limits
from ..pods import Pod
from ..protocols import portforward, websocket
from ..protocols.errors import ProtocolError
from ..protocols.status import Failed
from ..runtime.base import Runtime
from ..tasks import Notifier, background
from ..transport.channel import Channel
from ..transport.connection import Connection
from ..transport.spdy import SpdyConnection
from ..transport.websocket import WebSocketConnection
from .pair import Pair
from .registry import Completed, Result, Session

logger = logging.getLogger(__name__)


class _Forwarder:
    def __init__(self, session: Session, runtime: Runtime, pod: Pod) -> None:
        self._session = session
        self._runtime = runtime
        self._pod = pod
        self._pairs: dict[str, Pair] = {}
        self._fewer_pairs = Notifier()

    def _add_pair(self, name: str, port: int) -> Pair:
        entry = self._session.entry
        if port not in entry.ports and len(entry.ports) < portforward.MAX_CHANNEL_PORTS:
            entry.ports = [*entry.ports, port]
        pair = self._pairs[name] = Pair(self._session, self._runtime, self._pod, port)
        return pair

    def _remove_pair(self, name: str) -> None:
        del self._pairs[name]
        self._fewer_pairs.notify()

    def _watch(self, connection: Connection) -> None:
        connection.on_stall = self._on_stall
        self._session.follow(connection)

    async def _conclude(self, connection: Connection, result: Result) -> None:
        for pair in self._pairs.values():
            if isinstance(result, Failed):
                pair.tell(result.message)
                pair.cut()
            pair.wind_down()
        await self._session.close(connection)
        while self._pairs:
            await self._fewer_pairs.wait()

    def _on_stall(self, channel: Channel, seconds: float) -> None:
        """A lone connection is only ever pushed back on: it may be a healthy, slow upload."""
        if len(self._pairs) > 1 and 0 < self._session.settings.forward_stall_timeout <= seconds:
            for pair in self._pairs.values():
                if pair.channels.get("data") is channel:
                    pair.give_up(f"reset a connection that held up the others for {seconds:.0f}s")


class SpdyForwarder(_Forwarder):
    """The client opens a pair of streams for each connection."""

    async def run(self, connection: SpdyConnection) -> None:
        self._connection = connection
        connection.on_stream = self._accept
        self._watch(connection)
        async with background() as self._nursery, connection.running():
            await self._conclude(connection, await self._session.wait())

    def _accept(self, channel: Channel) -> bool:
        try:
            role = portforward.parse_role(channel.number, channel.headers)
        except ProtocolError as error:
            logger.info("refused a port-forward stream: %.200s", error)
            return False
        if self._session.result:
            return False
        if not (pair := self._pairs.get(role.request_id)):
            if len(self._pairs) >= limits.SPDY_STREAMS // 2:
                return False
            pair = self._add_pair(role.request_id, role.port)
            pair.quiet = self._session.settings.forward_errors == "quiet"
            self._nursery.start_soon(self._serve, role.request_id, pair)
        if role.kind in pair.channels:
            if errors := pair.channels.get("error"):
                why = f"request {role.request_id}: {role.kind} stream already assigned"
                errors.write(f"error processing stream for {why}".encode())
            return False
        pair.add(role.kind, channel)
        return True

    async def _serve(self, request_id: str, pair: Pair) -> None:
        try:
            await pair.forward()
        finally:
            self._remove_pair(request_id)
            for channel in pair.channels.values():
                channel.write_eof()
                self._connection.forget(channel)


class ChannelForwarder(_Forwarder):
    """One connection for each port, opened at once. Only the WebSocket's close tells of its end."""

    async def run(self, connection: WebSocketConnection, ports: Sequence[int]) -> None:
        self._watch(connection)
        async with background() as nursery, connection.running():
            for index, port in enumerate(ports):
                pair = self._add_pair(str(index), port)
                pair.can_half_close = False
                for number, kind in enumerate(("data", "error"), 2 * index):
                    pair.add(kind, channel := connection.open_channel(number))
                    channel.write(portforward.port_prefix(port))
                nursery.start_soon(self._serve, str(index), pair)
            if isinstance(result := await self._session.wait(), Failed):
                connection.close_frame = websocket.Close(websocket.INTERNAL_ERROR, result.message)
            await self._conclude(connection, result)

    async def _serve(self, name: str, pair: Pair) -> None:
        try:
            await pair.forward()
        finally:
            self._remove_pair(name)
        if not self._pairs:
            self._session.end(Completed())
