"""When a session and its command end, and what keeps them from ending too soon."""

from collections.abc import Sequence

import trio

from ...limits import MiB
from ...protocols import websocket
from ...protocols.remotecommand import V4, V5, Stdio
from ..check import MAY_HANG, ROBUST, WEBSOCKET, Family, Skip, expect, require
from ..probe import INPUT, OUTPUT, TERMINAL, Probe
from ..session import Session

check = Family("lifetime")

_WITH_CHILD = "echo $$; sh -c 'echo $$; exec sleep 200'; true"
_IDLE_LINK = 20  # the seconds after which an impatient relay drops a silent connection


async def _ends_with_client(probe: Probe, stdio: Stdio, *, politely: bool = False) -> None:
    session = await probe.exec(_WITH_CHILD, stdio=stdio)
    pids = await session.pid(), await session.pid()
    if politely:
        session.wire.say_goodbye()
        await session.wire.read_for(1)
    session.wire.drop()
    await probe.await_end("the command and its child to end", *pids)


async def _borrow_stdout(probe: Probe, pid: int, script: str, *, offer: Sequence[str]) -> Session:
    """Start a command that has the stdout of another as its descriptor 3."""
    opening = "command exec 3>/proc/$1/fd/1 || exit; echo opened; "
    session = await probe.exec(opening + script, pid, stdio=INPUT, offer=offer)
    await session.wire.until(lambda: session.stdout or session.finished, "a line")
    if not session.stdout:
        raise Skip("in this pod one command cannot open the output of another")
    return session


@check(ROBUST, waits=MAY_HANG)
async def hang_up(probe: Probe) -> None:
    """When its client is killed, a command and its children end, as under ssh."""
    await _ends_with_client(probe, OUTPUT)


@check(ROBUST, waits=MAY_HANG)
async def hang_up_terminal(probe: Probe) -> None:
    """When its client is killed, a command on a terminal and its children end."""
    await _ends_with_client(probe, TERMINAL)


@check(ROBUST, waits=MAY_HANG)
async def hang_up_after_goodbye(probe: Probe) -> None:
    """A command ends too when its client leaves in good order, by GOAWAY or a close frame."""
    await _ends_with_client(probe, OUTPUT, politely=True)


@check(ROBUST, waits=MAY_HANG)
async def output_held_open(probe: Probe) -> None:
    """A session ends with its command, though a background process holds the output open."""
    # A real background child would be orphaned, and stay in most pods as a zombie.
    session = await probe.exec("echo $$; read -r _; echo hi", stdio=INPUT)
    pid = await session.pid()
    await _borrow_stdout(probe.aside, pid, "read -r _", offer=(V5, V4))
    session.send(b"\n")
    await session.exits(stdout=b"%d\nhi\n" % pid)


@check(ROBUST, over=WEBSOCKET)
async def last_input(probe: Probe) -> None:
    """Input followed at once by a close, v4's only EOF, reaches the command before any signal."""
    witness = await probe.aside.exec("echo $$; read -r _", stdio=INPUT)
    session = await _borrow_stdout(probe, await witness.pid(), "wc -c >&3", offer=[V4])
    session.send(bytes(100_000))
    session.wire.say_goodbye()
    expect("the count of bytes", await witness.line(), b"100000")


@check(ROBUST, waits=2 * _IDLE_LINK)
async def keep_alive(probe: Probe) -> None:
    """The server pings a silent session, so that relays which drop idle links leave it alone."""
    session = await probe.exec("echo up; read -r _", stdio=INPUT)
    await session.line()
    for _ in range(2):
        frames = len(session.wire.frames)
        with trio.move_on_after(_IDLE_LINK):
            while len(session.wire.frames) == frames and not session.wire.over:
                await session.wire.read()
        require(not session.finished, "the session to stay up", "it end")
        heard = len(session.wire.frames) > frames
        require(heard, f"a frame within {_IDLE_LINK} s", "silence")


@check(ROBUST, over=WEBSOCKET, waits=10)
async def pongs_while_input_waits(probe: Probe) -> None:
    """Pongs keep coming while the command reads no stdin: kubectl gives up without them."""
    session = await probe.exec("echo up; sleep 200", stdio=INPUT)
    await session.line()
    session.send(bytes(32 * MiB))  # more than the sockets on the way hold
    wire = session.wire
    wire.ping()
    await wire.until(
        lambda: any(isinstance(f, websocket.Pong) for f in wire.frames), "a pong", "none"
    )
