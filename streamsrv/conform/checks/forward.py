"""Port-forward by pairs of SPDY streams, over plain SPDY and tunnelled in a WebSocket."""

import hashlib
import math
import random

from streamsrv.common.limits import MiB
from streamsrv.common.tasks import background
from streamsrv.conform.assertions import expect
from streamsrv.conform.check import CREATION_TIMEOUT, REQUIRED, ROBUST, WEBSOCKET, Family
from streamsrv.conform.forwarding import (
    ForwardedSocket,
    PairDialer,
    closed_port,
    listen,
    open_dialer,
)
from streamsrv.conform.probe import Probe
from streamsrv.conform.traced import TracedTunnel

check = Family[Probe]("forward")

_PAUSE = 20


async def _service(probe: Probe) -> tuple[PairDialer, int]:
    return await open_dialer(probe), await listen(probe)


async def _dial(probe: Probe) -> ForwardedSocket:
    dialer, port = await _service(probe)
    return await dialer.dial(port)


async def _until_ended(forwarded: ForwardedSocket) -> None:
    connection, numbers = forwarded.connection, {forwarded.number, forwarded.error_number}
    await connection.until(lambda: numbers <= connection.ended, "the data and error streams to end")


async def _refused(probe: Probe, dialer: PairDialer) -> ForwardedSocket:
    forwarded = await dialer.pair(*dialer.headers(await closed_port(probe)))
    await _until_ended(forwarded)
    return forwarded


async def _upload(forwarded: ForwardedSocket, data: bytes, pause: int) -> None:
    """Send `data` to a service that sleeps `pause` seconds, reads it, and prints its MD5."""
    forwarded.send(b"digest %d %d\n" % (len(data), pause))
    await forwarded.line("the service to get ready")
    forwarded.send(data)


async def _expect_reset(probe: Probe, **changes: str) -> None:
    """Expect a data stream with these headers to be reset, and the next pair to work."""
    dialer, port = await _service(probe)
    number = await dialer.connection.offer(dialer.headers(port)[1] | changes)
    await dialer.connection.until(lambda: number in dialer.connection.reset, "RST_STREAM")
    await dialer.dial(port)


@check(REQUIRED, "portforward.PortForwarder.handleConnection")
async def bulk(probe: Probe) -> None:
    """4 MiB flow both ways at once, intact."""
    await (await _dial(probe)).echoes(random.Random(0).randbytes(4 * MiB))


@check(
    REQUIRED,
    "portforward.httpStreamHandler.portForward; portforward.PortForwarder.handleConnection",
)
async def pod_closes(probe: Probe) -> None:
    """When the pod closes, all its data arrives and both streams end, with no error."""
    forwarded = await _dial(probe)
    forwarded.send(b"zeros %d\n" % MiB)
    await _until_ended(forwarded)
    expect("the download", forwarded.received, bytes(MiB))
    expect("the error stream", forwarded.error, b"")


@check(ROBUST)
async def half_close(probe: Probe) -> None:
    """A client's FIN is EOF for the pod, and the pod's reply still arrives."""
    forwarded = await _dial(probe)
    forwarded.send(b"count\n12345")
    forwarded.connection.send_eof(forwarded.number)
    expect("the answer", await forwarded.line("the answer to a request ended by FIN"), b"5")


@check(REQUIRED, "portforward.PortForwarder.handleConnection")
async def reset(probe: Probe) -> None:
    """RST_STREAM closes the socket in the pod."""
    dialer, port = await _service(probe)
    forwarded = await dialer.dial(port)
    await forwarded.echoes(b"up")
    dialer.connection.abort(forwarded.number)
    await probe.await_end("the process behind the socket to end", forwarded.pid)


@check(REQUIRED, "portforward.handleHTTPStreams")
async def client_leaves(probe: Probe) -> None:
    """A client that is killed has its sockets in the pod closed."""
    forwarded = await _dial(probe)
    await forwarded.echoes(b"up")
    forwarded.connection.drop()
    await probe.await_end("the process behind the socket to end", forwarded.pid)


@check(REQUIRED, "portforward.httpStreamHandler.run")
async def paired_by_request_id(probe: Probe) -> None:
    """Streams are paired by their request id, in whatever order they are opened."""
    dialer, port = await _service(probe)
    connection, first, second = dialer.connection, dialer.headers(port), dialer.headers(port)
    data_1, error_2 = await connection.open(first[1]), await connection.open(second[0])
    one = await ForwardedSocket(connection, data_1, await connection.open(first[0])).read_greeting()
    data_2 = await connection.open(second[1])
    two = await ForwardedSocket(connection, data_2, error_2).read_greeting()
    await two.echoes(b"two")
    await one.echoes(b"one")


@check(REQUIRED, "portforward.httpStreamHandler.requestID")
async def no_request_id(probe: Probe) -> None:
    """Without request ids, a data stream belongs to the error stream just before it."""
    dialer, port = await _service(probe)
    error, data = dialer.headers(port)
    del error["requestid"], data["requestid"]
    await (await dialer.pair(error, data)).read_greeting()


@check(REQUIRED, "portforward.httpStreamHandler.portForward")
async def two_ports(probe: Probe) -> None:
    """Each pair goes to the port that it names."""
    dialer, port = await _service(probe)
    forwarded = await dialer.dial(port)
    expect("data from a closed port", (await _refused(probe, dialer)).received, b"")
    await forwarded.echoes(b"undisturbed")


@check(REQUIRED, "portforward.PortForwarder.waitForConnection")
async def one_after_another(probe: Probe) -> None:
    """A tunnel outlives its connections: 30 in a row all work."""
    dialer, port = await _service(probe)
    for _ in range(30):
        forwarded = await dialer.dial(port)
        forwarded.send(b"zeros 10\n")
        expect("the download", await forwarded.take(10, "ten bytes"), bytes(10))
        dialer.connection.send_eof(forwarded.number)


@check(REQUIRED, "portforward.httpStreamReceived")
async def bad_port(probe: Probe) -> None:
    """A stream for a port above 65535 is reset, and the tunnel stays up."""
    await _expect_reset(probe, port="70000")


@check(REQUIRED, "portforward.httpStreamReceived")
async def bad_stream_type(probe: Probe) -> None:
    """A stream that is for neither data nor errors is reset, and the tunnel stays up."""
    await _expect_reset(probe, streamtype="novelty")


@check(ROBUST)
async def repeated_stream(probe: Probe) -> None:
    """A second error stream for one request is reset or causes an error; it is not used."""
    dialer = await open_dialer(probe)
    connection, (headers, _) = dialer.connection, dialer.headers(await closed_port(probe))
    first, second = await connection.open(headers), await connection.offer(headers)
    error = connection.data[first]
    await connection.until(lambda: error or second in connection.ended, "an error, or RST_STREAM")


@check(ROBUST, waits=CREATION_TIMEOUT)
async def incomplete_pair(probe: Probe) -> None:
    """The server gives up on a pair whose data stream is never opened."""
    dialer = await open_dialer(probe)
    number = await dialer.connection.open(dialer.headers(await closed_port(probe))[0])
    error, ended = dialer.connection.data[number], dialer.connection.ended
    await dialer.connection.until(lambda: error or number in ended, "the pair to be given up")


@check(REQUIRED, "portforward.httpStreamHandler.portForward")
async def after_refusal(probe: Probe) -> None:
    """A connection that the pod refuses has both streams ended, and the next one works."""
    dialer, port = await _service(probe)
    await _refused(probe, dialer)
    await dialer.dial(port)


@check(ROBUST)
async def quiet_refusal(probe: Probe) -> None:
    """A refused connection puts no text on its error stream, which would make kubectl exit."""
    expect("the error stream", (await _refused(probe, await open_dialer(probe))).error, b"")


@check(ROBUST)
async def aborted_download(probe: Probe) -> None:
    """After a large download is aborted, its socket is closed and the next connection works."""
    dialer, port = await _service(probe)
    download = await dialer.dial(port)
    download.send(b"endless\n")
    await download.take(MiB, "the start of the download")
    dialer.connection.abort(download.number)
    await (await dialer.dial(port)).echoes(b"a small page")
    async with background() as nursery:
        nursery.start_soon(dialer.connection.read_for, math.inf)  # discard the rest, like kubectl
        await probe.await_end("the process behind the aborted download to end", download.pid)


@check(ROBUST, waits=15)
async def stalled_neighbour(probe: Probe) -> None:
    """An upload that the pod never reads does not block another connection forever."""
    dialer, port = await _service(probe)
    upload, other = await dialer.dial(port), await dialer.dial(port)
    await _upload(upload, bytes(32 * MiB), pause=200)
    await other.echoes(b"a small page")


@check(ROBUST, waits=_PAUSE)
async def paused_upload(probe: Probe) -> None:
    """An upload that is alone in its tunnel arrives whole, though the pod pauses for 20 s."""
    forwarded = await _dial(probe)
    data = random.Random(1).randbytes(12 * MiB)
    await _upload(forwarded, data, pause=_PAUSE)
    digest = await forwarded.line("the digest of the upload")
    expect("the digest", digest[:32], hashlib.md5(data).hexdigest().encode())


@check(REQUIRED, "portforward.TunnelingConnection.Read", over=WEBSOCKET)
async def tunnel_boundaries(probe: Probe) -> None:
    """In a WebSocket tunnel, a SPDY frame may span messages, and a message may be empty."""
    dialer, port = await _service(probe)
    assert isinstance(dialer.connection, TracedTunnel)
    dialer.connection.split = lambda data: [b"", *(data[n : n + 3] for n in range(0, len(data), 3))]
    await (await dialer.dial(port)).echoes(b"in small pieces")
