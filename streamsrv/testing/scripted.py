"""The runtime behind `FakeCluster`: it runs nothing, and answers each call from a script."""

import logging
import shlex
import socket
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing, suppress
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from signal import SIGWINCH
from typing import TypeVar

import trio

from streamsrv.client.lines import as_bytes
from streamsrv.client.output import Result
from streamsrv.common.errors import StreamError
from streamsrv.common.options import ExecOptions
from streamsrv.common.pods import Container, Pod
from streamsrv.common.process import Process
from streamsrv.common.tasks import STREAM_GONE, background
from streamsrv.common.threads import in_thread
from streamsrv.protocols.remotecommand import Stdio
from streamsrv.server.runtime.base import Runtime
from streamsrv.wire.transport.sockets import SocketLink
from .scripts import Call, Script

logger = logging.getLogger("streamsrv")
T = TypeVar("T")

# The client's link, for a script that drops it. A command's task inherits it from its connection.
current_link: ContextVar[SocketLink] = ContextVar("current_link")


class ScriptedRuntime(Runtime):
    """Answers each call from the newest script that fits, and records it in `calls`.

    `FakeCluster` owns it and runs it in the server's thread. The test's thread only adds to
    `added_pods`, `scripts` and `logs`, and reads `calls`, so no lock is needed.
    """

    def __init__(self) -> None:
        self.added_pods: dict[tuple[str, str], Pod] = {}  # by namespace and name
        self.scripts: list[Script] = []
        self.logs: dict[tuple[str, str, str, bool], Path] = {}  # also by container and `previous`
        self.calls: list[Call] = []

    async def pods(self) -> Sequence[Pod]:
        return list(self.added_pods.values())

    def exec(
        self, pod: Pod, container: Container, command: Sequence[str], stdio: Stdio
    ) -> AbstractAsyncContextManager[Process]:
        return self.exec_with(pod, container, command, stdio, ExecOptions())

    def exec_with(
        self,
        pod: Pod,
        container: Container,
        command: Sequence[str],
        stdio: Stdio,
        options: ExecOptions,
    ) -> AbstractAsyncContextManager[Process]:
        options = replace(options, allow_root=False)  # the script sees what the client gave
        call = Call(pod.namespace, pod.name, container.name, list(command), options=options)
        return self._play(call, stdio, f"the command {shlex.join(command)} in")

    def attach(
        self, pod: Pod, container: Container, stdio: Stdio
    ) -> AbstractAsyncContextManager[Process]:
        call = Call(pod.namespace, pod.name, container.name, [], kind="attach")
        return self._play(call, stdio, "attaching to")

    async def log_file(self, pod: Pod, container: Container, previous: bool) -> Path | None:
        return self.logs.get((pod.namespace, pod.name, container.name, previous))

    @asynccontextmanager
    async def dial(self, pod: Pod, port: int) -> AsyncIterator[trio.abc.HalfCloseableStream]:
        call = Call(pod.namespace, pod.name, "", [], kind="forward", port=port)
        if not (script := self._answer(call)):
            raise ConnectionRefusedError(None, f"no script for the port {port} of {pod.name}")
        with socket.create_server(("127.0.0.1", 0)) as listener:  # only TCP can be reset
            near = SocketLink(socket.create_connection(listener.getsockname()))
            far = listener.accept()[0]

        async def serve(served: trio.Event) -> None:
            await _serve_port(script, call, far)
            served.set()

        with closing(near):
            async with background() as nursery:
                served = trio.Event()
                nursery.start_soon(serve, served)
                yield near
                near.close()
                with trio.move_on_after(1):  # so that `Call.stdin` gets the last bytes
                    await served.wait()

    def _answer(self, call: Call) -> Script | None:
        self.calls.append(call)
        return next((script for script in reversed(self.scripts) if script.fits(call)), None)

    @asynccontextmanager
    async def _play(self, call: Call, stdio: Stdio, what: str) -> AsyncIterator[Process]:
        call.tty = stdio.tty
        if not (script := self._answer(call)):
            raise StreamError(f"no script for {what} {call.pod}")
        async with background() as nursery:
            process = _ScriptedProcess(script, call, stdio)
            nursery.start_soon(process.run)
            yield process


async def _call_function(function: Callable[[T], object], argument: T) -> object:
    try:
        return await in_thread(function, argument, abandon=True)
    except Exception as error:
        logger.exception("a script's function has raised")
        raise StreamError(f"the script's function has raised {error!r}") from None


async def _serve_port(script: Script, call: Call, sock: socket.socket) -> None:
    """Be the pod's end of one connection, and close `sock`."""
    link = SocketLink(sock)
    with closing(link), suppress(*STREAM_GONE):
        await trio.sleep(script.delay)
        if script.port_function:
            sock.setblocking(True)
            try:
                await _call_function(script.port_function, sock)
            except StreamError:
                link.abort()
            finally:
                with suppress(OSError):  # wakes a function that is being abandoned
                    sock.shutdown(socket.SHUT_RDWR)
            return
        await link.send_all(script.result.stdout)
        if script.drop:
            while link.has_undelivered():
                await trio.sleep(0.01)  # the kernel has no event for it
            link.abort()
            return
        await link.send_eof()
        async for data in link:
            call.stdin += data


class _ScriptedStdin(trio.abc.SendStream):
    """A scripted command's stdin, which is appended to `Call.stdin`."""

    def __init__(self, call: Call) -> None:
        self.ended = trio.Event()
        self._call = call

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        self._call.stdin += data
        await trio.lowlevel.checkpoint()

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.checkpoint()

    async def aclose(self) -> None:
        self.ended.set()


class _ScriptedOutput(trio.abc.ReceiveStream):
    """A scripted command's output. It comes in one piece, as some clients decode each message."""

    def __init__(self, is_ready: trio.Event) -> None:
        self.data = b""
        self.ended = trio.Event()
        self._is_ready = is_ready

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        await self._is_ready.wait()
        size = max_bytes or len(self.data)
        data, self.data = self.data[:size], self.data[size:]
        if not data:
            self.ended.set()
        return data

    async def aclose(self) -> None:
        self.ended.set()


class _ScriptedProcess(Process):
    """One execution of a script, for which its owner runs `run` in a task.

    It exits once its output is read and, if asked, its stdin has ended. Any signal ends it.
    """

    stdin: _ScriptedStdin | None
    stdout: _ScriptedOutput | None
    stderr: _ScriptedOutput | None

    def __init__(self, script: Script, call: Call, stdio: Stdio) -> None:
        self._script = script
        self._call = call
        self._is_ready, self._exited = trio.Event(), trio.Event()
        self._running = trio.CancelScope()
        self._ending: int | StreamError = 0
        self.stdin = _ScriptedStdin(call) if stdio.stdin else None
        self.stdout = _ScriptedOutput(self._is_ready) if stdio.stdout else None
        self.stderr = _ScriptedOutput(self._is_ready) if stdio.stderr else None

    async def run(self) -> None:
        with self._running:
            try:
                self._ending = await self._act()
            except StreamError as error:
                self._ending = error
        self._is_ready.set()
        self._exited.set()

    async def _act(self) -> int:
        script, result = self._script, self._script.result
        await trio.sleep(script.delay)
        if script.function:
            if self.stdin and not self._call.tty:
                await self.stdin.ended.wait()
            result = _as_result(await _call_function(script.function, self._call))
        if self.stdout:
            self.stdout.data = result.stdout + result.stderr if self._call.tty else result.stdout
        if self.stderr:
            self.stderr.data = result.stderr
        self._is_ready.set()
        for stream in (self.stdout, self.stderr, script.wait_for_stdin and self.stdin):
            if stream:
                await stream.ended.wait()
        if script.drop:
            with suppress(OSError):
                # Close TCP without closing TLS, as a failing proxy would. The output was sent.
                socket.socket.shutdown(current_link.get().socket, socket.SHUT_WR)
            raise StreamError("the script dropped the link")
        return result.exit_code

    async def wait(self) -> int:
        await self._exited.wait()
        if isinstance(self._ending, StreamError):
            raise self._ending
        return self._ending

    def send_signal(self, signal: int) -> None:
        if not (self._exited.is_set() or self._running.cancel_called or signal == SIGWINCH):
            self._ending = 128 + signal
            self._running.cancel()


def _as_result(returned: object) -> Result:
    if isinstance(returned, Result):
        return Result(returned.exit_code, as_bytes(returned.stdout), as_bytes(returned.stderr))
    if returned is None or isinstance(returned, bytes | str):
        return Result(0, as_bytes(returned), b"")
    raise StreamError(f"the script's function has returned {returned!r}, not a Result or text")
