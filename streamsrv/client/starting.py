"""Choosing how to start a command: as a plain exec, a built-in command, or through a shell."""

import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import replace

from streamsrv.common.errors import ConfigError
from streamsrv.common.options import ExecOptions
from streamsrv.common.process import Process
from streamsrv.protocols.remotecommand import Stdio
from streamsrv.wire.remote.wrapper import can_wrap
from .container import PodContainer
from .cuts import Notice, despite_cuts
from .wrapped import open_timed


async def choose_start(
    container: PodContainer,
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
    check_options(options)
    if reconnect is not None:
        from .resume.reconnecting import open_resuming  # a plain exec starts sooner without

        container = await despite_cuts(container.pinned, reconnect, notice)
        return open_resuming(container, command, stdio, job, options, reconnect, notice)
    if job is not None or detach:
        container = await container.pinned()
    elif not (options or container.pod_uid):
        return container.command(command, stdio)
    elif can_wrap(options) and not container.pod_uid and not await container.has_builtins():
        return open_timed(container.command, command, stdio, options)
    return container.run(job, command, options, stdio, *(["--detach"] if detach else []))


def check_options(options: ExecOptions) -> None:
    if options.timeout is not None and not options.timeout > 0:
        raise ConfigError("--timeout must be more than 0")
    if any(not name or "=" in name for name in options.env):
        raise ConfigError("a variable's name cannot be empty or have = in it")


def merged_options(
    options: ExecOptions, workdir: str | None, env: Mapping[str, str] | None, timeout: float | None
) -> ExecOptions:
    merged = replace(
        options,
        workdir=options.workdir if workdir is None else checked_path(workdir),
        env={**options.env, **(env or {})},
        timeout=options.timeout if timeout is None else timeout,
    )
    check_options(merged)
    return merged


def check_command(command: Sequence[str]) -> None:
    if isinstance(command, str):
        raise TypeError(f"the command must be a list of words, such as {command.split()}")


def checked_path(path: str | os.PathLike[str]) -> str:
    if not (text := os.fspath(path)):
        raise ConfigError("a path is empty; write . for the current folder")
    return text
