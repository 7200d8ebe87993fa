"""The options of `streamsrv:run`, from stock kubectl."""

import runpy

import pytest

from streamsrv import Client, ExecOptions, Settings, StreamError, open_server
from streamsrv.server.builtinflags import as_shown
from tests.client.support import Cli
from tests.server.observing import json_lines
from tests.support.tools import ROOT
from .targets import EVERY, MAIN, ONCE, on
from .test_jobs import Job

WAYS = pytest.mark.parametrize("way", ["plain", "job", "terminal", "terminal job"])


def run_with(target, way, flags, script):
    """The exit code and stdout."""
    job = ["--job", Job(target).name] * ("job" in way)
    words = ["sleeper", "--", "streamsrv:run", *job, *flags, "--", "sh", "-c", script]
    if "terminal" in way:
        terminal = target.kubectl.on_terminal("exec", "-it", *words)
        code = terminal.finish()
        shown = terminal.screen.replace(b"\r\n", b"\n").lstrip(b"\r \0")
        return code, shown.removesuffix(b"command terminated with exit code %d\n" % code)
    done = target.kubectl.run("exec", *words)
    return done.returncode, done.stdout or done.stderr


@on(EVERY, ONCE, always=("runsc", "websocket"))
@pytest.mark.sampled
def test_a_folder_and_variables(target):
    value = "two  words=$HOME $(HOME) `id`;'\"é"
    flags = ["--workdir", "/dev", "--env", f"A={value}", "--env=B=", "--env", "HOME=/elsewhere"]
    for way in "plain", "terminal job":
        result = run_with(target, way, flags, 'echo "$PWD|$A|${B-unset}|$HOME" | cat')
        assert result == (0, f"/dev|{value}||/elsewhere\n".encode())
    code, error = run_with(target, "job", ["--workdir=/no/such"], "echo ran")
    assert (code, b"/no/such" in error) == (1, True)


@on({"process", "cri", "crun", "stream", "gvisor"}, ONCE)
@WAYS
@pytest.mark.sampled
def test_a_timeout_ends_the_whole_group_and_keeps_the_output(target, way):
    deaf = target.sleep()
    script = f"(trap '' TERM HUP; exec {deaf}) > /dev/null 2>&1 &"
    script += "trap 'echo told' TERM; echo so far; wait"
    assert run_with(target, way, ["--timeout=2s"], script) == (124, b"so far\ntold\n")
    deaf.wait_ended()


@on({"under-kubelet", "node", "gvisor"}, always=("gvisor", "spdy"))
@pytest.mark.sampled
def test_a_command_that_ignores_the_timeouts_signal_is_killed(target):
    script = f"trap '' TERM; echo so far; {(deaf := target.sleep())}; true"
    assert run_with(target, "plain", ["--timeout=2s"], script) == (124, b"so far\n")
    deaf.wait_ended()
    assert run_with(target, "plain", ["--timeout=1h"], "echo quick; exit 3") == (3, b"quick\n")


@on(MAIN | {"stream", "gvisor"}, ONCE)
@pytest.mark.sampled
def test_a_timeout_holds_after_the_client_has_gone(target):
    deaf = target.sleep()
    run = "streamsrv:run", "--timeout=5s", "--", "sh", "-c", f"trap '' HUP; {deaf}; true"
    client = target.kubectl.start("exec", "sleeper", "--", *run)
    deaf.wait_started()
    client.kill()
    deaf.wait_ended()


@on({"cri", "node", "gvisor"}, ONCE)
@pytest.mark.parametrize(
    ("policy", "allowed", "refused"),
    [
        ("none", [], ["nobody", "1234"]),
        ("non-root", ["nobody", "1234:5"], ["0", "root", "00", "5:0", "5:root"]),
        ("any", ["0", "5:0"], []),
    ],
)
@pytest.mark.sampled
def test_a_user_needs_the_servers_permission(target, tmp_path, policy, allowed, refused):
    target.configure(f"--allow-exec-as={policy}", f"--audit-log={tmp_path}/audit")
    ids = {"nobody": b"65534 65534", "1234:5": b"1234 5", "0": b"0 0", "5:0": b"5 0"}
    for way, user in zip(["terminal", "job"], allowed, strict=False):
        script = "echo $(id -u) $(id -G) > /dev/stdout"
        assert run_with(target, way, ["--user", user], script) == (0, ids[user] + b"\n")
    for way, user in zip(["plain", "job"] * 3, refused, strict=False):
        code, error = run_with(target, way, ["--user", user], "echo ran")
        assert (code, b"--allow-exec-as" in error) == (1, True), error
    lines = [line for line in json_lines(tmp_path / "audit") if line["outcome"] == "refused"]
    assert [line["reason"] for line in lines] == ["forbidden"] * len(refused)


@on({"stream"}, ONCE)
def test_an_option_that_cannot_be_honoured_runs_nothing(target):
    target.configure("--allow-exec-as=any", "--toolbox=/bin/busybox")
    for flag in "--user=1", "--toolbox":
        code, error = run_with(target, "plain", [flag], "echo ran")
        assert (code, flag.partition("=")[0].encode() + b" needs a direct exec" in error) == (
            1,
            True,
        )


def test_a_job_with_other_options_is_another_job(target):
    job = Job(target)
    assert job.run("echo $A", "--env=A=1").stdout == job.run("echo $A", "--env", "A=1").stdout
    assert b"other options" in job.run("echo $A", "--env=A=2").stderr


def test_the_values_of_variables_are_written_nowhere(target, tmp_path):
    flags = f"--audit-log={tmp_path}/audit", f"--record-dir={tmp_path}/casts", "--log-level=debug"
    target.configure(*flags)
    for way in "terminal", "terminal job":
        flags = ["--env", "A=hunter2", "--env=B=hunter2"]
        assert run_with(target, way, flags, 'test "$A" = "$B"')[0] == 0
    for flags in ["--evn", "A=hunter2"], ["-eA=hunter2"], ["--env", "hunter2"], ["--env==hunter2"]:
        assert run_with(target, "plain", flags, "true")[0] == 1
    path = "/exec/default/nobody/main?command=streamsrv:run&command=--env=A%3Dhunter2&command=true"
    assert target.server.request(path).status >= 400
    listing = target.kubectl.output("exec", "sleeper", "--", "streamsrv:jobs", "--json")
    target.server.stop()
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [path for path in files if b"hunter2" in path.read_bytes()] == []
    assert "hunter2" not in listing and "A=[hidden]" in (tmp_path / "audit").read_text()


@pytest.mark.parametrize(
    "command",
    [
        "sh --env A=b",
        "streamsrv:run -- sh --env A=b",
        "streamsrv:run --detach sh -c A=b --env A=b",
        "streamsrv:run --workdir /a=b --timeout=5s sh --env=A=b",
    ],
)
def test_nothing_of_the_command_itself_is_hidden(command):
    assert " ".join(as_shown(command.split())) == command


async def test_our_own_client(target):
    flags = "-w/dev", "-eA=b c", "--timeout=1s"
    command = ["sh", "-c", 'echo "$PWD $A"; sleep inf']
    cli = target.enter_context(Cli(target.kubeconfig))
    for more in [], ["--reconnect=1m"]:
        done = cli.run("exec", *flags, *more, "sleeper", "--", *command)
        assert (done.returncode, done.stdout) == (124, b"/dev b c\n")
    assert "--allow-exec-as" in cli.error("exec", "-u1", "--reconnect=1h", "sleeper", "--", "true")
    assert "--timeout" in cli.error(
        "exec", "--timeout=0", "--reconnect=1h", "sleeper", "--", "true"
    )
    options = ExecOptions(workdir="/dev", env={"A": "b c"}, timeout=1)
    result = await Client(target.kubeconfig).run("sleeper", command, options=options)
    assert (result.exit_code, result.stdout) == (124, b"/dev b c\n")


async def test_a_runtime_of_the_released_kind_refuses_options(tmp_path):
    sandbox = runpy.run_path(ROOT / "examples/embedded_server.py")["Sandbox"]()
    async with open_server(sandbox, Settings(listen="127.0.0.1:0", state_dir=tmp_path)) as server:
        with pytest.raises(StreamError, match="this runtime cannot honour --env"):
            await Client(server.kubeconfig).run(
                "sandbox", ["touch", f"{tmp_path}/ran"], env={"A": ""}
            )
    assert not (tmp_path / "ran").exists()
