"""For the checks of streamsrv's built-in commands: a job of one check, and a resumable session."""

import json
import secrets
from typing import Any

import trio

from streamsrv.protocols import resumable
from streamsrv.protocols.remotecommand import Stdio, Stream
from streamsrv.protocols.status import Failed
from .assertions import Skip, require, show
from .probe import INPUT, OUTPUT, Probe
from .probedcommand import ProbedCommand


def need_builtins(probe: Probe) -> None:
    if not probe.testbed.has_builtins:
        raise Skip("the server lacks streamsrv's built-in commands")


def need_options(probe: Probe) -> None:
    need_builtins(probe)
    if not probe.testbed.has_options:
        raise Skip("the server's runtime takes no exec options or signals")


async def expect_refusal(command: ProbedCommand, cause: str) -> str:
    """Expect a failure whose message has `cause` in it, and no output. Returns the message."""
    result = await command.result()
    expected = f"a failure that names {cause}"
    require(isinstance(result, Failed) and cause in result.message, expected, show(result))
    require(not command.stdout, "no output", show(command.stdout))
    assert isinstance(result, Failed)
    return result.message


class ProbedJob:
    """A job that runs `script`, once a check starts it. The final sweep finds it by its name."""

    def __init__(self, probe: Probe, script: str) -> None:
        need_builtins(probe)
        self.name = f"conform-{probe.testbed.mark}-{secrets.token_hex(4)}"
        self.argv = probe.shell(script)
        self._probe = probe
        probe.testbed.has_named_jobs = True

    async def run(self, *flags: str, stdio: Stdio = OUTPUT) -> ProbedCommand:
        words = f"--job={self.name}", *flags, "--", *self.argv
        return await self._probe.builtin("run", *words, stdio=stdio)

    async def feed(self, data: bytes, *flags: str, stdio: Stdio = INPUT) -> ProbedCommand:
        """Run it, and send `data` to its stdin, which stays open."""
        command = await self.run(*flags, stdio=stdio)
        command.send(data)
        return command

    async def finish(self, *flags: str) -> bytes:
        """Run it to its end, and return its stdout."""
        command = await self.run(*flags)
        await command.result()
        return bytes(command.stdout)

    async def ask(self, verb: str, *flags: str, stdio: Stdio = OUTPUT) -> ProbedCommand:
        return await self._probe.builtin(verb, *flags, self.name, stdio=stdio)

    async def listed(self) -> Any:
        """Its entry in `streamsrv:jobs --json`, or None."""
        jobs = json.loads(await self._probe.builtin_output("jobs", "--json"))
        return next((job for job in jobs if job["name"] == self.name), None)

    async def connect(self, *flags: str) -> "ProbedResumable":
        return ProbedResumable(
            await self.run("--resumable", *flags, stdio=INPUT), self._probe.nursery
        )


class ProbedResumable:
    """One connection of `streamsrv:run --resumable`, with the frames that it has received."""

    def __init__(self, command: ProbedCommand, nursery: trio.Nursery) -> None:
        self.command = command
        self.beating = trio.CancelScope()  # cancelling it makes the client fall silent
        self._nursery = nursery
        self.output = {Stream.STDOUT: bytearray(), Stream.STDERR: bytearray()}
        self.messages: list[resumable.Message] = []
        self._decoder = resumable.Decoder(from_server=True)
        self._parsed = 0

    def send(self, message: resumable.Message) -> None:
        self.command.send(resumable.encode(message))

    def hello(self, **fields: Any) -> None:
        hello = resumable.Hello(**{"writer": "conform", "reconnect": 60, **fields})
        self.send(hello)
        self._nursery.start_soon(self._keep_beating, hello)

    async def _keep_beating(self, hello: resumable.Hello) -> None:
        with self.beating:
            while True:
                await trio.sleep(resumable.heartbeat_interval(hello.reconnect))
                self.send(resumable.Ack(hello.stdout, hello.stderr))

    def send_input(self, data: bytes) -> None:
        self.command.send(resumable.encode_data(Stream.STDIN, data))

    def received(self, kind: type[resumable.Message]) -> list[Any]:
        self._parse()
        return [message for message in self.messages if isinstance(message, kind)]

    async def first(self, kind: type[resumable.Message]) -> Any:
        await self.command.until(lambda: self.received(kind), f"a {kind.__name__} frame")
        return self.received(kind)[0]

    async def wait_for(self, text: bytes) -> None:
        def has_arrived() -> bool:
            self._parse()
            return text in self.output[Stream.STDOUT]

        await self.command.until(has_arrived, f"{show(text)} in stdout's frames")

    def _parse(self) -> None:
        data, self._parsed = self.command.stdout[self._parsed :], len(self.command.stdout)
        for frame in self._decoder.receive(data):
            if isinstance(frame, resumable.Data):
                self.output[frame.stream] += frame.data
            else:
                self.messages.append(frame)
