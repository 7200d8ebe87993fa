"""Putting lines on the container's own output, without the main process having any part in it."""

import secrets

import trio

from ..protocols.remotecommand import Stdio
from .check import Skip
from .probe import Probe
from .session import Session


class Console:
    """Each line starts with a tag, which tells it from the application's and other checks'."""

    def __init__(self, probe: Probe) -> None:
        if not probe.subject.main:
            raise Skip("needs to write to the output of the container's main process")
        self.main = probe.subject.main
        self.spec, _ = probe.subject.pod.container(probe.target.container)
        self.tag = f"conform-{secrets.token_hex(4)}:".encode()
        self._probe = probe

    def script(self, body: str, descriptor: int = 1) -> str:
        """In `body`, `$tag` is the tag."""
        return f"tag={self.tag.decode()}; {{ {body}; }} >/proc/{self.main.pid}/fd/{descriptor}"

    async def run(self, body: str, *arguments: object, descriptor: int = 1) -> None:
        await self._probe.run(self.script(body, descriptor), *arguments)

    async def say(self, *lines: str, descriptor: int = 1) -> None:
        await self.run('for line; do echo "$tag$line"; done', *lines, descriptor=descriptor)

    async def attach(self, *, stdin: bool = True) -> Session:
        """With the streams that the container has, as `kubectl attach -it` would."""
        probe, spec = self._probe, self.spec
        if spec.stdin_once:
            # Some servers close it even for a client that did not ask for stdin.
            raise Skip("with stdinOnce, an attach may end the main process's input")
        stdio = Stdio(stdin and spec.stdin, stderr=not spec.tty, tty=spec.tty)
        session = await probe.session(probe.target.command_path(None, stdio), stdio)
        # No message says when an attach has taken hold, so write until something comes through.
        knock = f"knock {probe.trace.connections}"
        heard = self.tag + knock.encode()
        while heard not in session.stdout:
            await self.say(knock)
            with trio.move_on_after(0.5):
                await session.wire.until(lambda: heard in session.stdout, "the container's output")
        return session

    def lines(self, output: bytes | bytearray) -> list[bytes]:
        """Our whole lines in `output`, without their tags."""
        parts = bytes(output).split(self.tag)[1:]
        lines = [part.partition(b"\n")[0] for part in parts if b"\n" in part]
        return [line.removesuffix(b"\r") for line in lines] if self.spec.tty else lines
