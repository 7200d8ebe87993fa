"""The server's side of one exec. No command runs: the check writes its output and its status."""

from streamsrv.conform.assertions import Skip
from streamsrv.conform.traced import TracedConnection
from streamsrv.conform.tracedcommand import TracedCommand
from streamsrv.protocols import status
from streamsrv.protocols.remotecommand import Stdio, Stream
from streamsrv.wire.transport.sockets import SocketLink


class ServedCommand(TracedCommand):
    """The streams of one exec, on a connection that a `ScriptedServer` owns.

    Call `open` first. As with any `TracedConnection`, nothing is read in the background.
    """

    def __init__(self, connection: TracedConnection, link: SocketLink, stdio: Stdio) -> None:
        super().__init__(connection)
        self.stdio = stdio
        self._link = link

    @property
    def stdin(self) -> bytearray:
        return self.connection.data[self.numbers[Stream.STDIN]]

    async def open(self) -> None:
        """Wait for the client's SPDY streams, or tell a WebSocket client that all is ready."""
        kinds = {kind.name.lower(): kind for kind in self.version.streams(self.stdio)}
        names = self.connection.names
        if not self.is_spdy:
            names |= {kind.value: name for name, kind in kinds.items()}
        await self.until(lambda: kinds.keys() <= {*names.values()}, f"the streams {list(kinds)}")
        self.numbers = {kinds[name]: number for number, name in names.items() if name in kinds}
        if not self.is_spdy and self.stdio.stdout:
            self.connection.send_whole(Stream.STDOUT, b"")

    def number(self, kind: Stream) -> int:
        if kind not in self.numbers:
            raise Skip(f"the client asks for no {kind.name.lower()}")
        return self.numbers[kind]

    def send(self, data: bytes, kind: Stream = Stream.STDOUT) -> None:
        self.connection.send(self.number(kind), data)

    def encode(self, data: bytes, kind: Stream = Stream.STDOUT) -> bytes:
        return self.connection.encode(self.number(kind), data)

    def status(self, code: int) -> bytes:
        return status.encode(status.Exited(code), self.version)

    def need_status(self) -> None:
        if not self.version.status:
            raise Skip(f"{self.connection.protocol or 'no subprotocol'} has no Status")

    async def read_stdin(self) -> bytearray:
        """All of stdin, once the client has ended it."""
        self.need_end_of_stdin()
        number = self.number(Stream.STDIN)
        await self.until(lambda: number in self.connection.ended, "the end of stdin")
        return self.stdin

    async def exit(self, code: int = 0) -> None:
        await self.finish(self.status(code))

    async def finish(self, error_stream: bytes) -> None:
        """Write the error stream, end the session in order, and read until the client closes."""
        if error_stream:
            self.connection.send_whole(self.numbers[Stream.ERROR], error_stream)
        if self.is_spdy:
            for kind in (Stream.STDOUT, Stream.STDERR, Stream.ERROR):
                if kind in self.numbers:
                    self.connection.send_eof(self.numbers[kind])
        await self.close()

    async def close(self) -> None:
        self.connection.send_close()
        await self.connection.until_over("the client to end the connection")
        self.connection.drop()

    async def cut(self, *, reset: bool = False) -> None:
        """Deliver what was sent, and then end the TCP connection with no close frame."""
        await self.connection.outbox.drain()
        if reset:
            self._link.abort()
        else:
            self._link.stop_sending()  # closing with unread input would make a reset
