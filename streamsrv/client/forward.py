"""Joining local connections to a pod's ports."""

import errno
import os
import socket
from collections.abc import Callable, Sequence
from contextlib import closing, suppress

import trio

from ..errors import ConfigError, StreamError
from ..protocols import portforward
from ..settings import join_address
from ..tasks import STREAM_GONE, background
from ..transport.channel import Channel
from ..transport.sockets import SocketLink
from .cluster import PodClient
from .tunnels import ChannelTunnels, Pair, Tunnels
from .workloads import Workload

_MAX_ERROR = 4096
_ERROR_TIMEOUT = 1  # after the data has ended, for the server to say that it was a failure
_POLL_INTERVAL = 0.1
# With no half-close, how long the pod may be silent after the local side has finished
_LAST_ANSWER_TIMEOUT = 5


def listen(addresses: Sequence[str], port: int) -> list[socket.socket]:
    """One port on all addresses. `localhost` is both loopbacks, if the machine has them."""
    hosts = [
        host
        for address in addresses
        for host in (("127.0.0.1", "::1") if address == "localhost" else (address,))
    ]
    listeners: list[socket.socket] = []
    for host in dict.fromkeys(hosts):
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            listeners.append(socket.create_server((host, port), family=family, backlog=1024))
            port = listeners[0].getsockname()[1]
        except OSError as error:
            absent = error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)
            if host == "::1" and host not in addresses and absent:
                continue
            for listener in listeners:
                listener.close()
            why = os.strerror(error.errno) if error.errno and error.errno > 0 else error
            raise ConfigError(
                f"cannot listen on {join_address(host, port)}: {why}; "
                "choose another port, or write :PORT for any free one"
            ) from None
    return listeners


class Forwarder:
    """`report` hears of each connection that fails. None of them ends the forward."""

    def __init__(
        self,
        cluster: PodClient,
        pod: Workload,
        nursery: trio.Nursery,
        report: Callable[[str], None],
    ) -> None:
        protocols = cluster.wire.for_port_forward()[0].protocols
        self._by_channels = protocols[0] in portforward.CHANNEL_VERSIONS
        self.tunnels = (
            ChannelTunnels(cluster, pod) if self._by_channels else Tunnels(cluster, pod, nursery)
        )
        self._nursery = nursery
        self._report = report

    async def serve(
        self, listener: socket.socket, port: int, on_connection: Callable[[], None]
    ) -> None:
        listener.setblocking(False)
        while True:
            await trio.lowlevel.wait_readable(listener)
            try:
                local = SocketLink(listener.accept()[0])
            except OSError as error:
                self._report(f"cannot accept a connection: {error.strerror}")
                await trio.sleep(_POLL_INTERVAL)
            else:
                on_connection()
                self._nursery.start_soon(self._forward, local, port)

    async def _forward(self, local: SocketLink, port: int) -> None:
        relay = _Relay(local, self._by_channels)
        with closing(local):
            try:
                async with self.tunnels.pair(port) as pair:
                    await relay.run(pair)
            except (StreamError, trio.TooSlowError, *STREAM_GONE) as error:
                why = error if isinstance(error, StreamError) else "the tunnel was lost"
                self._report(f"a connection to port {port} failed: {why}")
                self.tunnels.renew()
                await relay.cut_short()
            except trio.Cancelled:
                local.abort()
                raise


class _Relay:
    def __init__(self, local: SocketLink, by_channels: bool) -> None:
        self._local = local
        self._by_channels = by_channels
        self._downloaded = 0
        self._uploaded = trio.Event()

    async def run(self, pair: Pair) -> None:
        async with background() as nursery:
            pair.data.on_reset = self._uploaded.set
            nursery.start_soon(self._upload, pair.data, nursery.cancel_scope)
            while data := await pair.data.receive_some():
                self._downloaded += len(data)
                try:
                    await self._local.send_all(data)
                except STREAM_GONE:
                    return
            with trio.move_on_after(_ERROR_TIMEOUT):
                if why := await pair.errors.receive_some(_MAX_ERROR):
                    raise StreamError(why.decode(errors="replace"))
            with suppress(*STREAM_GONE):
                await self._local.send_eof()
            if not self._by_channels:
                await self._uploaded.wait()

    async def cut_short(self) -> None:
        """A reset, so that the part of an answer is not taken for the whole."""
        if self._downloaded:
            with trio.move_on_after(_ERROR_TIMEOUT):
                while self._local.has_undelivered():
                    await trio.sleep(_POLL_INTERVAL)
            self._local.abort()

    async def _upload(self, data: Channel, relay: trio.CancelScope) -> None:
        try:
            while piece := await self._local.receive_some():
                with suppress(*STREAM_GONE):  # the download finds out why
                    await data.send_all(piece)
        except STREAM_GONE:
            return relay.cancel()
        await data.send_eof()
        self._uploaded.set()
        if self._by_channels:
            before = -1
            while before != self._downloaded or self._local.has_undelivered():
                before = self._downloaded
                await trio.sleep(_LAST_ANSWER_TIMEOUT)
            relay.cancel()
