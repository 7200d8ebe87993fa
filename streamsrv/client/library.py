"""The public client."""

import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Literal

import trio

from ..errors import StreamError
from ..process import Process
from ..protocols.remotecommand import Stdio
from ..tasks import STREAM_GONE
from .cluster import PodClient, default_container
from .config import load_kubeconfig
from .conversation import Reporting, converse
from .wire import Wire


@dataclass(frozen=True, slots=True)
class Result:
    """What a command wrote, and how it ended."""

    exit_code: int
    stdout: bytes
    stderr: bytes


class Client:
    """Runs commands in pods, under trio. It holds no connection, so there is nothing to close.

    The kubeconfig is found as the `streamsrv` command finds it.
    """

    def __init__(
        self,
        kubeconfig: str | os.PathLike[str] | None = None,
        *,
        context: str | None = None,
        namespace: str | None = None,
        transport: Literal["auto", "websocket", "spdy", "h2"] = "auto",
    ) -> None:
        self._cluster = PodClient(load_kubeconfig(kubeconfig, context), namespace, Wire(transport))

    async def run(
        self,
        pod: str,
        command: Sequence[str],
        *,
        container: str | None = None,
        stdin: bytes | None = None,
        max_output: int = 64 * 1024 * 1024,
    ) -> Result:
        """Run a command to its end. Raises `StreamError` if it has no exit code to give."""
        stdout, stderr = bytearray(), bytearray()

        async def gather(output: bytearray, data: bytes | bytearray) -> None:
            if len(stdout) + len(stderr) + len(data) > max_output:
                raise StreamError(f"the output is over max_output, {max_output} bytes")
            output += data

        async def feed(stream: trio.abc.SendStream) -> None:
            try:
                await stream.send_all(stdin or b"")
                await stream.aclose()
            except STREAM_GONE:
                pass  # the status will say whether that was the command's own choice

        stdio = Stdio(stdin=stdin is not None)
        async with self.exec(pod, command, container=container, stdio=stdio) as process:
            code = await converse(process, feed, partial(gather, stdout), partial(gather, stderr))
        return Result(code, bytes(stdout), bytes(stderr))

    @asynccontextmanager
    async def exec(
        self,
        pod: str,
        command: Sequence[str],
        *,
        container: str | None = None,
        stdio: Stdio = Stdio(),  # noqa: B008  # it is frozen
    ) -> AsyncIterator[Process]:
        """Start a command. Read every output that `stdio` asks for, or the command is held up."""
        if isinstance(command, str):
            raise TypeError(f"the command must be a list of words, such as {command.split()}")
        container = container or default_container(await self._cluster.pod(pod))
        async with self._cluster.command(pod, container, command, stdio) as process:
            process.stdout = process.stdout and Reporting(process.stdout, process)
            process.stderr = process.stderr and Reporting(process.stderr, process)
            yield process
