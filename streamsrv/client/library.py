"""`Client` and `Result`, the public API for running commands in pods."""

import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal

import trio

from ..errors import StreamError
from ..process import Process
from ..protocols.remotecommand import Stdio
from ..tasks import STREAM_GONE
from .config import load_kubeconfig
from .conversation import CheckedOutput, converse
from .offers import OfferPolicy
from .podclient import PodClient, default_container


@dataclass(frozen=True, slots=True)
class Result:
    """The exit code and the complete output of a finished command."""

    exit_code: int
    stdout: bytes
    stderr: bytes


class Client:
    """Runs commands in pods, under trio. It holds no connection, so there is nothing to close.

    Without `kubeconfig` it looks where the `streamsrv` command does: `$KUBECONFIG`, then
    `~/.kube/config`, then the local server's state folder. The tasks of one trio loop may share
    a client; threads need one each.
    """

    def __init__(
        self,
        kubeconfig: str | os.PathLike[str] | None = None,
        *,
        context: str | None = None,
        namespace: str | None = None,
        transport: Literal["auto", "websocket", "spdy", "h2"] = "auto",
    ) -> None:
        config = load_kubeconfig(kubeconfig, context)
        self._client = PodClient(config, namespace, OfferPolicy(transport))

    async def run(
        self,
        pod: str,
        command: Sequence[str],
        *,
        container: str | None = None,
        stdin: bytes | None = None,
        max_output: int = 64 * 1024 * 1024,
    ) -> Result:
        """Run a command until it exits, and collect its output.

        Raises `StreamError` if the command does not start, if the session ends without an exit
        code, or if stdout and stderr together exceed `max_output` bytes.
        """
        stdout, stderr = bytearray(), bytearray()

        async def gather(output: bytearray, data: bytes | bytearray) -> None:
            if len(stdout) + len(stderr) + len(data) > max_output:
                raise StreamError(f"the output is over max_output, {max_output} bytes")
            output += data

        async def feed(stream: trio.abc.SendStream) -> None:
            with suppress(*STREAM_GONE):  # the command may exit without reading all its input
                await stream.send_all(stdin or b"")
                await stream.aclose()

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
        """Start a command, and disconnect from it when the block ends.

        Read every output that `stdio` asks for: as with pipes, unread output blocks the command.
        """
        if isinstance(command, str):
            raise TypeError(f"the command must be a list of words, such as {command.split()}")
        container = container or default_container(await self._client.pod(pod))
        async with self._client.command(pod, container, command, stdio) as process:
            process.stdout = process.stdout and CheckedOutput(process.stdout, process)
            process.stderr = process.stderr and CheckedOutput(process.stderr, process)
            yield process
