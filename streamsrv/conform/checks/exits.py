"""How the server reports a command's exit."""

import json
from typing import Any

from streamsrv.conform.assertions import expect, require, show
from streamsrv.conform.check import REQUIRED, ROBUST, SPDY, Family
from streamsrv.conform.probe import INPUT, Probe
from streamsrv.conform.probedcommand import ProbedCommand
from streamsrv.protocols.remotecommand import V1, V3
from streamsrv.protocols.status import Exited, Failed

check = Family[Probe]("exit")


async def _status(probe: Probe, script: str) -> Any:
    command = await probe.exec(script)
    await command.result()
    return json.loads(command.error)


async def _before_v4(probe: Probe, script: str) -> ProbedCommand:
    return await probe.exec(script, offer=[V3 if probe.transport == "spdy" else V1])


async def _expect_shell_code(probe: Probe, program: str, code: int) -> None:
    command = await probe.exec_program(program)
    await command.result()
    causes = json.loads(command.error).get("details", {}).get("causes", [])
    codes = [cause.get("message") for cause in causes if cause.get("reason") == "ExitCode"]
    expect("the ExitCode causes", codes, [str(code)])


async def _expect_start_failure(probe: Probe, program: str) -> None:
    command = await probe.exec_program(program)
    result = await command.result()
    require(result != Exited(0), "a failure", "success")
    named = program.encode() in command.error + command.stderr + command.stdout
    require(named, f"a failure that names {program}", command.connection.summary())


@check(REQUIRED, "remotecommand.errorDecoderV4.decode")
async def success(probe: Probe) -> None:
    """From v4 on, exit 0 is reported as a Status of Success, even after output on stderr."""
    expect("the status", (await _status(probe, "echo warning >&2"))["status"], "Success")


@check(REQUIRED, "remotecommand.errorDecoderV4.decode")
async def code(probe: Probe) -> None:
    """Any other exit code is a NonZeroExitCode Failure, with the code in its first cause."""
    status = await _status(probe, "exit 42")
    kind = status["status"], status.get("reason")
    expect("the status and reason", kind, ("Failure", "NonZeroExitCode"))
    cause = status["details"]["causes"][0]
    expect("the first cause", (cause["reason"], cause["message"]), ("ExitCode", "42"))


@check(REQUIRED, "remotecommand.errorDecoderV4.decode")
async def highest_code(probe: Probe) -> None:
    """255 is an exit code like any other, not -1 or a failure of the server."""
    await (await probe.exec("exit 255")).exits(255)


@check(ROBUST)
async def signal(probe: Probe) -> None:
    """Death by signal N is exit code 128+N."""
    await (await probe.exec("kill -9 $$")).exits(137)


# When two commands of one container fail to start at once, containerd can give both one message.
@check(REQUIRED, "remotecommand.ServeExec", exclusive=True)
async def missing_program(probe: Probe) -> None:
    """A program that does not exist is a failure that names it."""
    await _expect_start_failure(probe, "streamsrv-conform-no-such-program")


@check(REQUIRED, "remotecommand.ServeExec", exclusive=True)
async def not_executable(probe: Probe) -> None:
    """A file that exists but cannot be run is a failure that names it."""
    await _expect_start_failure(probe, "/proc/version")


@check(ROBUST, over=SPDY, exclusive=True)
async def missing_program_code(probe: Probe) -> None:
    """A missing program's Status holds the code 127: without one, the Python client raises."""
    await _expect_shell_code(probe, "streamsrv-conform-no-such-program", 127)


@check(ROBUST, over=SPDY, exclusive=True)
async def not_executable_code(probe: Probe) -> None:
    """The Status for a file that cannot be run holds the code 126, as a shell would give."""
    await _expect_shell_code(probe, "/proc/version", 126)


@check(REQUIRED, "server.criService.execInternal")
async def after_outputs_closed(probe: Probe) -> None:
    """The result waits for the exit of a command that has closed its stdout and stderr."""
    await (await probe.exec("exec >&- 2>&-; sleep 1; exit 6")).exits(6)


@check(REQUIRED, "remotecommand.watchErrorStream")
async def old_success(probe: Probe) -> None:
    """Before v4, success leaves the error stream empty: any text there is a failure."""
    await (await _before_v4(probe, "echo fine")).exits(stdout=b"fine\n")


@check(REQUIRED, "remotecommand.errorDecoderV2.decode")
async def old_failure(probe: Probe) -> None:
    """Before v4, a failure is plain text for the user, not a Status."""
    result = await (await _before_v4(probe, "exit 42")).result()
    plain = isinstance(result, Failed) and not result.message.startswith("{")
    require(plain, "plain text on the error stream", show(result))


@check(ROBUST, over=SPDY)
async def v1_text(probe: Probe) -> None:
    """In v1 over SPDY, the error stream stays open to report a failure."""
    result = await (await probe.exec("exit 42", offer=[V1])).result()
    require(isinstance(result, Failed), "text on the error stream", "none, which means success")


@check(ROBUST, over=SPDY)
async def many_at_once(probe: Probe) -> None:
    """Commands that exit together each have their own code reported."""
    commands = [await probe.exec("read -r _; exit $1", code, stdio=INPUT) for code in range(8)]
    for command in commands:
        command.send(b"\n")
    for code, command in enumerate(commands):
        await command.exits(code)
