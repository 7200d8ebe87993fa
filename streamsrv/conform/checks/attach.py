"""Attach. To leave the main process undisturbed, no check sends it a line, a signal or EOF."""

from streamsrv.conform.assertions import Skip, expect, require, show
from streamsrv.conform.check import REQUIRED, ROBUST, Family
from streamsrv.conform.probe import Probe
from streamsrv.conform.probedcommand import ProbedCommand
from streamsrv.conform.taggedoutput import TaggedOutput

check = Family[Probe]("attach", exclusive=True)


async def _wait_for_line(command: ProbedCommand, tagged: TaggedOutput, line: str) -> None:
    await command.wait_for(tagged.tag + line.encode())


def _need_idle_terminal(tagged: TaggedOutput) -> None:
    spec = tagged.spec
    if not (spec.stdin and spec.tty and tagged.main.is_shell):
        raise Skip("needs a container that runs a bare sh, with stdin and tty")


@check(REQUIRED, "io.ContainerIO.Attach")
async def output(probe: Probe) -> None:
    """An attached client gets what the container writes from then on, in order."""
    tagged = TaggedOutput(probe)
    command = await tagged.attach()
    await tagged.write_lines("one", "two", "three")
    await command.until(lambda: b"three" in tagged.lines(command.stdout), "three lines")
    expect("the lines", tagged.lines(command.stdout)[-3:], [b"one", b"two", b"three"])


@check(ROBUST)
async def output_only(probe: Probe) -> None:
    """A client may attach without stdin to a container that has one."""
    tagged = TaggedOutput(probe)
    if not tagged.spec.stdin:
        raise Skip("needs a container with stdin")
    await tagged.attach(stdin=False)


@check(REQUIRED, "io.ContainerIO.Attach")
async def stderr(probe: Probe) -> None:
    """Without a terminal, the container's stderr arrives on a stream of its own."""
    tagged = TaggedOutput(probe)
    if tagged.spec.tty:
        raise Skip("needs a container without a terminal")
    has_own_pipe = "cd /proc/$1/fd; [ -p 2 -a ! 1 -ef 2 ] && echo apart; :"
    if not await probe.run(has_own_pipe, tagged.main.pid):
        raise Skip("the main process has sent its stderr elsewhere")
    command = await tagged.attach()
    await tagged.write_lines("complaint", descriptor=2)
    await command.until(lambda: tagged.lines(command.stderr), "a line on stderr")
    expect("stderr", tagged.lines(command.stderr), [b"complaint"])


@check(REQUIRED, "io.ContainerIO.Attach")
async def no_replay(probe: Probe) -> None:
    """What the container wrote before the attach is not sent again."""
    tagged = TaggedOutput(probe)
    first = await tagged.attach()
    await tagged.write_lines("earlier")
    await _wait_for_line(first, tagged, "earlier")
    lines = tagged.lines((await tagged.attach()).stdout)
    require(b"earlier" not in lines, "only new lines", show(lines))


@check(REQUIRED, "io.ContainerIO.Attach")
async def two_clients(probe: Probe) -> None:
    """Two attached clients each get all the output."""
    tagged = TaggedOutput(probe)
    commands = [await tagged.attach(), await tagged.attach()]
    await tagged.write_lines("for both")
    for command in commands:
        await _wait_for_line(command, tagged, "for both")


@check(REQUIRED, "io.ContainerIO.Attach")
async def detach(probe: Probe) -> None:
    """When one client is killed, the container runs on and another stays attached."""
    tagged = TaggedOutput(probe)
    staying, leaving = await tagged.attach(), await tagged.attach()
    leaving.connection.drop()
    await staying.connection.read_for(0.3)
    await tagged.write_lines("still here")
    await _wait_for_line(staying, tagged, "still here")


@check(REQUIRED, "io.ContainerIO.Attach")
async def input_(probe: Probe) -> None:
    """What an attached client types reaches the container's terminal."""
    tagged = TaggedOutput(probe.with_terminal)
    _need_idle_terminal(tagged)
    command = await tagged.attach()
    word = tagged.tag[-9:-1][::-1]
    command.send(word)
    try:
        await command.wait_for(word)
    finally:
        command.send(b"\x7f" * len(word))  # erase the word, so that the shell never runs it
    await command.until(lambda: b"\b" in command.stdout.partition(word)[2], "it rubbed out")


@check(REQUIRED, "server.criService.attachContainer")
async def resize(probe: Probe) -> None:
    """An attached client's terminal size reaches the container's terminal."""
    probe = probe.with_terminal
    tagged = TaggedOutput(probe)
    _need_idle_terminal(tagged)
    command = await tagged.attach()
    script = """
        exec </proc/$1/fd/1; set -- $(stty size 2>/dev/null || echo 0 0) 0 0; echo ready
        for try in $(seq 99); do [ "$(stty size)" != '37 111' ] && sleep 0.2 || break; done
        seen=$(stty size); stty rows $1 cols $2; echo "$seen"
    """
    watcher = await probe.auxiliary.exec(script, tagged.main.pid)
    await watcher.line()
    command.resize(111, 37)
    expect("the size", await watcher.line(), b"37 111")
