"""The real server over a scripted runtime, in a thread of its own."""

import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Self

import trio

from ..pods import Container, Pod
from ..server.embedded import open_own_worker
from ..server.lifecycle import open_resources
from ..settings import Settings
from ..tasks import background
from ..transport.accept import accept_forever
from ..transport.sockets import SocketLink
from .scripts import Call, Script, ScriptedRuntime, current_link


class FakeCluster:
    """Serves scripted commands to any client, for the length of a `with` block.

    It starts with one pod, `demo`, whose container is `main`. No method is async.
    """

    kubeconfig: Path

    def __init__(self) -> None:
        self._runtime = ScriptedRuntime()
        self.add_pod("demo")

    @property
    def calls(self) -> list[Call]:
        """Every command so far, scripted or not, oldest first."""
        return list(self._runtime.calls)

    def add_pod(
        self, name: str, *, namespace: str = "default", containers: Sequence[str] = ("main",)
    ) -> None:
        """Add a running pod."""
        specs = [Container(container) for container in _words(containers)]
        self._runtime.added_pods.append(Pod(name, specs, namespace=namespace))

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
    ) -> None:
        """Say what `command` does in `pod`; None is any. The newest script that fits is used.

        With `drop`, the link is cut after the output, and no status is sent. With
        `wait_for_stdin`, the command does not end before its input has.
        """
        if not 0 <= exit_code <= 255:
            raise ValueError("an exit code is 0 to 255")
        out, err = (text.encode() if isinstance(text, str) else text for text in (stdout, stderr))
        words = None if command is None else _words(command)
        self._runtime.scripts.append(Script(words, pod, out, err, exit_code, drop, wait_for_stdin))

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="streamsrv-")))
            started: Future[Callable[[], None]] = Future()
            thread = threading.Thread(target=self._run, args=(folder, started), daemon=True)
            thread.start()
            stop = started.result()
            stack.callback(thread.join)
            stack.callback(stop)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _run(self, folder: Path, started: Future[Callable[[], None]]) -> None:
        try:
            trio.run(self._serve, Settings(listen="127.0.0.1:0", state_dir=folder), started)
        except Exception as error:
            if started.done():
                raise
            started.set_exception(error)

    async def _serve(self, settings: Settings, started: Future[Callable[[], None]]) -> None:
        """Runs a bare worker, because a script with `drop` needs to reach the client's link."""

        async def serve(link: SocketLink, address: str) -> None:
            current_link.set(link)
            await worker.https.serve(link, address)

        async with (
            open_resources(settings) as resources,
            open_own_worker(resources, self._runtime) as worker,
            background() as connections,
        ):
            self.kubeconfig = resources.trust.write_kubeconfig()
            token = trio.lowlevel.current_trio_token()
            started.set_result(partial(token.run_sync_soon, connections.cancel_scope.cancel))
            await accept_forever(resources.listeners[0], connections, serve)


def _words(words: Sequence[str]) -> list[str]:
    if isinstance(words, str):
        raise TypeError(f"expected a list, such as {words.split()}")
    return list(words)
