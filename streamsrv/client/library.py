"""`Client` and `Result`: the one implementation of the library, which runs under trio."""

import logging
import os
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial, wraps
from typing import Literal, ParamSpec

import trio

from streamsrv.common.errors import ConfigError, Refused, StreamError
from streamsrv.common.options import ExecOptions
from streamsrv.common.pods import Pod
from streamsrv.common.process import Process
from streamsrv.common.tasks import STREAM_GONE, background
from streamsrv.protocols.remotecommand import Stdio
from streamsrv.wire.kubeconfig.loading import load_kubeconfig
from streamsrv.wire.remote.conversation import converse
from .cp.copier import Copier
from .cuts import Retries, despite_cuts
from .forward.local import LocalForwarder, listen
from .jobs import ContainerJobs, JobInfo, check_job_name, uid_on_node
from .lines import as_bytes, as_text, split_lines
from .logs.reading import LogRequest
from .logs.resuming import read_lines
from .offers import OfferPolicy
from .output import MAX_OUTPUT, PodProcess, append_within, open_pod_process
from .podclient import PodClient, containers, default_container
from .podlist import as_pod, list_pods
from .resume.reconnecting import check_reconnect
from .starting import choose_start
from .workloads import Workload

logger = logging.getLogger("streamsrv")

P = ParamSpec("P")
LocalPath = str | os.PathLike[str]

_NO_OPTIONS = ExecOptions()
_OUTPUTS = Stdio()
_MAX_REMEMBERED = 10_000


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


@dataclass(frozen=True, slots=True)
class Result:
    """The exit code and the complete output of a finished command."""

    exit_code: int
    stdout: bytes
    stderr: bytes


class Client:
    """Works with pods, under trio. It holds no connection, so there is nothing to close.

    Without `kubeconfig` it looks where the `streamsrv` command does, and in a pod it uses the
    service account. A `pod` is a name, `deploy/NAME` or the like, or a `Pod` from `pods`.
    """

    def __init__(
        self,
        kubeconfig: LocalPath | None = None,
        *,
        context: str | None = None,
        namespace: str | None = None,
        transport: Literal["auto", "websocket", "spdy", "h2"] = "auto",
    ) -> None:
        config = load_kubeconfig(kubeconfig, context)
        self._client = PodClient(config, namespace, OfferPolicy(transport))
        self._with_one_container: set[tuple[str, Workload]] = set()  # pods, by namespace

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
        stdout, stderr = bytearray(), bytearray()

        async def gather(output: bytearray, data: bytes | bytearray) -> None:
            if len(stdout) + len(stderr) + len(data) > max_output:
                raise StreamError(f"the output is over max_output, {max_output} bytes")
            output += data

        async def feed(stream: trio.abc.SendStream) -> None:
            with suppress(*STREAM_GONE):  # the command may exit without reading all its input
                await stream.send_all(as_bytes(stdin))
                await stream.aclose()

        stdio, options = Stdio(stdin=stdin is not None), _merged(options, workdir, env, timeout)
        async with self._open(pod, container, command, stdio, options, job, reconnect) as process:
            code = await converse(process, feed, partial(gather, stdout), partial(gather, stderr))
        return Result(code, bytes(stdout), bytes(stderr))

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
        options = _merged(options, workdir, env, timeout)
        opening = self._open(pod, container, command, stdio, options, job, reconnect)
        async with open_pod_process(opening) as process:
            yield process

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
        place = await self._find(pod, container, reconnect)
        request = LogRequest(
            place.pod, place.container, follow, previous, tail, since, timestamps=timestamps
        )
        async with aclosing(read_lines(place.client, request, reconnect, _warn)) as blocks:
            async for block in blocks:
                yield [*map(as_text, split_lines(block))]

    @asynccontextmanager
    async def forward(
        self, pod: str | Pod, port: int | str, *, local_port: int = 0
    ) -> AsyncIterator[int]:
        """Forward a free port of localhost to the pod's `port`, and give that local port.

        A connection that fails is reset and logged. Leaving the block resets those still open.
        """
        client, workload = self._workload(pod)
        ((local_port, remote),) = await workload.ports(client, [f"{local_port}:{port}"])
        with ExitStack() as stack:
            listeners = [*map(stack.enter_context, listen(["localhost"], local_port))]
            async with background() as nursery:
                forwarder = LocalForwarder(client, workload, nursery, _warn)
                await forwarder.tunnels.prepare()
                for listener in listeners:
                    nursery.start_soon(forwarder.serve, listener, remote, lambda: None)
                yield listeners[0].getsockname()[1]

    async def upload(
        self,
        pod: str | Pod,
        source: LocalPath,
        target: str,
        *,
        container: str | None = None,
        preserve: bool = True,
        retries: int = 0,
    ) -> None:
        """Copy a local file or folder into the container, as `streamsrv cp` does."""
        copier = await self._copier(pod, container, retries)
        await copier.upload(os.fspath(source), _checked(target), preserve=preserve)

    async def download(
        self,
        pod: str | Pod,
        source: str,
        target: LocalPath,
        *,
        container: str | None = None,
        retries: int = 0,
    ) -> None:
        """Copy a file or folder out of the container, as `streamsrv cp` does."""
        copier = await self._copier(pod, container, retries)
        await copier.download(_checked(source), _checked(target))

    async def read_file(
        self,
        pod: str | Pod,
        path: str,
        *,
        container: str | None = None,
        max_bytes: int = 1024 * 1024 * 1024,
        retries: int = 0,
    ) -> bytes:
        """All of a file's contents. Raises `StreamError` if they are over `max_bytes`."""
        whole = bytearray()

        async def add(data: bytes | bytearray) -> None:
            append_within(max_bytes, "max_bytes", whole, data)

        await (await self._copier(pod, container, retries)).download_stream(_checked(path), add)
        return bytes(whole)

    async def write_file(
        self,
        pod: str | Pod,
        path: str,
        data: bytes | str,
        *,
        container: str | None = None,
        retries: int = 0,
    ) -> None:
        """Create or replace a file, atomically. One that is replaced keeps its mode and owner."""
        copier, data = await self._copier(pod, container, retries), as_bytes(data)
        await copier.upload_stream(lambda stdin: stdin.send_all(data), _checked(path))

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
        _check_words(command)
        jobs = await _of_this_pod(await self._find(pod, container), pod).pinned()
        await jobs.ask("run", *jobs.run_words(name, command, options, "--detach"))

    async def list_jobs(self, pod: str | Pod, *, container: str | None = None) -> list[JobInfo]:
        """The container's jobs, oldest first."""
        return await (await self._find(pod, container)).describe()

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
        jobs = await self._find(pod, container)
        opening = jobs.open("attach", [*offsets, check_job_name(name)], Stdio())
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

    @asynccontextmanager
    async def _open(
        self,
        pod: str | Pod,
        container: str | None,
        command: Sequence[str],
        stdio: Stdio,
        options: ExecOptions,
        job: str | None,
        reconnect: float | None,
    ) -> AsyncIterator[Process]:
        _check_words(command)
        async with AsyncExitStack() as stack:
            process: Process | None = None
            if not (container or options) and job is None and reconnect is None:
                process = await self._exec_in_only_container(stack, pod, command, stdio)
            if not process:
                place = await self._find(pod, container, reconnect)
                if job is not None or reconnect is not None:
                    place = _of_this_pod(place, pod)
                opening = await choose_start(place, command, stdio, options, job, reconnect, _warn)
                process = await stack.enter_async_context(opening)
            yield process

    async def _exec_in_only_container(
        self, stack: AsyncExitStack, pod: str | Pod, command: Sequence[str], stdio: Stdio
    ) -> Process | None:
        """Save getting a pod that had one container. If it has more by now, the server refuses."""
        client, workload = self._workload(pod)
        if (key := (client.namespace, workload)) not in self._with_one_container:
            return None
        try:
            opening = client.command(workload.name, None, command, stdio)
            return await stack.enter_async_context(opening)
        except Refused as error:
            if error.status != 400:
                raise
            self._with_one_container.discard(key)
            return None

    async def _copier(self, pod: str | Pod, container: str | None, count: int) -> Copier:
        retries = Retries(count, _warn)
        place = await retries.run(partial(self._find, pod, container))
        return Copier(
            place.client, place.pod, place.container, lambda size: None, _warn, retries=retries
        )

    async def _find(
        self, pod: str | Pod, container: str | None, reconnect: float | None = None
    ) -> ContainerJobs:
        if reconnect is not None:
            check_reconnect(reconnect)
            return await despite_cuts(partial(self._find, pod, container), reconnect, _warn)
        client, workload = self._workload(pod)
        name = await workload.pod(client)
        if not container:
            found = await client.pod(name)
            container = default_container(found)
            if len(containers(found)) == 1 and len(self._with_one_container) < _MAX_REMEMBERED:
                self._with_one_container.add((client.namespace, Workload("pods", name)))
        return ContainerJobs(client, name, container)

    def _workload(self, pod: str | Pod) -> tuple[PodClient, Workload]:
        if isinstance(pod, Pod):
            return self._client.in_namespace(pod.namespace), Workload("pods", pod.name)
        return self._client, Workload.parse(pod)


def _of_this_pod(jobs: ContainerJobs, pod: str | Pod) -> ContainerJobs:
    """A `Pod` means that very pod, and not a later one of its name."""
    return replace(jobs, pod_uid=uid_on_node(pod)) if isinstance(pod, Pod) else jobs


def _merged(
    options: ExecOptions, workdir: str | None, env: Mapping[str, str] | None, timeout: float | None
) -> ExecOptions:
    return replace(
        options,
        workdir=options.workdir if workdir is None else _checked(workdir),
        env={**options.env, **(env or {})},
        timeout=options.timeout if timeout is None else timeout,
    )


def _check_words(command: Sequence[str]) -> None:
    if isinstance(command, str):
        raise TypeError(f"the command must be a list of words, such as {command.split()}")


def _checked(path: LocalPath) -> str:
    if not (text := os.fspath(path)):
        raise ConfigError("a path is empty; write . for the current folder")
    return text


def _warn(text: str) -> None:
    logger.warning("%s", text)
