"""Logs. Other lines may come between ours, since the application goes on writing."""

import base64
import re
from datetime import datetime, timedelta

import trio

from ..check import REQUIRED, ROBUST, SPDY, WEBSOCKET, Failure, Family, Skip, expect, require, show
from ..console import Console
from ..logreading import (
    RECENT,
    ask_log,
    following,
    log_path,
    logged_console,
    need_logs,
    read_log,
    wait_logged,
    write_log,
)
from ..probe import Probe
from ..upgrades import expect_status
from ..wire import WebSocketWire

check = Family("logs", SPDY, console=True)

_STAMP = re.compile(rb"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{9}(Z|[+-]\d\d:\d\d) ")


async def _time_of(probe: Probe, console: Console) -> datetime:
    """When our first line was logged."""
    log = await wait_logged(probe, console, 1, timestamps="true")
    line = log[: log.index(console.tag)].rpartition(b"\n")[2]
    try:
        if stamp := _STAMP.match(line):
            return datetime.fromisoformat(stamp[0].decode().strip())
    except ValueError:
        pass
    raise Failure("an RFC 3339 time with nine digits of fraction, and a space", show(line))


@check(REQUIRED)
async def lines(probe: Probe) -> None:
    """The container's lines come back in order, with nothing of the log file's format."""
    console = await logged_console(probe)
    await console.run('printf "\\n${tag}one\\n${tag}two\\n"')
    log = await wait_logged(probe, console, 2)
    expect("the lines", console.lines(log), [b"one", b"two"])
    require(b"\n" + console.tag + b"two" in log, "nothing ahead of a line", show(log[-80:]))


@check(REQUIRED)
async def stderr(probe: Probe) -> None:
    """What the container writes to stderr is in the log too."""
    console = await logged_console(probe)
    if not await probe.run(
        "readlink /proc/$1/fd/2 | grep -e ^pipe: -e ^/dev/pts/; :", console.main.pid
    ):
        raise Skip("the main process has sent its stderr elsewhere")
    await console.say("complaint", descriptor=2)
    expect("the lines", console.lines(await wait_logged(probe, console, 1)), [b"complaint"])


@check(REQUIRED)
async def long_line(probe: Probe) -> None:
    """A line of 40,000 bytes, which is stored in pieces, comes back whole."""
    console = await logged_console(probe)
    await console.say(line := "0123456789" * 4000)
    expect("the line", console.lines(await wait_logged(probe, console, 1))[0], line.encode())


@check(ROBUST)
async def not_utf8(probe: Probe) -> None:
    """Bytes that are not UTF-8 come back unchanged."""
    console = await logged_console(probe)
    await console.run(r'printf "$tag\377\376 \346\274\n"')
    expect("the line", console.lines(await wait_logged(probe, console, 1))[0], b"\xff\xfe \xe6\xbc")


@check(REQUIRED)
async def tail_lines(probe: Probe) -> None:
    """`tailLines=2` gives the last two lines, and `tailLines=0` none."""
    console = await write_log(probe, "one", "two", "three")
    tail = await read_log(probe, tailLines=2)
    expect("a count of lines of", tail.count(b"\n"), 2)
    since = (await wait_logged(probe, console, 3)).partition(console.tag + b"one")[2]
    require(tail in since, "the last two lines", show(tail))
    expect("the log", console.lines(await read_log(probe, tailLines=0)), [])


@check(REQUIRED)
async def limit_bytes(probe: Probe) -> None:
    """`limitBytes` ends the answer after just that many bytes, even when following."""
    await write_log(probe, "one", "two")
    log = await read_log(probe, tailLines=RECENT, limitBytes=7, follow="true")
    expect("a length of", len(log), 7)


@check(REQUIRED)
async def timestamps(probe: Probe) -> None:
    """`timestamps` puts the time ahead of each line, but not of each piece of a long one."""
    console = await write_log(probe, "short", line := "x" * 20000)
    await _time_of(probe, console)
    log = await wait_logged(probe, console, 2, timestamps="true")
    expect("the long line", console.lines(log)[1], line.encode())


@check(REQUIRED)
async def since_time(probe: Probe) -> None:
    """`sinceTime` leaves out the lines before it, and keeps the rest."""
    console = await write_log(probe, "line")
    second = (await _time_of(probe, console)).replace(microsecond=0)
    for since, expected in ((second, [b"line"]), (second + timedelta(seconds=1), [])):
        log = await read_log(probe, tailLines=RECENT, sinceTime=since.isoformat())
        expect(f"since {since.time()} the lines", console.lines(log), expected)


@check(REQUIRED)
async def since_seconds(probe: Probe) -> None:
    """`sinceSeconds` leaves out the lines older than that, and keeps the rest."""
    console = await write_log(probe, "line")
    await trio.sleep(1.1)
    for seconds, expected in ((1, []), (600, [b"line"])):
        log = await read_log(probe, tailLines=RECENT, sinceSeconds=seconds)
        expect(f"within {seconds} s the lines", console.lines(log), expected)


@check(REQUIRED)
async def follow(probe: Probe) -> None:
    """`follow` sends each new line as it is written, once."""
    console = await write_log(probe, "old")
    async with following(probe, console) as follower:
        for line in ("new", "newer", "last"):
            await console.say(line)
            await follower.see(console.tag + line.encode())
    expect("the lines", console.lines(follower.log)[:3], [b"old", b"new", b"newer"])


@check(REQUIRED)
async def bad_options(probe: Probe) -> None:
    """A negative `tailLines`, or both kinds of `since` at once, is refused."""
    await need_logs(probe)
    expect_status(await ask_log(probe, tailLines=-1), 400, 422)
    expect_status(await ask_log(probe, sinceSeconds=1, sinceTime="2020-01-01T00:00:00Z"), 400, 422)


@check(REQUIRED)
async def no_previous(probe: Probe) -> None:
    """`previous` is refused for a container that has never been restarted."""
    await need_logs(probe)
    if probe.subject.pod.container(probe.target.container)[1].restart_count:
        raise Skip("the container has been restarted")
    expect_status(await ask_log(probe, previous="true", tailLines=1), 400)


async def _over_websocket(probe: Probe, protocol: str) -> tuple[Console, list[bytes]]:
    if probe.target.dialect == "kubelet":
        raise Skip("only the apiserver dialect has this")
    console = await write_log(probe, "one", "two")
    wire = await probe.connect(log_path(probe, tailLines=20), [protocol])
    assert isinstance(wire, WebSocketWire)
    await wire.until(lambda: wire.close_frame, "a close frame")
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
