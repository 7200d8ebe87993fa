"""Output: all of it arrives, on the right stream, at the reader's pace."""

import trio

from streamsrv.common.limits import KiB, MiB
from streamsrv.conform.assertions import expect, require
from streamsrv.conform.check import REQUIRED, ROBUST, Family
from streamsrv.conform.probe import INPUT, Probe
from streamsrv.conform.probedcommand import ProbedCommand
from streamsrv.protocols.remotecommand import Stdio

check = Family[Probe]("output")


def _numbers(last: int) -> bytes:
    return b"".join(b"%d\n" % number for number in range(1, last + 1))


@check(REQUIRED, "io.ExecIO.Attach")
async def streams_apart(probe: Probe) -> None:
    """Stdout and stderr, written at the same time, each keep their own bytes in order."""
    command = await probe.exec("seq 30000 >&2 & seq 20000; wait; read -r _", stdio=INPUT)
    out, err = _numbers(20000), _numbers(30000)
    total = len(out) + len(err)
    await command.until(lambda: len(command.stdout + command.stderr) >= total, "all output")
    expect("stdout", command.stdout, out)
    expect("stderr", command.stderr, err)


@check(REQUIRED, "remotecommand.streamProtocolV2.copyStdout")
async def every_byte(probe: Probe) -> None:
    """Output that is not text arrives unchanged."""
    command = await probe.exec('printf "$1"', "".join(f"\\{byte:03o}" for byte in range(256)))
    await command.exits(stdout=bytes(range(256)))


@check(REQUIRED, "io.ExecIO.Attach")
async def split_character(probe: Probe) -> None:
    """Half of a UTF-8 character is passed on as it is, with no wait for the rest or a newline."""
    command = await probe.exec(r"printf 'a\346'; read -r _; printf '\274\242'", stdio=INPUT)
    await command.outputs(b"a\xe6")
    command.send(b"\n")
    await command.exits(stdout="a漢".encode())


@check(REQUIRED, "remotecommand.NewOptions")
async def stderr_alone(probe: Probe) -> None:
    """A session may have stderr and nothing else."""
    command = await probe.exec("echo out; echo err >&2", stdio=Stdio(stdout=False))
    await command.exits(stdout=b"", stderr=b"err\n")


@check(REQUIRED, "server.criService.execInternal")
async def unwanted_stream(probe: Probe) -> None:
    """Output on a stream that was not asked for is discarded, and never blocks the command."""
    command = await probe.exec("head -c 2097152 /dev/zero >&2; echo $?", stdio=Stdio(stderr=False))
    await command.exits(stdout=b"0\n")


@check(REQUIRED, "server.criService.execInternal; remotecommand.ServeExec")
async def burst_at_exit(probe: Probe) -> None:
    """Megabytes written just before the exit all arrive before the result."""
    await (await probe.exec("seq 400000; exit 5")).exits(5, stdout=_numbers(400000))


@check(ROBUST, waits=20)
async def slow_reader(probe: Probe) -> None:
    """A client that reads 8 MiB at 640 KiB/s, pinging as kubectl does, gets it all and exit 0."""
    command = await probe.exec("head -c $1 /dev/zero", 8 * MiB)
    pinged = trio.current_time()
    while not command.finished:
        target = len(command.stdout) + 64 * KiB
        probe.trace.awaiting, probe.trace.so_far = "more output", command.connection.summary
        while len(command.stdout) < target and not command.finished:
            await command.connection.read(64 * KiB)
        await trio.sleep(0.1)
        if trio.current_time() - pinged > 1:
            command.connection.ping()
            pinged = trio.current_time()
    await command.exits(stdout=bytes(8 * MiB))


async def _stalled_flood(probe: Probe) -> tuple[ProbedCommand, int]:
    """Start a command that writes 256 MiB, read nothing for 3 s, and return it with its pid."""
    script = "echo $$; read -r _; exec head -c $1 /dev/zero"
    command = await probe.exec(script, 256 * MiB, stdio=INPUT)
    pid = await command.pid()
    command.send(b"\n")
    await trio.sleep(3)
    return command, pid


@check(ROBUST, waits=3)
async def back_pressure(probe: Probe) -> None:
    """A command whose client reads nothing is blocked; its output is not buffered forever."""
    _, pid = await _stalled_flood(probe)
    alive = await probe.run("head -c 4 /proc/$1/cmdline; true", pid)
    require(alive, "the command to be held up", "it end, with 256 MiB that nobody had read")


@check(ROBUST, waits=3)
async def stalled_neighbour(probe: Probe) -> None:
    """A session whose client reads nothing does not block another."""
    await _stalled_flood(probe)
    await (await probe.exec("echo through")).exits(stdout=b"through\n")


@check(REQUIRED, "server.criService.execInternal")
async def sessions_apart(probe: Probe) -> None:
    """Sessions that run at the same time each get their own input and output."""
    commands = {b"%d" % n * 1000: await probe.exec("cat", stdio=INPUT) for n in range(3)}
    for data, command in commands.items():
        command.send(data)
    for data, command in reversed(commands.items()):
        await command.outputs(data)
