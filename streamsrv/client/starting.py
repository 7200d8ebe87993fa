"""Choosing how to start a command: as a plain exec, a built-in command, or through a shell."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager

from streamsrv.common.errors import ConfigError
from streamsrv.common.options import ExecOptions
from streamsrv.common.process import Process
from streamsrv.protocols.remotecommand import Stdio
from streamsrv.wire.remote.wrapper import can_wrap
from .cuts import Notice, despite_cuts
from .jobs import ContainerJobs
from .resume.reconnecting import open_resuming
from .wrapped import open_timed


async def choose_start(
    jobs: ContainerJobs,
    command: Sequence[str],
    stdio: Stdio,
    options: ExecOptions,
    job: str | None,
    reconnect: float | None,
    notice: Notice,
    *,
    detach: bool = False,
) -> AbstractAsyncContextManager[Process]:
    """Nothing runs until the result is entered."""
    if options.timeout is not None and not options.timeout > 0:
        raise ConfigError("--timeout must be more than 0")
    if any(not name or "=" in name for name in options.env):
        raise ConfigError("a variable's name cannot be empty or have = in it")
    if reconnect is not None:
        jobs = await despite_cuts(jobs.pinned, reconnect, notice)
        return open_resuming(jobs, command, stdio, job, options, reconnect, notice)
    if job is not None or detach:
        jobs = await jobs.pinned()
    elif not (options or jobs.pod_uid):
        return jobs.command(command, stdio)
    elif can_wrap(options) and not jobs.pod_uid and not await jobs.has_builtins():
        return open_timed(jobs.command, command, stdio, options)
    switches = ["--detach"] if detach else []
    return jobs.open("run", jobs.run_words(job, command, options, *switches), stdio)
