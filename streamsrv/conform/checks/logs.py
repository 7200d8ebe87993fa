"""Logs. The application may keep writing, so its lines can appear among those of a check."""

import base64
import re
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta

import trio

from streamsrv.common.errors import StreamError
from streamsrv.conform.assertions import Failure, Skip, expect, require, show
from streamsrv.conform.check import OVER_A_MINUTE, REQUIRED, ROBUST, SPDY, WEBSOCKET, Family
from streamsrv.conform.hints import IDLE_TIMEOUT
from streamsrv.conform.probe import Probe
from streamsrv.conform.taggedlog import (
    TaggedLog,
    fetch_log,
    log_path,
    need_logs,
    open_log,
    read_log,
    write_log,
)
from streamsrv.conform.target import Location
from streamsrv.conform.traced import TracedWebSocket

check = Family[Probe]("logs", SPDY, exclusive=True)

# It is made in the pod, since proxies refuse a long URL.
_LONG_LINE = 'echo "$tag$(printf "%0${1}d" 7)"'
_STAMP = re.compile(rb"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{9}(Z|[+-]\d\d:\d\d) ")


async def _time_of(tagged: TaggedLog) -> datetime:
    """The timestamp of the first tagged line. The check fails if its format is wrong."""
    log = await tagged.read(1, timestamps="true")
    line = log[: log.index(tagged.tag)].rpartition(b"\n")[2]
    try:
        if stamp := _STAMP.match(line):
            return datetime.fromisoformat(stamp[0].decode().strip())
    except ValueError:
        pass
    raise Failure("an RFC 3339 time with nine digits of fraction, and a space", show(line))


@check(REQUIRED, "logs.parseCRILog")
async def lines(probe: Probe) -> None:
    """The container's lines come back in order, with nothing of the log file's format."""
    tagged = await open_log(probe)
    await tagged.run('printf "\\n${tag}one\\n${tag}two\\n"')
    log = await tagged.read(2)
    expect("the lines", tagged.lines(log), [b"one", b"two"])
    require(b"\n" + tagged.tag + b"two" in log, "nothing ahead of a line", show(log[-80:]))


@check(REQUIRED, "server.Server.getContainerLogs")
async def stderr(probe: Probe) -> None:
    """What the container writes to stderr is in the log too."""
    tagged = await open_log(probe)
    is_logged = "readlink /proc/$1/fd/2 | grep -e ^pipe: -e ^/dev/pts/ -e ^host:; :"
    if not await probe.run(is_logged, tagged.main.pid):
        raise Skip("the main process has sent its stderr elsewhere")
    await tagged.write_lines("complaint", descriptor=2)
    expect("the lines", tagged.lines(await tagged.read(1)), [b"complaint"])


@check(REQUIRED, "logs.parseCRILog")
async def long_line(probe: Probe) -> None:
    """A line of 40,000 bytes, which is stored in pieces, comes back whole."""
    tagged = await open_log(probe)
    await tagged.run(_LONG_LINE, 40_000)
    expect("the line", tagged.lines(await tagged.read(1))[0], b"7".zfill(40_000))


@check(ROBUST)
async def not_utf8(probe: Probe) -> None:
    """Bytes that are not UTF-8 come back unchanged."""
    tagged = await open_log(probe)
    await tagged.run(r'printf "$tag\377\376 \346\274\n"')
    expect("the line", tagged.lines(await tagged.read(1))[0], b"\xff\xfe \xe6\xbc")


@check(REQUIRED, "logs.findTailLineStartIndex")
async def tail_lines(probe: Probe) -> None:
    """`tailLines=2` gives the last two lines, and `tailLines=0` none."""
    tagged = await write_log(probe, "one", "two", "three")
    tail = await read_log(probe, tailLines=2)
    expect("a count of lines of", tail.count(b"\n"), 2)
    since = (await tagged.read(3)).partition(tagged.tag + b"one")[2]
    require(tail in since, "the last two lines", show(tail))
    expect("the log", tagged.lines(await read_log(probe, tailLines=0)), [])


@check(REQUIRED, "logs.logWriter.write")
async def limit_bytes(probe: Probe) -> None:
    """`limitBytes` ends the response after exactly that many bytes, even when following."""
    await write_log(probe, "one", "two")
    log = await read_log(probe, limitBytes=7, follow="true")
    expect("a length of", len(log), 7)


@check(REQUIRED, "logs.logWriter.write")
async def timestamps(probe: Probe) -> None:
    """`timestamps` prefixes each line with its time, but not each piece of a long line."""
    tagged = await write_log(probe, "short")
    await tagged.run(_LONG_LINE, 20_000)
    await _time_of(tagged)
    log = await tagged.read(2, timestamps="true")
    expect("the long line", tagged.lines(log)[1], b"7".zfill(20_000))


@check(REQUIRED, "logs.logWriter.write")
async def since_time(probe: Probe) -> None:
    """`sinceTime` leaves out the lines before it, and keeps the rest."""
    tagged = await write_log(probe, "line")
    second = (await _time_of(tagged)).replace(microsecond=0)
    for since, expected in ((second, [b"line"]), (second + timedelta(seconds=1), [])):
        log = await read_log(probe, sinceTime=since.isoformat())
        expect(f"since {since.time()} the lines", tagged.lines(log), expected)


@check(REQUIRED, "logs.ReadLogs")
async def since_seconds(probe: Probe) -> None:
    """`sinceSeconds` leaves out the lines older than that, and keeps the rest."""
    tagged = await write_log(probe, "line")
    await trio.sleep(1.1)
    for seconds, expected in ((1, []), (600, [b"line"])):
        log = await read_log(probe, sinceSeconds=seconds)
        expect(f"within {seconds} s the lines", tagged.lines(log), expected)


@check(REQUIRED, "logs.ReadLogs")
async def follow(probe: Probe) -> None:
    """`follow` sends each new line as it is written, once."""
    tagged = await write_log(probe, "old")
    async with tagged.follow() as followed:
        for line in ("new", "newer", "last"):
            await tagged.write_lines(line)
            await followed.wait_for(tagged.tag + line.encode())
    expect("the lines", tagged.lines(followed.log)[:3], [b"old", b"new", b"newer"])


@check(ROBUST, waits=OVER_A_MINUTE, exclusive=False)
async def quiet_follow(probe: Probe) -> None:
    """A followed log stays open for over a minute in which it has nothing to send."""
    await need_logs(probe)
    # No line is that new, so the response is silent whatever the container writes.
    path = log_path(probe, follow="true", tailLines=0, sinceTime="2200-01-01T00:00:00Z")
    endpoint, _ = await probe.locate(path)
    patient = Location(replace(endpoint, timeout=2 * OVER_A_MINUTE), path)
    began, probe.trace.hint = trio.current_time(), IDLE_TIMEOUT
    with trio.move_on_after(OVER_A_MINUTE), suppress(StreamError):
        async with probe.request("GET", patient) as response:
            while await response.receive_some():
                pass
    lasted = trio.current_time() - began
    require(lasted >= OVER_A_MINUTE, "the response to stay open", f"it end after {lasted:.0f} s")


@check(ROBUST)
async def unknown_container(probe: Probe) -> None:
    """The log of a container that does not exist is refused by name, not empty."""
    await need_logs(probe)
    absent = replace(probe.target, container="streamsrv-conform-absent")
    response = await probe.fetch("GET", absent.path("log"))
    named = response.status >= 400 and absent.container.encode() in response.body
    require(named, f"a refusal that names {absent.container}", str(response))


@check(REQUIRED, "validation.ValidatePodLogOptions")
async def bad_options(probe: Probe) -> None:
    """A negative `tailLines`, or both kinds of `since` at once, is refused."""
    await need_logs(probe)
    (await fetch_log(probe, tailLines=-1)).expect_status(400, 422)
    response = await fetch_log(probe, sinceSeconds=1, sinceTime="2020-01-01T00:00:00Z")
    response.expect_status(400, 422)


@check(REQUIRED, "kubelet.Kubelet.validateContainerLogStatus")
async def no_previous(probe: Probe) -> None:
    """`previous` is refused for a container that has never been restarted."""
    await need_logs(probe)
    if probe.testbed.pod.container(probe.target.container)[1].restart_count:
        raise Skip("the container has been restarted")
    (await fetch_log(probe, previous="true", tailLines=1)).expect_status(400)


async def _over_websocket(probe: Probe, protocol: str) -> tuple[TaggedLog, list[bytes]]:
    probe.need_dialect("apiserver")
    tagged = await write_log(probe, "one", "two")
    connection = await probe.connect(log_path(probe, tailLines=20), [protocol])
    assert isinstance(connection, TracedWebSocket)
    await connection.until(lambda: connection.close_frame, "a close frame")
    return tagged, [message.data for message in connection.messages]


@check(REQUIRED, "wsstream.Reader.Copy", over=WEBSOCKET)
async def websocket(probe: Probe) -> None:
    """`binary.k8s.io` carries the log with no channel byte, and then a close frame."""
    tagged, messages = await _over_websocket(probe, "binary.k8s.io")
    expect("the lines", tagged.lines(b"".join(messages)), [b"one", b"two"])


@check(REQUIRED, "wsstream.messageCopy", over=WEBSOCKET)
async def websocket_base64(probe: Probe) -> None:
    """`base64.binary.k8s.io` carries the log in messages that each decode by themselves."""
    tagged, messages = await _over_websocket(probe, "base64.binary.k8s.io")
    try:
        log = b"".join(base64.b64decode(message, validate=True) for message in messages)
    except ValueError:
        raise Failure("base64", show(messages)) from None
    expect("the lines", tagged.lines(log), [b"one", b"two"])
