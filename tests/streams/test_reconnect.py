"""`streamsrv exec --reconnect`, and the rest of our own client's use of jobs."""

import json
import os
import random
import runpy
import signal
import subprocess

import pytest

from streamsrv import Client, Result, Settings, StreamError, open_server
from tests.client.support import Cli
from tests.support.cutter import Cutter
from tests.support.tools import LAB, ROOT
from tests.support.waiting import wait_until
from . import host
from .targets import MAIN, ONCE, on

MiB = 2**20


def every_few_mib():
    chance = random.Random(1)
    return lambda: chance.randrange(2 * MiB, 10 * MiB)


def cli_for(target, kubeconfig=None):
    flag = f"--transport={target.flavour}"
    return target.enter_context(Cli(kubeconfig or target.kubeconfig, flag))


def check_echo(cli, cutter, size):
    data = random.Random(2).randbytes(size)
    args = "exec", "-qi", "--reconnect=1m", "sleeper", "--", "sh", "-c", "cat; exit 7"
    done = cli.run(*args, input=data, timeout=400)
    assert (done.returncode, len(done.stdout)) == (7, size), done.stderr
    assert done.stdout == data
    lines = done.stderr.splitlines()
    assert all(b"reconnecting" in line for line in lines)
    assert len(lines) >= cutter.cuts - 1 >= size // (10 * MiB)  # the last may follow the result


@pytest.mark.slow
@on({"process", "under-kubelet"})
@pytest.mark.sampled
def test_every_byte_comes_back_once_through_cuts(target, tmp_path):
    with Cutter.before(target.kubeconfig, tmp_path, allowance=every_few_mib()) as cutter:
        check_echo(cli_for(target, cutter.kubeconfig), cutter, 100_000_000)


@on({"node"})
@pytest.mark.sampled
@pytest.mark.full_size
def test_cuts_between_the_api_server_and_the_node(target):
    target.configure()
    port = target.server.port
    cutter = target.enter_context(Cutter(port, every_few_mib(), source="127.0.0.2"))
    rule = f"OUTPUT -p tcp -s 127.0.0.1 --dport {port} -j REDIRECT --to-ports {cutter.port}".split()
    subprocess.run(
        ["iptables", "-w", "-t", "nat", "-A", *rule], check=True
    )  # in the lab's own network
    target.callback(subprocess.run, ["iptables", "-w", "-t", "nat", "-D", *rule], check=True)
    check_echo(cli_for(target), cutter, 40_000_000)


def start_cat(cli, reconnect, script="cat"):
    client = cli.start(
        "exec", "-qi", f"--reconnect={reconnect}", "sleeper", "--", "sh", "-c", script
    )
    os.write(client.stdin.fileno(), b"one")
    assert host.read(client.stdout, 3) == b"one"
    return client


@on({"process", "under-kubelet"})
@pytest.mark.sampled
def test_a_silent_link_is_noticed(target, tmp_path):
    cutter = target.enter_context(Cutter.before(target.kubeconfig, tmp_path))
    client = start_cat(cli_for(target, cutter.kubeconfig), "24s")
    cutter.is_silent = True
    os.write(client.stdin.fileno(), b"two")
    assert b"silent" in host.read_line(client.stderr)
    cutter.is_silent = False
    assert (client.communicate(b"three", host.TIMEOUT)[0], client.returncode) == (b"twothree", 0)


@on(MAIN, ONCE)
@pytest.mark.sampled
def test_a_killed_worker_is_a_cut_like_any_other(target):
    target.configure()
    client = start_cat(cli_for(target), "1m")
    os.kill(target.server.worker, signal.SIGKILL)
    assert (client.communicate(b"two", host.TIMEOUT)[0], client.returncode) == (b"two", 0)
    wait_until(lambda: os.listdir(target.server.state / "jobs") == ["format"])


@on(MAIN, ONCE)
@pytest.mark.parametrize(("ending", "reconnect"), [(signal.SIGKILL, "3s"), (signal.SIGINT, "1h")])
@pytest.mark.sampled
def test_the_command_is_hung_up_if_its_client_leaves_or_never_returns(target, ending, reconnect):
    child, folder = target.sleep(), target.scratch()
    client = start_cat(cli_for(target), reconnect, f"{child} & cat && touch {folder}/eof")
    child.wait_started()
    client.send_signal(ending)
    child.wait_ended()
    assert target.kubectl.sh(f"ls {folder}") == ""


def test_a_client_gives_up_after_its_time(target, tmp_path):
    with Cutter.before(target.kubeconfig, tmp_path) as cutter:
        client = start_cat(cli_for(target, cutter.kubeconfig), "3s")
        cutter.is_silent = True
    code, _, errors = host.finish(client)
    assert (code, b"could not reconnect within 3 s" in errors) == (1, True), errors


def test_a_terminal_goes_on_after_a_cut(target):
    target.configure()
    terminal = cli_for(target).on_terminal("exec", "-it", "--reconnect=1m", "sleeper", "--", "sh")
    terminal.type(b"a=$((6 * 7)); echo set$a\r")
    terminal.expect(b"set42")
    os.kill(target.server.worker, signal.SIGKILL)
    terminal.resize(50, 90)
    terminal.type(b"until [ \"$(stty size)\" = '50 90' ]; do sleep 0.1; done; exit $a\r")
    assert terminal.finish() == 42
    assert terminal.screen.count(b"set42") == 1


@pytest.mark.lab
@pytest.mark.parametrize("transport", ["websocket", "spdy"])
@pytest.mark.parametrize("flag", ["--reconnect=1h", "--job=a"])
@pytest.mark.sampled
def test_a_node_without_streamsrv_runs_nothing(transport, flag):
    with Cli(LAB / "admin.kubeconfig", f"--transport={transport}") as cli:
        error = cli.error("exec", flag, "sleeper", "--", "echo", "ran")
    assert "does not run streamsrv" in error


def test_the_job_commands(target):
    target.configure()
    cli, script = cli_for(target), "echo hello; exec sleep inf"
    assert cli.output("exec", "--job=a", "--detach", "sleeper", "--", "sh", "-c", script) == ""
    watcher = cli.start("job", "attach", "sleeper", "a", "--stdout-offset=0")
    assert host.read_line(watcher.stdout) == b"hello\n"
    assert [job["state"] for job in json.loads(cli.output("job", "list", "sleeper", "--json"))] == [
        "running"
    ]
    cli.output("job", "kill", "sleeper", "a", "--signal=INT")
    assert watcher.wait(host.TIMEOUT) == cli.run("job", "wait", "sleeper", "a").returncode == 130
    for flags in [], ["--reconnect=1m"]:
        again = cli.run("exec", "--job=a", *flags, "sleeper", "--", "sh", "-c", script)
        assert (again.returncode, again.stdout) == (130, b"hello\n")
    cli.output("job", "rm", "sleeper", "a")
    assert "has no job a" in cli.error("job", "wait", "sleeper", "a")
    assert "cannot be a job's name" in cli.error("exec", "--job=", "sleeper", "--", "true")


async def test_the_library(target):
    target.configure()
    client, uuid = Client(target.kubeconfig), ["cat", "/proc/sys/kernel/random/uuid"]
    first = await client.run("sleeper", uuid, job="once")
    assert await client.run("sleeper", uuid, job="once", reconnect=60) == first
    async with client.attach_job("sleeper", "once", stdout_offset=30) as process:
        assert await process.stdout.receive_some() == first.stdout[30:]
    await client.start_job("sleeper", "long", ["sleep", "inf"])
    await client.kill_job("sleeper", "long")
    assert await client.wait_job("sleeper", "long") == 143
    await client.remove_job("sleeper", "once")
    (job,) = await client.list_jobs("sleeper")
    assert (job.name, job.state, job.exit_code, job.command) == (
        "long",
        "exited",
        143,
        ["sleep", "inf"],
    )
    assert await client.run("sleeper", ["cat"], stdin=b"hi", reconnect=60) == Result(0, b"hi", b"")
    async with client.exec("sleeper", ["sleep", "inf"], reconnect=60) as process:
        process.send_signal(signal.SIGUSR1)
        assert await process.wait() == 128 + signal.SIGUSR1
    with pytest.raises(StreamError, match="no-such-program"):
        await client.run("sleeper", ["no-such-program"], reconnect=60)


async def test_jobs_on_a_runtime_of_ones_own(tmp_path):
    sandbox = runpy.run_path(ROOT / "examples/embedded_server.py")["Sandbox"]()
    settings = Settings(listen="127.0.0.1:0", state_dir=tmp_path)
    async with open_server(sandbox, settings) as server:
        client = Client(server.kubeconfig)
        assert await client.run("sandbox", ["cat"], stdin=b"hi", job="a") == Result(0, b"hi", b"")
        await client.start_job("sandbox", "b", ["sleep", "inf"])
    async with open_server(sandbox, settings) as server:
        jobs = await Client(server.kubeconfig).list_jobs("sandbox")
    assert [(job.name, job.state) for job in jobs] == [("a", "exited"), ("b", "failed")]
