"""The local side of a port-forward: listening, and proxying each TCP connection to the pod."""

import errno
import os
import socket
from collections.abc import Callable, Sequence
from contextlib import closing, suppress

import trio

from ..errors import ConfigError, StreamError
from ..protocols import portforward
from ..settings import join_address
from ..tasks import STREAM_GONE, Notifier, background
from ..transport.channel import Channel
from ..transport.sockets import SocketLink
from .podclient import PodClient
from .tunnels import ChannelTunnels, PortChannels, SpdyTunnels
from .workloads import Workload

_MAX_ERROR = 4096
_ERROR_TIMEOUT = 1  # how long the server has to report an error after the data has ended
_POLL_INTERVAL = 0.1
_SILENCE_TIMEOUT = 5  # without half-close, how long the pod may be silent after the local EOF


def listen(addresses: Sequence[str], port: int) -> list[socket.socket]:
    """Listen on the same port at every address. The caller closes the sockets.

    Port 0 picks a free one. `localhost` means 127.0.0.1, and also ::1 if the machine has it.
    """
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


class LocalForwarder:
    """Accepts TCP connections on local listeners, and forwards each to a port of the pod.

    The connections and their tunnels run in `nursery`, and end when it is cancelled. The caller
    owns the listeners, and runs `serve` once for each. A connection that fails is described to
    `report`, and affects no other.
    """

    def __init__(
        self, client: PodClient, pod: Workload, nursery: trio.Nursery, report: Callable[[str], None]
    ) -> None:
        protocols = client.offers.for_port_forward()[0].protocols
        self._is_spdy = protocols[0] not in portforward.CHANNEL_VERSIONS
        self.tunnels = (
            SpdyTunnels(client, pod, nursery) if self._is_spdy else ChannelTunnels(client, pod)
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
                await trio.sleep(_POLL_INTERVAL)  # no event says that a file descriptor is free
            else:
                on_connection()
                self._nursery.start_soon(self._forward, local, port)

    async def _forward(self, local: SocketLink, port: int) -> None:
        proxy = _SocketProxy(local, can_half_close=self._is_spdy)
        with closing(local):
            try:
                async with self.tunnels.connect(port) as channels:
                    await proxy.run(channels)
            except (StreamError, trio.TooSlowError, *STREAM_GONE) as error:
                why = error if isinstance(error, StreamError) else "the tunnel was lost"
                self._report(f"a connection to port {port} failed: {why}")
                self.tunnels.drop_idle()
                await proxy.reset_if_truncated()
            except trio.Cancelled:
                local.abort()
                raise


class _SocketProxy:
    """Copies bytes in both directions between one local socket and its channels to the pod.

    `LocalForwarder` owns the socket. It calls `run` once, and `reset_if_truncated` after a failure.
    """

    def __init__(self, local: SocketLink, *, can_half_close: bool) -> None:
        self._local = local
        self._can_half_close = can_half_close
        self._download_began = False
        self._data_arrived = Notifier()
        self._upload_ended = trio.Event()

    async def run(self, channels: PortChannels) -> None:
        """Copy until the connection ends. Raises `StreamError` if the server reports an error."""
        async with background() as nursery:
            channels.data.on_reset = self._upload_ended.set
            nursery.start_soon(self._upload, channels.data, nursery.cancel_scope)
            while data := await channels.data.receive_some():
                self._download_began = True
                self._data_arrived.notify()
                try:
                    await self._local.send_all(data)
                except STREAM_GONE:
                    return
            with trio.move_on_after(_ERROR_TIMEOUT):
                if why := await channels.errors.receive_some(_MAX_ERROR):
                    raise StreamError(why.decode(errors="replace"))
            with suppress(*STREAM_GONE):
                await self._local.send_eof()
            if self._can_half_close:
                await self._upload_ended.wait()

    async def reset_if_truncated(self) -> None:
        """Reset the socket if it got any data, so that a partial response cannot look complete.

        A reset discards the socket's send queue, so give that a moment to drain. This polls,
        because the socket does not become readable or writable when its last byte is acknowledged.
        """
        if self._download_began:
            with trio.move_on_after(_ERROR_TIMEOUT):
                while self._local.has_undelivered():
                    await trio.sleep(_POLL_INTERVAL)
            self._local.abort()

    async def _upload(self, data: Channel, both_directions: trio.CancelScope) -> None:
        """Copy from the local socket to the pod, and pass on its EOF.

        Without half-close the pod never sees that EOF, and might hold the connection for ever.
        The connection then ends once the pod falls silent and the local peer has all its data.
        """
        try:
            while piece := await self._local.receive_some():
                with suppress(*STREAM_GONE):  # `run` reports the failure
                    await data.send_all(piece)
        except STREAM_GONE:
            return both_directions.cancel()
        await data.send_eof()
        self._upload_ended.set()
        while not self._can_half_close:
            with trio.move_on_after(_SILENCE_TIMEOUT) as silence:
                await self._data_arrived.wait()
            if silence.cancelled_caught and not self._local.has_undelivered():
                return both_directions.cancel()
