"""One check for each protocol version on each transport. The report shows them as a matrix."""

from collections.abc import Iterator
from functools import partial

from streamsrv.conform.assertions import expect, require
from streamsrv.conform.check import REQUIRED, Body, Check, Family
from streamsrv.conform.forwarding import listen, open_channels, open_dialer
from streamsrv.conform.probe import INPUT, Probe
from streamsrv.protocols import portforward, remotecommand
from streamsrv.protocols.remotecommand import V1, V1_BASE64, V2, V3, V4, V4_BASE64, V5
from streamsrv.protocols.status import Exited, Failed
from streamsrv.wire.remote.upgrade import Transport

_LABELS = {V5: "v5", V4: "v4", V3: "v3", V2: "v2", V1: "v1"}
_LABELS |= {V4_BASE64: "v4-base64", V1_BASE64: "v1-base64", "": "unnamed"}
_WEBSOCKETS: tuple[Transport, ...] = ("websocket", "h2")
_GROUNDS = {  # by what is carried, and whether in a WebSocket
    ("exec", False): "remotecommand.createHTTPStreamStreams",
    ("exec", True): "remotecommand.createWebSocketStreams",
    ("pairs", False): "portforward.handleHTTPStreams",
    ("pairs", True): "proxy.TunnelingHandler.ServeHTTP",
    ("forward", True): "portforward.handleWebSocketStreams",
}


async def _exec(protocol: str, probe: Probe) -> None:
    script = 'read -r word; echo "out $word"; echo err >&2; read -r _; exit 3'
    command = await probe.exec(script, stdio=INPUT, offer=[protocol])
    command.send(b"in\n")
    await command.wait_for(b"out in\n")
    await command.until(lambda: command.stderr == b"err\n", "'err\\n' on stderr")
    command.send(b"\n")
    result = await command.result()
    if command.version.status:
        expect("the result", result, Exited(3))
    elif (probe.transport, protocol) != ("spdy", V1):  # exit.v1-text checks this case
        require(isinstance(result, Failed), "text on the error stream", "none")


async def _forward_pairs(probe: Probe) -> None:
    port = await listen(probe)
    await (await (await open_dialer(probe)).dial(port)).echoes(b"there and back")


async def _forward_channels(protocol: str, probe: Probe) -> None:
    (forwarded,) = await open_channels(probe, await listen(probe), protocol=protocol)
    await forwarded.echoes(b"there and back")


def _cell(
    verb: str, label: str, transport: Transport, statement: str, body: Body[Probe]
) -> Check[Probe]:
    name, cell = f"version.{verb}.{label}.{transport}", (f"{verb} {label}", transport)
    ground = _GROUNDS[label if label == "pairs" else verb, transport != "spdy"]
    ground += "; RFC 8441 section 5" if transport == "h2" else ""
    statement = f"{statement} over {transport}."
    return Check(name, statement, REQUIRED, ground, body, [transport], cell=cell)


def _cells() -> Iterator[Check[Probe]]:
    for protocol, label in _LABELS.items():
        transports: list[Transport] = ["spdy"] if protocol in remotecommand.SPDY_VERSIONS else []
        transports += _WEBSOCKETS if protocol in remotecommand.WEBSOCKET_VERSIONS else ()
        statement = f"{protocol or 'No subprotocol'} carries stdin, stdout, stderr and the result"
        for transport in transports:
            yield _cell("exec", label, transport, statement, partial(_exec, protocol))
    statement = "Pairs of SPDY streams carry a connection"
    yield _cell("forward", "pairs", "spdy", statement, _forward_pairs)
    for transport in _WEBSOCKETS:
        yield _cell("forward", "pairs", transport, f"{statement} tunnelled", _forward_pairs)
    for protocol in portforward.CHANNEL_VERSIONS:
        statement = f"Channels of {protocol or 'no subprotocol'} carry a connection"
        body = partial(_forward_channels, protocol)
        for transport in _WEBSOCKETS:
            yield _cell("forward", _LABELS[protocol], transport, statement, body)


check = Family[Probe]("version", checks=list(_cells()))
