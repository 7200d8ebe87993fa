"""Exec and attach on the wire: gather the client's channels, send the status, and close."""

from collections.abc import Callable

import trio

from streamsrv.common import limits
from streamsrv.common.errors import StreamError
from streamsrv.protocols import status
from streamsrv.protocols.remotecommand import Stream, Version
from streamsrv.wire.transport.channel import Channel
from streamsrv.wire.transport.connection import Connection
from streamsrv.wire.transport.link import Buffer, Link
from streamsrv.wire.transport.spdy import SpdyConnection
from streamsrv.wire.transport.websocket import WebSocketConnection

from .attachment import ClientStreams
from .outcomes import Completed, Outcome
from .sessions import Session

Channels = dict[Stream, Channel]
StartJob = Callable[[ClientStreams], None]  # starts the job and its attachment, without waiting
_OUTPUTS = Stream.STDOUT, Stream.STDERR


async def serve_spdy(
    session: Session, link: Link, version: Version, start_job: StartJob, creation_timeout: float
) -> None:
    """The client opens a SPDY stream for each channel. The job starts when all are there."""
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
        else:
            if version.status and session.request.is_from_go:
                # client-go takes a connection that ends with no status for success. Half a status
                # is an error to it, so a crash or a cut link cannot pass for exit code 0.
                channels[Stream.ERROR].write(sent_ahead := status.OPENING)
            start_job(_client_streams(connection, channels))
        await _send_status_and_close(session, connection, channels, version, sent_ahead)


async def serve_websocket(
    session: Session, link: Link, version: Version, start_job: StartJob
) -> None:
    """WebSocket channels exist from the start, so the job starts at once."""
    connection = WebSocketConnection(link, version.framing, client=False)
    channels = {k: connection.open_channel(k) for k in version.streams(session.request.stdio)}
    outputs = [channels[kind] for kind in (*_OUTPUTS, Stream.ERROR) if kind in channels]
    for channel in outputs:
        channel.discard_input()
    session.end_with(connection)
    async with connection.running():
        outputs[0].write(b"")  # an empty message tells the client that the server is ready
        start_job(_client_streams(connection, channels))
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
    if isinstance(outcome, Completed):
        outcome = status.Exited(0)
    if isinstance(outcome, status.Exited | status.Failed) and Stream.ERROR in channels:
        # The status goes before any stream's end, since a v1 client stops when stdout ends.
        if message := status.encode(outcome, version):
            channels[Stream.ERROR].write(message.removeprefix(sent_ahead))
    if resize := channels.get(Stream.RESIZE):
        resize.discard_input()
    await session.close(connection)


async def run_to_end(session: Session, start_job: StartJob) -> tuple[Outcome, bytes]:
    """For the kubelet's `/run`, which has no channels: gather stdout and stderr in one buffer."""
    output = bytearray()

    async def gather(data: Buffer) -> None:
        if len(output) + len(data) > limits.RUN_OUTPUT:
            raise StreamError(f"the output is over the limit of {limits.RUN_OUTPUT} bytes")
        if len(output) > limits.FRAME and not session.budget.fits(len(data)):
            raise StreamError("the output does not fit in what is left of --buffer-budget")
        session.held.add(len(data))  # until the response is sent, and the session released
        output.extend(data)

    start_job(ClientStreams(dict.fromkeys(_OUTPUTS, gather)))
    outcome = await session.wait()
    await session.wait_audited()
    result = bytes(output)
    output.clear()  # the job keeps `gather` for as long as the command runs
    return outcome, result
