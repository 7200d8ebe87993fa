"""SPDY: opening streams, frames at their edges, and the order of the ending."""

import random
import struct

import trio

from ...limits import MiB
from ...protocols import spdy
from ...protocols.remotecommand import Stream
from ...protocols.status import Failed
from ..check import MAY_HANG, REQUIRED, ROBUST, SPDY, Family, expect, require, show
from ..probe import INPUT, Probe
from ..session import Session
from ..trace import describe

check = Family("spdy", SPDY)

_BOTH_OUTPUTS = "echo out; echo err >&2"
_CREATION_TIMEOUT = 30
_SETTINGS, _WINDOW_UPDATE = 4, 9


async def _expect_both_outputs(session: Session) -> None:
    await session.exits(stdout=b"out\n")
    expect("stderr", session.stderr, b"err\n")


async def _cat(probe: Probe) -> tuple[Session, int]:
    session = await probe.exec("cat", stdio=INPUT)
    return session, session.numbers[Stream.STDIN]


@check(REQUIRED)
async def any_order(probe: Probe) -> None:
    """Streams are told apart by their type, in whatever order they are opened."""
    session = await probe.exec(_BOTH_OUTPUTS, streams=False)
    await session.open(*reversed(session.expected_streams))
    await _expect_both_outputs(session)


@check(REQUIRED)
async def streams_at_once(probe: Probe) -> None:
    """A client may ask for all its streams in one write, without waiting for replies."""
    session = await probe.exec(_BOTH_OUTPUTS, streams=False)
    session.numbers = {kind: 2 * n + 1 for n, kind in enumerate(session.expected_streams)}
    frames = (spdy.SynStream(n, {"streamtype": k.name.lower()}) for k, n in session.numbers.items())
    session.wire.write(b"".join(map(session.spdy.encoder.encode, frames)), "three SynStream")
    await _expect_both_outputs(session)


@check(REQUIRED)
async def waits_for_streams(probe: Probe) -> None:
    """The command starts only when every stream that was asked for is open."""
    session = await probe.exec(_BOTH_OUTPUTS, streams=False)
    await session.open(Stream.ERROR, Stream.STDOUT)
    await session.wire.read_for(1)
    require(not session.stdout, "no output before stderr is open", show(session.stdout))
    await session.open(Stream.STDERR)
    await _expect_both_outputs(session)


@check(REQUIRED)
async def unknown_stream_type(probe: Probe) -> None:
    """A stream of an unknown type is answered, and does not count as one of those expected."""
    session = await probe.exec(_BOTH_OUTPUTS, streams=False)
    await session.spdy.offer({"streamtype": "novelty"})
    await session.open(*session.expected_streams)
    await _expect_both_outputs(session)


@check(ROBUST)
async def repeated_stream_type(probe: Probe) -> None:
    """A second stream of one type does not stand in for one that is still missing."""
    session = await probe.exec(_BOTH_OUTPUTS, streams=False)
    await session.open(Stream.ERROR, Stream.STDOUT)
    again = await session.spdy.offer({"streamtype": "stdout"})
    await session.wire.read_for(1)
    output = session.stdout + session.wire.data[again]
    require(not output, "no output before stderr is open", show(output))


@check(REQUIRED)
async def stream_id_gaps(probe: Probe) -> None:
    """Stream ids need only be odd and rising, up to the largest that there is."""
    session = await probe.exec(_BOTH_OUTPUTS, streams=False)
    for number, kind in zip((7, 70_001, 2**31 - 3), session.expected_streams, strict=True):
        session.spdy.next_id = number
        await session.open(kind)
    await _expect_both_outputs(session)


@check(REQUIRED)
async def falling_stream_id(probe: Probe) -> None:
    """A stream whose id is below an earlier one's is not accepted."""
    session = await probe.exec("true", streams=False)
    wire = session.spdy
    wire.next_id = 9
    await session.open(Stream.ERROR)
    wire.send_frame(spdy.SynStream(3, {"streamtype": "stdout"}))
    await wire.until(lambda: wire.over or 3 in wire.accepted | wire.reset, "RST_STREAM or GOAWAY")
    require(3 not in wire.accepted, "RST_STREAM or GOAWAY", "a SYN_REPLY")


async def _abandon_setup(probe: Probe) -> Session:
    session = await probe.exec("echo started", streams=False)
    await session.open(Stream.ERROR, Stream.STDOUT)
    await session.wire.until_over("the server to give up on the missing stream")
    return session


@check(ROBUST, waits=_CREATION_TIMEOUT)
async def creation_timeout(probe: Probe) -> None:
    """A client that never opens all its streams is dropped, and its command never runs."""
    expect("stdout", (await _abandon_setup(probe)).stdout, b"")


@check(ROBUST, waits=_CREATION_TIMEOUT)
async def creation_timeout_told(probe: Probe) -> None:
    """Giving up on missing streams is told as a failure, since silence reads as exit 0."""
    result = await (await _abandon_setup(probe)).result()
    require(isinstance(result, Failed), "a failure", show(result))


@check(REQUIRED)
async def ping(probe: Probe) -> None:
    """A PING comes back with its id."""
    session, _ = await _cat(probe)
    session.spdy.send_frame(sent := spdy.Ping(0x01020305))
    await session.wire.until(lambda: sent in session.wire.frames, describe(sent))


@check(REQUIRED)
async def settings_ignored(probe: Probe) -> None:
    """SETTINGS and WINDOW_UPDATE frames do no harm."""
    session, stdin = await _cat(probe)
    most_streams = struct.pack("!III", 1, 4, 100)
    session.wire.write(spdy.encode_control(_SETTINGS, most_streams), "Settings")
    more_window = struct.pack("!II", stdin, 1000)
    session.wire.write(spdy.encode_control(_WINDOW_UPDATE, more_window), "WindowUpdate")
    session.send(b"after")
    await session.echoes(b"after")


@check(REQUIRED)
async def no_flow_control(probe: Probe) -> None:
    """Output flows past SPDY's 64 KiB window, which Kubernetes clients never open further."""
    session = await probe.exec("head -c 262144 /dev/zero; read -r _", stdio=INPUT)
    await session.wire.until(lambda: len(session.stdout) == 262144, "256 KiB of output")


@check(REQUIRED)
async def split_frame(probe: Probe) -> None:
    """A frame may arrive one byte at a time."""
    session, stdin = await _cat(probe)
    for byte in spdy.encode_data(stdin, b"split"):
        session.wire.write(bytes([byte]), f"the byte {byte:02x}")
        await trio.sleep(0.01)
    await session.echoes(b"split")


@check(REQUIRED)
async def large_frame(probe: Probe) -> None:
    """A data frame of 2 MiB is taken whole."""
    session, stdin = await _cat(probe)
    session.wire.send_whole(stdin, data := random.Random(0).randbytes(2 * MiB))
    await session.echoes(data)


@check(REQUIRED)
async def empty_frame(probe: Probe) -> None:
    """An empty data frame without FIN is not the end of stdin."""
    session, stdin = await _cat(probe)
    for data in (b"a", b"", b"b"):
        session.wire.send_whole(stdin, data)
    await session.echoes(b"ab")


@check(REQUIRED)
async def fin_with_data(probe: Probe) -> None:
    """A frame may carry both the last data and FIN."""
    session, stdin = await _cat(probe)
    session.spdy.send_frame(spdy.Data(stdin, b"last", fin=True))
    await session.exits(stdout=b"last")


@check(REQUIRED)
async def reset_stdin(probe: Probe) -> None:
    """RST_STREAM on stdin is EOF for the command, not the end of the session."""
    session = await probe.exec("cat; echo after", stdio=INPUT)
    session.send(b"before ")
    await session.see(b"before ")
    session.spdy.abort(session.numbers[Stream.STDIN])
    await session.exits(stdout=b"before after\n")


@check(REQUIRED)
async def stray_data(probe: Probe) -> None:
    """Data for a stream that was never opened goes nowhere."""
    session, _ = await _cat(probe)
    session.wire.send_whole(99, b"stray")
    session.send(b"meant")
    await session.echoes(b"meant")


@check(REQUIRED)
async def only_safe_frames(probe: Probe) -> None:
    """The server opens no stream, sends no HEADERS, and sends no data ahead of its reply."""
    session = await probe.exec(_BOTH_OUTPUTS)
    await session.result()
    replied = set()
    for frame in session.wire.frames:
        if isinstance(frame, spdy.SynReply):
            replied.add(frame.stream_id)
        early = isinstance(frame, spdy.Data) and frame.stream_id not in replied
        harmful = early or isinstance(frame, spdy.SynStream | spdy.Headers)
        require(not harmful, "only frames that Go clients can take", describe(frame))


@check(REQUIRED)
async def streams_end(probe: Probe) -> None:
    """At exit stdout, stderr and the error stream are each ended, ahead of any GOAWAY."""
    session = await probe.exec("true")
    numbers = set(session.numbers.values())
    await session.wire.until(lambda: numbers <= session.wire.ended, "FIN or RST on each stream")


@check(ROBUST, waits=MAY_HANG)
async def corrupt_headers(probe: Probe) -> None:
    """A header block that does not inflate ends the connection, which cannot recover."""
    session = await probe.exec("true", streams=False)
    frame = spdy.encode_control(spdy.FrameType.SYN_STREAM, struct.pack("!I6x", 1) + b"not zlib")
    session.wire.write(frame, "SynStream with a corrupt header block")
    await session.wire.until_over()
