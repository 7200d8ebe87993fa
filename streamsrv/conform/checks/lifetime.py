"""When a session and its command end, and what keeps them from ending too soon."""

from collections.abc import Sequence

import trio

from streamsrv.common.limits import MiB
from streamsrv.conform.assertions import Skip, expect, require
from streamsrv.conform.check import MAY_HANG, OVER_A_MINUTE, ROBUST, WEBSOCKET, Family
from streamsrv.conform.hints import IDLE_TIMEOUT
from streamsrv.conform.probe import INPUT, OUTPUT, TERMINAL, Probe
from streamsrv.conform.probedcommand import ProbedCommand
from streamsrv.protocols import websocket
from streamsrv.protocols.remotecommand import V4, V5, Stdio

check = Family[Probe]("lifetime")

_WITH_CHILD = "echo $$; sh -c 'echo $$; exec sleep 200'; true"
_LATE = 4  # seconds after a command's exit, at which its output is still expected
_PROXY_IDLE_TIMEOUT = 20  # seconds after which a strict proxy drops an idle connection


async def _expect_end_with_client(probe: Probe, stdio: Stdio, *, send_close: bool = False) -> None:
    command = await probe.exec(_WITH_CHILD, stdio=stdio)
    pids = await command.pid(), await command.pid()
    if send_close:
        command.connection.send_close()
        await command.connection.read_for(1)
    command.connection.drop()
    await probe.await_end("the command and its child to end", *pids)


async def _share_stdout(probe: Probe, pid: int, script: str, offer: Sequence[str]) -> ProbedCommand:
    """Start a command whose file descriptor 3 is the stdout of the process `pid`."""
    opening = "command exec 3>/proc/$1/fd/1 || exit; echo opened; "
    command = await probe.exec(opening + script, pid, stdio=INPUT, offer=offer)
    await command.until(lambda: command.stdout or command.finished, "a line")
    if not command.stdout:
        raise Skip("in this pod one command cannot open the output of another")
    return command


@check(ROBUST, waits=MAY_HANG)
async def hang_up(probe: Probe) -> None:
    """When its client is killed, a command and its children end, as under ssh."""
    await _expect_end_with_client(probe, OUTPUT)


@check(ROBUST, waits=MAY_HANG)
async def hang_up_terminal(probe: Probe) -> None:
    """When its client is killed, a command on a terminal and its children end."""
    await _expect_end_with_client(probe, TERMINAL)


@check(ROBUST, waits=MAY_HANG)
async def hang_up_after_goodbye(probe: Probe) -> None:
    """A command also ends when its client leaves cleanly, with GOAWAY or a close frame."""
    await _expect_end_with_client(probe, OUTPUT, send_close=True)


@check(ROBUST, waits=_LATE)
async def output_held_open(probe: Probe) -> None:
    """Without a terminal, a session lasts until its output ends, though its command has exited."""
    # A second exec holds the output: a real background child would stay in most pods as a zombie.
    command = await probe.exec("echo $$; read -r _; echo hi", stdio=INPUT)
    pid = await command.pid()
    holder = await _share_stdout(probe.auxiliary, pid, "read -r _; echo late >&3", offer=(V5, V4))
    command.send(b"\n")
    await command.wait_for(b"hi\n")
    await command.connection.read_for(_LATE)
    holder.send(b"\n")
    await command.exits(stdout=b"%d\nhi\nlate\n" % pid)


@check(ROBUST, waits=MAY_HANG)
async def terminal_held_open(probe: Probe) -> None:
    """A session on a terminal ends with its command, though another process has it open."""
    command = await probe.exec("echo $$; read -r _; exit 3", stdio=TERMINAL)
    await _share_stdout(probe.auxiliary, await command.pid(), "read -r _", offer=(V5, V4))
    command.send(b"\r")
    await command.exits(3)


@check(ROBUST, over=WEBSOCKET)
async def last_input(probe: Probe) -> None:
    """Input followed at once by a close, v4's only EOF, reaches the command before any signal."""
    reader = await probe.auxiliary.exec("echo $$; read -r _", stdio=INPUT)
    command = await _share_stdout(probe, await reader.pid(), "wc -c >&3", offer=[V4])
    command.send(bytes(100_000))
    command.connection.send_close()
    expect("the count of bytes", await reader.line(), b"100000")


async def _expect_no_eof(probe: Probe, last_bytes: bytes) -> None:
    """Send some input and these raw bytes to a command that commits at EOF, and cut the link."""
    witness = await probe.auxiliary.exec("echo $$; read -r _", stdio=INPUT)
    script = "echo $$; cat && echo committed >&3"
    command = await _share_stdout(probe, await witness.pid(), script, offer=(V5, V4))
    await command.line()
    pid = await command.pid()
    command.send(b"half")
    await command.wait_for(b"half")
    command.connection.write(last_bytes, "the start of a frame")
    await command.connection.outbox.drain()
    command.connection.drop()
    await probe.await_end("the command to end", pid)
    witness.send(b"\n")
    await witness.exits()
    require(b"committed" not in witness.stdout, "a signal", "EOF, as if the input were whole")


@check(ROBUST, waits=MAY_HANG)
async def cut_input(probe: Probe) -> None:
    """A link that is lost during an upload is not EOF, which would commit half a file."""
    await _expect_no_eof(probe, b"")


@check(ROBUST, waits=MAY_HANG)
async def cut_in_a_frame(probe: Probe) -> None:
    """A frame that breaks off when the link is lost is not EOF either."""
    await _expect_no_eof(probe, b"\x82\xfe" if probe.transport == "websocket" else b"\0\0")


@check(ROBUST, waits=OVER_A_MINUTE)
async def idle(probe: Probe) -> None:
    """A session in which neither side has any data for over a minute stays up."""
    command = await probe.exec('echo up; read -r word; echo "$word"', stdio=INPUT)
    await command.line()
    began, probe.trace.hint = trio.current_time(), IDLE_TIMEOUT
    await command.connection.read_for(OVER_A_MINUTE)
    lasted = trio.current_time() - began
    require(not command.finished, "the session to stay up", f"it end after {lasted:.0f} s")
    command.send(b"awake\n")
    await command.exits(stdout=b"up\nawake\n")


@check(ROBUST, waits=2 * _PROXY_IDLE_TIMEOUT)
async def keep_alive(probe: Probe) -> None:
    """The server pings a silent session, so that proxies do not drop its connection as idle."""
    command = await probe.exec("echo up; read -r _", stdio=INPUT)
    await command.line()
    connection = command.connection
    for _ in range(2):
        before = len(connection.frames)
        with trio.move_on_after(_PROXY_IDLE_TIMEOUT):
            while len(connection.frames) == before and not connection.is_over:
                await connection.read()
        probe.trace.hint = IDLE_TIMEOUT if command.finished else ""
        require(not command.finished, "the session to stay up", "it end")
        require(connection.frames[before:], f"a frame within {_PROXY_IDLE_TIMEOUT} s", "silence")


@check(ROBUST, over=WEBSOCKET, waits=10)
async def pongs_while_input_waits(probe: Probe) -> None:
    """Pongs keep coming while the command reads no stdin: kubectl gives up without them."""
    command = await probe.exec("echo up; sleep 200", stdio=INPUT)
    await command.line()
    command.send(bytes(32 * MiB))  # more than all the socket buffers on the path can hold
    command.connection.ping()
    frames = command.connection.frames
    await command.until(lambda: websocket.Pong in map(type, frames), "a pong", "none")
