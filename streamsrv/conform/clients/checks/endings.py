"""How a session ends: each kind of status, a link that is lost, and no second run."""

import json

from streamsrv.conform.assertions import expect
from streamsrv.conform.check import ONCE, REQUIRED, ROBUST, Family
from streamsrv.conform.clients.served import ServedCommand
from streamsrv.conform.clients.trial import Trial
from streamsrv.protocols.remotecommand import V1, V2, V3, Stream

status = Family[Trial]("status", ONCE)
cut = Family[Trial]("cut", ONCE)
once = Family[Trial]("once", ONCE)

_DECODE = "remotecommand.errorDecoderV4.decode"
_BEFORE_V4 = V3, V2, V1
_INTERNAL_ERROR = {"reason": "InternalError", "message": "no such program", "code": 500}


async def _running(trial: Trial) -> ServedCommand:
    """A session whose protocol has a Status, and that has sent some output."""
    command = await trial.exec()
    command.need_status()
    command.send(b"so far\n")
    return command


async def _fail_with(trial: Trial, **fields: object) -> None:
    body = json.dumps({"metadata": {}, "status": "Failure", **fields})
    await (await _running(trial)).finish(body.encode())


async def _exit_with_causes(trial: Trial, *causes: tuple[str, str]) -> None:
    details = {"causes": [{"reason": reason, "message": message} for reason, message in causes]}
    await _fail_with(trial, reason="NonZeroExitCode", message="it failed", details=details)


@status(REQUIRED, _DECODE)
async def success(trial: Trial) -> None:
    """Success is exit code 0, even after output on stderr."""
    command = await _running(trial)
    command.send(b"error: only a warning\n", Stream.STDERR)
    await trial.ends(command, stdout=b"so far\n")


@status(REQUIRED, _DECODE)
async def code(trial: Trial) -> None:
    """The client exits with the command's code."""
    await trial.ends(await _running(trial), 42, stdout=b"so far\n")


@status(REQUIRED, _DECODE)
async def highest_code(trial: Trial) -> None:
    """255 is an exit code like any other."""
    await trial.ends(await _running(trial), 255)


@status(ROBUST)
async def several_causes(trial: Trial) -> None:
    """The exit code is in the cause whose reason is ExitCode, which need not be the first."""
    await _exit_with_causes(trial, ("Other", "9"), ("ExitCode", "7"))
    await trial.exits(7)


@status(REQUIRED, _DECODE)
async def no_code(trial: Trial) -> None:
    """A failure that has no exit code, as when the program is missing, is a failure."""
    await _fail_with(trial, **_INTERNAL_ERROR)
    await trial.fails()


@status(ROBUST)
async def message_shown(trial: Trial) -> None:
    """The message of a failure that has no exit code reaches the user."""
    await _fail_with(trial, **_INTERNAL_ERROR)
    await trial.fails(b"no such program")


@status(ROBUST)
async def code_out_of_range(trial: Trial) -> None:
    """The code 256 is a failure, and does not wrap around to 0."""
    await _exit_with_causes(trial, ("ExitCode", "256"))
    await trial.fails()


@status(REQUIRED, _DECODE)
async def unreadable(trial: Trial) -> None:
    """A status that is not JSON is a failure."""
    await (await _running(trial)).finish(b"<html>")
    await trial.fails()


@status(REQUIRED, "remotecommand.watchErrorStream")
async def old_success(trial: Trial) -> None:
    """Before v4, an empty error stream means success."""
    command = await trial.exec(over="spdy", among=_BEFORE_V4)
    command.send(b"fine")
    await trial.ends(command, stdout=b"fine")


@status(REQUIRED, "remotecommand.errorDecoderV2.decode")
async def old_failure(trial: Trial) -> None:
    """Before v4, any text on the error stream is a failure."""
    await (await trial.exec(over="spdy", among=_BEFORE_V4)).finish(b"it went wrong")
    await trial.fails()


@cut(ROBUST)
async def before_status(trial: Trial) -> None:
    """A link that is lost before the status is a failure, not success."""
    await (await _running(trial)).cut()
    await trial.fails()


@cut(ROBUST)
async def reset(trial: Trial) -> None:
    """A TCP reset before the status is a failure."""
    await (await _running(trial)).cut(reset=True)
    await trial.fails()


@cut(ROBUST)
async def in_a_frame(trial: Trial) -> None:
    """A link that is lost in the middle of a frame is a failure."""
    command = await _running(trial)
    command.connection.write(command.encode(bytes(1000))[:500], "half a frame")
    await command.cut()
    await trial.fails()


@cut(ROBUST)
async def in_the_status(trial: Trial) -> None:
    """A status that breaks off is a failure, though it has said Success."""
    command = await _running(trial)
    command.send(command.status(0)[:-1], Stream.ERROR)
    await command.cut()
    await trial.fails()


@cut(ROBUST)
async def closed_without_status(trial: Trial) -> None:
    """A session that is closed in order, but has had no status, is a failure."""
    await (await _running(trial)).finish(b"")
    await trial.fails()


@cut(ROBUST)
async def output_kept(trial: Trial) -> None:
    """The output that arrived before a cut is passed on."""
    await (await _running(trial)).cut()
    await trial.count_repeats()
    expect("stdout", trial.stdout, b"so far\n")


@cut(ROBUST)
async def after_status(trial: Trial) -> None:
    """A link that is lost just after the status does not hide the exit code."""
    command = await _running(trial)
    command.send(command.status(3), Stream.ERROR)
    await command.cut()
    await trial.exits(3, stdout=b"so far\n")


async def _expect_no_repeat(trial: Trial) -> None:
    expect("a count of further runs of", await trial.count_repeats(), 0)


@once(REQUIRED, "remotecommand.FallbackExecutor.StreamWithContext")
async def after_cut(trial: Trial) -> None:
    """A command whose link is lost is not sent again, since it may have done its work."""
    await (await _running(trial)).cut()
    await _expect_no_repeat(trial)


@once(REQUIRED, "remotecommand.FallbackExecutor.StreamWithContext")
async def after_upgrade(trial: Trial) -> None:
    """A command is not sent again if the link is lost before any output."""
    await (await trial.exec()).cut(reset=True)
    await _expect_no_repeat(trial)


@once(REQUIRED, "remotecommand.FallbackExecutor.StreamWithContext")
async def after_failure(trial: Trial) -> None:
    """A command is not sent again after a status that tells of an internal error."""
    await _fail_with(trial, **_INTERNAL_ERROR)
    await _expect_no_repeat(trial)


@once(ROBUST)
async def unanswered(trial: Trial) -> None:
    """A WebSocket's command starts with the upgrade, so one whose answer is lost is not resent."""
    request = await trial.request_over("websocket")
    request.drop()
    await _expect_no_repeat(trial)
