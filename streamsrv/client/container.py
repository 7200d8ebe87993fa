"""One container of a pod, and the commands and built-in commands that run there."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from streamsrv.common.errors import ConfigError, NoExitCode, Refused
from streamsrv.common.options import BUILTIN_PREFIX, ExecOptions, as_flags, is_builtin, job_name
from streamsrv.protocols.remotecommand import Stdio
from streamsrv.wire.remote.command import Explain, RemoteProcess
from streamsrv.wire.remote.conversation import OutputHead, converse
from .failures import NoBuiltins, explain
from .podclient import PodClient, default_container

# A static pod's UID in the API is that of its mirror. This annotation has the one on the node.
_STATIC_POD_UID = "kubernetes.io/config.mirror"
_MAX_ANSWER = 64 * 1024 * 1024


@dataclass(frozen=True)
class PodContainer:
    """A container as the client reaches it. It holds no connection.

    Without a `name` it is the pod's default one, which is looked up only if there are several.
    """

    client: PodClient
    pod: str
    name: str | None
    pod_uid: str = ""  # if set, no job is started in another pod of that name

    async def pinned(self) -> Self:
        """This container, in the pod that has its name now, if the user may get the pod."""
        if self.pod_uid or not (found := await self.client.pod(self.pod)):
            return self
        metadata = found["metadata"]
        uid = uid_on_node(metadata.get("uid", ""), metadata.get("annotations") or {})
        return replace(self, name=self.name or default_container(found), pod_uid=uid)

    @asynccontextmanager
    async def command(
        self, argv: Sequence[str] | None, stdio: Stdio, on_failure: Explain | None = None
    ) -> AsyncIterator[RemoteProcess]:
        """A plain exec in this container, or an attach if `argv` is None."""
        program = argv[0] if argv and not is_builtin(argv) else None
        opening = partial(
            self.client.command,
            argv=argv,
            stdio=stdio,
            explain=on_failure or partial(explain, program, None),
        )
        async with AsyncExitStack() as stack:
            try:
                process = await stack.enter_async_context(opening(self.pod, self.name))
            except Refused as error:
                if self.name or error.status != 400:
                    raise
                if not (name := default_container(await self.client.pod(self.pod))):
                    raise
                process = await stack.enter_async_context(opening(self.pod, name))
            try:
                yield process
            except NoBuiltins:
                self.client.known(self.pod).has_builtins = None
                raise

    def run(
        self, job: str | None, argv: Sequence[str], options: ExecOptions, stdio: Stdio, *flags: str
    ) -> AbstractAsyncContextManager[RemoteProcess]:
        """Exec `streamsrv:run`."""
        words = [f"{BUILTIN_PREFIX}run"]
        if job is not None:
            words.append(f"--job={check_job_name(job)}")
        if self.pod_uid:
            words.append(f"--pod-uid={self.pod_uid}")
        words += [*flags, *as_flags(options), "--", *argv]
        return self.command(words, stdio, partial(explain, next(iter(argv), None), options.workdir))

    def builtin(self, verb: str, *words: str) -> AbstractAsyncContextManager[RemoteProcess]:
        return self.command([BUILTIN_PREFIX + verb, *words], Stdio())

    async def ask(self, verb: str, *words: str) -> tuple[int, bytes]:
        """The exit code and the output of a built-in command."""
        stdout, stderr = OutputHead(_MAX_ANSWER), OutputHead()
        async with self.builtin(verb, *words) as process:
            return await converse(process, None, stdout.add, stderr.add), bytes(stdout)

    async def has_builtins(self) -> bool:
        if (answer := self.client.known(self.pod).has_builtins) is None:
            try:
                answer = b"streamsrv:run" in (await self.ask("help"))[1]
            except (NoBuiltins, NoExitCode) as error:
                if isinstance(error, NoExitCode) and "streamsrv:help" not in str(error):
                    raise
                answer = False
            self.client.known(self.pod).has_builtins = answer
        return answer


def uid_on_node(uid: str, annotations: Mapping[str, str]) -> str:
    return annotations.get(_STATIC_POD_UID) or uid


def check_job_name(name: str) -> str:
    try:
        return job_name(name)
    except ValueError as error:
        raise ConfigError(f"{name!r} cannot be a job's name: {error}") from None
