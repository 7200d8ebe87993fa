"""For the port-forward checks: a TCP service in the pod, and forwarded connections to it."""

import itertools
from collections.abc import Callable

from streamsrv.protocols import portforward
from streamsrv.protocols.portforward import StreamRole
from streamsrv.protocols.remotecommand import V4
from . import scripts
from .assertions import Failure, Skip, expect, show
from .probe import INPUT, Probe
from .traced import TracedConnection, TracedSpdy

_TRIES = 3


async def listen(probe: Probe) -> int:
    """Serve `scripts.SERVICE` on the pod's loopback until the check ends, and return the port."""
    if probe.testbed.loopback is None:
        raise Skip("needs busybox in the pod, with an nc that has -e")
    return await _claim_port(probe, scripts.LISTEN, scripts.SERVICE, probe.testbed.loopback)


async def closed_port(probe: Probe) -> int:
    """A port on which nothing in the pod listens."""
    return await _claim_port(probe, scripts.FREE_PORT)


async def _claim_port(probe: Probe, script: str, *arguments: str) -> int:
    for _ in range(_TRIES):
        port = probe.testbed.ports.pop()
        mark = f"{probe.testbed.mark}-{port}"
        command = await probe.auxiliary.exec(script, port, *arguments, mark, stdio=INPUT)
        if await command.line() == b"ready":
            return port
    raise Skip("found no port to listen on in the pod")


class ForwardedSocket:
    """One forwarded TCP connection to the service: a data stream or channel, and one for errors.

    Call `read_greeting` first, which sets `pid`. `take` and `line` consume `received`.
    """

    def __init__(self, connection: TracedConnection, number: int, error_number: int) -> None:
        self.connection = connection
        self.number = number
        self.error_number = error_number
        self.pid = 0  # of the process in the pod that serves this socket
        self._start = 0

    @property
    def received(self) -> bytearray:
        return self.connection.data[self.number][self._start :]

    @property
    def error(self) -> bytearray:
        return self.connection.data[self.error_number]

    def send(self, data: bytes) -> None:
        self.connection.send(self.number, data)

    async def _until(self, arrived: Callable[[], bool], expected: str) -> None:
        ended = self.connection.ended
        await self.connection.until(lambda: arrived() or self.number in ended, expected)

    async def take(self, size: int, expected: str) -> bytes:
        """The next `size` bytes, or fewer if the stream ends first."""
        data, end = self.connection.data[self.number], self._start + size
        await self._until(lambda: len(data) >= end, expected)
        taken, self._start = bytes(data[self._start : end]), end
        return taken

    async def line(self, expected: str) -> bytes:
        await self._until(lambda: b"\n" in self.received, expected)
        if b"\n" not in self.received:
            raise Failure(expected, f"the connection end after {self.connection.summary()}")
        return (await self.take(self.received.index(b"\n") + 1, expected)).strip()

    async def read_greeting(self) -> "ForwardedSocket":
        line = await self.line("the service's greeting")
        if not line.isdigit() or len(line) > 10:
            raise Failure("the service's greeting", show(line))
        self.pid = int(line)
        return self

    async def echoes(self, data: bytes) -> None:
        self.send(b"echo\n" + data)
        expect("the echo", await self.take(len(data), f"the echo {show(data)}"), data)


class PairDialer:
    """Opens forwarded sockets as pairs of SPDY streams, on a connection that a `Probe` owns.

    The connection is plain SPDY, or SPDY tunnelled in a WebSocket.
    """

    def __init__(self, connection: TracedSpdy) -> None:
        self.connection = connection
        self._request_ids = itertools.count()

    def headers(self, port: int) -> tuple[dict[str, str], dict[str, str]]:
        """The headers of a new pair's error stream and data stream, with a fresh request id."""
        request_id = str(next(self._request_ids))
        error, data = (StreamRole(kind, port, request_id).headers() for kind in ("error", "data"))
        return error, data

    async def pair(self, error: dict[str, str], data: dict[str, str]) -> ForwardedSocket:
        error_number = await self.connection.open(error)
        self.connection.send_eof(error_number)
        return ForwardedSocket(self.connection, await self.connection.open(data), error_number)

    async def dial(self, port: int) -> ForwardedSocket:
        return await (await self.pair(*self.headers(port))).read_greeting()


async def open_dialer(probe: Probe) -> PairDialer:
    protocol = portforward.SPDY_VERSION if probe.transport == "spdy" else portforward.TUNNEL
    connection = await probe.connect(probe.target.forward(), [protocol])
    assert isinstance(connection, TracedSpdy)
    return PairDialer(connection)


async def open_channels(probe: Probe, *ports: int, protocol: str = V4) -> list[ForwardedSocket]:
    """Forward by WebSocket channels: one socket to each port, with its greeting already read."""
    connection = await probe.connect(probe.target.forward(*ports), [protocol])
    sockets = [ForwardedSocket(connection, 2 * index, 2 * index + 1) for index in range(len(ports))]
    for forwarded in sockets:
        await forwarded.take(2, "the port's number")
        await forwarded.read_greeting()
    return sockets
