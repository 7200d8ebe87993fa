"""Named jobs, from the client's side: each action is an exec of a built-in command."""

import json
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

import msgspec

from streamsrv.common.errors import ConfigError, StreamError, Unsupported
from streamsrv.common.options import ExecOptions, as_flags, job_name
from streamsrv.protocols import status
from streamsrv.protocols.remotecommand import Stdio
from streamsrv.wire.remote.command import RemoteProcess

from .conversation import OutputHead, converse
from .podclient import PodClient

NO_BUILTINS = "this pod's node does not run streamsrv, or has --no-builtins; nothing was run"
_MAX_LISTING = 64 * 1024 * 1024
_NO_PROGRAM = re.compile(r"""["`']streamsrv:\w+["`']""")


@dataclass(frozen=True, slots=True)
class JobInfo:
    """A job, as `streamsrv:jobs --json` describes it."""

    name: str
    state: Literal["running", "exited", "failed"]
    command: Sequence[str]
    started: datetime
    finished: datetime | None
    exit_code: int | None
    message: str  # why it has failed
    stdin_bytes: int
    stdout_bytes: int
    stderr_bytes: int


def check_job_name(name: str) -> str:
    try:
        return job_name(name)
    except ValueError as error:
        raise ConfigError(f"{name!r} cannot be a job's name: {error}") from None


def is_unknown_program(error: StreamError) -> bool:
    """Whether a runtime has looked for a built-in command in the container."""
    return bool(_NO_PROGRAM.search(str(error))) and status.shell_code(str(error)) == 127


@dataclass(frozen=True)
class ContainerJobs:
    """The jobs of one container. It holds no connection."""

    client: PodClient
    pod: str
    container: str | None

    @asynccontextmanager
    async def open(
        self, verb: str, words: Sequence[str], stdio: Stdio
    ) -> AsyncIterator[RemoteProcess]:
        """Exec `streamsrv:VERB`. If the node lacks it, the block's error becomes `Unsupported`."""
        argv = [f"streamsrv:{verb}", *words]
        try:
            async with self.client.command(self.pod, self.container, argv, stdio) as process:
                yield process
        except StreamError as error:
            if is_unknown_program(error):
                raise Unsupported(NO_BUILTINS) from None
            raise

    async def ask(self, verb: str, *words: str) -> tuple[int, bytes]:
        """The exit code and the output of a built-in command."""
        stdout, stderr = OutputHead(_MAX_LISTING), OutputHead()
        async with self.open(verb, words, Stdio()) as process:
            return await converse(process, None, stdout.add, stderr.add), bytes(stdout)

    async def has_builtins(self) -> bool:
        try:
            return b"streamsrv:run" in (await self.ask("help"))[1]
        except StreamError as error:
            if isinstance(error, Unsupported) or _NO_PROGRAM.search(str(error)):
                return False
            raise

    async def describe(self) -> list[JobInfo]:
        _, output = await self.ask("jobs", "--json")
        try:
            return msgspec.convert(json.loads(output), list[JobInfo])
        except (ValueError, msgspec.ValidationError):
            raise StreamError("the list of jobs is cut short, or cannot be read") from None


def run_words(
    job: str | None, command: Sequence[str], options: ExecOptions, *, detach: bool = False
) -> list[str]:
    """The arguments of `streamsrv:run`."""
    named = [] if job is None else [f"--job={check_job_name(job)}"]
    return [*named, *as_flags(options), *["--detach"] * detach, "--", *command]
