"""What every dialect does once it knows the target: negotiate, admit, upgrade, run the session."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, closing
from dataclasses import replace
from functools import partial

import trio

from .. import limits
from ..errors import Refused, StreamError
from ..pods import Container, Pod
from ..process import Process
from ..protocols import portforward, remotecommand, websocket
from ..protocols.channels import Framing
from ..protocols.errors import ProtocolError
from ..protocols.remotecommand import Stdio
from ..protocols.status import Exited, Failed
from ..runtime.base import Runtime
from ..session import command as commands
from ..session.bridge import Command
from ..session.logfiles import LogFiles
from ..session.logs import LogOptions, LogSender
from ..session.portforward import ChannelForwarder, SpdyForwarder
from ..session.registry import Completed, Sessions
from ..transport.spdy import SpdyConnection, TunnelledSpdyConnection
from ..transport.websocket import LogConnection, WebSocketConnection
from .exchange import JSON, Exchange, PlainExchange
from .index import PodIndex
from .negotiation import as_upgrade, negotiate_spdy, negotiate_websocket

_LOG_FRAMINGS = {"binary.k8s.io": Framing(), "base64.binary.k8s.io": Framing(True), "": Framing()}


def check_stdio(*, stdin: bool, stdout: bool, stderr: bool, tty: bool) -> Stdio:
    stdio = Stdio(stdin, stdout, stderr and not tty, tty)
    if not (stdio.stdin or stdio.stdout or stdio.stderr):
        raise Refused(400, "you must specify at least 1 of stdin, stdout, stderr")
    return stdio


def check_command(command: Sequence[str]) -> None:
    if not command:
        raise Refused(400, "you must specify at least one command for the container")
    if sum(len(word.encode(errors="replace")) + 1 for word in command) > limits.COMMAND:
        raise Refused(413, f"the command is over the limit of {limits.COMMAND} bytes")
    if any("\0" in word for word in command):
        raise Refused(400, "a command cannot contain a NUL byte")


def query_ports(exchange: Exchange, parameter: str) -> list[int]:
    """Only WebSocket channels take their ports from the query."""
    offers = exchange.header_list("sec-websocket-protocol")
    if exchange.upgrade in (None, "spdy") or portforward.TUNNEL in offers:
        return []
    try:
        return portforward.parse_ports(parameter, exchange.query.get(parameter, []))
    except ProtocolError as error:
        raise Refused(400, str(error)) from None


class Streaming:
    def __init__(self, runtime: Runtime, index: PodIndex, sessions: Sessions) -> None:
        self.index = index
        self.sessions = sessions
        self._runtime = runtime

    async def exec(
        self, exchange: Exchange, pod: Pod, container: Container, argv: Sequence[str], stdio: Stdio
    ) -> None:
        check_command(argv)
        start = partial(self._runtime.exec, pod, container, argv)
        await self._serve_command(exchange, Command(stdio, start))

    async def attach(
        self, exchange: Exchange, pod: Pod, container: Container, stdio: Stdio
    ) -> None:
        def start(asked: Stdio) -> AbstractAsyncContextManager[Process]:
            # The container has a terminal or not, whatever the client thinks.
            stderr = asked.stderr and not container.tty
            actual = replace(asked, tty=container.tty, stderr=stderr)
            return self._runtime.attach(pod, container, actual)

        await self._serve_command(exchange, Command(stdio, start, attached_to=container))

    async def _serve_command(self, exchange: Exchange, command: Command) -> None:
        exchange = as_upgrade(exchange)
        if exchange.upgrade == "spdy":
            name = negotiate_spdy(exchange, remotecommand.SPDY_VERSIONS, remotecommand.V1)
            serve, version = (
                commands.serve_spdy,
                remotecommand.SPDY_VERSIONS[name or remotecommand.V1],
            )
        else:
            name = negotiate_websocket(exchange, remotecommand.WEBSOCKET_VERSIONS)
            serve, version = commands.serve_websocket, remotecommand.WEBSOCKET_VERSIONS[name]
        with self.sessions.open(exchange.entry) as session:
            await serve(session, await exchange.switch(name), version, command)

    async def run(
        self, exchange: Exchange, pod: Pod, container: Container, argv: Sequence[str]
    ) -> None:
        check_command(argv)
        command = Command(Stdio(), partial(self._runtime.exec, pod, container, argv))
        with self.sessions.open(exchange.entry) as session:
            match await commands.run_to_end(session, command):
                case Exited(0), output:
                    await exchange.respond(200, output, JSON)
                case Exited(code), output:
                    why = f"command '{' '.join(argv)}' exited with {code}: "
                    await exchange.respond(500, why.encode(errors="replace") + output)
                case Failed(why), _:
                    await exchange.respond(500, why.encode(errors="replace"))

    async def port_forward(self, exchange: Exchange, pod: Pod, ports: Sequence[int]) -> None:
        exchange = as_upgrade(exchange)
        if exchange.upgrade == "spdy":
            name = negotiate_spdy(exchange, [portforward.SPDY_VERSION], portforward.SPDY_VERSION)
        else:
            channel_versions = portforward.CHANNEL_VERSIONS if ports else {}
            name = negotiate_websocket(exchange, [portforward.TUNNEL, *channel_versions])
        exchange.entry.ports = ports
        with self.sessions.open(exchange.entry) as session:
            link = await exchange.switch(name)
            if exchange.upgrade == "spdy" or name == portforward.TUNNEL:
                kind = TunnelledSpdyConnection if name == portforward.TUNNEL else SpdyConnection
                await SpdyForwarder(session, self._runtime, pod).run(kind(link, client=False))
            else:
                framing = portforward.CHANNEL_VERSIONS[name]
                connection = WebSocketConnection(link, framing, client=False)
                await ChannelForwarder(session, self._runtime, pod).run(connection, ports)

    async def logs(
        self, exchange: Exchange, pod: Pod, container: Container, options: LogOptions
    ) -> None:
        def is_running() -> bool:
            now = self.index.get(pod.namespace, pod.name)
            run = now.container(container.name) if now and now.uid == pod.uid else None
            same_run = run and (run.id, run.restart_count) == (
                container.id,
                container.restart_count,
            )
            return bool(run and same_run and run.state == "running" and not options.previous)

        with closing(await self._open_log(pod, container, options.previous)) as files:
            if isinstance(exchange, PlainExchange):
                with self.sessions.open(exchange.entry) as session:
                    await exchange.start_body("text/plain")
                    await LogSender(session, files, options, is_running, exchange.send).run()
                    if isinstance(session.result, Completed):
                        with trio.move_on_after(session.patience):
                            await exchange.end_body()
                return
            exchange = as_upgrade(exchange)
            if exchange.upgrade == "spdy":
                raise Refused(400, "logs are served over plain HTTP or WebSocket, not SPDY")
            name = negotiate_websocket(exchange, _LOG_FRAMINGS)
            with self.sessions.open(exchange.entry) as session:
                link = await exchange.switch(name)
                connection = LogConnection(link, _LOG_FRAMINGS[name], client=False)
                session.follow(connection)
                async with connection.running():
                    (channel := connection.open_channel(0)).write(b"")
                    await LogSender(session, files, options, is_running, channel.send_all).run()
                    if isinstance(session.result, Failed):
                        why = session.result.message
                        connection.close_frame = websocket.Close(websocket.INTERNAL_ERROR, why)
                    await session.close(connection)

    async def _open_log(self, pod: Pod, container: Container, previous: bool) -> LogFiles:
        where = f'container "{container.name}" in pod "{pod.name}"'
        if not (path := await self._runtime.log_file(pod, container, previous)):
            if previous:
                raise Refused(400, f"previous terminated {where} not found")
            raise Refused(400, f"{where} is waiting to start: {container.reason}")
        with trio.move_on_after(0.5):
            while not path.exists():  # in mid-rotation there is no file
                await trio.sleep(0.02)
        try:
            return LogFiles(path.resolve())
        except OSError as error:
            raise StreamError(f"cannot open the log {path}: {error.strerror}") from None
