"""The runtime behind `FakeCluster`: it runs nothing, and answers each command from a script."""

import shlex
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass

import trio

from ..errors import StreamError
from ..pods import Container, Pod
from ..process import Process
from ..protocols.remotecommand import Stdio
from ..runtime.base import Runtime
from ..transport.sockets import SocketLink

# The client's link, for a script that drops it. A command's task inherits it from its connection.
current_link: ContextVar[SocketLink] = ContextVar("current_link")


@dataclass
class Call:
    """A command that a client ran. `stdin` is what has arrived so far."""

    namespace: str
    pod: str
    container: str
    command: list[str]
    stdin: bytes = b""


@dataclass(frozen=True)
class Script:
    """How to answer a command. A `command` or `pod` of None matches any."""

    command: list[str] | None
    pod: str | None
    stdout: bytes
    stderr: bytes
    exit_code: int
    drop: bool
    wait_for_stdin: bool


class ScriptedRuntime(Runtime):
    """Answers each exec from the newest script that matches, and records it in `calls`.

    `FakeCluster` owns it and runs it in the server's thread. The test's thread only appends to
    `added_pods` and `scripts`, and reads `calls`, so no lock is needed.
    """

    def __init__(self) -> None:
        self.added_pods: list[Pod] = []
        self.scripts: list[Script] = []
        self.calls: list[Call] = []

    async def pods(self) -> Sequence[Pod]:
        return list(self.added_pods)

    @asynccontextmanager
    async def exec(
        self, pod: Pod, container: Container, command: Sequence[str], stdio: Stdio
    ) -> AsyncIterator[Process]:
        self.calls.append(call := Call(pod.namespace, pod.name, container.name, list(command)))
        for script in reversed(self.scripts):
            if script.command in (None, call.command) and script.pod in (None, pod.name):
                yield _ScriptedProcess(script, call, stdio)
                return
        raise StreamError(f"no script for the command {shlex.join(command)} in {pod.name}")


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

    def __init__(self, data: bytes) -> None:
        self.ended = trio.Event()
        self._data = data

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        await trio.lowlevel.checkpoint()
        size = max_bytes or len(self._data)
        data, self._data = self._data[:size], self._data[size:]
        if not data:
            self.ended.set()
        return data

    async def aclose(self) -> None:
        self.ended.set()


class _ScriptedProcess(Process):
    """One execution of a script. It exits once its output is read and, if asked, stdin ends."""

    stdin: _ScriptedStdin | None
    stdout: _ScriptedOutput | None
    stderr: _ScriptedOutput | None

    def __init__(self, script: Script, call: Call, stdio: Stdio) -> None:
        self._script = script
        merged = script.stderr if stdio.tty else b""
        self.stdin = _ScriptedStdin(call) if stdio.stdin else None
        self.stdout = _ScriptedOutput(script.stdout + merged) if stdio.stdout else None
        self.stderr = _ScriptedOutput(script.stderr) if stdio.stderr else None

    async def wait(self) -> int:
        for stream in (self.stdout, self.stderr, self._script.wait_for_stdin and self.stdin):
            if stream:
                await stream.ended.wait()
        if self._script.drop:
            with suppress(OSError):
                # Close TCP without closing TLS, as a failing proxy would. The output was sent.
                socket.socket.shutdown(current_link.get().socket, socket.SHUT_WR)
            raise StreamError("the script dropped the link")
        return self._script.exit_code
