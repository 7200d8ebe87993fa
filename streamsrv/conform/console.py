"""Putting lines on the container's own output, without the main process having any part in it."""

import secrets

from .check import Skip
from .probe import Probe

SCRATCH_LABEL = "streamsrv-conform"


class Console:
    """Each line starts with a tag, which tells it from the application's and other checks'."""

    def __init__(self, probe: Probe) -> None:
        if not probe.subject.main:
            raise Skip("needs to write to the output of the container's main process")
        self.main = probe.subject.main
        self.spec, self.status = probe.subject.pod.container(probe.target.container)
        self.tag = f"conform-{secrets.token_hex(4)}:".encode()
        self._probe = probe

    def need_scratch_pod(self) -> None:
        if self._probe.subject.pod.metadata.labels.get(SCRATCH_LABEL) != "scratch":
            raise Skip(f"floods the log, so it needs the pod label {SCRATCH_LABEL}=scratch")

    def script(self, body: str, descriptor: int = 1) -> str:
        """In `body`, `$tag` is the tag."""
        return f"tag={self.tag.decode()}; {{ {body}; }} >/proc/{self.main.pid}/fd/{descriptor}"

    async def run(self, body: str, *arguments: object, descriptor: int = 1) -> None:
        await self._probe.run(self.script(body, descriptor), *arguments)

    async def say(self, *lines: str, descriptor: int = 1) -> None:
        await self.run('for line; do echo "$tag$line"; done', *lines, descriptor=descriptor)

    def lines(self, output: bytes | bytearray) -> list[bytes]:
        """Our whole lines in `output`, without their tags."""
        parts = bytes(output).split(self.tag)[1:]
        lines = [part.partition(b"\n")[0] for part in parts if b"\n" in part]
        return [line.removesuffix(b"\r") for line in lines] if self.spec.tty else lines
