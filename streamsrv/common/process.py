"""A running command, as a runtime gives it to the server and the client library to its user."""

from abc import ABC, abstractmethod

import trio

from streamsrv.protocols.remotecommand import TerminalSize


class Process(ABC):
    """The streams and the exit code of a running command.

    The `async with` block that yields it owns it, and releases its streams at the end. A stream
    that was not asked for is None. With a terminal, all output is on `stdout`.
    """

    stdin: trio.abc.SendStream | None = None  # closing it is EOF for the command
    stdout: trio.abc.ReceiveStream | None = None
    stderr: trio.abc.ReceiveStream | None = None
    can_signal = True  # if not, `send_signal` raises `Unsupported`
    uses_toolbox = False

    @abstractmethod
    async def wait(self) -> int:
        """The exit code, 128+N for signal N. Raises `StreamError` if there is none to give."""

    async def resize(self, size: TerminalSize) -> None:  # noqa: B027
        """Set the size of the terminal, if there is one."""

    def send_signal(self, signal: int) -> None:  # noqa: B027
        """Signal the command's process group, if it still runs."""


class ProxyProcess(Process):
    """Passes everything on to another process, whose owner owns this one too."""

    def __init__(self, process: Process) -> None:
        self.stdin, self.stdout, self.stderr = process.stdin, process.stdout, process.stderr
        self._process = process

    async def wait(self) -> int:
        """The exit code, 128+N for signal N. Raises `StreamError` if there is none to give."""
        return await self._process.wait()

    async def resize(self, size: TerminalSize) -> None:
        await self._process.resize(size)

    def send_signal(self, signal: int) -> None:
        self._process.send_signal(signal)
