"""The interface between the server and whatever runs containers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path

import trio

from streamsrv.common.errors import Unsupported
from streamsrv.common.options import ExecOptions, flag_names
from streamsrv.common.pods import Container, Pod
from streamsrv.common.process import Process
from streamsrv.protocols.remotecommand import Stdio
from .network import Network


class Runtime(ABC):
    """A source of pods that can run commands in them. Only `pods` and `exec` are required.

    The server keeps `run` running for as long as it serves, and calls the other methods, from many
    tasks at once, only after `run` has reported that it started. They are given pods and containers
    that `pods` returned a moment ago. A `StreamError` that they raise is shown to the user; any
    other exception is logged as a bug.
    """

    node_name = ""  # the cluster's name for this node, for the audit log, if the runtime knows it

    @abstractmethod
    async def pods(self) -> Sequence[Pod]:
        """The pods as they are now. Called for each get and list, and about once a second."""

    @abstractmethod
    def exec(
        self, pod: Pod, container: Container, command: Sequence[str], stdio: Stdio
    ) -> AbstractAsyncContextManager[Process]:
        """Start a command. Leaving the block releases its streams, even if it still runs.

        If the start fails and the command may have begun all the same, raise `Unavailable`.
        """

    def exec_with(
        self,
        pod: Pod,
        container: Container,
        command: Sequence[str],
        stdio: Stdio,
        options: ExecOptions,
    ) -> AbstractAsyncContextManager[Process]:
        """Like `exec`. Honour every option that is set, or raise `Unsupported` and run nothing."""
        raise Unsupported(f"this runtime cannot honour {flag_names(options)}")

    def exec_for_job(
        self, pod: Pod, container: Container, command: Sequence[str], stdio: Stdio
    ) -> AbstractAsyncContextManager[Process]:
        """`exec` for a job, which must take signals. Override it if that costs something extra."""
        return self.exec(pod, container, command, stdio)

    def attach(
        self, pod: Pod, container: Container, stdio: Stdio
    ) -> AbstractAsyncContextManager[Process]:
        """Connect to the main process's streams. Leaving the block leaves it running."""
        raise Unsupported("this runtime cannot attach to containers")

    def dial(
        self, pod: Pod, port: int
    ) -> AbstractAsyncContextManager[trio.abc.HalfCloseableStream]:
        """Connect to a port of the pod. Raises `OSError` if nothing listens there."""
        raise Unsupported("this runtime cannot forward ports")

    def _network(self, pod: Pod, container: Container) -> AbstractAsyncContextManager[Network]:
        """For tunnels, which only our own runtimes have."""
        raise Unsupported("this runtime has no tunnels")

    async def log_file(self, pod: Pod, container: Container, previous: bool) -> Path | None:
        """The CRI-format log of the container's latest or previous run. None if there is none."""
        raise Unsupported("this runtime keeps no logs")

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Background work for as long as the server runs. Call `started` once ready to serve."""
        task_status.started()

    async def wait_for_change(self) -> None:
        """Return when the result of `pods` may have changed, so that watches update sooner."""
        await trio.sleep_forever()


class RuntimeWithOptions(Runtime):
    """A runtime that implements `exec_with`, and so needs no `exec` of its own."""

    def exec(
        self, pod: Pod, container: Container, command: Sequence[str], stdio: Stdio
    ) -> AbstractAsyncContextManager[Process]:
        return self.exec_with(pod, container, command, stdio, ExecOptions())
