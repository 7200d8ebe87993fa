"""Exec and attach on the wire: wait for the streams, bridge them, tell the result, close."""

import trio

from .. import limits
from ..errors import StreamError
from ..protocols import status
from ..protocols.remotecommand import Stream, Version
from ..transport.channel import Channel
from ..transport.connection import Connection
from ..transport.link import Buffer, Link
from ..transport.spdy import SpdyConnection
from ..transport.websocket import WebSocketConnection
from .bridge import Bridge, Client, Command
from .registry import Completed, Result, Session

Channels = dict[Stream, Channel]


async def serve_spdy(session: Session, link: Link, version: Version, command: Command) -> None:
    expected = {kind.name.lower(): kind for kind in version.streams(command.stdio)}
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
    session.follow(connection)
    async with connection.running():
        with session.while_alive(), trio.move_on_after(session.settings.stream_creation_timeout):
            await complete.wait()
        if expected:
            session.fail("timed out waiting for client to create streams")
            for channel in channels.values():
                channel.discard_input()
        else:
            _start_bridge(session, connection, channels, command)
        await _conclude(session, connection, channels, version)


async def serve_websocket(session: Session, link: Link, version: Version, command: Command) -> None:
    connection = WebSocketConnection(link, version.framing, client=False)
    channels = {kind: connection.open_channel(kind) for kind in version.streams(command.stdio)}
    outputs = [channels[k] for k in (Stream.STDOUT, Stream.STDERR, Stream.ERROR) if k in channels]
    for channel in outputs:
        channel.discard_input()
    session.follow(connection)
    async with connection.running():
        outputs[0].write(b"")  # clients take this for "ready"
        _start_bridge(session, connection, channels, command)
        await _conclude(session, connection, channels, version)


def _start_bridge(
    session: Session, connection: Connection, channels: Channels, command: Command
) -> None:
    stdout, stderr = channels.get(Stream.STDOUT), channels.get(Stream.STDERR)
    client = Client(
        stdout=stdout.send_frame if stdout else None,
        stderr=stderr.send_frame if stderr else None,
        stdin=channels.get(Stream.STDIN),
        resize=channels.get(Stream.RESIZE),
        said_goodbye=lambda: connection.closed_cleanly,
    )
    session.sessions.workers.start_soon(Bridge(session, command, client).run)


async def _conclude(
    session: Session, connection: Connection, channels: Channels, version: Version
) -> None:
    result = await session.wait()
    if isinstance(result, Completed):
        result = status.Exited(0)
    if isinstance(result, status.Exited | status.Failed) and Stream.ERROR in channels:
        # Before any stream ends: a v1 client stops listening as soon as stdout does.
        if message := status.encode(result, version):
            channels[Stream.ERROR].write(message)
    if resize := channels.get(Stream.RESIZE):
        resize.discard_input()
    await session.close(connection)


async def run_to_end(session: Session, command: Command) -> tuple[Result, bytes]:
    """Run a command with no client on its streams, and gather its output."""
    output = bytearray()

    async def gather(data: Buffer) -> None:
        if len(output) + len(data) > limits.RUN_OUTPUT:
            raise StreamError(f"the output is over the limit of {limits.RUN_OUTPUT} bytes")
        output.extend(data)

    session.sessions.workers.start_soon(Bridge(session, command, Client(gather, gather)).run)
    return await session.wait(), bytes(output)
