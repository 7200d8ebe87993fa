"""Stdin: all the data reaches the command, followed by EOF."""

import hashlib
import random

from streamsrv.common.limits import MiB
from streamsrv.conform.assertions import require, show
from streamsrv.conform.check import MAY_HANG, REQUIRED, ROBUST, Family
from streamsrv.conform.probe import INPUT, Probe
from streamsrv.protocols.remotecommand import Stdio

check = Family[Probe]("stdin")


@check(REQUIRED, "remotecommand.streamProtocolV2.copyStdin")
async def eof(probe: Probe) -> None:
    """The end of stdin reaches the command after the data, and output goes on after it."""
    command = await probe.exec("cat; sleep 0.3; echo after", stdio=INPUT)
    command.send(b"before ")
    command.close_stdin()
    await command.exits(stdout=b"before after\n")


@check(ROBUST)
async def empty(probe: Probe) -> None:
    """Stdin may end before its first byte, and before the command has started."""
    command = await probe.exec("wc -c", stdio=INPUT)
    command.close_stdin()
    await command.exits(stdout=b"0\n")


@check(REQUIRED, "server.criService.execInternal")
async def absent(probe: Probe) -> None:
    """A command that was given no stdin reads EOF at once."""
    await (await probe.exec("wc -c")).exits(stdout=b"0\n")


@check(REQUIRED, "io.ExecIO.Attach")
async def every_byte(probe: Probe) -> None:
    """No byte of input has a special meaning."""
    command = await probe.exec("head -c 256 | od -An -v -tx1 | tr -d ' \\n'", stdio=INPUT)
    data = bytes(range(256))
    command.send(data)
    await command.exits(stdout=data.hex().encode())


@check(REQUIRED, "io.ExecIO.Attach")
async def conversation(probe: Probe) -> None:
    """Each small piece of input is passed on at once, without waiting for more."""
    command = await probe.exec("cat", stdio=INPUT)
    for length in range(1, 11):
        command.send(b"x")
        await command.outputs(b"x" * length)


@check(REQUIRED, "io.ExecIO.Attach")
async def late_reader(probe: Probe) -> None:
    """8 MiB sent ahead of a command that is slow to start reading arrive intact and in order."""
    data = random.Random(0).randbytes(8 * MiB)
    command = await probe.exec("sleep 1; head -c $1 | md5sum", len(data), stdio=INPUT)
    command.send(data)
    await command.exits(stdout=f"{hashlib.md5(data).hexdigest()}  -\n".encode())


@check(REQUIRED, "remotecommand.streamProtocolV2.stream")
async def full_duplex(probe: Probe) -> None:
    """Input and output flow at the same time: 4 MiB pass through `cat`."""
    command = await probe.exec("cat", stdio=INPUT)
    await command.echoes(random.Random(1).randbytes(4 * MiB))


@check(REQUIRED, "remotecommand.NewOptions")
async def alone(probe: Probe) -> None:
    """A session may have stdin and no output."""
    stdio = Stdio(stdin=True, stdout=False, stderr=False)
    command = await probe.exec('read -r code; exit "$code"', stdio=stdio)
    command.send(b"7\n")
    await command.exits(7)


@check(ROBUST)
async def after_stdout_closed(probe: Probe) -> None:
    """A command that closes its stdout, as `dd of=FILE` does, still gets all its input."""
    script = 'exec >/dev/null; sleep 0.5; n=$(head -c $1 | wc -c); echo "$n" >&2; test "$n" = $1'
    size = 4 * MiB
    command = await probe.exec(script, size, stdio=INPUT)
    command.send(bytes(size))
    await command.until(lambda: command.finished, "the session to end")
    counted = command.stderr.strip()
    require(counted == b"%d" % size, f"{size} bytes to arrive", f"a count of {show(counted)}")
    await command.exits()


@check(ROBUST, waits=MAY_HANG)
async def unread(probe: Probe) -> None:
    """A command that exits while input is in flight has its output and exit code delivered."""
    command = await probe.exec("read -r _; echo enough; exit 4", stdio=INPUT)
    command.send(b"\n" + bytes(4 * MiB))
    await command.exits(4, stdout=b"enough\n")


@check(REQUIRED, "remotecommand.streamProtocolV2.stream")
async def left_open(probe: Probe) -> None:
    """The session ends with the command, though the client never ends stdin."""
    await (await probe.exec("echo done", stdio=INPUT)).exits(stdout=b"done\n")
