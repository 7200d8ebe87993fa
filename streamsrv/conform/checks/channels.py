"""Port-forward by WebSocket channels, as the Python and JavaScript clients do it."""

import random

from ...limits import MiB
from ...protocols import portforward
from ...protocols.remotecommand import V4, V5
from ..check import REQUIRED, WEBSOCKET, Family, expect
from ..forwarding import closed_port, listen, open_channels
from ..probe import Probe
from ..upgrades import ask_upgrade, chosen, expect_status
from ..wire import WebSocketWire

check = Family("channels", WEBSOCKET)


async def _to_closed_port(probe: Probe) -> tuple[WebSocketWire, int]:
    """Skips the check if the server has no such port-forward."""
    port = await closed_port(probe)
    wire = await probe.connect(probe.target.forward_path(port), [V4])
    assert isinstance(wire, WebSocketWire)
    return wire, port


@check(REQUIRED)
async def port_prefix(probe: Probe) -> None:
    """The first message on the data and the error channel is the port alone, little-endian."""
    wire, port = await _to_closed_port(probe)
    await wire.until(lambda: len(wire.messages) >= 2, "a message on each channel")
    expected = [channel + portforward.port_prefix(port) for channel in (b"\x00", b"\x01")]
    expect("the first messages", [message.data for message in wire.messages[:2]], expected)


@check(REQUIRED)
async def never_v5(probe: Probe) -> None:
    """v5, which stock clients offer first here too, is passed over for v4."""
    _, port = await _to_closed_port(probe)
    answer = await ask_upgrade(probe, f"{V5},{V4}", path=probe.target.forward_path(port))
    expect("the protocol", chosen(answer), V4)


@check(REQUIRED)
async def bad_port(probe: Probe) -> None:
    """A port that is 0, above 65535 or no number is a 400."""
    await _to_closed_port(probe)
    for port in (0, 65536, "http"):
        expect_status(await ask_upgrade(probe, V4, path=probe.target.forward_path(port)), 400)


@check(REQUIRED)
async def refusal(probe: Probe) -> None:
    """A connection that the pod refuses is told of on the port's error channel."""
    wire, _ = await _to_closed_port(probe)
    await wire.until(lambda: len(wire.data[1]) > 2, "text on channel 1")


@check(REQUIRED)
async def several_ports(probe: Probe) -> None:
    """Port number i in the list has its own connection on channel 2i."""
    first, second = await open_channels(probe, await listen(probe), await listen(probe))
    await second.echoes(b"second")
    await first.echoes(b"first")


@check(REQUIRED)
async def bulk(probe: Probe) -> None:
    """2 MiB flow both ways at once, intact."""
    (connection,) = await open_channels(probe, await listen(probe))
    await connection.echoes(random.Random(0).randbytes(2 * MiB))


@check(REQUIRED)
async def pod_closes(probe: Probe) -> None:
    """When the last port's connection ends, its data is delivered and the WebSocket is closed."""
    (connection,) = await open_channels(probe, await listen(probe))
    connection.send(b"zeros 100000\n")
    await connection.wire.until(lambda: connection.wire.close_frame, "a close frame")
    expect("the download", connection.received, bytes(100_000))
