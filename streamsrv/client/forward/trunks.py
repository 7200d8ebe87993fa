"""The trunks of a port-forward: the upgraded connections that carry its TCP connections."""

import itertools
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import NamedTuple

import trio

from streamsrv.client.podclient import PodClient
from streamsrv.client.workloads import Workload
from streamsrv.common.errors import StreamError
from streamsrv.protocols import portforward
from streamsrv.wire.remote.http import TIMEOUT, Endpoint
from streamsrv.wire.remote.upgrade import Transport, close_promptly, upgrade
from streamsrv.wire.transport.channel import Channel
from streamsrv.wire.transport.spdy import SpdyConnection
from streamsrv.wire.transport.tunnelled import TunnelledSpdyConnection
from streamsrv.wire.transport.websocket import WebSocketConnection

# A trunk has no flow control, so one stalled TCP connection blocks all the others in it.
# Each therefore gets its own trunk, until more than this many are open at once.
MAX_TRUNKS = 16


class PortChannels(NamedTuple):
    """The channels of one forwarded TCP connection: its bytes, and the server's error message."""

    data: Channel
    errors: Channel


class _TrunkSlot:
    """A place for one trunk in the pool of `SpdyTrunks`, which owns it.

    `users` counts the TCP connections assigned to it. Hold `opening` while opening the trunk.
    `scope` surrounds the task that owns the trunk, so `drop` closes it.
    """

    def __init__(self) -> None:
        self.users = 0
        self.trunk: SpdyConnection | None = None
        self.opening = trio.Lock()
        self.scope = trio.CancelScope()

    @property
    def is_open(self) -> bool:
        return bool(self.trunk and not self.trunk.ended.is_set())

    def drop(self) -> None:
        self.trunk = None
        self.scope.cancel()


class SpdyTrunks:
    """A pool of SPDY trunks, bare or inside a WebSocket, opened on demand and again when lost.

    Each trunk is owned by a task in `nursery`, and closes when the nursery is cancelled. Tasks
    may call `connect` concurrently.
    """

    def __init__(self, client: PodClient, workload: Workload, nursery: trio.Nursery) -> None:
        self._client = client
        self._offers = client.offers.for_port_forward()
        self._workload = workload
        self._nursery = nursery
        self._slots = [_TrunkSlot() for _ in range(MAX_TRUNKS)]
        self._request_ids = itertools.count()

    async def prepare(self) -> None:
        """Open the first trunk, so that a refusal is reported before any TCP connection comes."""
        await self._ensure_open(self._slots[0])

    async def flush(self) -> None:
        """Call it last, to have all that was sent delivered before the nursery is cancelled."""
        for slot in self._slots:
            if slot.trunk and slot.is_open:
                # A server can drop what an HTTP/2 stream holds unread when its connection ends. The
                # answer to a WebSocket's close frame shows that all before it has been read.
                is_answered = isinstance(slot.trunk, TunnelledSpdyConnection)
                with trio.move_on_after(TIMEOUT):
                    await slot.trunk.close(timeout=TIMEOUT if is_answered else 0)

    def drop_idle(self) -> None:
        """Close the unused trunks. Each is tied to one pod, which may have been replaced."""
        for slot in self._slots:
            if not slot.users:
                slot.drop()

    @asynccontextmanager
    async def connect(self, port: int) -> AsyncIterator[PortChannels]:
        """Connect to the pod's `port` through the least used trunk, until the block ends."""
        slot = min(self._slots, key=lambda slot: (slot.users, not slot.is_open))
        slot.users += 1
        try:
            trunk, channels = await self._open_pair(slot, port)
            try:
                yield channels
            finally:
                for channel in channels:
                    if not (channel.sent_eof and channel.received_eof):
                        channel.reset()
                    trunk.forget(channel)
        finally:
            slot.users -= 1

    async def _open_pair(self, slot: _TrunkSlot, port: int) -> tuple[SpdyConnection, PortChannels]:
        for _ in range(2):  # retry once: the trunk may have died without our noticing
            trunk, request_id = await self._ensure_open(slot), str(next(self._request_ids))
            with trio.move_on_after(TIMEOUT), suppress(trio.BrokenResourceError):
                role = partial(portforward.StreamRole, port=port, request_id=request_id)
                errors, data = (
                    trunk.start_stream(role(kind, handles_cuts=True).headers())
                    for kind in ("error", "data")
                )
                await trunk.wait_accepted(errors)
                errors.write_eof()
                await trunk.wait_accepted(data)
                return trunk, PortChannels(data, errors)
            if slot.trunk is trunk:
                if slot.is_open and slot.users > 1:
                    errors.reset()
                    data.reset()
                    break
                slot.drop()
        raise StreamError("the server did not accept the connection")

    async def _ensure_open(self, slot: _TrunkSlot) -> SpdyConnection:
        async with slot.opening:
            if not slot.is_open:
                await self._nursery.start(self._run_trunk, slot)
            assert slot.trunk
            return slot.trunk

    async def _run_trunk(self, slot: _TrunkSlot, task_status: trio.TaskStatus[None]) -> None:
        path = self._client.path(await self._workload.pod(self._client), "portforward")
        with trio.CancelScope() as slot.scope:
            async with self._client.upgrade(_open_trunk, path, self._offers) as trunk:
                slot.trunk = trunk
                task_status.started()
                await trunk.ended.wait()
                await close_promptly(trunk)


class ChannelTrunks:
    """The older `channel.k8s.io` port-forward, with the same methods as `SpdyTrunks`.

    Each `connect` block owns a WebSocket of its own. The protocol cannot half-close: its only EOF
    is the close frame, which is not sent if the block raises.
    """

    def __init__(self, client: PodClient, workload: Workload) -> None:
        self._client = client
        self._offers = client.offers.for_port_forward()
        self._workload = workload

    async def prepare(self) -> None:
        """Do nothing: in this protocol, a trial request would connect to the pod's port."""

    async def flush(self) -> None:
        """Do nothing: each `connect` block does that for itself."""

    def drop_idle(self) -> None:
        """Do nothing: no trunk outlives its TCP connection."""

    @asynccontextmanager
    async def connect(self, port: int) -> AsyncIterator[PortChannels]:
        pod = await self._workload.pod(self._client)
        path = self._client.path(pod, "portforward", {"ports": port})
        async with self._client.upgrade(upgrade, path, self._offers) as (link, protocol):
            trunk = WebSocketConnection(link, portforward.CHANNEL_VERSIONS[protocol], client=True)
            channels = PortChannels(trunk.open_channel(0), trunk.open_channel(1))
            async with trunk.running():
                with trio.fail_after(TIMEOUT):
                    for channel in channels:
                        await channel.receive_some(len(portforward.port_prefix(port)))
                yield channels
                await close_promptly(trunk)


@asynccontextmanager
async def _open_trunk(
    endpoint: Endpoint, path: str, transport: Transport, protocols: Sequence[str]
) -> AsyncIterator[SpdyConnection]:
    kind = SpdyConnection if transport == "spdy" else TunnelledSpdyConnection
    async with (
        upgrade(endpoint, path, transport, protocols) as (link, _),
        kind(link, client=True).running() as trunk,
    ):
        yield trunk
