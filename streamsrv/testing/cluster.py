"""The real server over a scripted runtime, in a thread of its own."""

import tempfile
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import Self

from streamsrv.client.bridge import inside
from streamsrv.client.lines import as_bytes
from streamsrv.client.output import Result
from streamsrv.common.pods import Container, Pod
from streamsrv.common.tasks import background
from streamsrv.protocols import crilog
from streamsrv.server.service.embedded import open_own_worker
from streamsrv.server.service.resources import open_resources
from streamsrv.server.settings import Settings
from streamsrv.wire.transport.accept import accept_forever
from streamsrv.wire.transport.sockets import SocketLink
from .scripted import ScriptedRuntime, current_link
from .scripts import Call, CommandFunction, PortFunction, Script


class FakeCluster:
    """Serves scripted commands, logs and ports to any client, for the length of a `with` block.

    It starts with one pod, `demo`, whose container is `main`. No method is async.
    """

    kubeconfig: Path

    def __init__(self) -> None:
        self._runtime = ScriptedRuntime()
        self._early_logs: dict[tuple[str, str, str, bool], bytes] = {}  # until there is a folder
        self._folder: Path | None = None
        self.add_pod("demo")

    @property
    def calls(self) -> list[Call]:
        """Every exec, attach and forwarded connection so far, scripted or not, oldest first."""
        return list(self._runtime.calls)

    def add_pod(
        self,
        name: str,
        *,
        namespace: str = "default",
        containers: Sequence[str] = ("main",),
        labels: Mapping[str, str] | None = None,
    ) -> None:
        """Add a running pod, whose logs are empty."""
        specs = [Container(container, stdin=True) for container in _words(containers)]
        for spec in specs:
            self._append_log((namespace, name, spec.name, False), b"")
        pod = Pod(name, specs, namespace=namespace, labels=dict(labels or {}))
        self._runtime.added_pods[namespace, name] = pod

    def stop_pod(self, name: str = "demo", *, exit_code: int = 0) -> None:
        """Have a pod's containers exit, which ends the logs that are being followed."""
        for pod in self._pods_named(name):
            ended = [replace(c, state="terminated", exit_code=exit_code) for c in pod.containers]
            stopped = replace(pod, containers=ended, phase="Failed" if exit_code else "Succeeded")
            self._runtime.added_pods[pod.namespace, name] = stopped

    def script(
        self,
        command: Sequence[str] | None = None,
        *,
        pod: str | None = None,
        stdout: str | bytes = b"",
        stderr: str | bytes = b"",
        exit_code: int = 0,
        drop: bool = False,
        wait_for_stdin: bool = False,
        delay: float = 0,
        function: CommandFunction | None = None,
    ) -> None:
        """Say what `command` does in `pod`; None is any. The newest script that fits is used.

        The output comes after `delay` seconds. With `drop`, the link is then cut, and no status is
        sent. With `wait_for_stdin`, the command does not end before its input has. A `function` is
        given the `Call` in a thread, once stdin has ended, and returns a `Result` or the stdout.
        """
        if function and (stdout or stderr or exit_code):
            raise ValueError("a function gives the output and the exit code itself")
        words = None if command is None else _words(command)
        script = Script("exec", pod, _result(exit_code, stdout, stderr), drop, delay, words)
        self._runtime.scripts.append(
            replace(script, wait_for_stdin=wait_for_stdin, function=function)
        )

    def script_attach(
        self,
        *,
        pod: str | None = None,
        container: str | None = None,
        stdout: str | bytes = b"",
        stderr: str | bytes = b"",
        drop: bool = False,
        wait_for_stdin: bool = False,
        delay: float = 0,
    ) -> None:
        """Say what a client that attaches gets. The arguments are as for `script`."""
        script = Script("attach", pod, _result(0, stdout, stderr), drop, delay)
        self._runtime.scripts.append(
            replace(script, container=container, wait_for_stdin=wait_for_stdin)
        )

    def script_logs(
        self,
        text: str | bytes,
        *,
        pod: str = "demo",
        container: str | None = None,
        previous: bool = False,
    ) -> None:
        """Append to the log of a container, by default the first. Followers get it too."""
        for each in self._pods_named(pod):
            if container and not each.container(container):
                raise ValueError(f"the pod {pod} has no container {container}")
            key = each.namespace, pod, container or each.containers[0].name, previous
            self._append_log(key, crilog.encode(time.time_ns(), b"stdout", as_bytes(text)))

    def script_port(
        self,
        port: int,
        *,
        pod: str | None = None,
        response: str | bytes = b"",
        drop: bool = False,
        delay: float = 0,
        function: PortFunction | None = None,
    ) -> None:
        """Have each connection to `port` get `response` and then EOF, or with `drop` a reset.

        A `function` is given the connection's blocking socket in a thread instead.
        """
        if function and (response or drop):
            raise ValueError("a function writes to the socket itself")
        script = Script("forward", pod, _result(0, response, b""), drop, delay, port=port)
        self._runtime.scripts.append(replace(script, port_function=function))

    def _pods_named(self, name: str) -> list[Pod]:
        if pods := [pod for pod in self._runtime.added_pods.values() if pod.name == name]:
            return pods
        raise ValueError(f"there is no pod {name}; see add_pod")

    def _append_log(self, key: tuple[str, str, str, bool], records: bytes) -> None:
        if not self._folder:
            self._early_logs[key] = self._early_logs.get(key, b"") + records
            return
        paths = self._runtime.logs
        path = paths.get(key) or self._folder / f"{len(paths)}.log"
        with path.open("ab") as file:
            file.write(records)
        paths[key] = path

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="streamsrv-")))
            self._folder = folder
            self._runtime.logs.clear()
            for key, records in self._early_logs.items():
                self._append_log(key, records)
            _, self.kubeconfig = stack.enter_context(inside(self._serving(folder)))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._folder = None
        self._stack.close()

    @asynccontextmanager
    async def _serving(self, folder: Path) -> AsyncIterator[Path]:
        """Runs a bare worker, because a script with `drop` needs to reach the client's link."""

        async def serve(link: SocketLink, address: str) -> None:
            current_link.set(link)
            await worker.servers[0].serve(link, address)

        settings = Settings(listen="127.0.0.1:0", state_dir=folder, allow_exec_as="any")
        async with open_resources(settings) as resources:
            await resources.open_all()
            async with open_own_worker(resources, self._runtime) as worker, background() as tasks:
                tasks.start_soon(accept_forever, resources.listeners[0], tasks, serve)
                yield (await resources.announce()).kubeconfig


def _result(exit_code: int, stdout: str | bytes, stderr: str | bytes) -> Result:
    if not 0 <= exit_code <= 255:
        raise ValueError("an exit code is 0 to 255")
    return Result(exit_code, as_bytes(stdout), as_bytes(stderr))


def _words(words: Sequence[str]) -> list[str]:
    if isinstance(words, str):
        raise TypeError(f"expected a list, such as {words.split()}")
    return list(words)
