"""Exec and attach on the wire: gather the client's channels, send the status, and close."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from streamsrv.common import limits
from streamsrv.common.errors import StreamError
from streamsrv.protocols import status
from streamsrv.protocols.remotecommand import Stream, Version
from streamsrv.server.session.outcomes import Completed, HandedOff
from streamsrv.server.session.sessions import Session
from streamsrv.wire.transport.channel import Channel
from streamsrv.wire.transport.connection import Connection
from streamsrv.wire.transport.link import Buffer, Link
from streamsrv.wire.transport.spdy import SpdyConnection
from streamsrv.wire.transport.websocket import WebSocketConnection
from .framing import ClientStreams

Channels = dict[Stream, Channel]
_OUTPUTS = Stream.STDOUT, Stream.STDERR


@asynccontextmanager
async def accept_spdy(
    session: Session, link: Link, version: Version, creation_timeout: float
) -> AsyncIterator[ClientStreams | None]:
    """Yield the streams once the client has opened them all, or None if the session ends first.

    After the block, wait for the session's outcome and send it.
    """
    expected = {kind.name.lower(): kind for kind in version.streams(session.request.stdio)}
    channels: Channels = {}
    complete = trio.Event()

    def accept(channel: Channel) -> bool:
        kind = expected.pop(channel.headers.get("streamtype", ""), None)
        if kind is not None:
            channels[kind] = channel
        if kind not in (Stream.STDIN, Stream.RESIZE):
            channel.discard_input()
        if not expected:
            complete.set()
        return True

    connection = SpdyConnection(link, client=False)
    connection.on_stream = accept
    session.end_with(connection)
    async with connection.running():
        sent_ahead = b""
        with session.while_active(), trio.move_on_after(creation_timeout):
            await complete.wait()
        if expected:
            session.fail("timed out waiting for client to create streams")
            for channel in channels.values():
                channel.discard_input()
            yield None
        else:
            if version.status and session.request.is_from_go:
                # client-go takes a connection that ends with no status for success. Half a status
                # is an error to it, so a crash or a cut link cannot pass for exit code 0.
                sent_ahead = status.OPENING
                channels[Stream.ERROR].write(sent_ahead)
            yield _client_streams(connection, channels)
        await _send_status_and_close(session, connection, channels, version, sent_ahead)


@asynccontextmanager
async def accept_websocket(
    session: Session, link: Link, version: Version
) -> AsyncIterator[ClientStreams]:
    """Like `accept_spdy`, but WebSocket channels exist from the start."""
    connection = WebSocketConnection(link, version.framing, client=False)
    channels = {k: connection.open_channel(k) for k in version.streams(session.request.stdio)}
    outputs = [channels[kind] for kind in (*_OUTPUTS, Stream.ERROR) if kind in channels]
    for channel in outputs:
        channel.discard_input()
    session.end_with(connection)
    async with connection.running():
        outputs[0].write(b"")  # an empty message tells the client that the server is ready
        yield _client_streams(connection, channels)
        await _send_status_and_close(session, connection, channels, version)


def _client_streams(connection: Connection, channels: Channels) -> ClientStreams:
    outputs = {kind: channels[kind].send_frame for kind in _OUTPUTS if kind in channels}
    stdin, resize = channels.get(Stream.STDIN), channels.get(Stream.RESIZE)
    return ClientStreams(outputs, stdin, resize, lambda: connection.closed_cleanly)


async def _send_status_and_close(
    session: Session,
    connection: Connection,
    channels: Channels,
    version: Version,
    sent_ahead: bytes = b"",
) -> None:
    outcome = await session.wait()
    await session.wait_audited()
    if isinstance(outcome, HandedOff):
        outcome = status.Failed(outcome.ticket)
    elif isinstance(outcome, Completed):
        outcome = status.Exited(0)
    if isinstance(outcome, status.Exited | status.Failed) and Stream.ERROR in channels:
        # The status goes before any stream's end, since a v1 client stops when stdout ends.
        if message := status.encode(outcome, version):
            channels[Stream.ERROR].write(message.removeprefix(sent_ahead))
    if resize := channels.get(Stream.RESIZE):
        resize.discard_input()
    await session.close(connection)


class GatheredOutput:
    """For the kubelet's `/run`, which has no channels: stdout and stderr in one buffer."""

    def __init__(self, session: Session) -> None:
        self.streams = ClientStreams(dict.fromkeys(_OUTPUTS, self._add))
        self._session = session
        self._output = bytearray()

    def take(self) -> bytes:
        """It empties the buffer, which the attachment keeps for as long as the command runs."""
        output, self._output = self._output, bytearray()
        return bytes(output)

    async def _add(self, data: Buffer) -> None:
        if len(self._output) + len(data) > limits.RUN_OUTPUT:
            raise StreamError(f"the output is over the limit of {limits.RUN_OUTPUT} bytes")
        if len(self._output) > limits.FRAME and not self._session.budget.fits(len(data)):
            raise StreamError("the output does not fit in what is left of --buffer-budget")
        self._session.held.add(len(data))  # until the response is sent, and the session released
        self._output += data
