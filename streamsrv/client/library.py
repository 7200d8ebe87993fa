"""`Client` and `Result`, the public API for running commands in pods."""

import logging
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from signal import SIGTERM
from typing import Literal

import trio

from ..errors import StreamError
from ..options import ExecOptions
from ..process import Process
from ..protocols.remotecommand import Stdio
from ..tasks import STREAM_GONE
from .config import load_kubeconfig
from .conversation import CheckedOutput, converse
from .jobs import ContainerJobs, JobInfo, check_job_name, run_words
from .offers import OfferPolicy
from .podclient import PodClient, default_container
from .reconnecting import check_reconnect, despite_cuts, open_resuming

logger = logging.getLogger("streamsrv")

_NO_OPTIONS = ExecOptions()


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
        job: str | None = None,
        reconnect: float | None = None,
        options: ExecOptions = _NO_OPTIONS,
    ) -> Result:
        """Run a command until it exits, and collect its output.

        Raises `StreamError` if the command does not start, if the session ends without an exit
        code, or if stdout and stderr together exceed `max_output` bytes. See `exec` for `job` and
        `reconnect`.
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
        async with self.exec(
            pod,
            command,
            container=container,
            stdio=stdio,
            job=job,
            reconnect=reconnect,
            options=options,
        ) as process:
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
        job: str | None = None,
        reconnect: float | None = None,
        options: ExecOptions = _NO_OPTIONS,
    ) -> AsyncIterator[Process]:
        """Start a command, and disconnect from it when the block ends.

        Read every output that `stdio` asks for: as with pipes, unread output blocks the command.
        With `job`, the command is started only if that job does not exist, and outlives the block.
        With `reconnect`, each cut of up to that many seconds is ridden out, and logged.
        """
        _check_words(command)
        opening: AbstractAsyncContextManager[Process]
        if reconnect is not None:
            check_reconnect(reconnect)
            jobs = await despite_cuts(partial(self._jobs, pod, container), reconnect, _warn)
            opening = open_resuming(jobs, command, stdio, job, options, reconnect, _warn)
        elif job is not None or options:
            opening = (await self._jobs(pod, container)).open(
                "run", run_words(job, command, options), stdio
            )
        else:
            container = (await self._jobs(pod, container)).container
            opening = self._client.command(pod, container, command, stdio)
        async with opening as process:
            yield _with_checked_outputs(process)

    async def start_job(
        self,
        pod: str,
        name: str,
        command: Sequence[str],
        *,
        container: str | None = None,
        options: ExecOptions = _NO_OPTIONS,
    ) -> None:
        """Start a job unless it exists, and return once it has started."""
        _check_words(command)
        await (await self._jobs(pod, container)).ask(
            "run", *run_words(name, command, options, detach=True)
        )

    async def list_jobs(self, pod: str, *, container: str | None = None) -> list[JobInfo]:
        """The container's jobs, oldest first."""
        return await (await self._jobs(pod, container)).describe()

    @asynccontextmanager
    async def attach_job(
        self,
        pod: str,
        name: str,
        *,
        container: str | None = None,
        stdout_offset: int = 0,
        stderr_offset: int = 0,
    ) -> AsyncIterator[Process]:
        """Watch a job's output from these offsets. Read both outputs; `wait` gives its code."""
        offsets = f"--stdout-offset={stdout_offset}", f"--stderr-offset={stderr_offset}"
        jobs = await self._jobs(pod, container)
        async with jobs.open("attach", [*offsets, check_job_name(name)], Stdio()) as process:
            yield _with_checked_outputs(process)

    async def wait_job(self, pod: str, name: str, *, container: str | None = None) -> int:
        """Return a job's exit code. Raises `StreamError` if the job has failed."""
        code, _ = await (await self._jobs(pod, container)).ask("wait", check_job_name(name))
        return code

    async def kill_job(
        self, pod: str, name: str, *, signal: int = SIGTERM, container: str | None = None
    ) -> None:
        """Signal a job's process group."""
        words = f"--signal={signal:d}", check_job_name(name)
        await (await self._jobs(pod, container)).ask("kill", *words)

    async def remove_job(self, pod: str, name: str, *, container: str | None = None) -> None:
        """Remove a finished job and its output, so that its name can be run again."""
        await (await self._jobs(pod, container)).ask("rm", check_job_name(name))

    async def _jobs(self, pod: str, container: str | None) -> ContainerJobs:
        container = container or default_container(await self._client.pod(pod))
        return ContainerJobs(self._client, pod, container)


def _check_words(command: Sequence[str]) -> None:
    if isinstance(command, str):
        raise TypeError(f"the command must be a list of words, such as {command.split()}")


def _with_checked_outputs(process: Process) -> Process:
    process.stdout = process.stdout and CheckedOutput(process.stdout, process)
    process.stderr = process.stderr and CheckedOutput(process.stderr, process)
    return process


def _warn(text: str) -> None:
    logger.warning("%s", text)
