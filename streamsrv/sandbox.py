"""A sandbox provider for Inspect (inspect-ai), which finds it under the name `streamsrv`.

Its configuration is the path of a Pod's manifest, from which each sample gets a pod of its own, or
`pod/NAME` or the like for one that exists.
"""

import asyncio
import errno
import logging
import os
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar, overload

from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxUserUnsupportedError,
    sandboxenv,
)

from streamsrv import aio
from streamsrv.client.asynciobridge import call_in_trio
from streamsrv.client.cuts import despite_cuts
from streamsrv.client.failures import NoBuiltins
from streamsrv.client.offers import OfferPolicy
from streamsrv.client.output import OutputTooLong, Result
from streamsrv.client.podclient import PodClient, default_container
from streamsrv.client.shell.shell import as_operand, tool_output
from streamsrv.client.workloads import Workload
from streamsrv.common.documents import load_documents
from streamsrv.common.errors import ConfigError, FileError, NoSuchFile, StreamError, Unsupported
from streamsrv.common.options import ExecOptions
from streamsrv.wire.apiclient import unless
from streamsrv.wire.kubeconfig.loading import load_kubeconfig
from streamsrv.wire.remote.kubeapi import Json, with_query

logger = logging.getLogger("streamsrv")

T = TypeVar("T")

LABEL = "streamsrv/inspect"  # on each pod that is made from a manifest
_RECONNECT = 600
_START_TIMEOUT = 600
_NOT_FOUND = 127
# Inspect's files are written as `open` writes them: through links, and only if they allow it.
_WRITE = 'export LC_ALL=C; mkdir -p "${1%/*}/" && cat >"$1"'
_READ = 'export LC_ALL=C; cat "$1"'


@sandboxenv(name="streamsrv")
class InspectSandbox(SandboxEnvironment):
    """One sample's container. It has a shell for each call that is under way at the same time."""

    def __init__(self, pod: str, container: str | None, *, is_ours: bool) -> None:
        super().__init__()
        self.pod = pod
        self._container = container
        self._is_ours = is_ours
        self._client = aio.Client()
        self._stack = AsyncExitStack()  # it owns the shells
        self._idle: list[aio.Shell] = []
        self._reconnect: float | None = _RECONNECT  # None on a node without built-in commands

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        if not isinstance(config, str):
            raise ConfigError("the sandbox streamsrv needs a Pod's manifest, or pod/NAME")
        if config.endswith((".yaml", ".yml", ".json")):
            manifest = _manifest(await asyncio.to_thread(Path(config).read_bytes), config)
            sandbox = cls(manifest["metadata"]["name"], default_container(manifest), is_ours=True)
        else:
            manifest = None
            sandbox = cls(await _in_cluster(Workload.parse(config).pod), None, is_ours=False)
        try:
            if manifest:
                await _in_cluster(partial(_create, manifest))
            await sandbox._open_first_shell()
        except BaseException:
            await asyncio.shield(sandbox._close())
            raise
        return {"default": sandbox}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            await environment.as_type(cls)._close()

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        """Delete the pod named `id`, or all that were made from manifests in the namespace."""

        async def delete_all(client: PodClient) -> None:
            path = with_query(client.object_path("pods"), {"labelSelector": LABEL})
            for pod in (await client.get_json(path))["items"]:
                if id in (None, pod["metadata"]["name"]):
                    await _delete(pod["metadata"]["name"], client)

        await _in_cluster(delete_all)

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        limits, options = SandboxEnvironmentLimits, {"workdir": cwd, "env": env, "timeout": timeout}
        with _as_inspects(limits.MAX_EXEC_OUTPUT_SIZE_STR):
            try:
                most = limits.MAX_EXEC_OUTPUT_SIZE
                result = await self._run(cmd, user, stdin=input, max_output=most, **options)
            except NoSuchFile as error:
                result = Result(_NOT_FOUND, b"", f"{error}\n".encode(errors="replace"))
        if result.timed_out:
            raise TimeoutError(f"the command did not end within {timeout} s")
        stdout, stderr = (data.decode(errors="replace") for data in (result.stdout, result.stderr))
        return ExecResult(result.exit_code == 0, result.exit_code, stdout, stderr)

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        with _as_inspects(SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR):
            command = ["/bin/sh", "-c", _WRITE, "sh", as_operand(file)]
            tool_output(await self._run(command, user, stdin=contents), file)

    @overload
    async def read_file(
        self, file: str, text: Literal[True] = True, *, user: str | None = None
    ) -> str: ...

    @overload
    async def read_file(
        self, file: str, text: Literal[False], *, user: str | None = None
    ) -> bytes: ...

    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        limits = SandboxEnvironmentLimits
        with _as_inspects(limits.MAX_READ_FILE_SIZE_STR):
            command = ["/bin/sh", "-c", _READ, "sh", as_operand(file)]
            result = await self._run(command, user, max_output=limits.MAX_READ_FILE_SIZE)
            tool_output(replace(result, stdout=b""), file)
        return result.stdout.decode() if text else result.stdout

    async def _run(self, command: list[str], user: str | None, **options: Any) -> Result:
        if user is None:
            async with self._shell() as shell:
                return await shell.run(command, **options)
        # A shell takes its tools from the image's PATH, which must not decide what root runs.
        options |= {"container": self._container, "options": ExecOptions(user=user)}
        try:
            return await self._client.run(self.pod, command, reconnect=self._reconnect, **options)
        except StreamError as error:
            if isinstance(error, Unsupported) or "--user" in str(error):
                raise SandboxUserUnsupportedError(f"cannot run as {user}: {error}") from None
            raise

    @asynccontextmanager
    async def _shell(self) -> AsyncIterator[aio.Shell]:
        opening = self._client.shell(self.pod, container=self._container, reconnect=self._reconnect)
        shell = self._idle.pop() if self._idle else await self._stack.enter_async_context(opening)
        try:
            yield shell
        finally:
            self._idle.append(shell)

    async def _open_first_shell(self) -> None:
        with suppress(NoBuiltins):
            async with self._shell():
                return
        self._reconnect = None
        async with self._shell():
            pass

    async def _close(self) -> None:
        try:
            await self._stack.aclose()
        finally:
            if self._is_ours:
                await _in_cluster(partial(_delete, self.pod))


@contextmanager
def _as_inspects(limit: str) -> Iterator[None]:
    """Turn our errors into those that Inspect shows to a model."""
    try:
        yield
    except OutputTooLong:
        raise OutputLimitExceededError(limit, None) from None
    except FileError as error:
        number = error.errno or errno.EIO
        raise OSError(
            number, os.strerror(number) if error.errno else str(error), error.path
        ) from None


def _manifest(data: bytes, path: str) -> Json:
    match load_documents(data):
        case [{"kind": "Pod", "spec": {"containers": [_, *_]}} as pod]:
            metadata = pod.get("metadata") or {}
            name = f"{str(metadata.get('name') or 'inspect')[:50]}-{secrets.token_hex(5)}"
            labels = (metadata.get("labels") or {}) | {LABEL: "true"}
            return {**pod, "metadata": metadata | {"name": name, "labels": labels}}
    raise ConfigError(f"{path} must hold one Pod, with a container")


async def _in_cluster(call: Callable[[PodClient], Awaitable[T]]) -> T:
    """Make a call that may be repeated, also while the API server is away."""
    config = await asyncio.to_thread(load_kubeconfig)
    client = PodClient(config, None, OfferPolicy(), pod_running_timeout=_START_TIMEOUT)
    return await call_in_trio(
        partial(despite_cuts, partial(call, client), _RECONNECT, logger.warning)
    )


async def _create(manifest: Json, client: PodClient) -> None:
    await unless(409, client.api.create(client.object_path("pods"), manifest))
    await Workload("pods", manifest["metadata"]["name"]).pod(client, default_container(manifest))


async def _delete(name: str, client: PodClient) -> None:
    await unless(
        404, client.api.delete(client.object_path("pods", name), {"gracePeriodSeconds": 1})
    )
