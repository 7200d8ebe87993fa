"""Writing lines to the container's own output, for the checks of attach and logs."""

import secrets

import trio

from streamsrv.protocols.remotecommand import Stdio
from .assertions import Skip
from .probe import Probe
from .probedcommand import ProbedCommand


class TaggedOutput:
    """One check's lines in the stdout and stderr of the container's main process.

    An exec writes them through /proc/PID/fd, so the main process need not cooperate. Each line
    starts with a random tag, which distinguishes it from those of the application and of other
    checks. The constructor skips the check if the survey found no main process to write to.
    """

    def __init__(self, probe: Probe) -> None:
        if not probe.testbed.main:
            raise Skip("needs to write to the output of the container's main process")
        self.main = probe.testbed.main
        self.spec, _ = probe.testbed.pod.container(probe.target.container)
        self.tag = f"conform-{secrets.token_hex(4)}:".encode()
        self._probe = probe

    def script(self, body: str, descriptor: int = 1) -> str:
        """Wrap `body` so that its stdout is the main process's `descriptor`, and `$tag` is set."""
        return f"tag={self.tag.decode()}; {{ {body}; }} >/proc/{self.main.pid}/fd/{descriptor}"

    async def run(self, body: str, *arguments: object, descriptor: int = 1) -> None:
        await self._probe.run(self.script(body, descriptor), *arguments)

    async def write_lines(self, *lines: str, descriptor: int = 1) -> None:
        await self.run('for line; do echo "$tag$line"; done', *lines, descriptor=descriptor)

    async def attach(self, *, stdin: bool = True) -> ProbedCommand:
        """Attach with the streams that the container has, as `kubectl attach -it` does.

        Returns once output is flowing. The protocol has no message for that, so this polls: it
        writes a line every half second until one arrives.
        """
        probe, spec = self._probe, self.spec
        if spec.stdin_once:
            # Some servers close the container's stdin even if the client did not ask for stdin.
            raise Skip("with stdinOnce, an attach may end the main process's input")
        stdio = Stdio(stdin and spec.stdin, stderr=not spec.tty, tty=spec.tty)
        command = await probe.start(probe.target.command(None, stdio))
        line = f"knock {probe.trace.connections}"
        expected = self.tag + line.encode()
        while expected not in command.stdout:
            await self.write_lines(line)
            with trio.move_on_after(0.5):
                await command.until(lambda: expected in command.stdout, "the container's output")
        return command

    def lines(self, output: bytes | bytearray) -> list[bytes]:
        """The complete lines in `output` that have this tag, with the tag removed."""
        parts = bytes(output).split(self.tag)[1:]
        lines = [part.partition(b"\n")[0] for part in parts if b"\n" in part]
        return [line.removesuffix(b"\r") for line in lines] if self.spec.tty else lines
