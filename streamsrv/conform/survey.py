"""Inspecting the pod before the checks, and ending what they have left in it afterwards."""

import json
from dataclasses import replace

from streamsrv.common.errors import StreamError
from streamsrv.protocols.status import Exited
from streamsrv.wire.remote.http import Endpoint
from streamsrv.wire.remote.upgrade import Transport
from . import scripts
from .assertions import expect
from .attempt import attempt
from .probe import MainProcess, Probe, Testbed
from .sandbox import ScratchSandbox
from .target import Target, TargetContainer, fetch_pod, scratch_pod

_TRANSPORTS: tuple[Transport, ...] = ("spdy", "websocket")
_TIMEOUT = 30
_START_TOLERANCE = 3  # seconds; the start times of the process and container are both rounded


async def survey_pod(endpoint: Endpoint, target: Target) -> Testbed:
    """Survey a pod that exists, through an API server or a kubelet."""
    pod = await fetch_pod(endpoint, target)
    spec, _ = pod.container(target.container)
    return await _survey(Testbed(endpoint, replace(target, container=spec.name), pod))


async def survey_sandbox(sandbox: ScratchSandbox) -> Testbed:
    """Start and survey two containers: one without a terminal, and a shell on one."""

    async def start(*command: str, tty: bool) -> Testbed:
        container_id = await sandbox.start_container(*command, stdin=True, tty=tty)
        sandbox.lasting.add(container_id)
        pod = scratch_pod(sandbox.name, TargetContainer(container_id, stdin=True, tty=tty))
        target = Target("cri", sandbox.namespace, sandbox.id, container_id)
        return await _survey(Testbed(sandbox, target, pod))

    testbed = await start("sleep", str(2**31 - 1), tty=False)
    testbed.with_terminal = await start("sh", tty=True)
    return testbed


async def _survey(testbed: Testbed) -> Testbed:
    """Find a transport that can run `sh` in the pod, and learn which checks the pod supports."""
    reasons, hint = [], ""
    for transport in _TRANSPORTS:
        testbed.transport = transport
        tried = await attempt(testbed.bind(_inspect_pod, transport), _TIMEOUT)
        if tried.verdict == "pass":
            await attempt(testbed.bind(_find_extensions, transport), _TIMEOUT)
            return testbed
        reasons.append(f"over {transport}, {tried.seen or tried.detail}")
        hint = tried.hint or hint
    if hint:
        reasons.append(f"likely cause: {hint}")
    name = testbed.pod.metadata.name
    raise StreamError(f"cannot run sh in the pod {name}: {'; '.join(reasons)}")


async def _inspect_pod(probe: Probe) -> None:
    testbed = probe.testbed
    command = await probe.exec(scripts.SURVEY, testbed.pod.metadata.name)
    await command.wait_for(b"surveyed yes\n")
    lines = command.stdout.decode(errors="replace").splitlines()
    facts = {name: value for name, _, value in (line.partition(" ") for line in lines)}
    testbed.loopback = facts.get("bind")
    pid, started = facts.get("main", ""), facts.get("started", "")
    # If the main process writes to a file, the checks' lines would corrupt the application's data.
    # gVisor shows the runtime's pipes and terminals as `host:`.
    if pid.isdecimal() and facts.get("output", "").startswith(("pipe:", "/dev/pts/", "host:")):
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


async def _find_extensions(probe: Probe) -> None:
    """To a server without the built-in commands, each is a program that does not exist."""
    await probe.builtin_output("help")
    probe.testbed.has_builtins = True
    command = await probe.builtin("run", "--workdir=/", "--", "true")
    probe.testbed.has_options = await command.result() == Exited(0)


async def sweep(testbed: Testbed) -> str | None:
    """End every process and remove every job that the checks left. Returns why that failed."""

    async def run(probe: Probe) -> None:
        argv = ["sh", "-c", scripts.SWEEP, "sh", testbed.mark]  # unmarked, or it would kill itself
        command = await probe.exec_program(*argv)
        expect("processes left:", await command.line(), b"0")
        if testbed.has_named_jobs:
            for job in json.loads(await probe.builtin_output("jobs", "--json")):
                if testbed.mark in job["name"]:
                    await (await probe.builtin("wait", job["name"])).result()
                    await (await probe.builtin("rm", job["name"])).result()

    tried = await attempt(testbed.bind(run, testbed.transport), _TIMEOUT)
    if tried.verdict == "pass":
        return None
    return f"processes with {scripts.MARK}={testbed.mark} may be left in the pod: {tried.detail}"
