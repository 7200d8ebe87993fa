"""What exec and attach share: connecting the local streams and terminal to a remote command."""

import os
import signal
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial

import click
import trio

from streamsrv.common.detachkeys import DetachKeys
from streamsrv.common.process import Process
from streamsrv.common.tasks import STREAM_GONE, background
from streamsrv.protocols.remotecommand import Stdio
from streamsrv.wire.remote.command import RemoteProcess
from streamsrv.wire.remote.conversation import converse
from . import console


def stream_options(function: Callable[..., None]) -> Callable[..., None]:
    for names, text in (
        (("-q", "--quiet"), "Print only the command's output and errors, with no notices."),
        (("-t", "--tty"), "Give the command a terminal (TTY). Needs -i."),
        (("-i", "--stdin"), "Pass stdin to the container."),
    ):
        function = click.option(*names, is_flag=True, help=text)(function)
    return function


def choose_stdio(*, stdin: bool, tty: bool, quiet: bool) -> Stdio:
    if stdin and tty and console.HAS_TERMINALS and os.isatty(0):
        return Stdio(stdin=True, stderr=False, tty=True, size=console.terminal_size())
    if stdin and tty and not quiet:
        console.note("Unable to use a TTY - input is not a terminal or the right kind of file")
    return Stdio(stdin=stdin)


async def interact(process: Process, stdio: Stdio, detach_keys: bytes = b"") -> int | None:
    """Connect the local streams to `process`. Return its exit code, or None on a detach."""
    needs_eof = stdio.stdin and not stdio.tty
    if needs_eof and isinstance(process, RemoteProcess) and not process.can_end_input:
        console.note(f"warning: {process.protocol} cannot tell the command that its input ended")
    with ExitStack() as stack:
        async with background() as nursery:
            if stdio.tty:
                await nursery.start(_follow_size, process, stdio)
                stack.enter_context(console.raw_mode())
            feed = partial(_feed, DetachKeys(detach_keys), nursery.cancel_scope)
            return await converse(process, feed, console.write_stdout, console.write_stderr)
    return None


async def _feed(keys: DetachKeys, session: trio.CancelScope, stdin: trio.abc.SendStream) -> None:
    with suppress(*STREAM_GONE):  # the command may exit without reading all its input
        while True:
            data = await console.read_stdin()
            await stdin.send_all(keys.filter(data))
            if keys.pressed:
                session.cancel()
                return
            if not data:
                await stdin.aclose()
                return


async def _follow_size(process: Process, stdio: Stdio, task_status: trio.TaskStatus[None]) -> None:
    """Send the local terminal's size whenever it differs from the size last sent."""
    with trio.open_signal_receiver(signal.SIGWINCH) as changes:
        task_status.started()
        sent = stdio.size
        while True:
            if (size := console.terminal_size()) and size != sent:
                sent = size
                await process.resize(size)
            await anext(changes)
