"""streamsrv's jobs. A script that prints its process id shows whether it has run twice."""

from streamsrv.conform.assertions import expect, require, show
from streamsrv.conform.builtin import ProbedJob, expect_refusal, need_builtins, need_options
from streamsrv.conform.check import ONCE, ROBUST, Family
from streamsrv.conform.probe import INPUT, TERMINAL, Probe
from streamsrv.protocols.remotecommand import Stdio

check = Family[Probe]("job", ONCE)

_TWO_HALVES = "echo $$; read -r word; echo $word; exit 3"
_WAITS = "echo $$; exec sleep 200"


@check(ROBUST)
async def help_(probe: Probe) -> None:
    """`streamsrv:help` names every verb."""
    need_builtins(probe)
    text = await probe.builtin_output("help")
    for verb in (b"run", b"jobs", b"attach", b"wait", b"kill", b"rm"):
        require(b"streamsrv:" + verb in text, show(verb), show(text))


@check(ROBUST)
async def unknown_verb(probe: Probe) -> None:
    """An unknown verb is a failure of one line, which points to the help."""
    need_builtins(probe)
    message = await expect_refusal(await probe.builtin("novelty"), "streamsrv:help")
    require("\n" not in message, "one line", show(message))


@check(ROBUST)
async def unknown_flag(probe: Probe) -> None:
    """An unknown flag is refused, and the command is not run."""
    job = ProbedJob(probe, "echo ran")
    await expect_refusal(await job.run("--novelty"), "--novelty")
    expect("the job", await job.listed(), None)


@check(ROBUST)
async def bad_name(probe: Probe) -> None:
    """A job's name cannot be a path."""
    need_builtins(probe)
    await expect_refusal(await probe.builtin("run", "--job=../up", "--", "echo", "ran"), "--job")


@check(ROBUST)
async def own_flags(probe: Probe) -> None:
    """Words after the command's name are the command's, even those that look like our flags."""
    need_builtins(probe)
    command = await probe.builtin("run", "echo", "--job", "--detach")
    await command.exits(stdout=b"--job --detach\n")


@check(ROBUST)
async def result(probe: Probe) -> None:
    """A job gives its first client stdout, stderr and the exit code."""
    command = await ProbedJob(probe, "echo out; echo err >&2; exit 3").run()
    await command.exits(3, stdout=b"out\n", stderr=b"err\n")


@check(ROBUST)
async def replay(probe: Probe) -> None:
    """Running a finished job again replays its output and exit code, and starts nothing."""
    job = ProbedJob(probe, "echo $$; exit 3")
    first = await job.finish()
    await (await job.run()).exits(3, stdout=first)


@check(ROBUST)
async def race(probe: Probe) -> None:
    """Clients that ask for a new job at the same moment share one process."""
    job = ProbedJob(probe, "echo $$")
    commands = [await job.run() for _ in range(4)]
    expect("a count of processes of", len({await command.pid() for command in commands}), 1)


@check(ROBUST)
async def survives_a_cut(probe: Probe) -> None:
    """A job outlives its client, and a retry gets the earlier output and then the rest."""
    job = ProbedJob(probe, _TWO_HALVES)
    first = await job.run(stdio=INPUT)
    pid = await first.pid()
    first.connection.drop()
    second = await job.feed(b"later\n")
    await second.exits(3, stdout=b"%d\nlater\n" % pid)


@check(ROBUST)
async def other_command(probe: Probe) -> None:
    """A job's name cannot be used with another command."""
    job = ProbedJob(probe, "true")
    await job.finish()
    job.argv = ["echo", "ran"]
    await expect_refusal(await job.run(), job.name)


@check(ROBUST)
async def detach(probe: Probe) -> None:
    """`--detach` returns while the job runs on, and prints none of its output."""
    job = ProbedJob(probe, _WAITS)
    await (await job.run("--detach")).exits(stdout=b"")
    expect("the state", (await job.listed())["state"], "running")


@check(ROBUST)
async def detach_with_input(probe: Probe) -> None:
    """`--detach` hands all of stdin to the job before it returns."""
    job = ProbedJob(probe, "wc -c")
    command = await job.run("--detach", stdio=INPUT)
    command.send(bytes(300_000))
    command.close_stdin()
    await command.exits()
    await (await job.ask("attach")).exits(stdout=b"300000\n")


@check(ROBUST)
async def listing(probe: Probe) -> None:
    """`streamsrv:jobs --json` gives a finished job's command, state, exit code and byte counts."""
    job = ProbedJob(probe, "echo four; echo e >&2; exit 7")
    await job.finish()
    expected = {"command": job.argv, "state": "exited", "exit_code": 7}
    expected |= {"stdout_bytes": 5, "stderr_bytes": 2}
    entry = await job.listed()
    expect("the entry", {name: entry[name] for name in expected}, expected)


@check(ROBUST)
async def table_is_text(probe: Probe) -> None:
    """A command's control characters do not reach the terminal of whoever lists the jobs."""
    job = ProbedJob(probe, "")
    job.argv = ["true", "\x1b[2J"]
    await job.finish()
    table = await probe.builtin_output("jobs")
    is_safe = job.name.encode() in table and b"\x1b" not in table
    require(is_safe, "a row with no escape in it", show(table))


@check(ROBUST)
async def watchers(probe: Probe) -> None:
    """Several watchers each get the output from its start, and the exit code."""
    job = ProbedJob(probe, _TWO_HALVES)
    owner = await job.run(stdio=INPUT)
    pid = await owner.pid()
    watching = [await job.ask("attach"), await job.ask("attach")]
    owner.send(b"later\n")
    for watcher in watching:
        await watcher.exits(3, stdout=b"%d\nlater\n" % pid)


@check(ROBUST)
async def stalled_watcher(probe: Probe) -> None:
    """A watcher that reads nothing does not hold up the job or its client."""
    job = ProbedJob(probe, "echo $$; read -r _; head -c 16000000 /dev/zero")
    owner = await job.run(stdio=INPUT)
    pid = await owner.pid()
    await (await job.ask("attach")).line()
    owner.send(b"\n")
    await owner.exits(stdout=b"%d\n" % pid + bytes(16_000_000))


@check(ROBUST)
async def watcher_sends_nothing(probe: Probe) -> None:
    """What a watcher types does not reach the job."""
    job = ProbedJob(probe, _TWO_HALVES)
    owner = await job.run(stdio=INPUT)
    pid = await owner.pid()
    watcher = await job.ask("attach", stdio=INPUT)
    watcher.send(b"watcher\n")
    await watcher.line()
    owner.send(b"owner\n")
    await owner.exits(3, stdout=b"%d\nowner\n" % pid)


@check(ROBUST)
async def offsets(probe: Probe) -> None:
    """`streamsrv:attach` starts each stream at its own offset."""
    job = ProbedJob(probe, "printf 0123456789; printf abcdef >&2")
    await job.finish()
    command = await job.ask("attach", "--stdout-offset=7", "--stderr-offset=2")
    await command.exits(stdout=b"789", stderr=b"cdef")


@check(ROBUST)
async def offset_past_the_end(probe: Probe) -> None:
    """An offset past what a job has written is an error, not an empty success."""
    job = ProbedJob(probe, "echo")
    await job.finish()
    await expect_refusal(await job.ask("attach", "--stdout-offset=99"), "99")


@check(ROBUST)
async def wait(probe: Probe) -> None:
    """`streamsrv:wait` exits with the job's code, and prints nothing."""
    job = ProbedJob(probe, _TWO_HALVES)
    owner = await job.run(stdio=INPUT)
    await owner.line()
    waiting = await job.ask("wait")
    owner.send(b"\n")
    await waiting.exits(3, stdout=b"")


@check(ROBUST)
async def kill(probe: Probe) -> None:
    """`streamsrv:kill` ends the job's children too, and the exit code is 143."""
    need_options(probe)
    job = ProbedJob(probe, "trap 'wait; exit 143' TERM; sleep 200 & echo $!; wait")
    child = await (await job.run()).pid()
    await (await job.ask("kill")).exits()
    await (await job.ask("wait")).exits(143)
    await probe.await_end("the job's child to end", child)


@check(ROBUST)
async def kill_signal(probe: Probe) -> None:
    """`streamsrv:kill --signal` sends that signal."""
    need_options(probe)
    job = ProbedJob(probe, "trap 'exit 9' USR1; echo ready; read -r _")
    owner = await job.run(stdio=INPUT)
    await owner.line()
    await (await job.ask("kill", "--signal=USR1")).exits()
    await owner.exits(9)


@check(ROBUST)
async def remove(probe: Probe) -> None:
    """After `streamsrv:rm`, a job's name runs its command again."""
    job = ProbedJob(probe, "echo $$")
    first = await job.finish()
    await (await job.ask("rm")).exits()
    require(await job.finish() != first, "a new process", "the first one's output")


@check(ROBUST)
async def remove_running(probe: Probe) -> None:
    """A job that is running cannot be removed."""
    job = ProbedJob(probe, _WAITS)
    await (await job.run()).line()
    await expect_refusal(await job.ask("rm"), job.name)


@check(ROBUST)
async def unknown_job(probe: Probe) -> None:
    """Each verb that needs a job fails by name if there is none."""
    job = ProbedJob(probe, "true")
    for verb in ("attach", "wait", "kill", "rm"):
        await expect_refusal(await job.ask(verb), job.name)


@check(ROBUST, exclusive=True)
async def failed_start(probe: Probe) -> None:
    """A program that cannot be started leaves no job, so it can be tried again."""
    need_options(probe)  # a runtime's own server reports a failed start only afterwards
    job = ProbedJob(probe, "")
    job.argv = ["streamsrv-conform-no-such-program"]
    await expect_refusal(await job.run(), job.argv[0])
    expect("the job", await job.listed(), None)


async def _cut_after_input(job: ProbedJob) -> None:
    first = await job.feed(b"one ")
    await first.outputs(b"one ")
    first.connection.drop()


@check(ROBUST)
async def input_once(probe: Probe) -> None:
    """A retry sends its input again from the start, and the job reads each byte once."""
    job = ProbedJob(probe, "head -c 4; head -c 3")
    await _cut_after_input(job)
    second = await job.feed(b"one two")
    await second.exits(stdout=b"one two")


@check(ROBUST)
async def other_input(probe: Probe) -> None:
    """A retry whose input differs from what the job has read is a failure."""
    job = ProbedJob(probe, "cat")
    await _cut_after_input(job)
    second = await job.feed(b"ONE two", stdio=Stdio(stdin=True, stdout=False))
    await expect_refusal(second, "input")


@check(ROBUST)
async def other_input_afterwards(probe: Probe) -> None:
    """So is a retry with another input once the job has finished."""
    job = ProbedJob(probe, "head -c 3 > /dev/null")
    first = await job.feed(b"one")
    await first.exits()
    second = await job.feed(b"two")
    await expect_refusal(second, "input")


@check(ROBUST)
async def other_pod(probe: Probe) -> None:
    """`--pod-uid` with the UID of another pod is refused, and the command is not run."""
    job = ProbedJob(probe, "echo ran")
    await expect_refusal(await job.run("--pod-uid=another"), "UID")
    expect("the job", await job.listed(), None)


@check(ROBUST)
async def append_input(probe: Probe) -> None:
    """With `--append-stdin`, a later client's input is added to the job's."""
    job = ProbedJob(probe, "head -c 4; head -c 3")
    await _cut_after_input(job)
    second = await job.feed(b"two", "--append-stdin")
    await second.exits(stdout=b"one two")


@check(ROBUST)
async def terminal_survives(probe: Probe) -> None:
    """A job on a terminal outlives its client, and the next one sees its output and can type."""
    job = ProbedJob(probe, 'echo ready; read -r code; exit "$code"')
    first = await job.run(stdio=TERMINAL)
    await first.wait_for(b"ready")
    first.connection.drop()
    second = await job.run(stdio=TERMINAL)
    await second.wait_for(b"ready")
    second.send(b"5\r")
    await second.exits(5)


@check(ROBUST)
async def terminal_takeover(probe: Probe) -> None:
    """A second terminal takes the keyboard over, and the first is told so."""
    job = ProbedJob(probe, "echo ready; exec cat")
    first = await job.feed(b"first\r", stdio=TERMINAL)
    await first.wait_for(b"first")
    await job.run(stdio=TERMINAL)
    await first.result()
    require(b"over" in first.error, "a failure that tells of the takeover", show(first.error))


@check(ROBUST)
async def terminal_size(probe: Probe) -> None:
    """A client that rejoins a terminal gives it its own size, with SIGWINCH."""
    script = "trap 'stty size' WINCH; echo ready; for n in $(seq 300); do sleep 0.3 || exit; done"
    job = ProbedJob(probe, script)
    first = await job.run(stdio=TERMINAL)
    await first.wait_for(b"ready")
    first.connection.drop()
    second = await job.run(stdio=TERMINAL)
    second.resize(105, 35)
    await second.wait_for(b"35 105")
