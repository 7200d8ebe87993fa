"""Terminals and their size."""

import trio

from ...protocols.remotecommand import V2, V3, Stdio, Stream
from ..check import REQUIRED, ROBUST, SPDY, Family, Skip, expect, require, show
from ..probe import TERMINAL, Probe
from ..session import Session

check = Family("tty")

_TELL_SIZE_ON_REQUEST = "echo ready; while read -r _; do stty size; done"
_TRIES = 8
_PROMPT = 0.2  # a size that took longer to send may fairly have missed the command's start


async def _terminal(probe: Probe, script: str = _TELL_SIZE_ON_REQUEST) -> Session:
    session = await probe.exec(script, stdio=TERMINAL)
    await session.see(b"ready")
    return session


async def _becomes(session: Session, width: int, height: int) -> None:
    """Sizes and input travel apart, so the first answers may still tell of the size before."""
    wanted = b"%d %d\r\n" % (height, width)
    while wanted not in session.stdout:
        session.send(b"\n")
        with trio.move_on_after(0.5):
            await session.see(wanted)


@check(REQUIRED)
async def is_terminal(probe: Probe) -> None:
    """With a terminal, stdin, stdout and stderr are all that terminal."""
    session = await _terminal(probe, "echo ready; test -t 0 -a -t 1 -a -t 2; echo is $?; read -r _")
    await session.line()
    expect("the test's result", await session.line(), b"is 0")


@check(REQUIRED)
async def none_unasked(probe: Probe) -> None:
    """Without a terminal, no stream is one, and line ends are left alone."""
    session = await probe.exec("test -t 0 -o -t 1 -o -t 2; echo $?", stdio=Stdio(stdin=True))
    await session.exits(stdout=b"1\n")


@check(REQUIRED)
async def stderr_merged(probe: Probe) -> None:
    """With a terminal, stderr is part of stdout, even if the query asks for both."""
    stdio = Stdio(stdin=True, tty=True)
    await (await probe.exec("echo err >&2; read -r _", stdio=stdio)).echoes(b"err\r\n")


@check(REQUIRED)
async def exit_code(probe: Probe) -> None:
    """A command on a terminal has its exit code told."""
    session = await _terminal(probe, 'echo ready; read -r code; exit "$code"')
    session.send(b"9\r")
    await session.exits(9)


@check(REQUIRED)
async def interrupt(probe: Probe) -> None:
    """Ctrl-C raises SIGINT: the terminal is the command's controlling one."""
    session = await _terminal(
        probe, "trap 'exit 8' INT; echo ready; for n in $(seq 99); do sleep 1 || exit; done"
    )
    session.send(b"\x03")
    await session.exits(8)


@check(REQUIRED)
async def end_of_file_key(probe: Probe) -> None:
    """Ctrl-D ends one read, and leaves the terminal open for the next."""
    session = await _terminal(probe, 'echo ready; cat; echo again; read -r x; echo "got $x"; cat')
    session.send(b"\x04")
    await session.see(b"again")
    session.send(b"more\r")
    await session.see(b"got more")


@check(ROBUST)
async def brief_output(probe: Probe) -> None:
    """The output of a command that exits at once is never lost with its terminal."""
    for _ in range(_TRIES):
        session = await probe.session(probe.target.command_path(["echo", "hi"], TERMINAL), TERMINAL)
        await session.exits(stdout=b"hi\r\n")


@check(ROBUST)
async def first_size(probe: Probe) -> None:
    """A size that is sent at once is in place before the command starts, every time."""
    sizes = []
    for _ in range(_TRIES):
        path = probe.target.command_path(["stty", "size"], TERMINAL)
        session = await probe.session(path, TERMINAL)
        session.resize(132, 40)
        was_prompt = trio.current_time() - session.asked_at < _PROMPT
        sizes.append(size := await session.line())
        require(size == b"40 132" or not was_prompt, "the size '40 132'", show(size))
    if b"40 132" not in sizes:
        raise Skip(f"the link is too slow to send a size within {_PROMPT} s")


@check(REQUIRED)
async def resize(probe: Probe) -> None:
    """Each new size reaches the terminal, with width and height the right way round."""
    session = await _terminal(probe)
    for width, height in ((100, 30), (61, 1017)):
        session.resize(width, height)
        await _becomes(session, width, height)


@check(REQUIRED)
async def resize_signal(probe: Probe) -> None:
    """A new size raises SIGWINCH."""
    script = (
        "trap 'echo winched' WINCH; echo ready; for n in $(seq 300); do sleep 0.3 || exit; done"
    )
    session = await _terminal(probe, script)
    session.resize(90, 20)
    await session.see(b"winched")


@check(REQUIRED)
async def resize_split(probe: Probe) -> None:
    """A size may be split between frames."""
    session = await _terminal(probe)
    for piece in (b'{"Wid', b'th":10', b'1,"Height":31}\n'):
        session.send(piece, Stream.RESIZE)
        await trio.sleep(0.05)
    await _becomes(session, 101, 31)


@check(REQUIRED)
async def resize_joined(probe: Probe) -> None:
    """Of several sizes in one frame, the last one holds."""
    session = await _terminal(probe)
    session.send(b'{"Width":50,"Height":10}\n{"Width":102,"Height":32}\n', Stream.RESIZE)
    await _becomes(session, 102, 32)


@check(REQUIRED)
async def resize_lower_case(probe: Probe) -> None:
    """A size in lower case and with no newline, as the JavaScript client sends it, is taken."""
    session = await _terminal(probe)
    session.send(b'{"height":33,"width":103}', Stream.RESIZE)
    await _becomes(session, 103, 33)


@check(REQUIRED)
async def resize_malformed(probe: Probe) -> None:
    """A size that is not JSON does not end the command."""
    session = await _terminal(probe, 'echo ready; read -r x; echo "got $x"; read -r _')
    session.send(b"not json\n", Stream.RESIZE)
    await session.wire.read_for(0.3)
    session.send(b"more\r")
    await session.see(b"got more")


@check(REQUIRED, over=SPDY)
async def resize_from_v3(probe: Probe) -> None:
    """v3 takes sizes on a stream of their own; v2 starts the command without waiting for one."""
    await (await probe.exec("echo ready; read -r _", stdio=TERMINAL, offer=[V2])).see(b"ready")
    session = await probe.exec(_TELL_SIZE_ON_REQUEST, stdio=TERMINAL, offer=[V3])
    await session.see(b"ready")
    session.resize(104, 34)
    await _becomes(session, 104, 34)
