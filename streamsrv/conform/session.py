"""An exec or attach under examination, over either transport."""

import trio

from ..protocols import remotecommand, status
from ..protocols.errors import ProtocolError
from ..protocols.remotecommand import Stdio, Stream, TerminalSize
from .check import Failure, Skip, expect, show
from .wire import SpdyWire, WebSocketWire, Wire


class Session:
    def __init__(self, wire: Wire, stdio: Stdio, asked_at: float) -> None:
        self.wire = wire
        self.asked_at = asked_at  # the server cannot have started the command any earlier
        self.numbers: dict[Stream, int] = {}
        self._lines_read = 0
        if isinstance(wire, SpdyWire):
            self.version = remotecommand.SPDY_VERSIONS[wire.protocol or remotecommand.V1]
        else:
            self.version = remotecommand.WEBSOCKET_VERSIONS[wire.protocol]
            self.numbers = {kind: kind.value for kind in Stream}
            wire.names = {kind.value: kind.name.lower() for kind in Stream}
        self.expected_streams = self.version.streams(stdio)

    @property
    def spdy(self) -> SpdyWire:
        assert isinstance(self.wire, SpdyWire)
        return self.wire

    @property
    def websocket(self) -> WebSocketWire:
        assert isinstance(self.wire, WebSocketWire)
        return self.wire

    @property
    def stdout(self) -> bytearray:
        return self._received(Stream.STDOUT)

    @property
    def stderr(self) -> bytearray:
        return self._received(Stream.STDERR)

    @property
    def error(self) -> bytearray:
        return self._received(Stream.ERROR)

    def _received(self, kind: Stream) -> bytearray:
        return self.wire.data[self.numbers[kind]] if kind in self.numbers else bytearray()

    async def open(self, *kinds: Stream) -> None:
        """Open SPDY streams one at a time, as Go clients do."""
        for kind in kinds:
            self.asked_at = trio.current_time()
            self.numbers[kind] = await self.spdy.open({"streamtype": kind.name.lower()})

    def send(self, data: bytes, kind: Stream = Stream.STDIN) -> None:
        self.wire.send(self.numbers[kind], data)

    def resize(self, width: int, height: int) -> None:
        self.send(remotecommand.encode_resize(TerminalSize(width, height)), Stream.RESIZE)

    def close_stdin(self) -> None:
        if isinstance(self.wire, WebSocketWire) and not self.version.framing.close_signal:
            raise Skip(f"{self.wire.protocol} cannot tell of the end of stdin")
        self.wire.send_eof(self.numbers[Stream.STDIN])

    async def see(self, text: bytes) -> None:
        await self.wire.until(lambda: text in self.stdout, f"{show(text)} on stdout")

    async def echoes(self, data: bytes) -> None:
        """Expect stdout to be `data` so far, with no need for the command to end."""
        await self.wire.until(lambda: len(self.stdout) >= len(data), f"stdout {show(data)}")
        expect("stdout", self.stdout, data)

    async def line(self) -> bytes:
        """The next line of stdout, stripped."""
        await self.wire.until(lambda: self.stdout.count(b"\n") > self._lines_read, "a line")
        self._lines_read += 1
        return bytes(self.stdout.split(b"\n")[self._lines_read - 1].strip())

    async def pid(self) -> int:
        """The next line, which the script has filled with `$$`."""
        if not (line := await self.line()).isdigit() or len(line) > 10:
            raise Failure("a process id on stdout", show(line))
        return int(line)

    @property
    def finished(self) -> bool:
        """Whether a Go client would have returned."""
        outputs = {n for k, n in self.numbers.items() if k not in (Stream.STDIN, Stream.RESIZE)}
        return self.wire.over or outputs <= self.wire.ended

    async def result(self) -> status.Exited | status.Failed:
        await self.wire.until(lambda: self.finished, "the session to end")
        try:
            return status.decode(bytes(self.error), self.version)
        except ProtocolError:
            seen = show(self.error) if self.error else f"none after {self.wire.summary()}"
            raise Failure("a Status on the error stream", seen) from None

    async def exits(self, code: int = 0, *, stdout: bytes | None = None) -> None:
        if stdout is not None:
            await self.wire.until(lambda: self.finished, f"stdout {show(stdout)}, then the end")
            expect("stdout", self.stdout, stdout)
        expect("the result", await self.result(), status.Exited(code))
