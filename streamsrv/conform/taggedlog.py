"""Reading and following the container's log, and finding a check's own lines in it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from streamsrv.common.limits import MiB
from streamsrv.wire.remote.http import Response
from .assertions import expect, require, show
from .hints import BUFFERING
from .probe import DECLINED, Probe, ProbeResponse
from .taggedoutput import TaggedOutput

_TAIL_LINES = 200  # the whole log may be huge


def log_path(probe: Probe, **options: object) -> str:
    probe.need_dialect("apiserver", "kubelet")
    return probe.target.path("log", [(name, str(value)) for name, value in options.items()])


async def fetch_log(probe: Probe, **options: object) -> ProbeResponse:
    return await probe.fetch("GET", log_path(probe, **options))


async def read_log(probe: Probe, **options: object) -> bytes:
    """The log's last lines, or as many as `tailLines` says. Any status but 200 is a failure."""
    response = await fetch_log(probe, **{"tailLines": _TAIL_LINES, **options})
    response.expect_status(200)
    return response.body


async def need_logs(probe: Probe) -> None:
    """Skip the check if the server does not serve logs."""
    (await fetch_log(probe, tailLines=1)).skip_on(*DECLINED)


class FollowedLog:
    """The body of a `follow=true` response, which is read only during `wait_for`.

    `TaggedLog.follow` owns the response. After its block, only `log` may be used.
    """

    def __init__(self, probe: Probe, response: Response) -> None:
        self.log = bytearray()
        self._trace = probe.trace
        self._response = response

    async def wait_for(self, text: bytes) -> None:
        self._trace.awaiting = f"{show(text)} in the followed log"
        self._trace.so_far = lambda: f"a log that ends {show(self.log[-80:])}"
        searched = 0
        while self.log.find(text, searched) < 0:
            searched = max(0, len(self.log) - len(text))
            self._trace.hint = BUFFERING
            data = await self._response.receive_some()
            self._trace.hint = ""
            require(data, self._trace.awaiting, "the answer end")
            require(len(self.log) < 64 * MiB, self._trace.awaiting, "64 MiB without it")
            self.log += data


class TaggedLog(TaggedOutput):
    """Tagged lines that a check reads back from the log. `open_log` and `write_log` make one."""

    async def read(self, count: int, **options: object) -> bytes:
        """The end of the log, once it has `count` tagged lines.

        This polls, because the only notification of a new line is `follow`, which is itself under
        test.
        """
        while len(self.lines(log := await read_log(self._probe, **options))) < count:
            self._probe.trace.awaiting = f"{count} new lines in the log"
            self._probe.trace.so_far = lambda: f"a log that ends {show(log[-80:])}"
            await trio.sleep(0.2)
        return log

    @asynccontextmanager
    async def follow(self) -> AsyncIterator[FollowedLog]:
        """Follow the log. The caller must have written the line `old`: this first reads to it."""
        path = log_path(self._probe, follow="true", tailLines=_TAIL_LINES)
        self._probe.trace.hint = BUFFERING  # nginx holds back the headers too
        async with self._probe.request("GET", path) as response:
            self._probe.trace.hint = ""
            expect("the status", response.status, 200)
            followed = FollowedLog(self._probe, response)
            await followed.wait_for(self.tag + b"old")
            yield followed


async def open_log(probe: Probe) -> TaggedLog:
    await need_logs(probe)
    return TaggedLog(probe)


async def write_log(probe: Probe, *lines: str) -> TaggedLog:
    """Write tagged lines, and wait until the log has them."""
    tagged = await open_log(probe)
    await tagged.write_lines(*lines)
    await tagged.read(len(lines))
    return tagged
