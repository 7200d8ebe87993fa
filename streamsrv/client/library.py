"""`Client`: the one implementation of the library, which runs under trio."""

import logging
import os
import sys
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    aclosing,
    asynccontextmanager,
)
from dataclasses import replace
from functools import partial, wraps
from typing import Literal, ParamSpec

import trio

from streamsrv.common.errors import ConfigError, Unsupported
from streamsrv.common.options import TIMED_OUT, ExecOptions
from streamsrv.common.pods import Pod
from streamsrv.common.process import Process
from streamsrv.common.values import join_address
from streamsrv.protocols.remotecommand import Stdio
from streamsrv.wire.kubeconfig.loading import load_kubeconfig
from .container import PodContainer, check_job_name, uid_on_node
from .cp.copier import MAX_FILE, Copier
from .cuts import Retries, check_reconnect, despite_cuts
from .failures import NoBuiltins
from .forward.routes import forwarding
from .forward.tunnels import dial_local, listening_in_pod
from .handoff import HandoffClient
from .jobs import JobInfo, describe_jobs
from .lines import as_bytes, as_text, split_lines
from .logs.reading import LogRequest
from .logs.resuming import read_lines
from .offers import OfferPolicy
from .output import MAX_OUTPUT, PodProcess, Result, collect, open_pod_process
from .podclient import PodClient, default_container
from .podlist import as_pod, list_pods
from .shell.shell import Shell, open_shell
from .starting import check_command, checked_path, choose_start, merged_options
from .workloads import Workload

logger = logging.getLogger("streamsrv")

P = ParamSpec("P")
LocalPath = str | os.PathLike[str]

_NO_OPTIONS = ExecOptions()
_OUTPUTS = Stdio()


def _one_by_one(
    batches: Callable[P, AsyncGenerator[list[str], None]],
) -> Callable[P, AsyncGenerator[str, None]]:
    """The other two clients call `__wrapped__`, so that whole batches cross between threads."""

    @wraps(batches)
    async def lines(*args: P.args, **options: P.kwargs) -> AsyncGenerator[str, None]:
        async with aclosing(batches(*args, **options)) as source:
            async for batch in source:
                for line in batch:
                    yield line

    return lines


class Client:
    """Works with pods, under trio. It holds no connection, so there is nothing to close.

    Without `kubeconfig` it looks where the `streamsrv` command does, and in a pod it uses the
    service account. A `pod` is a name, `deploy/NAME` or the like, or a `Pod` from `pods`. With
    `handoff`, the streams of execs go straight to the node, where that offers it.
    """

    def __init__(
        self,
        kubeconfig: LocalPath | None = None,
        *,
        context: str | None = None,
        namespace: str | None = None,
        transport: Literal["auto", "websocket", "spdy", "h2"] = "auto",
        handoff: bool = False,
    ) -> None:
        _check_not_patched()
        config = load_kubeconfig(kubeconfig, context)
        make = partial(HandoffClient, notice=_warn) if handoff else PodClient
        self._client: PodClient = make(config, namespace, OfferPolicy(transport))

    async def pods(
        self,
        selector: str | Mapping[str, str] | None = None,
        *,
        namespace: str | None = None,
        all_namespaces: bool = False,
    ) -> list[Pod]:
        """The pods whose labels match `selector`, such as `"app=web"` or `{"app": "web"}`."""
        if isinstance(selector, Mapping):
            if any(set(",=!()") & set(key + value) for key, value in selector.items()):
                raise ConfigError(f"{dict(selector)} has a character that no label can have")
            selector = ",".join(f"{key}={value}" for key, value in selector.items())
        client = self._client.in_namespace(namespace) if namespace else self._client
        listed = await list_pods(client, selector, everywhere=all_namespaces)
        return [as_pod(pod) for pod in listed["items"]]

    async def run(
        self,
        pod: str | Pod,
        command: Sequence[str],
        *,
        container: str | None = None,
        stdin: bytes | str | None = None,
        workdir: str | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
        max_output: int = MAX_OUTPUT,
        job: str | None = None,
        reconnect: float | None = None,
        options: ExecOptions = _NO_OPTIONS,
    ) -> Result:
        """Run a command until it exits, and collect its output.

        Raises `StreamError` if the command does not start, if the session ends without an exit
        code, or if stdout and stderr together exceed `max_output` bytes. See `exec` for the rest.
        """
        stdio, options = (
            Stdio(stdin=stdin is not None),
            merged_options(options, workdir, env, timeout),
        )
        place = await self._find(pod, container, reconnect)

        async def attempt() -> Result:
            opening = await _start(place, pod, command, stdio, options, job, reconnect)
            began = trio.current_time()
            async with opening as process:
                result = await collect(process, stdin, max_output)
            if result.exit_code != TIMED_OUT or not options.timeout:
                return result
            # No protocol says why a command has exited with that code, so the clock has to.
            took = await _duration(place, job) if job else trio.current_time() - began
            return replace(result, timed_out=took >= options.timeout)

        had_builtins = place.client.known(place.pod).has_builtins
        try:
            return await attempt()
        except NoBuiltins:
            if not had_builtins:
                raise
        return await attempt()  # the pod has been made anew, on a stock node

    @asynccontextmanager
    async def exec(
        self,
        pod: str | Pod,
        command: Sequence[str],
        *,
        container: str | None = None,
        stdio: Stdio = _OUTPUTS,
        workdir: str | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
        job: str | None = None,
        reconnect: float | None = None,
        options: ExecOptions = _NO_OPTIONS,
    ) -> AsyncIterator[PodProcess]:
        """Start a command, and disconnect from it when the block ends.

        After `timeout` seconds the command is ended, with exit code 124. With `job`, it is started
        only if that job does not exist, and outlives the block. With `reconnect`, each cut of up
        to that many seconds is ridden out, and logged.
        """
        options = merged_options(options, workdir, env, timeout)
        place = await self._find(pod, container, reconnect, is_fresh=bool(options))
        opening = await _start(place, pod, command, stdio, options, job, reconnect)
        async with open_pod_process(opening) as process:
            yield process

    @asynccontextmanager
    async def shell(
        self,
        pod: str | Pod,
        *,
        container: str | None = None,
        reconnect: float | None = None,
        options: ExecOptions = _NO_OPTIONS,
    ) -> AsyncIterator[Shell]:
        """Hold one exec, for many commands and file operations. `options` apply to them all."""
        place = await self._find(pod, container, reconnect, is_fresh=bool(options))
        if reconnect is not None:
            place = _of_this_pod(place, pod)
        async with open_shell(place, options, reconnect, _warn) as shell:
            yield shell

    @asynccontextmanager
    async def attach(
        self, pod: str | Pod, *, container: str | None = None, stdio: Stdio = _OUTPUTS
    ) -> AsyncIterator[PodProcess]:
        """Join a container's main process. Leaving the block leaves it running."""
        place = await self._find(pod, container)
        async with open_pod_process(place.command(None, stdio)) as process:
            yield process

    @_one_by_one
    async def logs(
        self,
        pod: str | Pod,
        *,
        container: str | None = None,
        follow: bool = False,
        previous: bool = False,
        tail: int | None = None,
        since: float | None = None,
        timestamps: bool = False,
        reconnect: float | None = None,
    ) -> AsyncGenerator[list[str], None]:
        """Iterate over a log's lines, without their line endings. A cut raises `StreamError`.

        With `follow` it goes on until the container stops. `since` and `reconnect` are in seconds.
        """
        place = await self._find(pod, container, reconnect, is_fresh=True)
        request = LogRequest(
            place.pod, place.name, follow, previous, tail, since, timestamps=timestamps
        )
        async with aclosing(read_lines(place.client, request, reconnect, _warn)) as blocks:
            async for block in blocks:
                yield [*map(as_text, split_lines(block))]

    @asynccontextmanager
    async def forward(
        self,
        pod: str | Pod,
        port: int | str,
        *,
        local_port: int = 0,
        host: str | None = None,
        udp: bool = False,
        container: str | None = None,
    ) -> AsyncIterator[int]:
        """Forward a free port of localhost to the pod's `port`, and give that local port.

        With `host` it leads there, as from `container`. That and `udp` need built-in commands.
        A connection that fails is reset and logged. Leaving the block resets those still open.
        """
        client, workload = self._workload(pod)
        where = join_address(host, port) if host else port
        (route,) = await workload.routes(client, [f"{local_port}:{where}{'/udp' * udp}"])
        async with forwarding(client, workload, container, [route], ["localhost"], _warn) as bound:
            yield bound[0].port

    @asynccontextmanager
    async def reverse_forward(
        self,
        pod: str | Pod,
        local_port: int,
        *,
        remote_port: int = 0,
        host: str = "localhost",
        container: str | None = None,
    ) -> AsyncIterator[int]:
        """Lead a free port of the pod's loopback to `local_port` of `host`, and give that port.

        It needs built-in commands. A cut resets the connections, and ends the block with an error.
        """
        place = await self._find(pod, container)
        dial = partial(dial_local, host, local_port)
        async with listening_in_pod(place, remote_port, dial, _warn) as port:
            yield port

    async def upload(
        self,
        pod: str | Pod,
        source: LocalPath | Sequence[LocalPath],
        target: str,
        *,
        container: str | None = None,
        preserve: bool = True,
        retries: int = 0,
    ) -> None:
        """Copy local files or folders into the container, as `streamsrv cp` does."""
        copier = await self._copier(pod, container, retries)
        await copier.upload(_sources(source), checked_path(target), preserve=preserve)

    async def download(
        self,
        pod: str | Pod,
        source: str | Sequence[str],
        target: LocalPath,
        *,
        container: str | None = None,
        retries: int = 0,
    ) -> None:
        """Copy files or folders out of the container, as `streamsrv cp` does."""
        copier = await self._copier(pod, container, retries)
        await copier.download(_sources(source), checked_path(target))

    async def read_file(
        self,
        pod: str | Pod,
        path: str,
        *,
        container: str | None = None,
        max_bytes: int = MAX_FILE,
        retries: int = 0,
    ) -> bytes:
        """All of a file's contents. Raises `StreamError` if they are over `max_bytes`."""
        return await (await self._copier(pod, container, retries)).read(
            checked_path(path), max_bytes
        )

    async def write_file(
        self,
        pod: str | Pod,
        path: str,
        data: bytes | str,
        *,
        container: str | None = None,
        parents: bool = False,
        retries: int = 0,
    ) -> None:
        """Create or replace a file, atomically. One that is replaced keeps its mode and owner.

        With `parents`, missing folders above it are made.
        """
        copier = await self._copier(pod, container, retries)
        await copier.write(checked_path(path), as_bytes(data), parents=parents)

    async def start_job(
        self,
        pod: str | Pod,
        name: str,
        command: Sequence[str],
        *,
        container: str | None = None,
        options: ExecOptions = _NO_OPTIONS,
    ) -> None:
        """Start a job unless it exists, and return once it has started."""
        check_command(command)
        place = await _of_this_pod(await self._find(pod, container), pod).pinned()
        async with place.run(name, command, options, Stdio(), "--detach") as process:
            await collect(process, None, MAX_OUTPUT)

    async def list_jobs(self, pod: str | Pod, *, container: str | None = None) -> list[JobInfo]:
        """The container's jobs, oldest first."""
        return await describe_jobs(await self._find(pod, container))

    @asynccontextmanager
    async def attach_job(
        self,
        pod: str | Pod,
        name: str,
        *,
        container: str | None = None,
        stdout_offset: int = 0,
        stderr_offset: int = 0,
    ) -> AsyncIterator[PodProcess]:
        """Watch a job's output from these offsets. Read both outputs; `wait` gives its code."""
        offsets = f"--stdout-offset={stdout_offset}", f"--stderr-offset={stderr_offset}"
        place = await self._find(pod, container)
        opening = place.builtin("attach", *offsets, check_job_name(name))
        async with open_pod_process(opening) as process:
            yield process

    async def wait_job(self, pod: str | Pod, name: str, *, container: str | None = None) -> int:
        """Return a job's exit code. Raises `StreamError` if the job has failed."""
        code, _ = await (await self._find(pod, container)).ask("wait", check_job_name(name))
        return code

    async def kill_job(
        self, pod: str | Pod, name: str, *, signal: int | None = None, container: str | None = None
    ) -> None:
        """Signal a job's process group: by default with SIGTERM, and on a terminal also SIGHUP."""
        flags = [] if signal is None else [f"--signal={signal:d}"]
        await (await self._find(pod, container)).ask("kill", *flags, check_job_name(name))

    async def remove_job(self, pod: str | Pod, name: str, *, container: str | None = None) -> None:
        """Remove a finished job and its output, so that its name can be run again."""
        await (await self._find(pod, container)).ask("rm", check_job_name(name))

    async def _copier(self, pod: str | Pod, container: str | None, count: int) -> Copier:
        retries = Retries(count, _warn)
        place = await retries.run(partial(self._find, pod, container))
        return Copier(place.command, _warn, retries=retries)

    async def _find(
        self,
        pod: str | Pod,
        container: str | None,
        reconnect: float | None = None,
        *,
        is_fresh: bool = False,
    ) -> PodContainer:
        """Unless it `is_fresh`, a pod that had one container is not looked at again."""
        if reconnect is not None:
            check_reconnect(reconnect)
            find = partial(self._find, pod, container, is_fresh=is_fresh)
            return await despite_cuts(find, reconnect, _warn)
        client, workload = self._workload(pod)
        name = await workload.pod(client, notice=_inform)
        if not container and (is_fresh or not client.known(name).has_one_container):
            container = default_container(await client.pod(name))
        return PodContainer(client, name, container or None)

    def _workload(self, pod: str | Pod) -> tuple[PodClient, Workload]:
        if isinstance(pod, Pod):
            return self._client.in_namespace(pod.namespace), Workload("pods", pod.name)
        return self._client, Workload.parse(pod)


async def _start(
    place: PodContainer,
    pod: str | Pod,
    command: Sequence[str],
    stdio: Stdio,
    options: ExecOptions,
    job: str | None,
    reconnect: float | None,
) -> AbstractAsyncContextManager[Process]:
    check_command(command)
    if job is not None or reconnect is not None:
        place = _of_this_pod(place, pod)
    return await choose_start(place, command, stdio, options, job, reconnect, _warn)


def _of_this_pod(place: PodContainer, pod: str | Pod) -> PodContainer:
    """A `Pod` means that very pod, and not a later one of its name."""
    if isinstance(pod, Pod):
        return replace(place, pod_uid=uid_on_node(pod.uid, pod.annotations))
    return place


async def _duration(place: PodContainer, job: str) -> float:
    """How long a job has run. This client may have joined it late."""
    for info in await describe_jobs(place):
        if info.name == job and info.finished:
            return (info.finished - info.started).total_seconds()
    return 0


def _check_not_patched() -> None:
    if getattr(sys.modules.get("gevent.monkey"), "saved", None):
        raise Unsupported(
            "gevent has patched this process, and streamsrv needs real sockets and threads; call "
            "it in a process that is not patched, or run the streamsrv command with subprocess"
        )


def _sources(source: LocalPath | Sequence[LocalPath]) -> list[str]:
    if not (sources := [source] if isinstance(source, str | os.PathLike) else source):
        raise ConfigError("there is nothing to copy")
    return [*map(checked_path, sources)]


def _warn(text: str) -> None:
    logger.warning("%s", text)


def _inform(text: str) -> None:
    logger.info("%s", text)
