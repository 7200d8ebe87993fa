"""What a check is given: the pod, and ways to reach it that last as long as the check."""

import random
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import trio

from ..client.http import Endpoint, Headers, Response, request
from ..client.upgrade import Transport, upgrade
from ..errors import Refused, Unsupported
from ..limits import MiB
from ..protocols import portforward
from ..protocols.remotecommand import V4, V5, Stdio
from . import scripts
from .check import Failure, Skip, show
from .session import Session
from .target import PodObject, Target
from .trace import Trace
from .wire import SpdyWire, TunnelWire, WebSocketWire, Wire

OUTPUT = Stdio()
INPUT = Stdio(stdin=True)
TERMINAL = Stdio(stdin=True, stderr=False, tty=True)

DECLINED = (400, 403, 404, 405, 426, 501)
_MAX_BODY = 64 * MiB
_PORTS = range(20000, 30000)  # below both the node ports and the ephemeral ones


class MainProcess(NamedTuple):
    pid: int
    is_shell: bool


@dataclass
class Subject:
    """What all the checks of a run share."""

    endpoint: Endpoint
    target: Target
    pod: PodObject
    transport: Transport = "spdy"  # one that is known to work
    main: MainProcess | None = None
    bind: str | None = None  # how busybox nc is told to listen on loopback alone
    mark: str = field(default_factory=lambda: secrets.token_hex(8))
    ports: list[int] = field(default_factory=lambda: random.sample(_PORTS, 1000))


class Answer(NamedTuple):
    head: Response
    body: bytes

    @property
    def status(self) -> int:
        return self.head.status

    def __str__(self) -> str:
        return f"HTTP {self.status} {show(self.body)}"


class Probe:
    def __init__(
        self, subject: Subject, transport: Transport, nursery: trio.Nursery, trace: Trace
    ) -> None:
        self.subject = subject
        self.target = subject.target
        self.transport = transport
        self.trace = trace
        self._nursery = nursery

    @property
    def aside(self) -> "Probe":
        """For what a check needs done in the pod, but does not examine."""
        return Probe(self.subject, self.subject.transport, self._nursery, self.trace)

    def shell(self, script: str, *arguments: object) -> list[str]:
        marked = ["env", f"{scripts.MARK}={self.subject.mark}"]
        return [*marked, "sh", "-c", scripts.PRELUDE + script, "sh", *map(str, arguments)]

    async def exec(
        self,
        script: str,
        *arguments: object,
        stdio: Stdio = OUTPUT,
        offer: Sequence[str] = (V5, V4),
        streams: bool = True,
    ) -> Session:
        path = self.target.command_path(self.shell(script, *arguments), stdio)
        return await self.session(path, stdio, offer, streams=streams)

    async def session(
        self,
        path: str,
        stdio: Stdio = OUTPUT,
        offer: Sequence[str] = (V5, V4),
        *,
        streams: bool = True,
    ) -> Session:
        asked_at = trio.current_time()
        session = Session(await self.connect(path, offer), stdio, asked_at)
        if streams and self.transport == "spdy":
            await session.open(*session.expected_streams)
        return session

    async def run(self, script: str, *arguments: object) -> bytes:
        """The output of a script that is expected to succeed."""
        session = await self.aside.exec(script, *arguments)
        await session.exits()
        session.wire.drop()
        return bytes(session.stdout)

    async def await_end(self, what: str, *pids: int) -> None:
        session = await self.aside.exec(scripts.AWAIT_END, *pids)
        await session.line()
        await session.wire.until(lambda: b"gone" in session.stdout, what, "it still running")

    async def connect(self, path: str, offer: Sequence[str]) -> Wire:
        self._announce(f"{self.transport} {list(offer)}", path)
        try:
            wire: Wire = await self._nursery.start(self._hold, path, offer)
        except Unsupported as error:
            raise Skip(str(error)) from None
        except Refused as error:
            answer = f"HTTP {error.status} {show(str(error))}"
            self.trace.note(self.trace.connections, "<", answer)
            if error.status in DECLINED:
                raise Skip(f"the server declines: {answer}") from None
            raise Failure("an upgrade, or a refusal that blames the request", answer) from None
        self.trace.note(self.trace.connections, "<", f"upgraded to {show(wire.protocol)}")
        if not wire.protocol and "" not in offer:
            raise Failure(f"an upgrade to one of {list(offer)}", "one that names no protocol")
        return wire

    async def _hold(
        self, path: str, offer: Sequence[str], task_status: trio.TaskStatus[Wire]
    ) -> None:
        async with upgrade(self.subject.endpoint, path, self.transport, offer) as (link, protocol):
            wire: Wire
            if self.transport == "spdy":
                wire = SpdyWire(link, protocol, self.trace)
            elif protocol == portforward.TUNNEL:
                wire = TunnelWire(link, protocol, self.trace)
            else:
                wire = WebSocketWire(link, protocol, self.trace)
            with wire.held:
                task_status.started(wire)
                await wire.outbox.run()
                await trio.sleep_forever()  # a write has failed, but there may be more to read

    @asynccontextmanager
    async def request(
        self, method: str, path: str, headers: Headers = ()
    ) -> AsyncIterator[Response]:
        self._announce(method, path)
        async with request(self.subject.endpoint, method, path, headers) as response:
            head = f"HTTP {response.status} {show(dict(response.headers))}"
            self.trace.note(self.trace.connections, "<", head)
            self.trace.awaiting = "the rest of the answer"
            yield response

    async def ask(self, method: str, path: str, headers: Headers = ()) -> Answer:
        async with self.request(method, path, headers) as response:
            return Answer(response, await response.read(_MAX_BODY))

    def _announce(self, how: str, path: str) -> None:
        self.trace.connections += 1
        self.trace.note(self.trace.connections, ">", f"{how} {path}")
        self.trace.awaiting, self.trace.so_far = "an answer to the request", lambda: "none"
