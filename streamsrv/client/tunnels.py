"""The tunnels of a port-forward: opened when needed, and again when lost."""

import itertools
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import NamedTuple

import trio

from ..errors import StreamError
from ..protocols import portforward
from ..transport.channel import Channel
from ..transport.connection import Connection
from ..transport.spdy import SpdyConnection, TunnelledSpdyConnection
from ..transport.websocket import WebSocketConnection
from .cluster import PodClient
from .http import TIMEOUT, Endpoint
from .upgrade import Transport, upgrade
from .workloads import Workload

# A tunnel has no flow control, so a connection that stalls holds up all others in it.
# Connections share a tunnel only when there are more of them than this.
MAX_TUNNELS = 16
_CLOSE_TIMEOUT = 1


class Pair(NamedTuple):
    data: Channel
    errors: Channel


class _Slot:
    def __init__(self) -> None:
        self.users = 0
        self.tunnel: SpdyConnection | None = None
        self.opening = trio.Lock()
        self.scope = trio.CancelScope()

    @property
    def is_open(self) -> bool:
        return bool(self.tunnel and not self.tunnel.ended.is_set())

    def drop(self) -> None:
        self.tunnel = None
        self.scope.cancel()


class Tunnels:
    """Pairs of SPDY streams, bare or inside a WebSocket."""

    def __init__(self, cluster: PodClient, workload: Workload, nursery: trio.Nursery) -> None:
        self._cluster = cluster
        self._offers = cluster.wire.for_port_forward()
        self._workload = workload
        self._nursery = nursery
        self._slots = [_Slot() for _ in range(MAX_TUNNELS)]
        self._request_ids = itertools.count()

    async def prepare(self) -> None:
        """Fail now, not at the first connection, if the server will not forward."""
        await self._open(self._slots[0])

    def renew(self) -> None:
        """A tunnel belongs to one pod, which another of the same name may have replaced."""
        for slot in self._slots:
            if not slot.users:
                slot.drop()

    @asynccontextmanager
    async def pair(self, port: int) -> AsyncIterator[Pair]:
        slot = min(self._slots, key=lambda slot: (slot.users, not slot.is_open))
        slot.users += 1
        try:
            tunnel, pair = await self._start_pair(slot, port)
            try:
                yield pair
            finally:
                for channel in pair:
                    if not (channel.sent_eof and channel.received_eof):
                        channel.reset()
                    tunnel.forget(channel)
        finally:
            slot.users -= 1

    async def _start_pair(self, slot: _Slot, port: int) -> tuple[SpdyConnection, Pair]:
        for _ in range(2):  # a tunnel can be dead for a while before that shows
            tunnel, request_id = await self._open(slot), str(next(self._request_ids))
            with trio.move_on_after(TIMEOUT), suppress(trio.BrokenResourceError):
                errors, data = (
                    tunnel.start_stream(portforward.StreamRole(kind, port, request_id).headers())
                    for kind in ("error", "data")
                )
                await tunnel.wait_accepted(errors)
                errors.write_eof()
                await tunnel.wait_accepted(data)
                return tunnel, Pair(data, errors)
            if slot.tunnel is tunnel:
                if slot.is_open and slot.users > 1:
                    errors.reset()
                    data.reset()
                    break
                slot.drop()
        raise StreamError("the server did not accept the connection")

    async def _open(self, slot: _Slot) -> SpdyConnection:
        async with slot.opening:
            if not slot.is_open:
                await self._nursery.start(self._keep, slot)
            assert slot.tunnel
            return slot.tunnel

    async def _keep(self, slot: _Slot, task_status: trio.TaskStatus[None]) -> None:
        path = self._cluster.path(await self._workload.pod(self._cluster), "portforward")
        with trio.CancelScope() as slot.scope:
            async with self._cluster.upgrade(self._offers, partial(_open_tunnel, path)) as tunnel:
                slot.tunnel = tunnel
                task_status.started()
                await tunnel.ended.wait()
                await _close(tunnel)


class ChannelTunnels:
    """The older form: a WebSocket for each connection. It cannot half-close."""

    def __init__(self, cluster: PodClient, workload: Workload) -> None:
        self._cluster = cluster
        self._offers = cluster.wire.for_port_forward()
        self._workload = workload

    async def prepare(self) -> None:
        """Any request would already connect to the pod."""

    def renew(self) -> None:
        """Nothing is kept."""

    @asynccontextmanager
    async def pair(self, port: int) -> AsyncIterator[Pair]:
        pod = await self._workload.pod(self._cluster)
        path = self._cluster.path(pod, "portforward", {"ports": port})
        async with self._cluster.upgrade(
            self._offers, lambda endpoint, *offer: upgrade(endpoint, path, *offer)
        ) as (link, protocol):
            tunnel = WebSocketConnection(link, portforward.CHANNEL_VERSIONS[protocol], client=True)
            pair = Pair(tunnel.open_channel(0), tunnel.open_channel(1))
            async with tunnel.running():
                with trio.fail_after(TIMEOUT):
                    for channel in pair:
                        await channel.receive_some(len(portforward.port_prefix(port)))
                yield pair
                await _close(tunnel)


async def _close(tunnel: Connection) -> None:
    with trio.move_on_after(_CLOSE_TIMEOUT):
        await tunnel.close(timeout=0)


@asynccontextmanager
async def _open_tunnel(
    path: str, endpoint: Endpoint, transport: Transport, protocols: Sequence[str]
) -> AsyncIterator[SpdyConnection]:
    kind = SpdyConnection if transport == "spdy" else TunnelledSpdyConnection
    async with (
        upgrade(endpoint, path, transport, protocols) as (link, _),
        kind(link, client=True).running() as tunnel,
    ):
        yield tunnel
