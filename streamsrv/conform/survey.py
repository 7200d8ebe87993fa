"""Inspecting the pod before the checks, and ending their leftover processes afterwards."""

from dataclasses import replace

from ..client.http import Endpoint
from ..client.upgrade import Transport
from ..errors import StreamError
from . import scripts
from .assertions import expect
from .attempt import attempt
from .probe import OUTPUT, MainProcess, Probe, Testbed
from .target import Target, fetch_pod

_TRANSPORTS: tuple[Transport, ...] = ("spdy", "websocket")
_TIMEOUT = 30
_START_TOLERANCE = 3  # seconds; the start times of the process and container are both rounded


async def survey(endpoint: Endpoint, target: Target) -> Testbed:
    """Find a transport that can run `sh` in the pod, and learn which checks the pod supports."""
    pod = await fetch_pod(endpoint, target)
    spec, _ = pod.container(target.container)
    testbed = Testbed(endpoint, replace(target, container=spec.name), pod)
    reasons = []
    for testbed.transport in _TRANSPORTS:
        tried = await attempt(testbed, _inspect_pod, testbed.transport, _TIMEOUT)
        if tried.verdict == "pass":
            return testbed
        reasons.append(f"over {testbed.transport}, {tried.detail}")
    raise StreamError(f"cannot run sh in the pod {target.pod}: {'; '.join(reasons)}")


async def _inspect_pod(probe: Probe) -> None:
    testbed = probe.testbed
    command = await probe.exec(scripts.SURVEY, probe.target.pod)
    await command.wait_for(b"surveyed yes\n")
    lines = command.stdout.decode(errors="replace").splitlines()
    facts = {name: value for name, _, value in (line.partition(" ") for line in lines)}
    testbed.bind = facts.get("bind")
    pid, started = facts.get("main", ""), facts.get("started", "")
    # If the main process writes to a file, the checks' lines would corrupt the application's data.
    if pid.isdecimal() and facts.get("output", "").startswith(("pipe:", "/dev/pts/")):
        if pid == "1" or (started.isdecimal() and _is_only_candidate(testbed, int(started))):
            is_shell = facts.get("command", "").removeprefix("/bin/") in ("sh", "ash", "bash")
            testbed.main = MainProcess(int(pid), is_shell)


def _is_only_candidate(testbed: Testbed, started: int) -> bool:
    """Whether a process that started at `started`, and is not PID 1, must be the main process.

    In a shared PID namespace it could also belong to another container, or to someone's exec. So
    the pod must have one container, which started at the same time as the process.
    """
    since = testbed.pod.container(testbed.target.container)[1].state.running.started_at
    alone = len(testbed.pod.spec.containers) == 1
    return bool(alone and since and abs(since.timestamp() - started) <= _START_TOLERANCE)


async def sweep(testbed: Testbed) -> str | None:
    """End every process that the checks left. Returns why that failed, if it did."""

    async def run(probe: Probe) -> None:
        argv = ["sh", "-c", scripts.SWEEP, "sh", testbed.mark]  # unmarked, or it would kill itself
        command = await probe.start(probe.target.command_path(argv, OUTPUT))
        expect("processes left:", await command.line(), b"0")

    tried = await attempt(testbed, run, testbed.transport, _TIMEOUT)
    if tried.verdict == "pass":
        return None
    return f"processes with {scripts.MARK}={testbed.mark} may be left in the pod: {tried.detail}"
