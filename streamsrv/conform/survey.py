"""Before the checks, finding out what the pod can give; after them, clearing it of processes."""

from dataclasses import replace

from ..client.http import Endpoint
from ..client.upgrade import Transport
from ..errors import StreamError
from . import scripts
from .attempt import attempt
from .check import expect
from .probe import OUTPUT, MainProcess, Probe, Subject
from .target import Target, fetch_pod

_TRANSPORTS: tuple[Transport, ...] = ("spdy", "websocket")
_TIMEOUT = 30
_START_TOLERANCE = 3  # seconds between a process's start and its container's, both rounded


async def survey(endpoint: Endpoint, target: Target) -> Subject:
    pod = await fetch_pod(endpoint, target)
    spec, _ = pod.container(target.container)
    subject = Subject(endpoint, replace(target, container=spec.name), pod)
    reasons = []
    for subject.transport in _TRANSPORTS:
        verdict = await attempt(subject, _look_around, subject.transport, _TIMEOUT)
        if verdict.outcome == "pass":
            return subject
        reasons.append(f"over {subject.transport}, {verdict.detail}")
    raise StreamError(f"cannot run sh in the pod {target.pod}: {'; '.join(reasons)}")


async def _look_around(probe: Probe) -> None:
    subject = probe.subject
    session = await probe.exec(scripts.SURVEY, probe.target.pod)
    await session.see(b"surveyed yes\n")
    lines = session.stdout.decode(errors="replace").splitlines()
    facts = {name: value for name, _, value in (line.partition(" ") for line in lines)}
    subject.bind = facts.get("bind")
    pid, started = facts.get("main", ""), facts.get("started", "")
    # Were its output a file, what the checks write would end up among the application's data.
    if pid.isdecimal() and facts.get("output", "").startswith(("pipe:", "/dev/pts/")):
        if pid == "1" or (started.isdecimal() and _is_only_candidate(subject, int(started))):
            is_shell = facts.get("command", "").removeprefix("/bin/") in ("sh", "ash", "bash")
            subject.main = MainProcess(int(pid), is_shell)


def _is_only_candidate(subject: Subject, started: int) -> bool:
    """With no PID namespace to go by, it could be another container, or someone's exec."""
    since = subject.pod.container(subject.target.container)[1].state.running.started_at
    alone = len(subject.pod.spec.containers) == 1
    return bool(alone and since and abs(since.timestamp() - started) <= _START_TOLERANCE)


async def sweep(subject: Subject) -> str | None:
    """End every process that the checks left. Returns why that failed, if it did."""

    async def run(probe: Probe) -> None:
        argv = ["sh", "-c", scripts.SWEEP, "sh", subject.mark]  # unmarked, to outlive the rest
        session = await probe.session(probe.target.command_path(argv, OUTPUT))
        expect("processes left:", await session.line(), b"0")

    verdict = await attempt(subject, run, subject.transport, _TIMEOUT)
    if verdict.outcome == "pass":
        return None
    return f"processes with {scripts.MARK}={subject.mark} may be left in the pod: {verdict.detail}"
