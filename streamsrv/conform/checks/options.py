"""streamsrv's exec options."""

from streamsrv.conform.assertions import expect, require, show
from streamsrv.conform.builtin import ProbedJob, expect_refusal, need_options
from streamsrv.conform.check import ONCE, ROBUST, Family
from streamsrv.conform.probe import OUTPUT, TERMINAL, Probe
from streamsrv.conform.probedcommand import ProbedCommand
from streamsrv.protocols.remotecommand import Stdio
from streamsrv.protocols.status import Failed

check = Family[Probe]("option", ONCE)


async def _run(probe: Probe, script: str, *flags: str, stdio: Stdio = OUTPUT) -> ProbedCommand:
    need_options(probe)
    return await probe.builtin("run", *flags, "--", *probe.shell(script), stdio=stdio)


@check(ROBUST)
async def workdir(probe: Probe) -> None:
    """`--workdir` sets the folder in which the command starts."""
    await (await _run(probe, "pwd -P", "--workdir=/dev")).exits(stdout=b"/dev\n")


@check(ROBUST)
async def missing_workdir(probe: Probe) -> None:
    """A folder that does not exist is an error that names it, and nothing runs."""
    folder = "/streamsrv-conform-absent"
    await expect_refusal(await _run(probe, "echo ran", f"--workdir={folder}"), folder)


@check(ROBUST)
async def env(probe: Probe) -> None:
    """`--env` adds variables, and the container's own remain."""
    path = await probe.run('echo "$PATH"')
    command = await _run(probe, 'echo $ONE $TWO "$PATH"', "--env=ONE=1", "--env=TWO=2")
    await command.exits(stdout=b"1 2 " + path)


@check(ROBUST)
async def env_is_text(probe: Probe) -> None:
    """A variable's value is never expanded or split."""
    value = "a=b $(id) `id` ${HOME} '\"\\\n é"
    await (await _run(probe, 'printf %s "$V"', f"--env=V={value}")).exits(stdout=value.encode())


@check(ROBUST)
async def env_replaces(probe: Probe) -> None:
    """`--env` replaces a variable that the container has, and does not repeat it."""
    need_options(probe)
    output = await probe.builtin_output("run", "--env=HOME=/there", "--", "env")
    homes = [line for line in output.splitlines() if line.startswith(b"HOME=")]
    expect("the variables", homes, [b"HOME=/there"])


@check(ROBUST)
async def env_unlisted(probe: Probe) -> None:
    """The value of a job's variable is not shown to those who list the jobs."""
    need_options(probe)
    job = ProbedJob(probe, "true")
    await job.finish("--env=V=hush-hush")
    entry = await job.listed()
    require(entry and "hush-hush" not in str(entry), "an entry without the value", show(entry))


@check(ROBUST)
async def on_a_terminal(probe: Probe) -> None:
    """Options apply to a command on a terminal too."""
    script = 'test -t 0 && echo "$V in $(pwd -P)"; read -r _'
    command = await _run(probe, script, "--env=V=here", "--workdir=/dev", stdio=TERMINAL)
    await command.outputs(b"here in /dev\r\n")


@check(ROBUST)
async def retry_repeats_them(probe: Probe) -> None:
    """A retry of a job with other options is refused."""
    need_options(probe)
    job = ProbedJob(probe, "pwd")
    await job.finish("--workdir=/dev")
    await expect_refusal(await job.run("--workdir=/"), job.name)


@check(ROBUST)
async def user(probe: Probe) -> None:
    """`--user` runs the command as that user, or is refused; it is never ignored."""
    command = await _run(probe, "id -u; id -g", "--user=4321:1234")
    if isinstance(await command.result(), Failed):
        await expect_refusal(command, "--allow-exec-as")
    else:
        await command.exits(stdout=b"4321\n1234\n")


@check(ROBUST, waits=3)
async def timeout(probe: Probe) -> None:
    """At `--timeout` the command ends with 124, and its output so far is delivered."""
    command = await _run(probe, "echo so far; exec sleep 200", "--timeout=3s")
    await command.exits(124, stdout=b"so far\n")


@check(ROBUST, waits=5)
async def timeout_ignored(probe: Probe) -> None:
    """A timeout also ends a command that ignores SIGTERM."""
    command = await _run(probe, "trap '' TERM; echo $$; exec sleep 200", "--timeout=3s")
    pid = await command.pid()
    await command.exits(124)
    await probe.await_end("the command to end", pid)


@check(ROBUST)
async def timeout_unused(probe: Probe) -> None:
    """A command that ends before its timeout has its own exit code, at once."""
    await (await _run(probe, "exit 3", "--timeout=1h")).exits(3)


@check(ROBUST, waits=3)
async def timeout_without_client(probe: Probe) -> None:
    """A job's timeout holds after its client has gone."""
    need_options(probe)
    job = ProbedJob(probe, "exec sleep 200")
    await job.finish("--timeout=2s", "--detach")
    await (await job.ask("wait")).exits(124)


@check(ROBUST)
async def bad_timeout(probe: Probe) -> None:
    """A timeout that is no duration is refused, and nothing runs."""
    await expect_refusal(await _run(probe, "echo ran", "--timeout=soon"), "--timeout")
