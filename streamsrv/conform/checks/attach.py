"""Attach. No check here sends the main process a line, a signal or the end of its input."""

from ..check import REQUIRED, ROBUST, Family, Skip, expect, require, show
from ..console import Console
from ..probe import Probe
from ..session import Session

check = Family("attach", console=True)


async def _hears(session: Session, console: Console, line: str) -> None:
    await session.see(console.tag + line.encode())


def _need_idle_terminal(console: Console) -> None:
    spec = console.spec
    if not (spec.stdin and spec.tty and console.main.is_shell):
        raise Skip("needs a container that runs a bare sh, with stdin and tty")


@check(REQUIRED)
async def output(probe: Probe) -> None:
    """An attached client gets what the container writes from then on, in order."""
    console = Console(probe)
    session = await console.attach()
    await console.say("one", "two", "three")
    await session.wire.until(lambda: b"three" in console.lines(session.stdout), "three lines")
    expect("the lines", console.lines(session.stdout)[-3:], [b"one", b"two", b"three"])


@check(ROBUST)
async def output_only(probe: Probe) -> None:
    """A client may attach without stdin to a container that has one."""
    console = Console(probe)
    if not console.spec.stdin:
        raise Skip("needs a container with stdin")
    await console.attach(stdin=False)


@check(REQUIRED)
async def stderr(probe: Probe) -> None:
    """Without a terminal, the container's stderr arrives on a stream of its own."""
    console = Console(probe)
    if console.spec.tty:
        raise Skip("needs a container without a terminal")
    if not await probe.run(
        "cd /proc/$1/fd; [ -p 2 -a ! 1 -ef 2 ] && echo apart; :", console.main.pid
    ):
        raise Skip("the main process has sent its stderr elsewhere")
    session = await console.attach()
    await console.say("complaint", descriptor=2)
    await session.wire.until(lambda: console.lines(session.stderr), "a line on stderr")
    expect("stderr", console.lines(session.stderr), [b"complaint"])


@check(REQUIRED)
async def no_replay(probe: Probe) -> None:
    """What the container wrote before the attach is not sent again."""
    console = Console(probe)
    first = await console.attach()
    await console.say("earlier")
    await _hears(first, console, "earlier")
    lines = console.lines((await console.attach()).stdout)
    require(b"earlier" not in lines, "only new lines", show(lines))


@check(REQUIRED)
async def two_clients(probe: Probe) -> None:
    """Two attached clients each get all the output."""
    console = Console(probe)
    sessions = [await console.attach(), await console.attach()]
    await console.say("for both")
    for session in sessions:
        await _hears(session, console, "for both")


@check(REQUIRED)
async def detach(probe: Probe) -> None:
    """When one client is killed, the container runs on and another stays attached."""
    console = Console(probe)
    staying, leaving = await console.attach(), await console.attach()
    leaving.wire.drop()
    await staying.wire.read_for(0.3)
    await console.say("still here")
    await _hears(staying, console, "still here")


@check(REQUIRED)
async def input_(probe: Probe) -> None:
    """What an attached client types reaches the container's terminal."""
    console = Console(probe)
    _need_idle_terminal(console)
    session = await console.attach()
    word = console.tag[-9:-1][::-1]
    session.send(word)
    try:
        await session.see(word)
    finally:
        session.send(b"\x7f" * len(word))  # typed, echoed and rubbed out, but never entered
    await session.wire.until(lambda: b"\b" in session.stdout.partition(word)[2], "it rubbed out")


@check(REQUIRED)
async def resize(probe: Probe) -> None:
    """An attached client's size reaches the container's terminal."""
    console = Console(probe)
    _need_idle_terminal(console)
    session = await console.attach()
    script = """
        exec </proc/$1/fd/1; set -- $(stty size 2>/dev/null || echo 0 0) 0 0; echo ready
        for try in $(seq 99); do [ "$(stty size)" != '37 111' ] && sleep 0.2 || break; done
        seen=$(stty size); stty rows $1 cols $2; echo "$seen"
    """
    watcher = await probe.aside.exec(script, console.main.pid)
    await watcher.line()
    session.resize(111, 37)
    expect("the size", await watcher.line(), b"37 111")
