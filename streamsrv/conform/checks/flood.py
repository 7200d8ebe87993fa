"""Checks that write megabytes to the container's output. That rotates its log, so pods opt in."""

import itertools

from streamsrv.common.limits import MiB
from streamsrv.conform.assertions import Skip, expect
from streamsrv.conform.check import ROBUST, SPDY, Family
from streamsrv.conform.probe import Probe
from streamsrv.conform.taggedlog import write_log
from streamsrv.conform.taggedoutput import TaggedOutput
from streamsrv.conform.target import SCRATCH_LABEL

check = Family[Probe]("flood", SPDY, exclusive=True)


def _need_scratch_pod(probe: Probe) -> None:
    if probe.testbed.pod.metadata.labels.get(SCRATCH_LABEL) != "scratch":
        raise Skip(f"floods the log, so it needs the pod label {SCRATCH_LABEL}=scratch")


@check(ROBUST, waits=12)
async def log_rotation(probe: Probe) -> None:
    """A client that follows the log misses no line while 24 MB in 12 s make it rotate."""
    _need_scratch_pod(probe)
    tagged = await write_log(probe, "old")
    flood = """pad=$(printf %01000d 0); for n in $(seq 0 23); do
        seq $((n * 1000)) $((n * 1000 + 999)) | sed "s/.*/$tag& $pad/"; sleep 0.5 || exit
    done; echo ${tag}end"""
    async with tagged.follow() as followed:
        await probe.auxiliary.exec(tagged.script(flood))
        await followed.wait_for(tagged.tag + b"end")
    numbers = [line.partition(b" ")[0] for line in tagged.lines(followed.log)[1:24001]]
    for expected, seen in itertools.zip_longest(range(24000), numbers):
        expect("the line", seen, b"%d" % expected)


@check(ROBUST, waits=5)
async def stalled_attach(probe: Probe) -> None:
    """An attached client that stops reading blocks neither the container nor another client."""
    _need_scratch_pod(probe)
    tagged = TaggedOutput(probe)
    await tagged.attach()
    reading = await tagged.attach()
    flood = 'yes "$(printf %08000d 0)" | head -c $1; echo; echo "${tag}end"'
    await probe.auxiliary.exec(tagged.script(flood), 32 * MiB)
    end = tagged.tag + b"end"
    await reading.until(lambda: end in reading.stdout[-MiB:], "32 MiB for the other client")
