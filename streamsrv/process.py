"""A running command, whether a runtime started it or a server far away."""

from abc import ABC, abstractmethod

import trio

from .protocols.remotecommand import TerminalSize


class Process(ABC):
    """A stream that was not asked for is None. With a terminal, all output is on `stdout`."""

    stdin: trio.abc.SendStream | None = None  # closing it is EOF for the command
    stdout: trio.abc.ReceiveStream | None = None
    stderr: trio.abc.ReceiveStream | None = None

    @abstractmethod
    async def wait(self) -> int:
        """The exit code, 128+N for signal N. Raises `StreamError` if there is none to give."""

    async def resize(self, size: TerminalSize) -> None:  # noqa: B027
        """Set the size of the terminal, if there is one."""

    def send_signal(self, signal: int) -> None:  # noqa: B027
        """Signal the command's process group, if that is possible and it still runs."""
