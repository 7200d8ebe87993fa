"""Megabytes through the container's own output. They rotate its log away, so a pod must opt in."""

import itertools

from ...limits import MiB
from ..check import ROBUST, SPDY, Family, Skip, expect
from ..console import Console
from ..logreading import following, write_log
from ..probe import Probe

check = Family("flood", SPDY, console=True)

_LABEL = "streamsrv-conform"


def _need_scratch_pod(probe: Probe) -> None:
    if probe.subject.pod.metadata.labels.get(_LABEL) != "scratch":
        raise Skip(f"floods the log, so it needs the pod label {_LABEL}=scratch")


@check(ROBUST, waits=12)
async def log_rotation(probe: Probe) -> None:
    """A follower misses no line of 24 MB over 12 s, enough for the log to be rotated."""
    _need_scratch_pod(probe)
    console = await write_log(probe, "old")
    flood = """pad=$(printf %01000d 0); for n in $(seq 0 23); do
        seq $((n * 1000)) $((n * 1000 + 999)) | sed "s/.*/$tag& $pad/"; sleep 0.5 || exit
    done; echo ${tag}end"""
    async with following(probe, console) as follower:
        await probe.aside.exec(console.script(flood))
        await follower.see(console.tag + b"end")
    numbers = [line.partition(b" ")[0] for line in console.lines(follower.log)[1:24001]]
    for expected, seen in itertools.zip_longest(range(24000), numbers):
        expect("the line", seen, b"%d" % expected)


@check(ROBUST, waits=5)
async def stalled_attach(probe: Probe) -> None:
    """An attached client that stops reading holds up neither the container nor another client."""
    _need_scratch_pod(probe)
    console = Console(probe)
    await console.attach()
    reading = await console.attach()
    flood = 'yes "$(printf %08000d 0)" | head -c $1; echo; echo "${tag}end"'
    await probe.aside.exec(console.script(flood), 32 * MiB)
    end = console.tag + b"end"
    await reading.wire.until(lambda: end in reading.stdout[-MiB:], "32 MiB for the other client")
