"""Terminals and their size."""

import trio

from streamsrv.conform.assertions import Skip, expect, require, show
from streamsrv.conform.check import REQUIRED, ROBUST, SPDY, Family
from streamsrv.conform.probe import TERMINAL, Probe
from streamsrv.conform.probedcommand import ProbedCommand
from streamsrv.protocols.remotecommand import V2, V3, Stdio, Stream

check = Family[Probe]("tty")

_PRINT_SIZE_ON_ENTER = "echo ready; while read -r _; do stty size; done"
_TRIES = 8
_FIRST_SIZE_WINDOW = 0.2  # seconds; a server need not wait any longer for the first size


async def _terminal(probe: Probe, script: str = _PRINT_SIZE_ON_ENTER) -> ProbedCommand:
    command = await probe.exec(script, stdio=TERMINAL)
    await command.wait_for(b"ready")
    return command


async def _wait_for_size(command: ProbedCommand, width: int, height: int) -> None:
    """Press Enter until the command prints this size.

    A resize and stdin travel on separate streams, and no message confirms a resize. So this polls:
    the first replies may still show the previous size.
    """
    wanted = b"%d %d\r\n" % (height, width)
    while wanted not in command.stdout:
        command.send(b"\n")
        with trio.move_on_after(0.5):
            await command.wait_for(wanted)


@check(REQUIRED, "server.criService.execInternal")
async def is_terminal(probe: Probe) -> None:
    """With a terminal, stdin, stdout and stderr are all that terminal."""
    command = await _terminal(probe, "echo ready; test -t 0 -a -t 1 -a -t 2; echo is $?; read -r _")
    await command.line()
    expect("the test's result", await command.line(), b"is 0")


@check(REQUIRED, "server.criService.execInternal")
async def none_unasked(probe: Probe) -> None:
    """Without a terminal, no stream is a tty, and line endings are not translated."""
    command = await probe.exec("test -t 0 -o -t 1 -o -t 2; echo $?", stdio=Stdio(stdin=True))
    await command.exits(stdout=b"1\n")


@check(REQUIRED, "remotecommand.NewOptions")
async def stderr_merged(probe: Probe) -> None:
    """With a terminal, stderr is part of stdout, even if the query asks for both."""
    stdio = Stdio(stdin=True, tty=True)
    await (await probe.exec("echo err >&2; read -r _", stdio=stdio)).outputs(b"err\r\n")


@check(REQUIRED, "remotecommand.ServeExec")
async def exit_code(probe: Probe) -> None:
    """A command on a terminal has its exit code reported."""
    command = await _terminal(probe, 'echo ready; read -r code; exit "$code"')
    command.send(b"9\r")
    await command.exits(9)


@check(REQUIRED, "exec.StreamOptions.SetupTTY")
async def interrupt(probe: Probe) -> None:
    """Ctrl-C raises SIGINT: the terminal is the command's controlling one."""
    script = "trap 'exit 8' INT; echo ready; for n in $(seq 99); do sleep 1 || exit; done"
    command = await _terminal(probe, script)
    command.send(b"\x03")
    await command.exits(8)


@check(REQUIRED, "exec.StreamOptions.SetupTTY")
async def end_of_file_key(probe: Probe) -> None:
    """Ctrl-D ends one read, and leaves the terminal open for the next."""
    command = await _terminal(probe, 'echo ready; cat; echo again; read -r x; echo "got $x"; cat')
    command.send(b"\x04")
    await command.wait_for(b"again")
    command.send(b"more\r")
    await command.wait_for(b"got more")


@check(ROBUST)
async def brief_output(probe: Probe) -> None:
    """The output of a command that exits at once is never lost with its terminal."""
    for _ in range(_TRIES):
        command = await probe.exec_program("echo", "hi", stdio=TERMINAL)
        await command.exits(stdout=b"hi\r\n")


@check(ROBUST)
async def first_size(probe: Probe) -> None:
    """A size that is sent at once is in place before the command starts, every time."""
    sizes = []
    for _ in range(_TRIES):
        command = await probe.exec_program("stty", "size", stdio=TERMINAL)
        command.resize(132, 40)
        in_time = trio.current_time() - command.requested_at < _FIRST_SIZE_WINDOW
        size = await command.line()
        sizes.append(size)
        require(size == b"40 132" or not in_time, "the size '40 132'", show(size))
    if b"40 132" not in sizes:
        raise Skip(f"the link is too slow to send a size within {_FIRST_SIZE_WINDOW} s")


@check(REQUIRED, "remotecommand.handleResizeEvents")
async def resize(probe: Probe) -> None:
    """Each new size reaches the terminal, with width and height the right way round."""
    command = await _terminal(probe)
    for width, height in ((100, 30), (61, 1017)):
        command.resize(width, height)
        await _wait_for_size(command, width, height)


@check(REQUIRED, "remotecommand.handleResizeEvents")
async def resize_signal(probe: Probe) -> None:
    """A new size raises SIGWINCH."""
    script = (
        "trap 'echo winched' WINCH; echo ready; for n in $(seq 300); do sleep 0.3 || exit; done"
    )
    command = await _terminal(probe, script)
    command.resize(90, 20)
    await command.wait_for(b"winched")


@check(REQUIRED, "remotecommand.handleResizeEvents")
async def resize_split(probe: Probe) -> None:
    """A size may be split between frames."""
    command = await _terminal(probe)
    for piece in (b'{"Wid', b'th":10', b'1,"Height":31}\n'):
        command.send(piece, Stream.RESIZE)
        await trio.sleep(0.05)
    await _wait_for_size(command, 101, 31)


@check(REQUIRED, "remotecommand.handleResizeEvents")
async def resize_joined(probe: Probe) -> None:
    """Of several sizes in one frame, the last one applies."""
    command = await _terminal(probe)
    command.send(b'{"Width":50,"Height":10}\n{"Width":102,"Height":32}\n', Stream.RESIZE)
    await _wait_for_size(command, 102, 32)


@check(REQUIRED, "remotecommand.handleResizeEvents; TerminalSizeQueue in the JavaScript client")
async def resize_lower_case(probe: Probe) -> None:
    """A size with lower-case keys and no newline, as the JavaScript client sends, is accepted."""
    command = await _terminal(probe)
    command.send(b'{"height":33,"width":103}', Stream.RESIZE)
    await _wait_for_size(command, 103, 33)


@check(ROBUST)
async def resize_malformed(probe: Probe) -> None:
    """A size that is not JSON does not end the command."""
    command = await _terminal(probe, 'echo ready; read -r x; echo "got $x"; read -r _')
    command.send(b"not json\n", Stream.RESIZE)
    await command.connection.read_for(0.3)
    command.send(b"more\r")
    await command.wait_for(b"got more")


@check(REQUIRED, "remotecommand.createHTTPStreamStreams", over=SPDY)
async def resize_from_v3(probe: Probe) -> None:
    """v3 takes sizes on a stream of their own; v2 starts the command without waiting for one."""
    await (await probe.exec("echo ready; read -r _", stdio=TERMINAL, offer=[V2])).wait_for(b"ready")
    command = await probe.exec(_PRINT_SIZE_ON_ENTER, stdio=TERMINAL, offer=[V3])
    await command.wait_for(b"ready")
    command.resize(104, 34)
    await _wait_for_size(command, 104, 34)
