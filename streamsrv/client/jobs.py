"""Named jobs, from the client's side: each action is an exec of a built-in command."""

import json
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal, Self

import msgspec

from streamsrv.common.errors import ConfigError, StreamError, Unsupported
from streamsrv.common.options import ExecOptions, as_flags, job_name
from streamsrv.common.pods import Pod
from streamsrv.protocols import status
from streamsrv.protocols.remotecommand import Stdio
from streamsrv.wire.remote.command import RemoteProcess
from streamsrv.wire.remote.conversation import OutputHead, converse
from .podclient import PodClient
from .podlist import as_pod

NO_BUILTINS = (
    "this pod's node does not run streamsrv, or runs it without --builtins; nothing was run"
)
# A static pod's UID in the API is that of its mirror. This annotation has the one on the node.
_STATIC_POD_UID = "kubernetes.io/config.mirror"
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
    blocked: bool = False  # whether it waits for room in its spool
    user: str = ""  # who has started it
    groups: Sequence[str] = ()
    identity: str = "unknown"  # how that is known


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
    pod_uid: str = ""  # if set, no job is started in another pod of that name

    async def pinned(self) -> Self:
        """These jobs, with the UID that the pod has now, if the user may get the pod."""
        if self.pod_uid or not (found := await self.client.pod(self.pod)):
            return self
        return replace(self, pod_uid=uid_on_node(as_pod(found)))

    def command(
        self, argv: Sequence[str] | None, stdio: Stdio
    ) -> AbstractAsyncContextManager[RemoteProcess]:
        """A plain exec in this container, or an attach if `argv` is None."""
        return self.client.command(self.pod, self.container, argv, stdio)

    @asynccontextmanager
    async def open(
        self, verb: str, words: Sequence[str], stdio: Stdio
    ) -> AsyncIterator[RemoteProcess]:
        """Exec `streamsrv:VERB`. If the node lacks it, the block's error becomes `Unsupported`."""
        try:
            async with self.command([f"streamsrv:{verb}", *words], stdio) as process:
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
        self, job: str | None, command: Sequence[str], options: ExecOptions, *switches: str
    ) -> list[str]:
        """The arguments of `streamsrv:run`."""
        words = [] if job is None else [f"--job={check_job_name(job)}"]
        if self.pod_uid:
            words.append(f"--pod-uid={self.pod_uid}")
        return [*words, *switches, *as_flags(options), "--", *command]


def uid_on_node(pod: Pod) -> str:
    return pod.annotations.get(_STATIC_POD_UID) or pod.uid
