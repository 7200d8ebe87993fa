"""Port-forward by pairs of SPDY streams, bare and tunnelled in a WebSocket."""

import hashlib
import math
import random

from ...limits import MiB
from ...tasks import background
from ..check import REQUIRED, ROBUST, WEBSOCKET, Family, expect
from ..forwarding import Forwarded, Tunnel, closed_port, listen, open_tunnel
from ..probe import Probe
from ..wire import TunnelWire

check = Family("forward")

_CREATION_TIMEOUT = 30
_PAUSE = 20


async def _service(probe: Probe) -> tuple[Tunnel, int]:
    return await open_tunnel(probe), await listen(probe)


async def _until_ended(connection: Forwarded) -> None:
    wire, numbers = connection.wire, {connection.number, connection.error_number}
    await wire.until(lambda: numbers <= wire.ended, "the data and error streams to end")


async def _refused(probe: Probe, tunnel: Tunnel) -> Forwarded:
    connection = await tunnel.pair(*tunnel.headers(await closed_port(probe)))
    await _until_ended(connection)
    return connection


async def _upload(connection: Forwarded, data: bytes, pause: int) -> None:
    connection.send(b"digest %d %d\n" % (len(data), pause))
    await connection.line("the service to get ready")
    connection.send(data)


async def _is_turned_down(probe: Probe, **changes: str) -> None:
    tunnel, port = await _service(probe)
    number = await tunnel.wire.offer(tunnel.headers(port)[1] | changes)
    await tunnel.wire.until(lambda: number in tunnel.wire.reset, "RST_STREAM")
    await tunnel.dial(port)


@check(REQUIRED)
async def bulk(probe: Probe) -> None:
    """4 MiB flow both ways at once, intact."""
    tunnel, port = await _service(probe)
    await (await tunnel.dial(port)).echoes(random.Random(0).randbytes(4 * MiB))


@check(REQUIRED)
async def pod_closes(probe: Probe) -> None:
    """When the pod closes, all its data arrives and both streams end, with no error."""
    tunnel, port = await _service(probe)
    connection = await tunnel.dial(port)
    connection.send(b"zeros %d\n" % MiB)
    await _until_ended(connection)
    expect("the download", connection.received, bytes(MiB))
    expect("the error stream", connection.error, b"")


@check(ROBUST)
async def half_close(probe: Probe) -> None:
    """A client's FIN is EOF for the pod, whose answer still comes back."""
    tunnel, port = await _service(probe)
    connection = await tunnel.dial(port)
    connection.send(b"count\n12345")
    tunnel.wire.send_eof(connection.number)
    expect("the answer", await connection.line("the answer to a request ended by FIN"), b"5")


@check(REQUIRED)
async def reset(probe: Probe) -> None:
    """RST_STREAM closes the socket in the pod."""
    tunnel, port = await _service(probe)
    connection = await tunnel.dial(port)
    await connection.echoes(b"up")
    tunnel.wire.abort(connection.number)
    await probe.await_end("the process behind the socket to end", connection.pid)


@check(REQUIRED)
async def client_leaves(probe: Probe) -> None:
    """A client that is killed has its sockets in the pod closed."""
    tunnel, port = await _service(probe)
    connection = await tunnel.dial(port)
    await connection.echoes(b"up")
    tunnel.wire.drop()
    await probe.await_end("the process behind the socket to end", connection.pid)


@check(REQUIRED)
async def paired_by_request_id(probe: Probe) -> None:
    """Streams are paired by their request id, in whatever order they are opened."""
    tunnel, port = await _service(probe)
    wire, first, second = tunnel.wire, tunnel.headers(port), tunnel.headers(port)
    data_1, error_2 = await wire.open(first[1]), await wire.open(second[0])
    one = await Forwarded(wire, data_1, await wire.open(first[0])).greeted()
    two = await Forwarded(wire, await wire.open(second[1]), error_2).greeted()
    await two.echoes(b"two")
    await one.echoes(b"one")


@check(REQUIRED)
async def no_request_id(probe: Probe) -> None:
    """Without request ids, a data stream belongs to the error stream just before it."""
    tunnel, port = await _service(probe)
    error, data = tunnel.headers(port)
    del error["requestid"], data["requestid"]
    await (await tunnel.pair(error, data)).greeted()


@check(REQUIRED)
async def two_ports(probe: Probe) -> None:
    """Each pair goes to the port that it names."""
    tunnel, port = await _service(probe)
    connection = await tunnel.dial(port)
    expect("data from a closed port", (await _refused(probe, tunnel)).received, b"")
    await connection.echoes(b"undisturbed")


@check(REQUIRED)
async def one_after_another(probe: Probe) -> None:
    """A tunnel outlives its connections: 30 in a row all work."""
    tunnel, port = await _service(probe)
    for _ in range(30):
        connection = await tunnel.dial(port)
        connection.send(b"zeros 10\n")
        expect("the download", await connection.take(10, "ten bytes"), bytes(10))
        tunnel.wire.send_eof(connection.number)


@check(REQUIRED)
async def bad_port(probe: Probe) -> None:
    """A stream for a port above 65535 is reset, and the tunnel stays up."""
    await _is_turned_down(probe, port="70000")


@check(REQUIRED)
async def bad_stream_type(probe: Probe) -> None:
    """A stream that is for neither data nor errors is reset, and the tunnel stays up."""
    await _is_turned_down(probe, streamtype="novelty")


@check(REQUIRED)
async def repeated_stream(probe: Probe) -> None:
    """A second error stream for one request is reset or complained of, not taken."""
    tunnel = await open_tunnel(probe)
    wire, (headers, _) = tunnel.wire, tunnel.headers(await closed_port(probe))
    first, second = await wire.open(headers), await wire.offer(headers)
    await wire.until(lambda: wire.data[first] or second in wire.ended, "an error, or RST_STREAM")


@check(REQUIRED, waits=_CREATION_TIMEOUT)
async def incomplete_pair(probe: Probe) -> None:
    """A pair whose data stream never comes is given up."""
    tunnel = await open_tunnel(probe)
    wire = tunnel.wire
    number = await wire.open(tunnel.headers(await closed_port(probe))[0])
    await wire.until(lambda: wire.data[number] or number in wire.ended, "the pair to be given up")


@check(REQUIRED)
async def after_refusal(probe: Probe) -> None:
    """A connection that the pod refuses has both streams ended, and the next one works."""
    tunnel, port = await _service(probe)
    await _refused(probe, tunnel)
    await tunnel.dial(port)


@check(ROBUST)
async def quiet_refusal(probe: Probe) -> None:
    """A refused connection puts no text on its error stream, which would make kubectl exit."""
    expect("the error stream", (await _refused(probe, await open_tunnel(probe))).error, b"")


@check(ROBUST)
async def aborted_download(probe: Probe) -> None:
    """After a large download is aborted, its socket is closed and the next connection works."""
    tunnel, port = await _service(probe)
    download = await tunnel.dial(port)
    download.send(b"endless\n")
    await download.take(MiB, "the start of the download")
    tunnel.wire.abort(download.number)
    await (await tunnel.dial(port)).echoes(b"a small page")
    async with background() as nursery:
        nursery.start_soon(tunnel.wire.read_for, math.inf)  # as kubectl does, to discard the rest
        await probe.await_end("the process behind the aborted download to end", download.pid)


@check(ROBUST, waits=15)
async def stalled_neighbour(probe: Probe) -> None:
    """An upload that the pod never reads does not hold up another connection for good."""
    tunnel, port = await _service(probe)
    upload, other = await tunnel.dial(port), await tunnel.dial(port)
    await _upload(upload, bytes(32 * MiB), pause=200)
    await other.echoes(b"a small page")


@check(ROBUST, waits=_PAUSE)
async def paused_upload(probe: Probe) -> None:
    """A lone upload whose pod side pauses for 20 s arrives whole."""
    tunnel, port = await _service(probe)
    connection = await tunnel.dial(port)
    await _upload(connection, data := random.Random(1).randbytes(12 * MiB), pause=_PAUSE)
    digest = await connection.line("the digest of the upload")
    expect("the digest", digest[:32], hashlib.md5(data).hexdigest().encode())


@check(REQUIRED, over=WEBSOCKET)
async def tunnel_boundaries(probe: Probe) -> None:
    """In a tunnel the bounds of messages mean nothing, and some messages are empty."""
    tunnel, port = await _service(probe)
    assert isinstance(tunnel.wire, TunnelWire)
    tunnel.wire.cut_up = lambda data: [b"", *(data[n : n + 3] for n in range(0, len(data), 3))]
    await (await tunnel.dial(port)).echoes(b"in small pieces")
