"""Logs. Other lines may come between ours, since the application goes on writing."""

import base64
import itertools
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import datetime, timedelta

import trio

from ...client.http import Response
from ...limits import MiB
from ..check import REQUIRED, ROBUST, SPDY, WEBSOCKET, Failure, Family, Skip, expect, require, show
from ..console import Console
from ..probe import DECLINED, Answer, Probe
from ..upgrades import expect_status
from ..wire import WebSocketWire

check = Family("logs", SPDY, console=True)

_RECENT = 200  # records; the whole log may be huge
_STAMP = re.compile(rb"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{9}(Z|[+-]\d\d:\d\d) ")


def _path(probe: Probe, **options: object) -> str:
    return probe.target.path("log", [(name, str(value)) for name, value in options.items()])


async def _ask(probe: Probe, **options: object) -> Answer:
    return await probe.ask("GET", _path(probe, **options))


async def _read(probe: Probe, **options: object) -> bytes:
    expect_status(answer := await _ask(probe, **options), 200)
    return answer.body


async def _need_logs(probe: Probe) -> None:
    if (answer := await _ask(probe, tailLines=1)).status in DECLINED:
        raise Skip(f"the server declines: {answer}")


async def _console(probe: Probe) -> Console:
    await _need_logs(probe)
    return Console(probe)


async def _logged(probe: Probe, console: Console, count: int, **options: object) -> bytes:
    """The end of the log, once `count` of our lines have found their way into it."""
    while len(console.lines(log := await _read(probe, tailLines=_RECENT, **options))) < count:
        probe.trace.awaiting = f"{count} new lines in the log"
        probe.trace.so_far = lambda: f"a log that ends {show(log[-80:])}"
        await trio.sleep(0.2)
    return log


async def _write(probe: Probe, *lines: str) -> Console:
    console = await _console(probe)
    await console.say(*lines)
    await _logged(probe, console, len(lines))
    return console


async def _time_of(probe: Probe, console: Console) -> datetime:
    """When our first line was logged."""
    log = await _logged(probe, console, 1, timestamps="true")
    line = log[: log.index(console.tag)].rpartition(b"\n")[2]
    try:
        if stamp := _STAMP.match(line):
            return datetime.fromisoformat(stamp[0].decode().strip())
    except ValueError:
        pass
    raise Failure("an RFC 3339 time with nine digits of fraction, and a space", show(line))


class _Follower:
    def __init__(self, probe: Probe, response: Response) -> None:
        self.log = bytearray()
        self._trace = probe.trace
        self._response = response

    async def see(self, text: bytes) -> None:
        self._trace.awaiting = f"{show(text)} in the followed log"
        self._trace.so_far = lambda: f"a log that ends {show(self.log[-80:])}"
        searched = 0
        while self.log.find(text, searched) < 0:
            searched = max(0, len(self.log) - len(text))
            data = await self._response.receive_some()
            require(data, self._trace.awaiting, "the answer end")
            require(len(self.log) < 64 * MiB, self._trace.awaiting, "64 MiB without it")
            self.log += data


@asynccontextmanager
async def _follow(probe: Probe, console: Console) -> AsyncIterator[_Follower]:
    """Follow from the line `old` on."""
    async with probe.request("GET", _path(probe, follow="true", tailLines=_RECENT)) as response:
        expect("the status", response.status, 200)
        await (follower := _Follower(probe, response)).see(console.tag + b"old")
        yield follower


@check(REQUIRED)
async def lines(probe: Probe) -> None:
    """The container's lines come back in order, with nothing of the log file's format."""
    console = await _console(probe)
    await console.run('printf "\\n${tag}one\\n${tag}two\\n"')
    log = await _logged(probe, console, 2)
    expect("the lines", console.lines(log), [b"one", b"two"])
    require(b"\n" + console.tag + b"two" in log, "nothing ahead of a line", show(log[-80:]))


@check(REQUIRED)
async def stderr(probe: Probe) -> None:
    """What the container writes to stderr is in the log too."""
    console = await _console(probe)
    if not await probe.run(
        "readlink /proc/$1/fd/2 | grep -e ^pipe: -e ^/dev/pts/; :", console.main.pid
    ):
        raise Skip("the main process has sent its stderr elsewhere")
    await console.say("complaint", descriptor=2)
    expect("the lines", console.lines(await _logged(probe, console, 1)), [b"complaint"])


@check(REQUIRED)
async def long_line(probe: Probe) -> None:
    """A line of 40,000 bytes, which is stored in pieces, comes back whole."""
    console = await _console(probe)
    await console.say(line := "0123456789" * 4000)
    expect("the line", console.lines(await _logged(probe, console, 1))[0], line.encode())


@check(ROBUST)
async def not_utf8(probe: Probe) -> None:
    """Bytes that are not UTF-8 come back unchanged."""
    console = await _console(probe)
    await console.run(r'printf "$tag\377\376 \346\274\n"')
    expect("the line", console.lines(await _logged(probe, console, 1))[0], b"\xff\xfe \xe6\xbc")


@check(REQUIRED)
async def tail_lines(probe: Probe) -> None:
    """`tailLines=2` gives the last two lines, and `tailLines=0` none."""
    console = await _write(probe, "one", "two", "three")
    tail = await _read(probe, tailLines=2)
    expect("a count of lines of", tail.count(b"\n"), 2)
    since = (await _logged(probe, console, 3)).partition(console.tag + b"one")[2]
    require(tail in since, "the last two lines", show(tail))
    expect("the log", console.lines(await _read(probe, tailLines=0)), [])


@check(REQUIRED)
async def limit_bytes(probe: Probe) -> None:
    """`limitBytes` ends the answer after just that many bytes, even when following."""
    await _write(probe, "one", "two")
    log = await _read(probe, tailLines=_RECENT, limitBytes=7, follow="true")
    expect("a length of", len(log), 7)


@check(REQUIRED)
async def timestamps(probe: Probe) -> None:
    """`timestamps` puts the time ahead of each line, but not of each piece of a long one."""
    console = await _write(probe, "short", line := "x" * 20000)
    await _time_of(probe, console)
    log = await _logged(probe, console, 2, timestamps="true")
    expect("the long line", console.lines(log)[1], line.encode())


@check(REQUIRED)
async def since_time(probe: Probe) -> None:
    """`sinceTime` leaves out the lines before it, and keeps the rest."""
    console = await _write(probe, "line")
    second = (await _time_of(probe, console)).replace(microsecond=0)
    for since, expected in ((second, [b"line"]), (second + timedelta(seconds=1), [])):
        log = await _read(probe, tailLines=_RECENT, sinceTime=since.isoformat())
        expect(f"since {since.time()} the lines", console.lines(log), expected)


@check(REQUIRED)
async def since_seconds(probe: Probe) -> None:
    """`sinceSeconds` leaves out the lines older than that, and keeps the rest."""
    console = await _write(probe, "line")
    await trio.sleep(1.1)
    for seconds, expected in ((1, []), (600, [b"line"])):
        log = await _read(probe, tailLines=_RECENT, sinceSeconds=seconds)
        expect(f"within {seconds} s the lines", console.lines(log), expected)


@check(REQUIRED)
async def follow(probe: Probe) -> None:
    """`follow` sends each new line as it is written, once."""
    console = await _write(probe, "old")
    async with _follow(probe, console) as follower:
        for line in ("new", "newer", "last"):
            await console.say(line)
            await follower.see(console.tag + line.encode())
    expect("the lines", console.lines(follower.log)[:3], [b"old", b"new", b"newer"])


@check(ROBUST, waits=15)
async def follow_rotation(probe: Probe) -> None:
    """A follower misses no line of 24 MiB over 12 s, enough for the file to be rotated."""
    console = await _write(probe, "old")
    console.need_scratch_pod()
    flood = r"""pad=$(printf %01000d 0); for n in $(seq 0 23); do
        seq $((n * 1000)) $((n * 1000 + 999)) | sed "s/.*/$tag& $pad/"; sleep 0.5
    done; echo ${tag}end"""
    async with _follow(probe, console) as follower:
        await probe.aside.exec(console.script(flood))
        await follower.see(console.tag + b"end")
    numbers = [line.partition(b" ")[0] for line in console.lines(follower.log)[1:24001]]
    for expected, seen in itertools.zip_longest(range(24000), numbers):
        expect("the line", seen, b"%d" % expected)


@check(REQUIRED)
async def bad_options(probe: Probe) -> None:
    """A negative `tailLines`, or both kinds of `since` at once, is refused."""
    await _need_logs(probe)
    expect_status(await _ask(probe, tailLines=-1), 400, 422)
    expect_status(await _ask(probe, sinceSeconds=1, sinceTime="2020-01-01T00:00:00Z"), 400, 422)


@check(REQUIRED)
async def no_previous(probe: Probe) -> None:
    """`previous` is refused for a container that has never been restarted."""
    await _need_logs(probe)
    if probe.subject.pod.container(probe.target.container)[1].restart_count:
        raise Skip("the container has been restarted")
    expect_status(await _ask(probe, previous="true", tailLines=1), 400)


async def _over_websocket(probe: Probe, protocol: str) -> tuple[Console, list[bytes]]:
    if probe.target.dialect == "kubelet":
        raise Skip("only the apiserver dialect has this")
    console = await _write(probe, "one", "two")
    wire = await probe.connect(_path(probe, tailLines=20), [protocol])
    assert isinstance(wire, WebSocketWire)
    await wire.until(lambda: wire.farewell, "a close frame")
    return console, [message.data for message in wire.messages]


@check(REQUIRED, over=WEBSOCKET)
async def websocket(probe: Probe) -> None:
    """`binary.k8s.io` carries the log with no channel byte, and then a close frame."""
    console, messages = await _over_websocket(probe, "binary.k8s.io")
    expect("the lines", console.lines(b"".join(messages)), [b"one", b"two"])


@check(REQUIRED, over=WEBSOCKET)
async def websocket_base64(probe: Probe) -> None:
    """`base64.binary.k8s.io` carries the log in messages that each decode by themselves."""
    console, messages = await _over_websocket(probe, "base64.binary.k8s.io")
    try:
        log = b"".join(base64.b64decode(message, validate=True) for message in messages)
    except ValueError:
        raise Failure("base64", show(messages)) from None
    expect("the lines", console.lines(log), [b"one", b"two"])
