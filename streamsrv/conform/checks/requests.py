"""Paths and queries: what reaches the command, and what is refused."""

import json
from dataclasses import replace

from ...protocols.remotecommand import V4, Stdio
from ...protocols.status import Failed
from ..check import REQUIRED, ROBUST, SPDY, Failure, Family, Skip, expect, require, show
from ..probe import OUTPUT, Answer, Probe
from ..target import Dialect, Target
from ..upgrades import ask_upgrade, expect_status, need_versions

check = Family("request")

_ABSENT = "streamsrv-conform-absent"


def _need_dialect(probe: Probe, dialect: Dialect) -> None:
    if probe.target.dialect != dialect:
        raise Skip(f"only the {dialect} dialect has this")


async def _try(probe: Probe, target: Target, stdio: Stdio = OUTPUT) -> Answer:
    await need_versions(probe)
    return await ask_upgrade(probe, V4, path=target.command_path(["true"], stdio))


async def _reaches_the_container(probe: Probe, target: Target) -> None:
    expect_status(await _try(probe, target), 101)
    session = await probe.session(target.command_path(["echo", "here"], OUTPUT))
    await session.exits(stdout=b"here\n")


@check(REQUIRED)
async def arguments(probe: Probe) -> None:
    """Arguments arrive in order and unchanged: empty ones, repeats, spaces, quotes, UTF-8."""
    words = ["b", "", "a", "a", "two words", "1+1", "a,b", "&x=%41;#", "'\"$HOME*", "é\n漢"]
    session = await probe.exec("printf '[%s]' \"$@\"", *words)
    await session.exits(stdout="".join(f"[{word}]" for word in words).encode())


@check(ROBUST)
async def long_command(probe: Probe) -> None:
    """A command of 48 KiB runs whole, or is refused as too long."""
    await need_versions(probe)
    argv = probe.shell("echo ${#1}", "x" * 49152)
    path = probe.target.command_path(argv, OUTPUT)
    if (answer := await ask_upgrade(probe, V4, path=path)).status in (413, 414, 431):
        raise Skip(f"the server declines: {answer}")
    expect_status(answer, 101)
    await (await probe.session(path)).exits(stdout=b"49152\n")


@check(REQUIRED)
async def unknown_pod(probe: Probe) -> None:
    """A pod that does not exist is a 404, before any upgrade."""
    expect_status(await _try(probe, replace(probe.target, pod=_ABSENT)), 404)


@check(REQUIRED)
async def unknown_container(probe: Probe) -> None:
    """A container that does not exist is refused by name, before any upgrade."""
    answer = await _try(probe, replace(probe.target, container=_ABSENT))
    named = answer.status >= 400 and _ABSENT.encode() in answer.body
    require(named, f"a refusal that names {_ABSENT}", str(answer))


@check(REQUIRED)
async def no_streams(probe: Probe) -> None:
    """An exec that asks for none of stdin, stdout and stderr is a 400."""
    expect_status(await _try(probe, probe.target, Stdio(stdout=False, stderr=False)), 400)


@check(REQUIRED)
async def no_command(probe: Probe) -> None:
    """An exec without a command is refused, or fails; it never succeeds."""
    await need_versions(probe)
    path = probe.target.command_path([], OUTPUT)
    if (await ask_upgrade(probe, V4, path=path)).status < 400:
        result = await (await probe.session(path)).result()
        require(isinstance(result, Failed), "a failure", show(result))


@check(REQUIRED)
async def flag_off(probe: Probe) -> None:
    """`tty=0` asks for no terminal."""
    path = probe.target.command_path(probe.shell("test -t 1 || echo pipe"), OUTPUT)
    await (await probe.session(f"{path}&tty=0")).exits(stdout=b"pipe\n")


@check(REQUIRED, over=SPDY)
async def status_body(probe: Probe) -> None:
    """An API server's refusal is a Status whose code is that of the answer."""
    _need_dialect(probe, "apiserver")
    answer = await probe.ask("GET", replace(probe.target, pod=_ABSENT).path("log"))
    try:
        status = json.loads(answer.body)
        seen = status["kind"], status["status"], status["reason"], status["code"]
    except (ValueError, LookupError, TypeError):
        raise Failure("a Status with a reason and a code", str(answer)) from None
    expect("the Status", seen, ("Status", "Failure", "NotFound", answer.status))


@check(REQUIRED)
async def default_container(probe: Probe) -> None:
    """An API server needs no container name for a pod of one, and demands it for several."""
    _need_dialect(probe, "apiserver")
    target = replace(probe.target, container="")
    if len(probe.subject.pod.spec.containers) == 1:
        await _reaches_the_container(probe, target)
    else:
        expect_status(await _try(probe, target), 400)


@check(REQUIRED)
async def uid(probe: Probe) -> None:
    """A kubelet takes the pod's uid in the path."""
    _need_dialect(probe, "kubelet")
    await _reaches_the_container(probe, replace(probe.target, uid=probe.subject.pod.metadata.uid))


@check(ROBUST)
async def wrong_uid(probe: Probe) -> None:
    """A kubelet refuses a path with another uid, which was meant for an earlier pod of the name."""
    _need_dialect(probe, "kubelet")
    answer = await _try(probe, replace(probe.target, uid=_ABSENT))
    require(answer.status >= 400, "a refusal", str(answer))


@check(REQUIRED, over=SPDY)
async def run(probe: Probe) -> None:
    """A kubelet's /run answers with the command's output."""
    _need_dialect(probe, "kubelet")
    answer = await probe.ask("POST", probe.target.path("run", [("cmd", "echo one two")]))
    if answer.status in (403, 404, 405, 501):
        raise Skip(f"the server declines: {answer}")
    expect("the answer", (answer.status, answer.body), (200, b"one two\n"))
