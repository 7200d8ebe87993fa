"""The routes, sessions and jobs with no socket and no process, so that the clock can be mocked.

Connections are real ones over a link in memory. The test plays the command's part.
"""

import json
from contextlib import asynccontextmanager
from urllib.parse import urlencode

import trio
import trio.testing

from streamsrv import Container, Pod, Process, Runtime, Settings
from streamsrv.certs.contexts import Identity
from streamsrv.common.tasks import background
from streamsrv.protocols.remotecommand import V5, WEBSOCKET_VERSIONS, Stream
from streamsrv.server.api.access import Access
from streamsrv.server.api.app import App
from streamsrv.server.api.exchange import Peer, UpgradeExchange
from streamsrv.server.api.handoff import Handoffs
from streamsrv.server.api.index import PodIndex
from streamsrv.server.api.people import People
from streamsrv.server.api.streaming import Streaming
from streamsrv.server.observe.serverledger import ServerLedger
from streamsrv.server.session.sessions import Sessions
from streamsrv.wire.transport.budget import Budget
from streamsrv.wire.transport.link import Link
from streamsrv.wire.transport.spdy import SpdyConnection
from streamsrv.wire.transport.websocket import WebSocketConnection

OWNER = Identity("owner", (), "issuer")
TRANSPORTS = ["websocket", "spdy"]


class MemoryLink(Link):
    """It has no buffer: a send waits until the other end receives."""

    def __init__(self, stream):
        self.stream = stream

    async def send_all(self, data):
        await self.stream.send_all(data)

    async def receive_some(self, max_bytes=None):
        return await self.stream.receive_some(max_bytes or 65536)

    async def aclose(self):
        await self.stream.aclose()


class MemoryUpgrade(UpgradeExchange):
    user_agent = "test"

    def __init__(self, path, transport, protocol, link):
        headers = {
            "sec-websocket-version": "13",
            "sec-websocket-key": "key",
            "user-agent": self.user_agent,
            "sec-websocket-protocol"
            if transport == "websocket"
            else "x-stream-protocol-version": protocol,
        }
        fields = [(name.encode(), value.encode()) for name, value in headers.items()]
        super().__init__(Peer("memory", OWNER), "GET", path.encode(), fields, transport)
        self._link = link

    async def switch(self, protocol):
        self.answered = True
        return self._link

    async def respond(self, status, body, content_type="", headers=()):
        raise AssertionError(f"refused with {status}: {body}")


class Puppet(Process):
    """A command that does what the test makes it do. Its pipes have no buffer."""

    def __init__(self, stdio):
        self.stdio = stdio
        self.started_at = trio.current_time()
        self.released_at = None
        self.signals = []  # each with its time
        self.exited = trio.Event()
        self.stdin, self.input = trio.testing.lockstep_stream_one_way_pair()
        self.output, self.stdout = trio.testing.lockstep_stream_one_way_pair()

    def exit(self, code, *, close_output=True):
        self._code = code
        self.exited.set()
        if close_output:
            self.output.close()

    async def wait(self):
        await self.exited.wait()
        return self._code

    def send_signal(self, signal):
        self.signals.append((trio.current_time(), signal))


class PuppetRuntime(Runtime):
    def __init__(self):
        self._new, self.made = trio.open_memory_channel(100)
        self.start_time = 0

    async def pods(self):
        return [Pod("pod", [Container("main", stdin=True)])]

    @asynccontextmanager
    async def exec(self, pod, container, command, stdio):
        if self.start_time:
            await trio.sleep(self.start_time)
        self._new.send_nowait(puppet := Puppet(stdio))
        try:
            yield puppet
        finally:
            puppet.released_at = trio.current_time()
            puppet.stdin.close()
            puppet.stdout.close()

    def exec_with(self, pod, container, command, stdio, options):
        return self.exec(pod, container, command, stdio)

    def attach(self, pod, container, stdio):
        return self.exec(pod, container, [], stdio)

    @asynccontextmanager
    async def dial(self, pod, port):
        ours, theirs = trio.testing.lockstep_stream_pair()
        self._new.send_nowait(theirs)
        async with ours:
            yield ours


class Caller:
    """The client of one exec or attach."""

    def __init__(self, connection, link, channels):
        self.connection = connection
        self.cut = link.aclose
        self.channels = channels
        self.stdin = channels.get(Stream.STDIN)

    async def output(self):
        return await read_to_end(self.channels[Stream.STDOUT])

    async def status(self):
        return json.loads(await self.channels[Stream.ERROR].receive_some())


async def read_to_end(stream):
    return b"".join([bytes(data) async for data in stream])


class MemoryAudit:
    """In place of the audit log's queue, whose thread the mock clock would not wait for."""

    def __init__(self):
        self.lines = []
        self.add = self.lines.append

    async def write(self, line):
        self.add(line)

    async def flush(self):
        pass


class Node:
    def __init__(self, settings, nursery, jobs=None):
        self._audit = MemoryAudit()
        ledger = ServerLedger(settings.max_sessions)
        ledger._audit = self._audit
        self.runtime = PuppetRuntime()
        self.sessions = Sessions(ledger, Budget(settings.buffer_budget), settings.idle_timeout)
        self._nursery = nursery
        index, access = PodIndex(self.runtime), Access(settings, OWNER, None)
        people, handoffs = People(settings, None, None), Handoffs(settings, None, index, None)
        streaming = Streaming(
            settings, self.runtime, index, self.sessions, nursery, jobs, None, people, handoffs
        )
        self._app = App(streaming, access, ledger)
        nursery.start_soon(self.sessions.keep_sweeping)

    @property
    def outcomes(self):
        return [json.loads(line.text)["outcome"] for line in self._audit.lines]

    def connect(self, path, transport, protocol):
        async def run():
            async with connection.running(ping=False):
                await connection.ended.wait()

        ours, theirs = map(MemoryLink, trio.testing.lockstep_stream_pair())
        self._nursery.start_soon(self._app.handle, MemoryUpgrade(path, transport, protocol, theirs))
        if transport == "spdy":
            connection = SpdyConnection(ours, client=True)
        else:
            connection = WebSocketConnection(ours, WEBSOCKET_VERSIONS[V5].framing, client=True)
        self._nursery.start_soon(run)
        return connection, ours

    async def call(self, transport, verb="exec", *, stdin=False, tty=False, words="x"):
        command = urlencode({"command": words.split()}, doseq=True)
        path = f"/{verb}/default/pod/main?{command}&output=1&input={stdin:d}&tty={tty:d}"
        connection, link = self.connect(path, transport, V5)
        kinds = [Stream.ERROR, Stream.STDOUT, *[Stream.STDIN] * stdin, *[Stream.RESIZE] * tty]
        if transport == "websocket":
            return Caller(connection, link, {kind: connection.open_channel(kind) for kind in kinds})
        channels = {k: await open_stream(connection, streamtype=k.name.lower()) for k in kinds}
        return Caller(connection, link, channels)

    async def start(self, transport, verb="exec", **options):
        """A client, and the command that it has started."""
        return await self.call(transport, verb, **options), await self.runtime.made.receive()


async def open_stream(connection, **headers):
    await connection.wait_accepted(channel := connection.start_stream(headers))
    return channel


@asynccontextmanager
async def open_node(folder, **settings):
    with trio.fail_after(10 * 3600):
        async with background() as nursery:
            yield Node(Settings(state_dir=folder, **settings), nursery)
