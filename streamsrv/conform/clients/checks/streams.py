"""A client's output and stdin: every byte, on the right stream."""

import random
from functools import partial

import trio

from streamsrv.common.limits import MiB
from streamsrv.common.tasks import background
from streamsrv.conform.assertions import expect, require, show
from streamsrv.conform.check import ONCE, REQUIRED, ROBUST, Family
from streamsrv.conform.clients.trial import Trial
from streamsrv.protocols.remotecommand import Stream

output = Family[Trial]("output", ONCE)
stdin = Family[Trial]("stdin", ONCE)

_COPY_OUTPUT = "remotecommand.streamProtocolV2.copyStdout"
_COPY_INPUT = "remotecommand.streamProtocolV2.copyStdin"
_EVERY_BYTE = bytes(range(256)) + b"\r\n"


def _random(size: int) -> bytes:
    return random.Random(size).randbytes(size)


async def _expect_output(trial: Trial, *frames: bytes) -> None:
    command = await trial.exec()
    command.connection.write(b"".join(map(command.encode, frames)), f"{len(frames)} frames")
    await trial.ends(command, stdout=b"".join(frames))


async def _expect_input(trial: Trial, data: bytes) -> None:
    command = await trial.exec(data)
    await command.until(lambda: len(command.stdin) >= len(data), f"{len(data)} bytes of stdin")
    expect("stdin", command.stdin, data)


@output(REQUIRED, _COPY_OUTPUT)
async def every_byte(trial: Trial) -> None:
    """Output that is not text reaches stdout unchanged."""
    await _expect_output(trial, _EVERY_BYTE)


@output(REQUIRED, "remotecommand.streamProtocolV2.copyStderr")
async def streams_apart(trial: Trial) -> None:
    """Frames of stdout and stderr that alternate each reach their own stream, in order."""
    command = await trial.exec()
    for number in range(100):
        command.send(b"out %d\n" % number)
        command.send(b"\xffrr %d\n" % number, Stream.STDERR)
    await trial.ends(command, stdout=b"".join(b"out %d\n" % number for number in range(100)))
    errors = b"".join(b"\xffrr %d\n" % number for number in range(100))
    require(errors in trial.stderr, "100 lines on stderr", show(trial.stderr))


@output(REQUIRED, "SPDY/3.1 section 2.2.2; remotecommand.createWebSocketStreams")
async def empty_frames(trial: Trial) -> None:
    """A frame with no data is not the end of the output."""
    await _expect_output(trial, b"a", b"", b"", b"b")


@output(REQUIRED, _COPY_OUTPUT)
async def split_character(trial: Trial) -> None:
    """A UTF-8 character may be split between frames."""
    await _expect_output(trial, b"a\xe6", b"\xbc", b"\xa2")


@output(REQUIRED, "SPDY/3.1 section 2.2; RFC 6455 section 5.2")
async def split_frame(trial: Trial) -> None:
    """A frame may arrive one byte at a time."""
    command = await trial.exec()
    for byte in command.encode(b"split"):
        command.connection.write(bytes([byte]), f"the byte {byte:02x}")
        await trio.sleep(0.01)
    await trial.ends(command, stdout=b"split")


@output(REQUIRED, "SPDY/3.1 section 2.2; RFC 6455 section 5.2")
async def joined_frames(trial: Trial) -> None:
    """5,000 small frames may arrive together, with the status right behind them."""
    await _expect_output(trial, *(b"%d\n" % number for number in range(5000)))


@output(ROBUST)
async def large_frame(trial: Trial) -> None:
    """A frame of 1 MiB is accepted whole."""
    await _expect_output(trial, _random(MiB))


@output(REQUIRED, _COPY_OUTPUT)
async def large(trial: Trial) -> None:
    """16 MiB of output arrive intact."""
    command = await trial.exec()
    data = _random(16 * MiB)
    command.send(data)
    await trial.ends(command, stdout=data)


@output(ROBUST)
async def prompt(trial: Trial) -> None:
    """Output is passed on as it arrives, with no wait for a newline or for the end."""
    (await trial.exec()).send(b"prompt> ")
    await trial.until(lambda: trial.stdout == b"prompt> ", "the prompt on stdout")


@output(ROBUST)
async def slow_consumer(trial: Trial) -> None:
    """Nothing is lost if the session ends while the client's own stdout is blocked."""
    async with background() as nursery, trial.stdout_gate:
        command = await trial.exec()
        data = _random(MiB)
        command.send(data)
        nursery.start_soon(command.exit, 3)
        await trio.sleep(1)
    await trial.exits(3, stdout=data)


@stdin(REQUIRED, _COPY_INPUT)
async def every_byte_(trial: Trial) -> None:
    """Input that is not text is sent unchanged."""
    await _expect_input(trial, _EVERY_BYTE)


@stdin(REQUIRED, _COPY_INPUT)
async def large_(trial: Trial) -> None:
    """8 MiB of input arrive intact."""
    await _expect_input(trial, _random(8 * MiB))


@stdin(REQUIRED, _COPY_INPUT)
async def end(trial: Trial) -> None:
    """The end of stdin is sent after its data, and the client then waits for the output."""
    command = await trial.exec(b"before")
    expect("stdin", await command.read_stdin(), b"before")
    command.send(b"after")
    await trial.ends(command, 3, stdout=b"after")


@stdin(REQUIRED, _COPY_INPUT)
async def empty(trial: Trial) -> None:
    """A stdin that has no data is ended too."""
    expect("stdin", await (await trial.exec()).read_stdin(), b"")


@stdin(ROBUST)
async def conversation(trial: Trial) -> None:
    """Each piece of input is sent at once, and stdin is not ended while it is open."""
    command = await trial.exec(None)
    for key in (b"a", b"b", b"c"):
        await trial.type(key)
        await command.until(partial(command.stdin.endswith, key), f"{show(key)} on stdin")
    is_open = command.number(Stream.STDIN) not in command.connection.ended
    require(is_open, "stdin to stay open", "its end")


@stdin(ROBUST)
async def left_open(trial: Trial) -> None:
    """The client exits with the command, though its own stdin never ends."""
    await trial.ends(await trial.exec(None), 3)


@stdin(ROBUST)
async def full_duplex(trial: Trial) -> None:
    """The client reads output while its input is blocked, as it must for `cat`."""
    data = _random(16 * MiB)
    (await trial.exec(bytes(32 * MiB))).send(data)
    await trial.until(lambda: len(trial.stdout) >= len(data), "16 MiB on stdout")
    expect("stdout", trial.stdout, data)


@stdin(ROBUST)
async def unread(trial: Trial) -> None:
    """A command that exits while input is in flight has its output and exit code reported."""
    command = await trial.exec(bytes(16 * MiB))
    command.send(b"enough")
    await trial.ends(command, 4, stdout=b"enough")
