"""A listener in the pod, and forwarded connections to it."""

import itertools

from ..protocols import portforward
from ..protocols.portforward import StreamRole
from ..protocols.remotecommand import V4
from . import scripts
from .check import Failure, Skip, expect, show
from .probe import INPUT, Probe
from .wire import SpdyWire, Wire

_TRIES = 3


async def listen(probe: Probe) -> int:
    """A port on the pod's loopback that serves `scripts.SERVICE` for as long as the check runs."""
    subject = probe.subject
    if subject.bind is None:
        raise Skip("needs busybox in the pod, with an nc that has -e")
    return await _claim_port(probe, scripts.LISTEN, scripts.SERVICE, subject.bind)


async def closed_port(probe: Probe) -> int:
    return await _claim_port(probe, scripts.FREE_PORT)


async def _claim_port(probe: Probe, script: str, *arguments: str) -> int:
    for _ in range(_TRIES):
        port = probe.subject.ports.pop()
        mark = f"{probe.subject.mark}-{port}"
        session = await probe.aside.exec(script, port, *arguments, mark, stdio=INPUT)
        if await session.line() == b"ready":
            return port
    raise Skip("found no port to listen on in the pod")


class Forwarded:
    """One connection to the service: a data stream or channel, and its error one."""

    def __init__(self, wire: Wire, number: int, error_number: int) -> None:
        self.wire = wire
        self.number = number
        self.error_number = error_number
        self.pid = 0  # of the process that serves it
        self._start = 0

    @property
    def received(self) -> bytearray:
        return self.wire.data[self.number][self._start :]

    @property
    def error(self) -> bytearray:
        return self.wire.data[self.error_number]

    @property
    def ended(self) -> bool:
        return self.wire.over or {self.number, self.error_number} <= self.wire.ended

    def send(self, data: bytes) -> None:
        self.wire.send(self.number, data)

    async def take(self, size: int, expected: str) -> bytes:
        data, end = self.wire.data[self.number], self._start + size
        await self.wire.until(lambda: len(data) >= end or self.number in self.wire.ended, expected)
        taken, self._start = bytes(data[self._start : end]), end
        return taken

    async def line(self, expected: str) -> bytes:
        ended = self.wire.ended
        await self.wire.until(lambda: b"\n" in self.received or self.number in ended, expected)
        if b"\n" not in self.received:
            raise Failure(expected, f"the connection end after {self.wire.summary()}")
        return (await self.take(self.received.index(b"\n") + 1, expected)).strip()

    async def greeted(self) -> "Forwarded":
        if not (line := await self.line("the service's greeting")).isdigit() or len(line) > 10:
            raise Failure("the service's greeting", show(line))
        self.pid = int(line)
        return self

    async def echoes(self, data: bytes) -> None:
        self.send(b"echo\n" + data)
        expect("the echo", await self.take(len(data), f"the echo {show(data)}"), data)


class Tunnel:
    """Pairs of SPDY streams, bare or inside a WebSocket."""

    def __init__(self, wire: SpdyWire) -> None:
        self.wire = wire
        self._request_ids = itertools.count()

    def headers(self, port: int) -> tuple[dict[str, str], dict[str, str]]:
        """Those of the error stream and of the data stream of a new pair."""
        request_id = str(next(self._request_ids))
        error, data = (StreamRole(kind, port, request_id).headers() for kind in ("error", "data"))
        return error, data

    async def pair(self, error: dict[str, str], data: dict[str, str]) -> Forwarded:
        error_number = await self.wire.open(error)
        self.wire.send_eof(error_number)
        return Forwarded(self.wire, await self.wire.open(data), error_number)

    async def dial(self, port: int) -> Forwarded:
        return await (await self.pair(*self.headers(port))).greeted()


async def open_tunnel(probe: Probe) -> Tunnel:
    protocol = portforward.SPDY_VERSION if probe.transport == "spdy" else portforward.TUNNEL
    wire = await probe.connect(probe.target.forward_path(), [protocol])
    assert isinstance(wire, SpdyWire)
    return Tunnel(wire)


async def open_channels(probe: Probe, *ports: int, protocol: str = V4) -> list[Forwarded]:
    wire = await probe.connect(probe.target.forward_path(*ports), [protocol])
    connections = [Forwarded(wire, 2 * index, 2 * index + 1) for index in range(len(ports))]
    for connection in connections:
        await connection.take(2, "the port's number")
        await connection.greeted()
    return connections
