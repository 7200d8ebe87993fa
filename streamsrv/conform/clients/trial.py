"""One run of the client under test, against a server of its own."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import trio

from streamsrv.common.errors import StreamError
from streamsrv.common.limits import MiB
from streamsrv.common.tasks import STREAM_GONE, Notifier
from streamsrv.conform.assertions import Failure, Skip, expect, require, show
from streamsrv.conform.attempt import BoundBody, attempt
from streamsrv.conform.check import Body
from streamsrv.conform.trace import Trace
from streamsrv.protocols.remotecommand import Stream
from streamsrv.wire.remote.upgrade import Transport
from .served import ServedCommand
from .server import ExecRequest, ScriptedServer, ServerIdentity, status_body

COMMAND = ("scripted", "command")

_MAX_OUTPUT = 128 * MiB
_MAX_PIPE = 16 * MiB  # without privileges, a pipe holds 1 MiB
_OUTPUT_AFTER_EXIT = 1  # seconds to wait for a child of the client that holds its output open


class ClientUnderTest:
    """The client's command line, and what all its trials share. The caller owns `folder`."""

    def __init__(self, argv: Sequence[str], folder: Path) -> None:
        self.argv = argv
        self.folder = folder
        self.identity = ServerIdentity.create(folder / "server")
        self.stranger = ServerIdentity.create(folder / "stranger")

    def bind(self, body: Body["Trial"], _: Transport) -> BoundBody:
        return lambda nursery, trace: body(Trial(self, nursery, trace))

    async def survey(self, timeout: float) -> None:
        """Refuse a client that never asks for an exec, or it would pass the checks of failures."""

        async def ask(trial: Trial) -> None:
            await trial.request()

        tried = await attempt(self.bind(ask, "spdy"), timeout)
        if tried.verdict != "pass":
            raise StreamError(f"the client asks for no exec in the pod demo: saw {tried.seen}")


class Trial:
    """The client's process and its server. `attempt` owns the nursery, whose end kills the client.

    A check calls one of `exec`, `request` and `start`, and plays the server. It then judges with
    `ends`, `exits` or `fails`.
    """

    def __init__(self, client: ClientUnderTest, nursery: trio.Nursery, trace: Trace) -> None:
        self.server = ScriptedServer(client.identity, nursery, trace)
        self.stdout, self.stderr = bytearray(), bytearray()
        self.stdout_gate = trio.Lock()  # while a check holds it, the client's stdout is not read
        self.code: int | None = None
        self.trace = trace
        self._client = client
        self._nursery = nursery
        self._changed = Notifier()

    async def start(
        self, stdin: bytes | None = b"", argv: Sequence[str] = COMMAND, *, trusted: bool = True
    ) -> None:
        """Start the client. With `stdin` None, that stays open for `type`."""
        folder = Path(tempfile.mkdtemp(dir=self._client.folder))
        ca = (self._client.identity if trusted else self._client.stranger).ca
        (folder / "kubeconfig").write_bytes(await self.server.start(ca))
        variables = {"KUBECONFIG": str(folder / "kubeconfig"), "KUBECACHEDIR": str(folder)}
        argv = [*self._client.argv, *argv]
        self._process = await self._nursery.start(self._run, argv, os.environ | variables)
        if stdin is not None:
            self._nursery.start_soon(self._feed, stdin)

    async def request_over(
        self, over: Transport | None, stdin: bytes | None = b"", among: Sequence[str] = ()
    ) -> ExecRequest:
        """Start the client, and return the first of its requests that fits.

        Other transports than `over`, and other protocols than those `among`, are refused as an
        older server refuses them. The check is skipped if the client then gives up.
        """
        request = await self.request(stdin)
        while (over and request.transport != over) or (among and request.choose(among) is None):
            await request.refuse(400, status_body(400, "BadRequest", "unable to upgrade"))
            if not (retry := await self.next_request()):
                raise Skip(f"the client does not offer {over or ' or '.join(among)}")
            request = retry
        return request

    async def exec(
        self, stdin: bytes | None = b"", *, over: Transport | None = None, among: Sequence[str] = ()
    ) -> ServedCommand:
        """Start the client, and accept its exec."""
        request = await self.request_over(over, stdin, among)
        command = await request.accept(request.choose(among))
        await command.open()
        if stdin != b"":
            command.number(Stream.STDIN)
        return command

    async def request(
        self, stdin: bytes | None = b"", argv: Sequence[str] = COMMAND
    ) -> ExecRequest:
        """Start the client, and return its first request for an exec."""
        await self.start(stdin, argv)
        if not (request := await self.next_request()):
            raise Failure("a request for an exec", self.summary())
        return request

    async def next_request(self) -> ExecRequest | None:
        """The client's next request for an exec, or None once it has exited."""
        self.trace.awaiting, self.trace.so_far = "the client to ask or exit", self.summary
        with suppress(trio.EndOfChannel):
            return await self.server.execs.receive()
        return None

    async def type(self, data: bytes) -> None:
        with suppress(*STREAM_GONE):
            await self._process.stdin.send_all(data)

    async def until(self, condition: Callable[[], object], expected: str) -> None:
        self.trace.awaiting, self.trace.so_far = expected, self.summary
        while not condition():
            require(self.code is None, expected, self.summary())
            await self._changed.wait()

    async def count_repeats(self) -> int:
        """Wait for the client's exit. Any further exec succeeds; return how many there were."""
        repeats = 0
        while request := await self.next_request():
            repeats += 1
            command = await request.accept()
            await command.open()
            await command.exit()
        return repeats

    async def exits(self, code: int = 0, *, stdout: bytes | None = None) -> None:
        await self.count_repeats()
        require(self.code == code, f"the exit code {code}", self.summary())
        if stdout is not None:
            expect("stdout", self.stdout, stdout)

    async def ends(
        self, command: ServedCommand, code: int = 0, *, stdout: bytes | None = None
    ) -> None:
        """End the session with `code`, and expect the client to exit with it."""
        await command.exit(code)
        await self.exits(code, stdout=stdout)

    async def fails(self, message: bytes = b"") -> None:
        """Expect an exit code other than 0, and `message` on stderr."""
        await self.count_repeats()
        require(self.code, "an exit code other than 0", self.summary())
        require(message in self.stderr, f"{show(message)} on stderr", self.summary())

    def summary(self) -> str:
        state = "a running client" if self.code is None else f"the exit code {self.code}"
        return f"{state}, stdout {show(self.stdout)}, stderr ending {show(self.stderr[-100:])}"

    async def _run(
        self, argv: Sequence[str], env: dict[str, str], task_status: trio.TaskStatus[trio.Process]
    ) -> None:
        pipe = subprocess.PIPE
        process = await trio.lowlevel.open_process(
            argv, stdin=pipe, stdout=pipe, stderr=pipe, env=env, start_new_session=True
        )
        assert process.stdin and process.stdout and process.stderr
        try:
            task_status.started(process)
            async with trio.open_nursery() as readers:
                readers.start_soon(self._collect, process.stdout, self.stdout, self.stdout_gate)
                readers.start_soon(self._collect, process.stderr, self.stderr, trio.Lock())
                await process.wait()
                async with self.stdout_gate:
                    readers.cancel_scope.relative_deadline = _OUTPUT_AFTER_EXIT
            # A client may have grown its pipes, and left more in them than a busy loop has read.
            for left, into in (process.stdout, self.stdout), (process.stderr, self.stderr):
                assert isinstance(left, trio.lowlevel.FdStream)
                with suppress(BlockingIOError):
                    into += os.read(left.fileno(), _MAX_PIPE)
            self.code = process.returncode
            self.server.on_exec.close()
            self._changed.notify()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            with trio.CancelScope(shield=True):
                await process.wait()
                for stream in (process.stdin, process.stdout, process.stderr):
                    await stream.aclose()

    async def _collect(
        self, pipe: trio.abc.ReceiveStream, into: bytearray, gate: trio.Lock
    ) -> None:
        async for data in pipe:
            into += data  # before any wait, which may be cancelled
            async with gate:
                pass
            require(len(into) < _MAX_OUTPUT, "an end to the client's output", self.summary())
            self._changed.notify()

    async def _feed(self, data: bytes) -> None:
        await self.type(data)
        await self._process.stdin.aclose()
