"""Pings, and the frames that only one transport has."""

import struct

from streamsrv.conform.assertions import expect, require, show
from streamsrv.conform.check import ONCE, REQUIRED, ROBUST, Family
from streamsrv.conform.clients.trial import Trial
from streamsrv.protocols import spdy as spdy_frames
from streamsrv.protocols import websocket as websocket_frames
from streamsrv.protocols.remotecommand import Stream

ping = Family[Trial]("ping", ONCE)
spdy = Family[Trial]("spdy", ONCE)
websocket = Family[Trial]("websocket", ONCE)

_SETTINGS = 4  # a SPDY control frame's type
_SILENCE = 12


@ping(REQUIRED, "SPDY/3.1 section 2.6.5; RFC 6455 section 5.5.2")
async def answered(trial: Trial) -> None:
    """A ping is answered with its own id or payload, while the command is silent."""
    command = await trial.exec()
    answer: object
    if command.is_spdy:
        answer = spdy_frames.Ping(0x01020304)
        command.spdy.send_frame(answer)
    else:
        command.websocket.send_control(websocket_frames.Ping(b"anyone there?"))
        answer = websocket_frames.Pong(b"anyone there?")
    await command.until(lambda: answer in command.connection.frames, "the ping's answer")


@ping(REQUIRED, "SPDY/3.1 section 2.6.5; RFC 6455 section 5.5")
async def among_output(trial: Trial) -> None:
    """Pings between the frames of the output neither end it nor show in it."""
    command = await trial.exec()
    for piece in (b"one ", b"two ", b"three"):
        command.connection.ping()
        command.send(piece)
    await trial.ends(command, stdout=b"one two three")


@ping(ROBUST, waits=_SILENCE)
async def silence(trial: Trial) -> None:
    """The client waits for a server that sends nothing for 12 s but answers to its pings."""
    command = await trial.exec()
    await command.connection.read_for(_SILENCE)
    command.send(b"at last")
    await trial.ends(command, stdout=b"at last")


@spdy(REQUIRED, "SPDY/3.1 section 2.3.2; remotecommand.v4ProtocolHandler.waitForStreams")
async def streams(trial: Trial) -> None:
    """The client opens each stream that it asked for once, with odd and rising ids."""
    command = await trial.exec(over="spdy")
    numbers = list(command.connection.names)
    is_valid = numbers == sorted(numbers) and all(number % 2 for number in numbers)
    require(is_valid, "odd and rising ids", show(numbers))
    expect("a count of streams of", len(numbers), len(command.numbers))


@spdy(REQUIRED, "spdy.connection.Close")
async def ended_by_reset(trial: Trial) -> None:
    """Streams that end with RST_STREAM after the status, as Kubernetes ends them, are whole."""
    command = await trial.exec(over="spdy")
    command.send(b"all")
    command.send(command.status(3), Stream.ERROR)
    for number in command.numbers.values():
        command.spdy.abort(number)
    await command.close()
    await trial.exits(3, stdout=b"all")


@spdy(REQUIRED, "remotecommand.watchErrorStream")
async def split_status(trial: Trial) -> None:
    """The status may come in several frames, some of them ahead of the output."""
    command = await trial.exec(over="spdy")
    status = command.status(3)
    command.send(status[:9], Stream.ERROR)
    command.send(b"between")
    await command.finish(status[9:])
    await trial.exits(3, stdout=b"between")


@spdy(REQUIRED, "SPDY/3.1 section 2.6.4")
async def settings(trial: Trial) -> None:
    """A SETTINGS frame does no harm."""
    command = await trial.exec(over="spdy")
    most_streams = struct.pack("!III", 1, 4, 100)
    command.connection.write(spdy_frames.encode_control(_SETTINGS, most_streams), "Settings")
    command.send(b"after")
    await trial.ends(command, stdout=b"after")


@websocket(REQUIRED, "RFC 6455 section 5.4")
async def fragments(trial: Trial) -> None:
    """A message may come in several frames, with a ping between; the first names the channel."""
    command = await trial.exec(over="websocket")
    connection = command.websocket
    connection.send_fragment(b"\x01one ", first=True)
    connection.ping()
    connection.send_fragment(b"\x02two", last=True)
    await trial.ends(command, stdout=b"one \x02two")


@websocket(REQUIRED, "RFC 6455 section 5.2")
async def length_encodings(trial: Trial) -> None:
    """Messages on either side of 126 and 65,536 bytes, where the length field grows, arrive."""
    command = await trial.exec(over="websocket")
    pieces = [bytes([size % 251]) * (size - 1) for size in (125, 126, 127, 65535, 65536)]
    for piece in pieces:
        command.connection.send_whole(Stream.STDOUT, piece)
    await trial.ends(command, stdout=b"".join(pieces))


@websocket(REQUIRED, "RFC 6455 section 5.5.3")
async def unasked_pong(trial: Trial) -> None:
    """A pong that answers no ping is ignored."""
    command = await trial.exec(over="websocket")
    command.websocket.send_control(websocket_frames.Pong(b"\x01pong"))
    command.send(b"after")
    await trial.ends(command, stdout=b"after")
