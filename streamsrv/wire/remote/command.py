"""Exec and attach, from the client's side."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager

import trio

from streamsrv.common.errors import NoExitCode, StreamError, Unavailable, Unsupported
from streamsrv.common.process import Process
from streamsrv.protocols import remotecommand, status
from streamsrv.protocols.errors import ProtocolError
from streamsrv.protocols.remotecommand import Stdio, Stream, TerminalSize, Version
from streamsrv.wire.transport.channel import Channel
from streamsrv.wire.transport.connection import Connection
from streamsrv.wire.transport.spdy import SpdyConnection
from .http import Endpoint, NoAnswer
from .upgrade import Transport, close_promptly, upgrade

_MAX_STATUS = 1024 * 1024

Explain = Callable[[str], StreamError]  # makes the error for the message of a status with no code


class RemoteProcess(Process):
    """The client's handle on a command that runs behind a server.

    `open_command` creates it and owns its connection, so it is usable only inside that block.
    Read the outputs while waiting: as with pipes, unread output blocks the command. One task at a
    time may call `wait`, and a later call gives the same result.
    """

    can_signal = False
    stdin: Channel | None

    def __init__(
        self,
        connection: Connection,
        channels: dict[Stream, Channel],
        protocol: str,
        version: Version,
        explain: Explain = NoExitCode,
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
        self._explain = explain
        self._status = bytearray()

    @property
    def closed_without_status(self) -> bool:
        """Whether the server has closed the connection in order, and has sent no status."""
        return not self._status and self._connection.closed_cleanly

    async def resize(self, size: TerminalSize) -> None:
        if self._resize:
            self._resize.write(remotecommand.encode_resize(size))
        await trio.lowlevel.checkpoint()

    def send_signal(self, signal: int) -> None:
        raise Unsupported(
            "Kubernetes' protocols cannot send a signal; run kill in the container, "
            "or on a terminal write Ctrl-C to stdin"
        )

    async def wait(self) -> int:
        try:
            while len(self._status) < _MAX_STATUS and (data := await self._error.receive_some()):
                self._status += data
            self._error.discard_input()
        except trio.BrokenResourceError:
            if not self._status:
                why = self._connection.violation or "the connection was lost"
                raise NoExitCode(f"{why}; the session ended without a status") from None
        if not self._status and self._error.was_reset and self.protocol in (remotecommand.V1, ""):
            # Go servers reset the v1 error stream early, so an empty one does not mean success.
            raise StreamError(f"this server gives no status over {remotecommand.V1}; use v4")
        try:
            result = status.decode(bytes(self._status), self._version)
        except ProtocolError as error:
            raise NoExitCode(str(error)) from None
        if isinstance(result, status.Failed):
            raise self._explain(result.message)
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
    explain: Explain = NoExitCode,
) -> AsyncIterator[RemoteProcess]:
    """Start an exec or attach at `path`, whose query must already ask for the streams of `stdio`.

    Leaving the block closes the connection, whether or not the command has ended. After an
    exception no close frame is sent, so that the server does not take the input for whole.

    Over SPDY a command starts only once it has all its streams, so if entering raises `Refused` or
    `Unavailable` it surely has not. Over WebSocket it starts with the upgrade.
    """
    async with upgrade(endpoint, path, transport, protocols) as (link, protocol):
        connection: Connection
        channels: dict[Stream, Channel] = {}
        if transport == "spdy":
            if not protocol and remotecommand.V4 in protocols:  # a gateway has dropped the header
                raise NoAnswer("the server named no protocol, so its status could not be read")
            version = remotecommand.SPDY_VERSIONS[protocol or remotecommand.V1]
            connection = SpdyConnection(link, client=True)
        elif protocol or "" in protocols or not protocols:
            from streamsrv.wire.transport.websocket import WebSocketConnection  # slow to import

            version = remotecommand.WEBSOCKET_VERSIONS[protocol]
            connection = WebSocketConnection(link, version.framing, client=True)
            channels = {kind: connection.open_channel(kind) for kind in version.streams(stdio)}
        else:
            raise StreamError("the server named no subprotocol, so its status could not be read")
        async with connection.running(ping=ping):
            if isinstance(connection, SpdyConnection):
                channels = await _open_streams(endpoint, connection, version.streams(stdio))
            process = RemoteProcess(connection, channels, protocol, version, explain)
            if stdio.size:
                await process.resize(stdio.size)
            yield process
            for channel in channels.values():
                channel.discard_input()
            await close_promptly(connection)


async def _open_streams(
    endpoint: Endpoint, connection: SpdyConnection, kinds: list[Stream]
) -> dict[Stream, Channel]:
    """Open the streams one at a time, as client-go does. Kubernetes' own server relies on that."""
    channels = {}
    for kind in kinds:
        channels[kind] = connection.start_stream({"streamtype": kind.name.lower()})
        try:
            with endpoint.waiting() if kind is kinds[-1] else endpoint.awaiting_answer():
                await connection.wait_accepted(channels[kind])
        except Unavailable as error:
            if kind is kinds[-1]:
                raise NoExitCode(f"the command may have started: {error}") from None
            raise
    return channels
