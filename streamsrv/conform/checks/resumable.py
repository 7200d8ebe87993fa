"""The frames of `streamsrv:run --resumable`, on which `streamsrv exec --reconnect` is built."""

from streamsrv.conform.assertions import expect, require, show
from streamsrv.conform.builtin import ProbedJob, ProbedResumable, need_options
from streamsrv.conform.check import ONCE, ROBUST, Family
from streamsrv.conform.probe import Probe
from streamsrv.protocols import resumable
from streamsrv.protocols.remotecommand import Stream

check = Family[Probe]("resumable", ONCE)


async def _start(job: ProbedJob, *flags: str, **hello: object) -> ProbedResumable:
    session = await job.connect(*flags)
    session.hello(**hello)
    await session.first(resumable.Started)
    return session


async def _expect_end(session: ProbedResumable, code: int, stdout: bytes) -> None:
    expect("the result", await session.first(resumable.Result), resumable.Result(code))
    expect("stdout", session.output[Stream.STDOUT], stdout)


@check(ROBUST)
async def frames(probe: Probe) -> None:
    """Both outputs arrive in frames on stdout, followed by the result."""
    session = await _start(ProbedJob(probe, "echo out; echo err >&2; exit 3"))
    await _expect_end(session, 3, b"out\n")
    expect("stderr", session.output[Stream.STDERR], b"err\n")


@check(ROBUST)
async def waits_for_hello(probe: Probe) -> None:
    """The server greets the client, and starts nothing before its Hello."""
    job = ProbedJob(probe, "true")
    session = await job.connect()
    await session.command.outputs(resumable.GREETING)
    expect("the job", await job.listed(), None)


@check(ROBUST)
async def output_offset(probe: Probe) -> None:
    """After a cut, output goes on from the offset that the client names."""
    job = ProbedJob(probe, "printf 0123456789")
    first = await _start(job)
    await first.wait_for(b"9")
    first.command.connection.drop()
    await _expect_end(await _start(job, resuming=True, stdout=4), 0, b"456789")


@check(ROBUST)
async def input_offset(probe: Probe) -> None:
    """After a cut, input that is sent again is not read twice, and only a frame ends it."""
    job = ProbedJob(probe, "cat")
    first = await _start(job, "--stdin")
    await first.first(resumable.Credit)
    first.send_input(b"one ")
    await first.wait_for(b"one ")
    first.command.close_stdin()
    first.command.connection.drop()
    second = await _start(job, "--stdin", resuming=True, stdin=2)
    await second.first(resumable.Credit)
    second.send_input(b"e two")
    second.send(resumable.EndOfInput())
    await _expect_end(second, 0, b"one two")


@check(ROBUST)
async def never_restarts(probe: Probe) -> None:
    """A client that has seen its job run gets a failure if the job is gone, not a second run."""
    job = ProbedJob(probe, "true")
    session = await job.connect()
    session.hello(resuming=True)
    result = await session.first(resumable.Result)
    require(result.failure, "a failure", show(result))
    expect("the job", await job.listed(), None)


@check(ROBUST, waits=4)
async def heartbeat(probe: Probe) -> None:
    """The server sends heartbeats while the job is silent."""
    session = await _start(ProbedJob(probe, "exec sleep 200"))
    await session.command.until(lambda: session.received(resumable.Credit)[1:], "two heartbeats")


@check(ROBUST, waits=20)
async def silent_client(probe: Probe) -> None:
    """A temporary job is hung up when its client falls silent and does not return."""
    need_options(probe)
    session = await _start(ProbedJob(probe, "echo $$; exec sleep 200"), "--temporary", reconnect=12)
    await session.wait_for(b"\n")
    session.beating.cancel()
    await probe.await_end("the job to be hung up", int(session.output[Stream.STDOUT]))


@check(ROBUST)
async def signal(probe: Probe) -> None:
    """A Signal frame signals the job."""
    need_options(probe)
    session = await _start(ProbedJob(probe, "echo up; exec sleep 200"))
    await session.wait_for(b"up\n")
    session.send(resumable.Signal(9))
    await _expect_end(session, 137, b"up\n")


@check(ROBUST)
async def malformed(probe: Probe) -> None:
    """Input that is no frame ends the session with a failure."""
    session = await ProbedJob(probe, "true").connect()
    session.command.send(b"plain text\n")
    await session.command.fails()
