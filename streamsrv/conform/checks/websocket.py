"""WebSocket: channels, unusual messages, and the closing handshake."""

import random

from streamsrv.common.limits import MiB
from streamsrv.conform.assertions import expect, require, show
from streamsrv.conform.check import REQUIRED, ROBUST, WEBSOCKET, Family
from streamsrv.conform.probe import INPUT, OUTPUT, Probe
from streamsrv.conform.probedcommand import ProbedCommand
from streamsrv.conform.trace import describe
from streamsrv.conform.traced import TracedWebSocket
from streamsrv.protocols import websocket
from streamsrv.protocols.remotecommand import V4, V4_BASE64, V5, Stdio, Stream

check = Family[Probe]("websocket", WEBSOCKET)


async def _cat(probe: Probe, *offer: str) -> tuple[ProbedCommand, TracedWebSocket]:
    command = await probe.exec("cat", stdio=INPUT, offer=offer or (V5, V4))
    return command, command.websocket


async def _finished(probe: Probe, stdio: Stdio = OUTPUT) -> TracedWebSocket:
    connection = (await probe.exec("echo out; echo err >&2; exit 3", stdio=stdio)).websocket
    await connection.until_over()
    return connection


async def _first_message(probe: Probe, stdio: Stdio) -> bytes:
    connection = (await probe.exec("read -r _", stdio=stdio)).websocket
    await connection.until(lambda: connection.messages, "a first message")
    return connection.messages[0].data


@check(REQUIRED, "remotecommand.createWebSocketStreams")
async def ready_message(probe: Probe) -> None:
    """The first message is stdout's channel number alone, even while the command is silent."""
    expect("the first message", await _first_message(probe, INPUT), b"\x01")


@check(REQUIRED, "remotecommand.createWebSocketStreams")
async def ready_without_stdout(probe: Probe) -> None:
    """Without stdout the first message is on stderr, and without that on the error channel."""
    for stderr, channel in ((True, b"\x02"), (False, b"\x03")):
        stdio = Stdio(stdin=True, stdout=False, stderr=stderr)
        expect("the first message", await _first_message(probe, stdio), channel)


@check(REQUIRED, "remotecommand.wsStreamCreator.readDemuxLoop")
async def only_safe_messages(probe: Probe) -> None:
    """Each message is binary, and starts with a channel that the client asked for."""
    for message in (await _finished(probe, Stdio(stderr=False))).messages:
        safe = not message.text and message.data[:1] in (b"\x01", b"\x03")
        require(safe, "binary messages on channels 1 and 3", describe(message))


@check(REQUIRED, "remotecommand.ServeExec; Exec.exec in the JavaScript client")
async def status_is_last(probe: Probe) -> None:
    """The Status is a single message after all output: JavaScript clients stop at it."""
    order = [m.data[0] for m in (await _finished(probe)).messages if len(m.data) > 1]
    last = order.count(Stream.ERROR) == 1 and order[-1] == Stream.ERROR
    require(last, "one message on channel 3, at the end", f"messages on channels {order}")


@check(REQUIRED, "remotecommand.wsStreamCreator.readDemuxLoop")
async def close_code(probe: Probe) -> None:
    """A session ends with a close frame of code 1000, even when the command has failed."""
    close = (await _finished(probe)).close_frame
    normal = isinstance(close, websocket.Close) and close.code == websocket.NORMAL_CLOSURE
    require(normal, "Close code=1000", describe(close or "no close frame"))


@check(REQUIRED, "RFC 6455 section 5.5.1")
async def client_close(probe: Probe) -> None:
    """A client's close frame makes the server end the connection."""
    command, connection = await _cat(probe)
    await command.echoes(b"up")
    connection.send_close()
    await connection.until_over()


@check(REQUIRED, "RFC 6455 section 5.5.2; RFC 6455 section 5.5.3")
async def ping(probe: Probe) -> None:
    """A ping is answered by a pong with the same payload."""
    _, connection = await _cat(probe)
    connection.send_control(websocket.Ping(b"anyone there?"))
    pong = websocket.Pong(b"anyone there?")
    await connection.until(lambda: pong in connection.frames, describe(pong))


@check(REQUIRED, "RFC 6455 section 5.5.3")
async def unasked_pong(probe: Probe) -> None:
    """A pong that answers no ping is ignored."""
    command, connection = await _cat(probe)
    connection.send_control(websocket.Pong(b"\x00pong"))
    await command.echoes(b"after")


@check(ROBUST)
async def fragments(probe: Probe) -> None:
    """A message in several frames is one message: only the first frame names the channel."""
    command, connection = await _cat(probe)
    connection.send_fragment(b"\x00one ", first=True)
    connection.send_fragment(b"\x00two ")
    connection.send_fragment(b"\x00three", last=True)
    await command.until(lambda: b"three" in command.stdout, "the last fragment's echo")
    expect("stdout", command.stdout, b"one \x00two \x00three")


@check(REQUIRED, "wsstream.Conn.handle")
async def large_message(probe: Probe) -> None:
    """A message of 2 MiB is accepted whole."""
    command, connection = await _cat(probe)
    data = random.Random(0).randbytes(2 * MiB)
    connection.send_whole(Stream.STDIN, data)
    await command.outputs(data)


@check(REQUIRED, "RFC 6455 section 5.2")
async def length_encodings(probe: Probe) -> None:
    """Messages on either side of 126 and 65,536 bytes, where the length field grows, arrive."""
    command, connection = await _cat(probe)
    pieces = [random.Random(size).randbytes(size - 1) for size in (125, 126, 127, 65535, 65536)]
    for piece in pieces:
        connection.send_whole(Stream.STDIN, piece)
    await command.outputs(b"".join(pieces))


@check(REQUIRED, "wsstream.Conn.handle; WSClient.write_channel in the Python client")
async def text_input(probe: Probe) -> None:
    """A text message, as the Python client sends for a string, is read like a binary one."""
    command, connection = await _cat(probe)
    connection.send_message("\0né".encode(), text=True)
    await command.outputs("né".encode())


@check(REQUIRED, "wsstream.Conn.handle")
async def empty_messages(probe: Probe) -> None:
    """An empty message, or a channel number with no data, is not the end of stdin."""
    command, connection = await _cat(probe)
    for message in (b"\x00a", b"", b"\x00", b"\x00b"):
        connection.send_message(message)
    await command.outputs(b"ab")


@check(ROBUST)
async def stray_channels(probe: Probe) -> None:
    """Data for an unknown channel, or for one that only the server writes to, is skipped."""
    command, connection = await _cat(probe)
    for message in (b"\x09stray", b"\x01stray", b"\x00meant"):
        connection.send_message(message)
    await command.outputs(b"meant")


@check(REQUIRED, "wsstream.Conn.handle")
async def close_signal_is_narrow(probe: Probe) -> None:
    """In v5, closing the resize channel leaves stdin open."""
    command, connection = await _cat(probe, V5)
    connection.send_eof(Stream.RESIZE)
    await command.echoes(b"still open")


@check(ROBUST)
async def close_signal_malformed(probe: Probe) -> None:
    """In v5, a channel close message that is not two bytes long ends the connection."""
    command = await probe.exec("echo up; sleep 100", stdio=INPUT, offer=[V5])
    await command.line()
    command.websocket.send_message(b"\xff\x00\x00")
    await command.connection.until_over()


@check(ROBUST)
async def close_signal_before_v5(probe: Probe) -> None:
    """In v4, a message on channel 255 means nothing, and stdin stays open."""
    command, connection = await _cat(probe, V4)
    connection.send_eof(Stream.STDIN)
    await command.echoes(b"still open")


@check(REQUIRED, "wsstream.Conn.write")
async def base64_is_text(probe: Probe) -> None:
    """With base64, any bytes travel in text messages that each decode by themselves."""
    command, connection = await _cat(probe, V4_BASE64)
    await command.echoes(random.Random(0).randbytes(100_001))
    for message in connection.messages:
        require(message.text, "text messages", describe(message))


@check(ROBUST)
async def base64_malformed(probe: Probe) -> None:
    """A message that is not base64 is skipped."""
    command, connection = await _cat(probe, V4_BASE64)
    connection.send_message(b"0!!!!", text=True)
    await command.echoes(b"after")


@check(REQUIRED, "RFC 6455 section 5.1")
async def unmasked_frame(probe: Probe) -> None:
    """A client's frame that is not masked ends the connection, and its data is discarded."""
    command, connection = await _cat(probe)
    connection.write(websocket.Codec(client=False).message(b"\x00", b"bare"), "an unmasked frame")
    expected = "the server to end the connection"
    await command.until(lambda: connection.is_over or command.stdout, expected)
    require(not command.stdout, "no echo", show(command.stdout))


@check(ROBUST)
async def pong_flood(probe: Probe) -> None:
    """A session that sends 20,000 empty pongs neither fails another nor loses its own input."""
    (flooding, connection), (other, _) = await _cat(probe), await _cat(probe)
    pong = websocket.Codec(client=True).control(websocket.Pong())
    connection.write(pong * 20_000, "20,000 pongs")
    await other.echoes(b"beside")
    await flooding.echoes(b"after")
