"""Paths and queries: what reaches the command, and what is refused."""

import json
from dataclasses import replace

from streamsrv.common.errors import Unavailable
from streamsrv.conform.assertions import Failure, Skip, expect, require
from streamsrv.conform.check import REQUIRED, ROBUST, SPDY, Family
from streamsrv.conform.probe import OUTPUT, Probe, ProbeResponse
from streamsrv.conform.target import Target
from streamsrv.conform.upgrades import request_upgrade
from streamsrv.protocols.remotecommand import V4, Stdio

check = Family[Probe]("request")

_ABSENT = "streamsrv-conform-absent"


async def _request_exec(probe: Probe, target: Target, stdio: Stdio = OUTPUT) -> ProbeResponse:
    probe.need_dialect("apiserver", "kubelet")
    return await request_upgrade(probe, V4, where=target.command(["true"], stdio))


async def _reaches_the_container(probe: Probe, target: Target) -> None:
    (await _request_exec(probe, target)).expect_status(101)
    command = await probe.start(target.command(["echo", "here"], OUTPUT))
    await command.exits(stdout=b"here\n")


@check(REQUIRED, "server.getExecRequestParams")
async def arguments(probe: Probe) -> None:
    """Arguments arrive in order and unchanged: empty ones, repeats, spaces, quotes, UTF-8."""
    words = ["b", "", "a", "a", "two words", "1+1", "a,b", "&x=%41;#", "'\"$HOME*", "é\n漢"]
    command = await probe.exec("printf '[%s]' \"$@\"", *words)
    await command.exits(stdout="".join(f"[{word}]" for word in words).encode())


@check(ROBUST)
async def long_command(probe: Probe) -> None:
    """A command of 48 KiB runs whole, or is refused as too long."""
    argv = probe.shell("echo ${#1}", "x" * 49152)
    operation = probe.target.command(argv, OUTPUT)
    try:
        response = await request_upgrade(probe, V4, where=operation)
    except Unavailable as error:  # a proxy may close before it has read the whole request
        raise Skip(f"the server declines: {error}") from None
    response.skip_on(400, 413, 414, 431)
    response.expect_status(101)
    await (await probe.start(operation)).exits(stdout=b"49152\n")


@check(REQUIRED, "server.Server.getExec")
async def unknown_pod(probe: Probe) -> None:
    """A pod that does not exist is a 404, before any upgrade."""
    (await _request_exec(probe, replace(probe.target, pod=_ABSENT))).expect_status(404)


@check(REQUIRED, "pod.validateContainer; kubelet.Kubelet.GetExec")
async def unknown_container(probe: Probe) -> None:
    """A container that does not exist is refused by name, before any upgrade."""
    response = await _request_exec(probe, replace(probe.target, container=_ABSENT))
    named = response.status >= 400 and _ABSENT.encode() in response.body
    require(named, f"a refusal that names {_ABSENT}", str(response))


@check(REQUIRED, "remotecommand.NewOptions")
async def no_streams(probe: Probe) -> None:
    """An exec that asks for none of stdin, stdout and stderr is a 400."""
    (await _request_exec(probe, probe.target, Stdio(stdout=False, stderr=False))).expect_status(400)


@check(ROBUST)
async def no_command(probe: Probe) -> None:
    """An exec without a command is refused, or fails; it never succeeds."""
    probe.need_dialect("apiserver", "kubelet")
    operation = probe.target.command([], OUTPUT)
    if (await request_upgrade(probe, V4, where=operation)).status < 400:
        await (await probe.start(operation)).fails()


@check(REQUIRED, "remotecommand.NewOptions")
async def flag_off(probe: Probe) -> None:
    """`tty=0` asks for no terminal."""
    probe.need_dialect("apiserver", "kubelet")
    path = probe.target.command(probe.shell("test -t 1 || echo pipe"), OUTPUT).path
    await (await probe.start(f"{path}&tty=0")).exits(stdout=b"pipe\n")


@check(REQUIRED, "responsewriters.ErrorToAPIStatus", over=SPDY)
async def status_body(probe: Probe) -> None:
    """An API server's refusal is a Status whose code is the HTTP status of the response."""
    probe.need_dialect("apiserver")
    response = await probe.fetch("GET", replace(probe.target, pod=_ABSENT).path("log"))
    try:
        status = json.loads(response.body)
        seen = status["kind"], status["status"], status["reason"], status["code"]
    except (ValueError, LookupError, TypeError):
        raise Failure("a Status with a reason and a code", str(response)) from None
    expect("the Status", seen, ("Status", "Failure", "NotFound", response.status))


@check(REQUIRED, "pod.validateContainer")
async def default_container(probe: Probe) -> None:
    """An API server needs a container name only if the pod has several containers."""
    probe.need_dialect("apiserver")
    target = replace(probe.target, container="")
    if len(probe.testbed.pod.spec.containers) == 1:
        await _reaches_the_container(probe, target)
    else:
        (await _request_exec(probe, target)).expect_status(400)


@check(REQUIRED, "server.Server.getExec")
async def uid(probe: Probe) -> None:
    """A kubelet takes the pod's uid in the path."""
    probe.need_dialect("kubelet")
    await _reaches_the_container(probe, replace(probe.target, uid=probe.testbed.pod.metadata.uid))


@check(ROBUST)
async def wrong_uid(probe: Probe) -> None:
    """A kubelet refuses a path with another uid, such as that of an earlier pod of this name."""
    probe.need_dialect("kubelet")
    response = await _request_exec(probe, replace(probe.target, uid=_ABSENT))
    require(response.status >= 400, "a refusal", str(response))


@check(REQUIRED, "server.Server.getRun", over=SPDY)
async def run(probe: Probe) -> None:
    """A kubelet's /run answers with the command's output."""
    probe.need_dialect("kubelet")
    response = await probe.fetch("POST", probe.target.path("run", [("cmd", "echo one two")]))
    response.skip_on(403, 404, 405, 501)
    expect("the answer", (response.status, response.body), (200, b"one two\n"))
