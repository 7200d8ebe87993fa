"""The client's side of an exec or attach under test, over either transport."""

import trio

from streamsrv.protocols import remotecommand, status
from streamsrv.protocols.errors import ProtocolError
from streamsrv.protocols.remotecommand import Stdio, Stream, TerminalSize
from .assertions import Failure, expect, require, show
from .traced import TracedConnection
from .tracedcommand import TracedCommand


class ProbedCommand(TracedCommand):
    """The streams of one exec or attach, on a connection that a `Probe` owns.

    `stdout`, `stderr` and `error` hold all that has been read so far. Nothing is read in the
    background, only while the check awaits a method here or on `connection`.
    """

    def __init__(self, connection: TracedConnection, stdio: Stdio, requested_at: float) -> None:
        super().__init__(connection)
        if not self.is_spdy:
            self.numbers = {kind: kind.value for kind in Stream}
            connection.names = {kind.value: kind.name.lower() for kind in Stream}
        self.requested_at = requested_at  # the server cannot have started the command earlier
        self._lines_read = 0
        self.expected_streams = self.version.streams(stdio)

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
        return self.connection.data[self.numbers[kind]] if kind in self.numbers else bytearray()

    async def open(self, *kinds: Stream) -> None:
        """Open SPDY streams one at a time, waiting for each reply, as client-go does."""
        for kind in kinds:
            self.requested_at = trio.current_time()
            self.numbers[kind] = await self.spdy.open({"streamtype": kind.name.lower()})

    def send(self, data: bytes, kind: Stream = Stream.STDIN) -> None:
        self.connection.send(self.numbers[kind], data)

    def resize(self, width: int, height: int) -> None:
        self.send(remotecommand.encode_resize(TerminalSize(width, height)), Stream.RESIZE)

    def close_stdin(self) -> None:
        self.need_end_of_stdin()
        self.connection.send_eof(self.numbers[Stream.STDIN])

    async def wait_for(self, text: bytes) -> None:
        await self.until(lambda: text in self.stdout, f"{show(text)} on stdout")

    async def outputs(self, data: bytes) -> None:
        """Expect all stdout so far to be `data`, without waiting for the command to end."""
        await self.until(lambda: len(self.stdout) >= len(data), f"stdout {show(data)}")
        expect("stdout", self.stdout, data)

    async def echoes(self, data: bytes) -> None:
        """Send `data` to a command such as `cat`, and expect it back as its only output."""
        self.send(data)
        await self.outputs(data)

    async def line(self) -> bytes:
        """The next line of stdout, stripped."""
        await self.until(lambda: self.stdout.count(b"\n") > self._lines_read, "a line")
        self._lines_read += 1
        return bytes(self.stdout.split(b"\n")[self._lines_read - 1].strip())

    async def pid(self) -> int:
        """The next line of stdout, as a process id: the script prints it with `echo $$`."""
        line = await self.line()
        if not line.isdigit() or len(line) > 10:
            raise Failure("a process id on stdout", show(line))
        return int(line)

    @property
    def finished(self) -> bool:
        """Whether client-go would have returned: the connection or all its outputs have ended."""
        outputs = {n for k, n in self.numbers.items() if k not in (Stream.STDIN, Stream.RESIZE)}
        return self.connection.is_over or outputs <= self.connection.ended

    async def result(self) -> status.Exited | status.Failed:
        await self.until(lambda: self.finished, "the session to end")
        try:
            return status.decode(bytes(self.error), self.version)
        except ProtocolError:
            seen = show(self.error) if self.error else f"none after {self.connection.summary()}"
            raise Failure("a Status on the error stream", seen) from None

    async def exits(
        self, code: int = 0, *, stdout: bytes | None = None, stderr: bytes | None = None
    ) -> None:
        """Wait for the end, and expect this exit code and, if given, exactly these outputs."""
        if stdout is not None:
            await self.until(lambda: self.finished, f"stdout {show(stdout)}, then the end")
            expect("stdout", self.stdout, stdout)
        expect("the result", await self.result(), status.Exited(code))
        if stderr is not None:
            expect("stderr", self.stderr, stderr)

    async def fails(self) -> None:
        """Wait for the end, and expect a failure that has no exit code."""
        result = await self.result()
        require(isinstance(result, status.Failed), "a failure", show(result))
