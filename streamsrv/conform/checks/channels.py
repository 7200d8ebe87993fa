"""Port-forward by WebSocket channels, as the Python and JavaScript clients do it."""

import random

from streamsrv.common.limits import MiB
from streamsrv.conform.assertions import expect
from streamsrv.conform.check import REQUIRED, WEBSOCKET, Family
from streamsrv.conform.forwarding import closed_port, listen, open_channels
from streamsrv.conform.probe import Probe
from streamsrv.conform.traced import TracedWebSocket
from streamsrv.conform.upgrades import chosen, request_upgrade
from streamsrv.protocols import portforward
from streamsrv.protocols.remotecommand import V4, V5

check = Family[Probe]("channels", WEBSOCKET)


async def _to_closed_port(probe: Probe) -> tuple[TracedWebSocket, int]:
    """Forward to a port with no listener. Skips the check if the server lacks this protocol."""
    port = await closed_port(probe)
    connection = await probe.connect(probe.target.forward(port), [V4])
    assert isinstance(connection, TracedWebSocket)
    return connection, port


@check(REQUIRED, "portforward.handleWebSocketStreams")
async def port_prefix(probe: Probe) -> None:
    """The first message on the data and the error channel is the port alone, little-endian."""
    connection, port = await _to_closed_port(probe)
    await connection.until(lambda: len(connection.messages) >= 2, "a message on each channel")
    expected = [channel + portforward.port_prefix(port) for channel in (b"\x00", b"\x01")]
    expect("the first messages", [message.data for message in connection.messages[:2]], expected)


@check(REQUIRED, "portforward.handleWebSocketStreams")
async def never_v5(probe: Probe) -> None:
    """Offered v5 and v4, as by stock clients, the server chooses v4 for a port-forward."""
    _, port = await _to_closed_port(probe)
    response = await request_upgrade(
        probe, f"{V5},{V4}", where=probe.target.forward(port), needs=()
    )
    expect("the protocol", chosen(response), V4)


@check(REQUIRED, "portforward.NewV4Options")
async def bad_port(probe: Probe) -> None:
    """A port that is 0, above 65535 or not a number gets a 400."""
    probe.need_dialect("apiserver", "kubelet")
    await _to_closed_port(probe)
    for port in (0, 65536, "http"):
        forward = probe.target.forward(port)
        (await request_upgrade(probe, V4, where=forward, needs=())).expect_status(400)


@check(REQUIRED, "portforward.websocketStreamHandler.portForward")
async def refusal(probe: Probe) -> None:
    """A connection that the pod refuses is reported on the port's error channel."""
    connection, _ = await _to_closed_port(probe)
    await connection.until(lambda: len(connection.data[1]) > 2, "text on channel 1")


@check(REQUIRED, "portforward.handleWebSocketStreams")
async def several_ports(probe: Probe) -> None:
    """The port at index i in the list has its own connection on channel 2i."""
    first, second = await open_channels(probe, await listen(probe), await listen(probe))
    await second.echoes(b"second")
    await first.echoes(b"first")


@check(REQUIRED, "portforward.websocketStreamHandler.portForward")
async def bulk(probe: Probe) -> None:
    """2 MiB flow both ways at once, intact."""
    (forwarded,) = await open_channels(probe, await listen(probe))
    await forwarded.echoes(random.Random(0).randbytes(2 * MiB))


@check(REQUIRED, "portforward.websocketStreamHandler.run")
async def pod_closes(probe: Probe) -> None:
    """When the last port's connection ends, its data is delivered and the WebSocket is closed."""
    (forwarded,) = await open_channels(probe, await listen(probe))
    forwarded.send(b"zeros 100000\n")
    await forwarded.connection.until(lambda: forwarded.connection.close_frame, "a close frame")
    expect("the download", forwarded.received, bytes(100_000))
