"""Exec and attach, from the client's side."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

import trio

from ..errors import StreamError
from ..process import Process
from ..protocols import remotecommand, status
from ..protocols.errors import ProtocolError
from ..protocols.remotecommand import Stdio, Stream, TerminalSize, Version
from ..transport.channel import Channel
from ..transport.connection import Connection
from ..transport.spdy import SpdyConnection
from ..transport.websocket import WebSocketConnection
from .http import Endpoint
from .upgrade import Transport, upgrade

_MAX_STATUS = 1024 * 1024
_CLOSE_TIMEOUT = 1


class RemoteProcess(Process):
    """Read its output while waiting for it: as with pipes, what is not read holds it up."""

    def __init__(
        self,
        connection: Connection,
        channels: dict[Stream, Channel],
        protocol: str,
        version: Version,
    ) -> None:
        self.protocol = protocol
        self.can_end_input = isinstance(connection, SpdyConnection) or version.framing.close_signal
        self.stdin = channels.get(Stream.STDIN)
        self.stdout = channels.get(Stream.STDOUT)
        self.stderr = channels.get(Stream.STDERR)
        self._resize = channels.get(Stream.RESIZE)
        self._error = channels[Stream.ERROR]
        self._connection = connection
        self._version = version
        self._told = bytearray()

    async def resize(self, size: TerminalSize) -> None:
        if self._resize:
            self._resize.write(remotecommand.encode_resize(size))
        await trio.lowlevel.checkpoint()

    async def wait(self) -> int:
        try:
            while len(self._told) < _MAX_STATUS and (data := await self._error.receive_some()):
                self._told += data
            self._error.discard_input()
        except trio.BrokenResourceError:
            if not self._told:
                why = self._connection.violation or "the connection was lost"
                raise StreamError(f"{why}; the session ended without a status") from None
        if not self._told and self._error.was_reset and self.protocol in (remotecommand.V1, ""):
            # Upstream resets it before the command starts, so its silence says nothing.
            raise StreamError(f"this server gives no status over {remotecommand.V1}; use v4")
        try:
            result = status.decode(bytes(self._told), self._version)
        except ProtocolError as error:
            raise StreamError(str(error)) from None
        if isinstance(result, status.Failed):
            raise StreamError(result.message)
        return result.code


@asynccontextmanager
async def open_command(
    endpoint: Endpoint,
    path: str,
    stdio: Stdio,
    transport: Transport,
    protocols: Sequence[str],
    *,
    ping: bool = True,
) -> AsyncIterator[RemoteProcess]:
    """Upgrade `path`, whose query must already ask for the streams of `stdio`."""
    async with upgrade(endpoint, path, transport, protocols) as (link, protocol):
        connection: SpdyConnection | WebSocketConnection
        channels: dict[Stream, Channel] = {}
        if transport == "spdy":
            version = remotecommand.SPDY_VERSIONS[protocol or remotecommand.V1]
            connection = SpdyConnection(link, client=True)
        elif protocol or "" in protocols or not protocols:
            version = remotecommand.WEBSOCKET_VERSIONS[protocol]
            connection = WebSocketConnection(link, version.framing, client=True)
            channels = {kind: connection.open_channel(kind) for kind in version.streams(stdio)}
        else:
            raise StreamError("the server named no subprotocol, so its status could not be read")
        async with connection.running(ping=ping):
            if isinstance(connection, SpdyConnection):
                with endpoint.waiting():
                    channels = await _open_streams(connection, version.streams(stdio))
            process = RemoteProcess(connection, channels, protocol, version)
            if stdio.size:
                await process.resize(stdio.size)
            yield process
            for channel in channels.values():
                channel.discard_input()
            with trio.move_on_after(_CLOSE_TIMEOUT):
                await connection.close(timeout=0)


async def _open_streams(connection: SpdyConnection, kinds: list[Stream]) -> dict[Stream, Channel]:
    # One at a time, as Go clients do: upstream's server counts on it.
    channels = {}
    for kind in kinds:
        channels[kind] = connection.start_stream({"streamtype": kind.name.lower()})
        await connection.wait_accepted(channels[kind])
    return channels
