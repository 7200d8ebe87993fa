"""What both dialects do once they have found the pod: negotiate, admit, upgrade and serve."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, ExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial

import trio

from streamsrv.common.errors import Refused, StreamError
from streamsrv.common.options import ExecOptions, is_builtin
from streamsrv.common.pods import Container, Pod, uid_of
from streamsrv.protocols import portforward, remotecommand, websocket
from streamsrv.protocols.channels import Framing
from streamsrv.protocols.errors import ProtocolError
from streamsrv.protocols.remotecommand import Stdio
from streamsrv.protocols.status import Exited, Failed
from streamsrv.server.exec import channels
from streamsrv.server.exec.attachment import Attachable, Attachment
from streamsrv.server.exec.framing import ClientFraming, ClientStreams, StockFraming
from streamsrv.server.exec.starting import join_container, start_process
from streamsrv.server.exec.tunnel import PodSide
from streamsrv.server.jobs import verbs
from streamsrv.server.jobs.calls import Jobs
from streamsrv.server.jobs.serving import BuiltinCommand
from streamsrv.server.observe.ledger import TICKET_VERB
from streamsrv.server.request import check_command
from streamsrv.server.runtime.base import Runtime
from streamsrv.server.session.logfiles import LogFiles
from streamsrv.server.session.logs import LogOptions, LogReaders, LogSender
from streamsrv.server.session.outcomes import Completed
from streamsrv.server.session.portforward import Forwarder
from streamsrv.server.session.sessions import Session, Sessions
from streamsrv.server.settings import Settings
from streamsrv.server.unix.sink import OutputSink
from streamsrv.wire.transport.spdy import SpdyConnection
from streamsrv.wire.transport.tunnelled import TunnelledSpdyConnection
from streamsrv.wire.transport.websocket import LogConnection, WebSocketConnection
from .exchange import JSON, Exchange, PlainExchange
from .grants import Grant
from .handoff import Handoffs
from .index import PodIndex
from .negotiation import as_upgrade, negotiate_spdy, negotiate_websocket
from .people import People

# The runtime's own error follows this, so a client sees what it would on a stock node.
_BUILTINS_ARE_OFF = "built-in commands are off on this node, unless streamsrv serve has --builtins"
_LOG_FRAMINGS = {"binary.k8s.io": Framing(), "base64.binary.k8s.io": Framing(True), "": Framing()}


def check_stdio(*, stdin: bool, stdout: bool, stderr: bool, tty: bool) -> Stdio:
    stdio = Stdio(stdin, stdout, stderr and not tty, tty)
    if not (stdio.stdin or stdio.stdout or stdio.stderr):
        raise Refused(400, "you must specify at least 1 of stdin, stdout, stderr")
    return stdio


def query_ports(exchange: Exchange, parameter: str) -> list[int]:
    """The ports to forward. Empty for SPDY, bare or tunnelled, where each stream names its own."""
    offers = exchange.header_list("sec-websocket-protocol")
    if exchange.upgrade in (None, "spdy") or portforward.TUNNEL in offers:
        return []
    try:
        return portforward.parse_ports(parameter, exchange.query.get(parameter, []))
    except ProtocolError as error:
        raise Refused(400, str(error)) from None


@dataclass(frozen=True)
class Streaming:
    """Serves an exchange as a session. A worker owns it, and `commands` is that worker's nursery.

    Each public method raises a `StreamError` to refuse the exchange, or else returns when the
    session has ended and its connection is closed.
    """

    settings: Settings
    runtime: Runtime
    index: PodIndex
    sessions: Sessions
    commands: trio.Nursery
    jobs: Jobs
    sink: OutputSink
    people: People
    handoffs: Handoffs

    @cached_property
    def _log_readers(self) -> LogReaders:
        return LogReaders(self.commands)

    async def exec_or_attach(
        self, exchange: Exchange, pod: Pod, container: Container, *, under_kubelet: bool = False
    ) -> None:
        await self._describe(exchange, pod)
        verb = None
        if exchange.request.verb == "exec":
            verb = self._check_command(exchange, under_kubelet=under_kubelet)
        exchange = as_upgrade(exchange)
        if exchange.upgrade == "spdy":
            name = negotiate_spdy(exchange, remotecommand.SPDY_VERSIONS, remotecommand.V1)
            version = remotecommand.SPDY_VERSIONS[name or remotecommand.V1]
        else:
            name = negotiate_websocket(exchange, remotecommand.WEBSOCKET_VERSIONS)
            version = remotecommand.WEBSOCKET_VERSIONS[name]
        asked = exchange.request
        if isinstance(verb, verbs.HandoffVerb):
            exchange.describe(verb=TICKET_VERB)
        async with self._open(exchange) as session:
            link = await exchange.switch(name)
            accepting: AbstractAsyncContextManager[ClientStreams | None]
            if exchange.upgrade == "spdy":
                timeout = self.settings.stream_creation_timeout
                accepting = channels.accept_spdy(session, link, version, timeout)
            else:
                accepting = channels.accept_websocket(session, link, version)
            async with accepting as streams:
                if streams and isinstance(verb, verbs.HandoffVerb):
                    request = replace(asked, command=verb.command)
                    await self.handoffs.issue(session, request, exchange.grant, pod, container)
                elif streams:
                    target = pod, container, verb, exchange.grant
                    self.commands.start_soon(self._attach, session, streams, *target)

    async def _describe(self, exchange: Exchange, pod: Pod) -> None:
        node = self.runtime.node_name or self.settings.node_name
        exchange.describe(node=node, pod_uid=uid_of(pod))
        await self.people.identify(exchange)

    @asynccontextmanager
    async def _open(self, exchange: Exchange) -> AsyncIterator[Session]:
        async with self.sessions.open(exchange.request) as session:
            with self.people.reviewing(session, exchange.grant):
                yield session

    def _check_command(self, exchange: Exchange, *, under_kubelet: bool) -> verbs.Verb | None:
        """Returns the built-in command that it is, if any."""
        command = exchange.request.command
        check_command(command)
        if not self.settings.has_builtins(under_kubelet=under_kubelet):
            return None
        if verb := verbs.parse(command):
            exchange.describe(job=verb.job)
        return verb

    async def _attach(
        self,
        session: Session,
        streams: ClientStreams,
        pod: Pod,
        container: Container,
        verb: verbs.Verb | None,
        grant: Grant,
    ) -> None:
        """Run the session's attachment, which outlives its connection."""
        request = session.request
        framing: ClientFraming = StockFraming(session, streams)
        if isinstance(verb, verbs.Mistake):
            session.fail(verb.message)
            return
        if request.verb == "attach":
            context = "error attaching to container"
            find = partial(self._find_container, session, pod, container)
        elif isinstance(verb, verbs.ConnectVerb | verbs.ListenVerb):
            context = request.command[0]
            find = partial(self._prepare_tunnel, session, pod, container, verb)
        elif verb is None or (isinstance(verb, verbs.RunVerb) and not verb.job):
            context = "error executing command in container"
            if verb is None and is_builtin(request.command):
                context = _BUILTINS_ARE_OFF
            find = partial(self._prepare_exec, framing, pod, container, verb)
        else:
            check = partial(grant.check_job, request)
            builtin = BuiltinCommand(verb, session, pod, container, self.jobs, self.settings, check)
            context, framing = request.command[0], builtin.framing(streams)
            find = partial(builtin.carry_out, framing)
        with ExitStack() as busy:
            busy.enter_context(self.sessions.delaying_shutdown())
            await Attachment(framing, context, self.settings, self.sink, busy.close).run(find)

    async def _find_container(self, session: Session, pod: Pod, container: Container) -> Attachable:
        opening = partial(join_container, self.runtime, pod, container, session.request.stdio)
        return Attachable(kind="container", open=opening, has_terminal=container.tty)

    async def _prepare_exec(
        self, framing: ClientFraming, pod: Pod, container: Container, verb: verbs.RunVerb | None
    ) -> Attachable:
        request, options = framing.session.request, ExecOptions()
        command = request.command
        if verb:
            verb.check_pod(pod)
            command, options = verb.command, verb.options
        stdio = replace(request.stdio, size=await framing.first_size())
        target = self.runtime, self.settings, pod, container
        return Attachable(
            kind="exec",
            open=partial(start_process, *target, command, stdio, options),
            has_terminal=stdio.tty,
            size=stdio.size,
            timeout=options.timeout,
        )

    async def _prepare_tunnel(
        self,
        session: Session,
        pod: Pod,
        container: Container,
        verb: verbs.ConnectVerb | verbs.ListenVerb,
    ) -> Attachable:
        verb.check_pod(pod)
        if (stdio := session.request.stdio).tty or not (stdio.stdin and stdio.stdout):
            raise StreamError("a tunnel needs stdin and stdout; use streamsrv port-forward")
        is_running = partial(self._is_running, pod, container)
        side = PodSide(self.runtime, pod, container, is_running, session.budget)
        opening = partial(side.listen, verb.port)
        if isinstance(verb, verbs.ConnectVerb):
            opening = partial(side.connect, verb.host, verb.port, udp=verb.udp)
        return Attachable(kind="built-in", open=opening)

    def _is_running(self, pod: Pod, container: Container) -> bool:
        """Whether that very run of the container still is."""
        now = self.index.get(pod.namespace, pod.name)
        run = now.container(container.name) if now and now.uid == pod.uid else None
        if not run or run.state != "running":
            return False
        return (run.id, run.restart_count) == (container.id, container.restart_count)

    async def run(self, exchange: Exchange, pod: Pod, container: Container) -> None:
        await self._describe(exchange, pod)
        verb, argv = self._check_command(exchange, under_kubelet=False), exchange.request.command
        if isinstance(verb, verbs.HandoffVerb):
            raise Refused(400, f"{argv[0]} needs an exec")
        async with self._open(exchange) as session:
            gathered = channels.GatheredOutput(session)
            target = pod, container, verb, exchange.grant
            self.commands.start_soon(self._attach, session, gathered.streams, *target)
            outcome = await session.wait()
            await session.wait_audited()
            match outcome, gathered.take():
                case Exited(0), output:
                    await exchange.respond(200, output, JSON)
                case Exited(code), output:
                    why = f"command '{' '.join(argv)}' exited with {code}: "
                    await exchange.respond(500, why.encode(errors="replace") + output)
                case Failed(why), _:
                    await exchange.respond(500, why.encode(errors="replace"))

    async def port_forward(self, exchange: Exchange, pod: Pod, ports: Sequence[int]) -> None:
        await self._describe(exchange, pod)
        exchange = as_upgrade(exchange)
        if exchange.upgrade == "spdy":
            name = negotiate_spdy(exchange, [portforward.SPDY_VERSION], portforward.SPDY_VERSION)
        else:
            channel_versions = portforward.CHANNEL_VERSIONS if ports else {}
            name = negotiate_websocket(exchange, [portforward.TUNNEL, *channel_versions])
        exchange.describe(ports=ports)
        async with self._open(exchange) as session:
            link = await exchange.switch(name)
            forwarder = Forwarder(session, self.runtime, pod, self.settings)
            if exchange.upgrade == "spdy" or name == portforward.TUNNEL:
                kind = TunnelledSpdyConnection if name == portforward.TUNNEL else SpdyConnection
                await forwarder.serve_spdy(kind(link, client=False))
            else:
                framing = portforward.CHANNEL_VERSIONS[name]
                connection = WebSocketConnection(link, framing, client=False)
                await forwarder.serve_channels(connection, ports)

    async def logs(
        self, exchange: Exchange, pod: Pod, container: Container, options: LogOptions
    ) -> None:
        def is_running() -> bool:
            return not options.previous and self._is_running(pod, container)

        async def send_log(session: Session, send: Callable[[bytes], Awaitable[None]]) -> None:
            await LogSender(session, self._log_readers, files, options, is_running, send).run()

        await self._describe(exchange, pod)
        async with aclosing(await self._open_log(pod, container, options)) as files:
            if isinstance(exchange, PlainExchange):
                async with self._open(exchange) as session:
                    await exchange.start_body("text/plain")
                    await send_log(session, exchange.send)
                    if isinstance(session.outcome, Completed):
                        with trio.move_on_after(session.close_timeout):
                            await exchange.end_body()
                return
            exchange = as_upgrade(exchange)
            if exchange.upgrade == "spdy":
                raise Refused(400, "logs are served over plain HTTP or WebSocket, not SPDY")
            name = negotiate_websocket(exchange, _LOG_FRAMINGS)
            async with self._open(exchange) as session:
                link = await exchange.switch(name)
                connection = LogConnection(link, _LOG_FRAMINGS[name], client=False)
                session.end_with(connection)
                async with connection.running():
                    (channel := connection.open_channel(0)).write(b"")
                    await send_log(session, channel.send_all)
                    if isinstance(session.outcome, Failed):
                        why = session.outcome.message
                        connection.close_frame = websocket.Close(websocket.INTERNAL_ERROR, why)
                    await session.close(connection)

    async def _open_log(self, pod: Pod, container: Container, options: LogOptions) -> LogFiles:
        where = f'container "{container.name}" in pod "{pod.name}"'
        if not (path := await self.runtime.log_file(pod, container, options.previous)):
            if options.previous:
                raise Refused(400, f"previous terminated {where} not found")
            raise Refused(400, f"{where} is waiting to start: {container.reason}")
        try:
            return await LogFiles.open(path, options.follow)
        except OSError as error:
            raise StreamError(f"cannot open the log {path}: {error.strerror}") from None
