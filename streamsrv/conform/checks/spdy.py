"""SPDY: opening streams, unusual frames, and the order in which a session ends."""

import random
import struct

import trio

from streamsrv.common.limits import MiB
from streamsrv.conform.assertions import expect, require, show
from streamsrv.conform.check import CREATION_TIMEOUT, MAY_HANG, REQUIRED, ROBUST, SPDY, Family
from streamsrv.conform.probe import INPUT, Probe
from streamsrv.conform.probedcommand import ProbedCommand
from streamsrv.conform.trace import describe
from streamsrv.protocols import spdy
from streamsrv.protocols.remotecommand import Stream

check = Family[Probe]("spdy", SPDY)

_BOTH_OUTPUTS = "echo out; echo err >&2"
_SETTINGS, _WINDOW_UPDATE = 4, 9  # control frame types


async def _cat(probe: Probe) -> tuple[ProbedCommand, int]:
    command = await probe.exec("cat", stdio=INPUT)
    return command, command.numbers[Stream.STDIN]


@check(REQUIRED, "remotecommand.v4ProtocolHandler.waitForStreams")
async def any_order(probe: Probe) -> None:
    """Streams are told apart by their type, in whatever order they are opened."""
    command = await probe.exec(_BOTH_OUTPUTS, streams=False)
    await command.open(*reversed(command.expected_streams))
    await command.exits(stdout=b"out\n", stderr=b"err\n")


@check(REQUIRED, "SPDY/3.1 section 2.3.2")
async def streams_at_once(probe: Probe) -> None:
    """A client may ask for all its streams in one write, without waiting for replies."""
    command = await probe.exec(_BOTH_OUTPUTS, streams=False)
    command.numbers = {kind: 2 * n + 1 for n, kind in enumerate(command.expected_streams)}
    frames = (spdy.SynStream(n, {"streamtype": k.name.lower()}) for k, n in command.numbers.items())
    command.connection.write(b"".join(map(command.spdy.encoder.encode, frames)), "three SynStream")
    await command.exits(stdout=b"out\n", stderr=b"err\n")


@check(REQUIRED, "remotecommand.v4ProtocolHandler.waitForStreams")
async def waits_for_streams(probe: Probe) -> None:
    """The command starts only when every stream that was asked for is open."""
    command = await probe.exec(_BOTH_OUTPUTS, streams=False)
    await command.open(Stream.ERROR, Stream.STDOUT)
    await command.connection.read_for(1)
    require(not command.stdout, "no output before stderr is open", show(command.stdout))
    await command.open(Stream.STDERR)
    await command.exits(stdout=b"out\n", stderr=b"err\n")


@check(ROBUST)
async def unknown_stream_type(probe: Probe) -> None:
    """A stream of an unknown type gets a reply, and does not count as an expected stream."""
    command = await probe.exec(_BOTH_OUTPUTS, streams=False)
    await command.spdy.offer({"streamtype": "novelty"})
    await command.open(*command.expected_streams)
    await command.exits(stdout=b"out\n", stderr=b"err\n")


@check(ROBUST)
async def repeated_stream_type(probe: Probe) -> None:
    """A second stream of one type does not stand in for one that is still missing."""
    command = await probe.exec(_BOTH_OUTPUTS, streams=False)
    await command.open(Stream.ERROR, Stream.STDOUT)
    again = await command.spdy.offer({"streamtype": "stdout"})
    await command.connection.read_for(1)
    output = command.stdout + command.connection.data[again]
    require(not output, "no output before stderr is open", show(output))


@check(REQUIRED, "SPDY/3.1 section 2.3.2")
async def stream_id_gaps(probe: Probe) -> None:
    """Stream ids need only be odd and increasing, and may be as large as 31 bits allow."""
    command = await probe.exec(_BOTH_OUTPUTS, streams=False)
    for number, kind in zip((7, 70_001, 2**31 - 3), command.expected_streams, strict=True):
        command.spdy.next_id = number
        await command.open(kind)
    await command.exits(stdout=b"out\n", stderr=b"err\n")


@check(REQUIRED, "SPDY/3.1 section 2.3.2")
async def falling_stream_id(probe: Probe) -> None:
    """A stream whose id is below an earlier one's is not accepted."""
    command = await probe.exec("true", streams=False)
    connection = command.spdy
    connection.next_id = 9
    await command.open(Stream.ERROR)
    connection.send_frame(spdy.SynStream(3, {"streamtype": "stdout"}))
    accepted, reset = connection.accepted, connection.reset
    await command.until(lambda: connection.is_over or 3 in accepted | reset, "RST_STREAM or GOAWAY")
    require(3 not in accepted, "RST_STREAM or GOAWAY", "a SYN_REPLY")


async def _abandon_setup(probe: Probe) -> ProbedCommand:
    command = await probe.exec("echo started", streams=False)
    await command.open(Stream.ERROR, Stream.STDOUT)
    await command.connection.until_over("the server to give up on the missing stream")
    return command


@check(ROBUST, waits=CREATION_TIMEOUT)
async def creation_timeout(probe: Probe) -> None:
    """A client that never opens all its streams is dropped, and its command never runs."""
    expect("stdout", (await _abandon_setup(probe)).stdout, b"")


@check(ROBUST, waits=CREATION_TIMEOUT)
async def creation_timeout_told(probe: Probe) -> None:
    """A stream creation timeout is reported as a failure, since clients take silence for exit 0."""
    await (await _abandon_setup(probe)).fails()


@check(REQUIRED, "SPDY/3.1 section 2.6.5")
async def ping(probe: Probe) -> None:
    """A PING comes back with its id."""
    command, _ = await _cat(probe)
    sent = spdy.Ping(0x01020305)
    command.spdy.send_frame(sent)
    await command.until(lambda: sent in command.connection.frames, describe(sent))


@check(REQUIRED, "SPDY/3.1 section 2.6.4; SPDY/3.1 section 2.6.8")
async def settings_ignored(probe: Probe) -> None:
    """SETTINGS and WINDOW_UPDATE frames do no harm."""
    command, stdin = await _cat(probe)
    most_streams = struct.pack("!III", 1, 4, 100)
    command.connection.write(spdy.encode_control(_SETTINGS, most_streams), "Settings")
    more_window = struct.pack("!II", stdin, 1000)
    command.connection.write(spdy.encode_control(_WINDOW_UPDATE, more_window), "WindowUpdate")
    await command.echoes(b"after")


@check(REQUIRED, "spdystream.Connection.frameHandler")
async def no_flow_control(probe: Probe) -> None:
    """Output flows past SPDY's 64 KiB window, which Kubernetes clients never extend."""
    command = await probe.exec("head -c 262144 /dev/zero; read -r _", stdio=INPUT)
    await command.until(lambda: len(command.stdout) == 262144, "256 KiB of output")


@check(REQUIRED, "SPDY/3.1 section 2.2")
async def split_frame(probe: Probe) -> None:
    """A frame may arrive one byte at a time."""
    command, stdin = await _cat(probe)
    for byte in spdy.encode_data(stdin, b"split"):
        command.connection.write(bytes([byte]), f"the byte {byte:02x}")
        await trio.sleep(0.01)
    await command.outputs(b"split")


@check(REQUIRED, "SPDY/3.1 section 2.2.2")
async def large_frame(probe: Probe) -> None:
    """A data frame of 2 MiB is accepted whole."""
    command, stdin = await _cat(probe)
    data = random.Random(0).randbytes(2 * MiB)
    command.connection.send_whole(stdin, data)
    await command.outputs(data)


@check(REQUIRED, "SPDY/3.1 section 2.2.2")
async def empty_frame(probe: Probe) -> None:
    """An empty data frame without FIN is not the end of stdin."""
    command, stdin = await _cat(probe)
    for data in (b"a", b"", b"b"):
        command.connection.send_whole(stdin, data)
    await command.outputs(b"ab")


@check(REQUIRED, "SPDY/3.1 section 2.3.6")
async def fin_with_data(probe: Probe) -> None:
    """A frame may carry both the last data and FIN."""
    command, stdin = await _cat(probe)
    command.spdy.send_frame(spdy.Data(stdin, b"last", fin=True))
    await command.exits(stdout=b"last")


@check(REQUIRED, "spdystream.Connection.handleResetFrame")
async def reset_stdin(probe: Probe) -> None:
    """RST_STREAM on stdin is EOF for the command, not the end of the session."""
    command = await probe.exec("cat; echo after", stdio=INPUT)
    command.send(b"before ")
    await command.wait_for(b"before ")
    command.spdy.abort(command.numbers[Stream.STDIN])
    await command.exits(stdout=b"before after\n")


@check(REQUIRED, "spdystream.Connection.handleDataFrame")
async def stray_data(probe: Probe) -> None:
    """Data for a stream that was never opened is discarded."""
    command, _ = await _cat(probe)
    command.connection.send_whole(99, b"stray")
    await command.echoes(b"meant")


@check(REQUIRED, "spdystream.Connection.handleDataFrame; spdystream.Connection.handleHeaderFrame")
async def only_safe_frames(probe: Probe) -> None:
    """The server opens no stream, sends no HEADERS, and sends no data before its SYN_REPLY."""
    command = await probe.exec(_BOTH_OUTPUTS)
    await command.result()
    replied = set()
    for frame in command.connection.frames:
        if isinstance(frame, spdy.SynReply):
            replied.add(frame.stream_id)
        early = isinstance(frame, spdy.Data) and frame.stream_id not in replied
        harmful = early or isinstance(frame, spdy.SynStream | spdy.Headers)
        require(not harmful, "only frames that Go clients can take", describe(frame))


@check(REQUIRED, "remotecommand.streamProtocolV4.stream")
async def streams_end(probe: Probe) -> None:
    """At exit stdout, stderr and the error stream are each ended, ahead of any GOAWAY."""
    command = await probe.exec("true")
    numbers = set(command.numbers.values())
    await command.until(lambda: numbers <= command.connection.ended, "FIN or RST on each stream")


@check(ROBUST, waits=MAY_HANG)
async def corrupt_headers(probe: Probe) -> None:
    """A header block that does not inflate ends the connection, which cannot recover."""
    command = await probe.exec("true", streams=False)
    frame = spdy.encode_control(spdy.FrameType.SYN_STREAM, struct.pack("!I6x", 1) + b"not zlib")
    command.connection.write(frame, "SynStream with a corrupt header block")
    await command.connection.until_over()


@check(ROBUST, waits=MAY_HANG)
async def header_bomb(probe: Probe) -> None:
    """A small header block that inflates to 4 MiB is refused."""
    connection = (await probe.exec("true", streams=False)).spdy
    connection.send_frame(spdy.SynStream(1, {"streamtype": "error", "padding": "x" * 4 * MiB}))
    accepted, reset = connection.accepted, connection.reset
    await connection.until(lambda: connection.is_over or accepted or reset, "a refusal")
    require(not accepted, "RST_STREAM or GOAWAY", "a SYN_REPLY")


@check(ROBUST)
async def tiny_frames(probe: Probe) -> None:
    """Input that comes as 10,000 frames of one byte arrives whole."""
    command, stdin = await _cat(probe)
    data = random.Random(0).randbytes(10_000)
    frames = b"".join(spdy.encode_data(stdin, bytes([byte])) for byte in data)
    command.connection.write(frames, "10,000 data frames")
    await command.outputs(data)
