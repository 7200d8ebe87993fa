"""The probe, through which a check sends every request to the server under test."""

import random
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import trio

from streamsrv.common.errors import Refused, Unsupported
from streamsrv.common.limits import MiB
from streamsrv.common.options import BUILTIN_PREFIX
from streamsrv.protocols import portforward
from streamsrv.protocols.remotecommand import V4, V5, Stdio
from streamsrv.wire.remote.http import Endpoint, Headers, Response, request
from streamsrv.wire.remote.upgrade import Transport, upgrade
from . import hints, scripts
from .assertions import Failure, Skip, require, show
from .attempt import BoundBody
from .check import Body
from .probedcommand import ProbedCommand
from .sandbox import ScratchSandbox
from .target import Dialect, Location, Operation, Target, TargetPod
from .trace import Trace
from .traced import TracedConnection, TracedSpdy, TracedTunnel, TracedWebSocket

OUTPUT = Stdio()
INPUT = Stdio(stdin=True)
TERMINAL = Stdio(stdin=True, stderr=False, tty=True)

Destination = Operation | Location | str  # the last is a path at an API server or a kubelet

DECLINED = (400, 403, 404, 405, 426, 501)  # how a server says that it lacks a feature
_MAX_BODY = 64 * MiB
_PORTS = range(20000, 30000)  # below the NodePort range and the ephemeral range


class MainProcess(NamedTuple):
    """The container's main process, as seen from inside the container."""

    pid: int
    is_shell: bool


@dataclass
class Testbed:
    """The server and pod under test, shared by all the checks of a run.

    `survey` makes it and fills it in. After that, checks change only `ports` and
    `has_named_jobs`.
    """

    server: Endpoint | ScratchSandbox  # the second in the `cri` dialect
    target: Target
    pod: TargetPod
    transport: Transport = "spdy"  # one that the survey found to work
    main: MainProcess | None = None  # None unless checks can safely write to its output
    loopback: str | None = None  # the arguments that make the pod's nc listen on loopback only
    with_terminal: "Testbed | None" = None  # another container, which runs a shell on a terminal
    has_builtins: bool = False  # streamsrv's built-in commands, and so jobs
    has_options: bool = False  # exec options and signals, which not every runtime allows
    has_named_jobs: bool = False  # whether a check may have left one to remove
    mark: str = field(default_factory=lambda: secrets.token_hex(8))  # see `scripts.MARK`
    ports: list[int] = field(default_factory=lambda: random.sample(_PORTS, 1000))

    def bind(self, body: Body["Probe"], transport: Transport) -> BoundBody:
        return lambda nursery, trace: body(Probe(self, transport, nursery, trace))


class ProbeResponse(NamedTuple):
    """An HTTP response whose body has been read whole."""

    head: Response
    body: bytes

    @property
    def status(self) -> int:
        return self.head.status

    def __str__(self) -> str:
        return f"HTTP {self.status} {show(self.body)}"

    def expect_status(self, *statuses: int) -> None:
        require(self.status in statuses, f"HTTP {' or '.join(map(str, statuses))}", str(self))

    def skip_on(self, *statuses: int) -> None:
        if self.status in statuses:
            raise Skip(f"the server declines: {self}")


class Probe:
    """The client that one check uses on one transport.

    `attempt` makes it and owns its nursery, so every connection that a check opens is closed when
    the check ends. An upgrade that the server declines raises `Skip`.
    """

    def __init__(
        self, testbed: Testbed, transport: Transport, nursery: trio.Nursery, trace: Trace
    ) -> None:
        self.testbed = testbed
        self.target = testbed.target
        self.transport = transport
        self.trace = trace
        self.nursery = nursery

    @property
    def auxiliary(self) -> "Probe":
        """A probe on a transport known to work, for commands that are not themselves under test."""
        return Probe(self.testbed, self.testbed.transport, self.nursery, self.trace)

    @property
    def with_terminal(self) -> "Probe":
        """A probe of the container that has a terminal, if the run has one besides."""
        testbed = self.testbed.with_terminal or self.testbed
        return Probe(testbed, self.transport, self.nursery, self.trace)

    @property
    def sandbox(self) -> ScratchSandbox:
        if not isinstance(self.testbed.server, ScratchSandbox):
            raise Skip("only the cri dialect has this")
        return self.testbed.server

    def need_dialect(self, *dialects: Dialect) -> None:
        if self.target.dialect not in dialects:
            raise Skip(f"only the {' or '.join(dialects)} dialect has this")

    def shell(self, script: str, *arguments: object) -> list[str]:
        """The argv that runs `script`, marked so that the final sweep finds its processes."""
        marked = ["env", f"{scripts.MARK}={self.testbed.mark}"]
        return [*marked, "sh", "-c", scripts.PRELUDE + script, "sh", *map(str, arguments)]

    async def exec(
        self,
        script: str,
        *arguments: object,
        stdio: Stdio = OUTPUT,
        offer: Sequence[str] = (V5, V4),
        streams: bool = True,
    ) -> ProbedCommand:
        """Start a shell script in the pod. The keyword arguments are those of `start`."""
        operation = self.target.command(self.shell(script, *arguments), stdio)
        return await self.start(operation, offer, streams=streams)

    async def exec_program(self, *argv: str, stdio: Stdio = OUTPUT) -> ProbedCommand:
        """Start a program with no shell around it, and so with no mark for the final sweep."""
        return await self.start(self.target.command(argv, stdio))

    async def builtin(self, verb: str, *words: str, stdio: Stdio = OUTPUT) -> ProbedCommand:
        """Start one of streamsrv's built-in commands, on a transport known to work."""
        return await self.auxiliary.exec_program(BUILTIN_PREFIX + verb, *words, stdio=stdio)

    async def builtin_output(self, verb: str, *words: str) -> bytes:
        """The stdout of a built-in command. The check fails unless it exits 0."""
        command = await self.builtin(verb, *words)
        await command.exits()
        return bytes(command.stdout)

    async def start(
        self, where: Destination, offer: Sequence[str] = (V5, V4), *, streams: bool = True
    ) -> ProbedCommand:
        """Start an exec or attach, offering the protocols in `offer`, best first.

        With `streams` false, no SPDY stream is opened: the check opens them itself. What is not
        given as an `Operation` must ask for stdout and stderr alone.
        """
        requested_at = trio.current_time()
        stdio = where.stdio if isinstance(where, Operation) else OUTPUT
        command = ProbedCommand(await self.connect(where, offer), stdio, requested_at)
        if streams and self.transport == "spdy":
            await command.open(*command.expected_streams)
        return command

    async def run(self, script: str, *arguments: object) -> bytes:
        """Run an auxiliary script and return its stdout. The check fails unless it exits 0."""
        command = await self.auxiliary.exec(script, *arguments)
        await command.exits()
        command.connection.drop()
        return bytes(command.stdout)

    async def await_end(self, what: str, *pids: int) -> None:
        """Wait for processes in the pod to end. `what` describes that in a failure's report."""
        command = await self.auxiliary.exec(scripts.AWAIT_END, *pids)
        await command.line()
        await command.until(lambda: b"gone" in command.stdout, what, "it still running")

    async def locate(self, where: Destination) -> Location:
        """In the `cri` dialect, this asks the runtime for a new URL."""
        if isinstance(where, Location):
            return where
        if isinstance(server := self.testbed.server, Endpoint):
            return Location(server, where if isinstance(where, str) else where.path)
        if isinstance(where, str):
            raise Skip("only the apiserver or kubelet dialect has this")
        if where.stdio.tty:  # as a kubelet does, since CRI forbids the pair
            where = replace(where, stdio=replace(where.stdio, stderr=False))
        self.trace.awaiting, self.trace.so_far = "a streaming URL", lambda: "none"
        return await server.streaming_url(where)

    async def connect(self, where: Destination, offer: Sequence[str]) -> TracedConnection:
        """Upgrade a request. The connection lasts until `drop` or the check's end."""
        location = await self.locate(where)
        self._trace_request(f"{self.transport} {list(offer)}", location.path)
        try:
            connection = await self.nursery.start(self._run_connection, location, offer)
        except Unsupported as error:
            raise Skip(str(error)) from None
        except Refused as error:
            response = f"HTTP {error.status} {show(str(error))}"
            self.trace.note(self.trace.connections, "<", response)
            if hints.is_upgrade_lost(str(error)):
                self.trace.hint = hints.UPGRADE_LOST
            elif error.status in DECLINED:
                raise Skip(f"the server declines: {response}") from None
            raise Failure("an upgrade, or a refusal that blames the request", response) from None
        assert isinstance(connection, TracedConnection)
        self.trace.note(self.trace.connections, "<", f"upgraded to {show(connection.protocol)}")
        if not connection.protocol and "" not in offer:
            raise Failure(f"an upgrade to one of {list(offer)}", "one that names no protocol")
        return connection

    async def _run_connection(
        self,
        location: Location,
        offer: Sequence[str],
        task_status: trio.TaskStatus[TracedConnection],
    ) -> None:
        """The task that owns a connection's socket and sends its queued output."""
        async with upgrade(*location, self.transport, offer) as (link, protocol):
            over_websocket = TracedTunnel if protocol == portforward.TUNNEL else TracedWebSocket
            kind = TracedSpdy if self.transport == "spdy" else over_websocket
            connection = kind(link, protocol, self.trace)
            with connection.lifetime:
                task_status.started(connection)
                await connection.outbox.run()
                await trio.sleep_forever()  # a write failed, but the check may still read

    @asynccontextmanager
    async def request(
        self, method: str, where: Destination, headers: Headers = ()
    ) -> AsyncIterator[Response]:
        """Send an HTTP request, and leave the body of the response for the caller to read."""
        endpoint, path = await self.locate(where)
        self._trace_request(method, path)
        async with request(endpoint, method, path, headers) as response:
            head = f"HTTP {response.status} {show(dict(response.headers))}"
            self.trace.note(self.trace.connections, "<", head)
            self.trace.awaiting = "the rest of the answer"
            yield response

    async def fetch(self, method: str, where: Destination, headers: Headers = ()) -> ProbeResponse:
        async with self.request(method, where, headers) as response:
            return ProbeResponse(response, await response.read(_MAX_BODY))

    def _trace_request(self, how: str, path: str) -> None:
        self.trace.connections += 1
        self.trace.note(self.trace.connections, ">", f"{how} {path}")
        self.trace.awaiting, self.trace.so_far = "an answer to the request", lambda: "none"
