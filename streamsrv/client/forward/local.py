"""The local side of a port-forward: listening, and proxying each TCP connection to the pod."""

import errno
import os
import socket
from collections.abc import Callable, Sequence
from contextlib import closing, suppress

import trio

from streamsrv.client.cuts import Notice
from streamsrv.client.podclient import PodClient
from streamsrv.client.workloads import Workload
from streamsrv.common.errors import ConfigError, StreamError
from streamsrv.common.tasks import STREAM_GONE, Notifier, background
from streamsrv.common.values import join_address
from streamsrv.protocols import portforward
from streamsrv.wire.transport.forwardedend import ForwardedEnd
from streamsrv.wire.transport.link import Link
from streamsrv.wire.transport.sockets import SocketLink
from .trunks import ChannelTrunks, PortChannels, SpdyTrunks

_TRUNK_LOST = "the connection to the server was lost"
_MAX_ERROR = 4096
_ERROR_TIMEOUT = 1  # how long the server has to report an error after the data has ended
_LAST_UPLOAD_TIMEOUT = 2  # time to pass on what the local program sent before it stopped reading
_POLL_INTERVAL = 0.1
_SILENCE_TIMEOUT = 5  # without half-close, how long the pod may be silent after the local EOF


def listen(addresses: Sequence[str], port: int, *, udp: bool = False) -> list[socket.socket]:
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
        try:
            listeners.append(_bind(host, port, udp=udp))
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


def _bind(host: str, port: int, *, udp: bool) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    if not udp:
        return socket.create_server((host, port), family=family, backlog=1024)
    with socket.socket(family, socket.SOCK_DGRAM) as sock:
        sock.bind((host, port))
        return sock.dup()


async def accept_forever(
    listener: socket.socket, on_connection: Callable[[SocketLink], None], report: Notice
) -> None:
    listener.setblocking(False)
    while True:
        await trio.lowlevel.wait_readable(listener)
        try:
            link = SocketLink(listener.accept()[0])
        except OSError as error:
            report(f"cannot accept a connection: {error.strerror}")
            await trio.sleep(_POLL_INTERVAL)  # no event says that a file descriptor is free
        else:
            on_connection(link)


class LocalForwarder:
    """Forwards TCP connections to ports of the pod, by Kubernetes' own port-forward.

    Their trunks run in `nursery`, and end when it is cancelled. A connection that fails is reset
    and described to `report`, and affects no other.
    """

    def __init__(
        self, client: PodClient, pod: Workload, nursery: trio.Nursery, report: Callable[[str], None]
    ) -> None:
        protocols = client.offers.for_port_forward()[0].protocols
        self._is_spdy = protocols[0] not in portforward.CHANNEL_VERSIONS
        self.trunks = (
            SpdyTrunks(client, pod, nursery) if self._is_spdy else ChannelTrunks(client, pod)
        )
        self._report = report

    async def forward(self, port: int, link: SocketLink) -> None:
        """It takes `link` over."""
        with closing(link), suppress(LocalReset):
            local = ForwardedEnd(link)
            try:
                await self.join(local, port)
            except StreamError as error:
                self._report(str(error))
                self.trunks.drop_idle()
                await local.wait_delivered()

    async def join(self, local: ForwardedEnd, port: int) -> None:
        """Carry one connection to its end. Raises `StreamError` or `LocalReset` if it is cut."""
        try:
            async with self.trunks.connect(port) as channels:
                await _SocketProxy(local, channels, can_half_close=self._is_spdy).run()
        except (StreamError, trio.TooSlowError, *STREAM_GONE) as error:
            why = error if isinstance(error, StreamError) else _TRUNK_LOST
            raise StreamError(f"a connection to port {port} failed: {why}") from None


class LocalReset(Exception):
    """The local program has gone without ending what it was sending."""


class _SocketProxy:
    """Copies bytes in both directions between one local socket and its channels to the pod.

    `LocalForwarder` owns the socket and the channels, and calls `run` once. Each side gets EOF only
    if the other side has sent it; whatever has not got EOF is reset when its owner closes it.
    """

    def __init__(
        self, local: ForwardedEnd, channels: PortChannels, *, can_half_close: bool
    ) -> None:
        self._local = local
        self._data, self._errors = channels
        self._can_half_close = can_half_close
        self._data_arrived = Notifier()
        self._upload_ended = trio.Event()
        self._upload_is_whole = False
        self._uploaded_after_eof = False

    async def run(self) -> None:
        """Copy until the connection ends. Raises `StreamError` if it is cut at the pod's end."""
        async with background() as nursery:
            self._data.on_reset = self._upload_ended.set
            nursery.start_soon(self._upload, nursery.cancel_scope)
            while data := await self._data.receive_some():
                self._data_arrived.notify()
                try:
                    await self._local.send_all(data)
                except STREAM_GONE:
                    self._data.discard_input()
                    with trio.move_on_after(_LAST_UPLOAD_TIMEOUT):
                        await self._upload_ended.wait()
                    break
            else:
                await self._pass_on_eof()
        if not (self._upload_is_whole or self._data.received_eof):
            raise LocalReset

    async def _pass_on_eof(self) -> None:
        with trio.move_on_after(_ERROR_TIMEOUT):
            if why := await self._errors.receive_some(_MAX_ERROR):
                raise StreamError(why.decode(errors="replace"))
        if self._can_half_close and not self._data.received_fin:
            # An API server closes its WebSocket normally even when it has lost the node.
            raise StreamError("the server reset it" if self._data.was_reset else _TRUNK_LOST)
        await self._local.send_eof()
        if self._can_half_close:
            await self._upload_ended.wait()
            if self._uploaded_after_eof and not self._upload_is_whole:
                raise StreamError("the pod did not get all that was sent to it")

    async def _upload(self, both_directions: trio.CancelScope) -> None:
        """Copy from the local socket to the pod, and pass on its EOF.

        Without half-close the pod never sees that EOF, and might hold the connection for ever.
        The connection is then cut once the pod falls silent and the local peer has all its data.
        """
        link = self._local.stream
        assert isinstance(link, Link)
        try:
            while piece := await link.receive_some():
                if self._data.received_eof:
                    self._uploaded_after_eof = True
                try:
                    await self._data.send_all(piece)
                except STREAM_GONE:  # go on reading, or the peer might never read its answer
                    self._upload_ended.set()
            self._local.check_eof()
        except STREAM_GONE:
            both_directions.cancel()
            return
        self._upload_is_whole = not self._upload_ended.is_set()
        self._data.write_eof()
        self._upload_ended.set()
        while not self._can_half_close:
            with trio.move_on_after(_SILENCE_TIMEOUT) as silence:
                await self._data_arrived.wait()
            if silence.cancelled_caught and not link.has_undelivered():
                both_directions.cancel()
                return
