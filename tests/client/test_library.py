import inspect
import itertools
import re
import runpy
import shlex
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
import trio

import streamsrv
import streamsrv.testing
from streamsrv import Client, NotFound, Result, Stdio, StreamError, TerminalSize, Unsupported
from streamsrv.testing import Call, FakeCluster
from tests.support.kubectl import FLAVOURS, Kubectl
from tests.support.tools import ROOT
from tests.support.waiting import wait_until
from .support import REPEATS, TRANSPORTS, leaking_no_socket

EXAMPLES = ROOT / "examples"


def python(*args, **options):
    done = subprocess.run([sys.executable, *args], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def clients(server):
    """REPEATS clients, whose transports take turns."""
    each = [Client(server.kubeconfig, transport=transport) for transport in TRANSPORTS]
    return itertools.islice(itertools.cycle(each), REPEATS)


def test_the_public_names():
    """Adding one is a promise for every later release."""
    assert " ".join(streamsrv.__all__) == (
        "Client ConfigError Container ExecOptions FileError FileInfo JobInfo NoExitCode NoSuchFile "
        "NoSuchFolder NoSuchProgram NotFound Output Pod PodProcess Process Refused Result Runtime "
        "Server Settings Shell Stdio StreamError TerminalSize Unavailable Unsupported open_server"
    )
    assert streamsrv.testing.__all__ == ["Call", "FakeCluster", "check_runtime"]
    manual = (ROOT / "docs/library.md").read_text()
    assert (
        streamsrv.sync.__all__
        == streamsrv.aio.__all__
        == ["Client", "Input", "Output", "Process", "Shell"]
    )
    for module in (streamsrv, streamsrv.testing):
        for name in module.__all__:
            assert inspect.getdoc(getattr(module, name))
            assert re.search(rf"`(await )?{name}\b", manual)
    methods = "attach attach_job download exec forward kill_job list_jobs logs pods read_file "
    methods += "remove_job reverse_forward run shell start_job upload wait_job write_file"
    scripts = "add_pod calls script script_attach script_logs script_port stop_pod"
    for kind, names in ((Client, methods), (FakeCluster, scripts)):
        assert all(re.search(rf"`(with )?{name}\b", manual) for name in names.split())
        assert [name for name in dir(kind) if name[0] != "_"] == names.split()


def test_the_client_loads_none_of_the_server(cli):
    script = """if True:
        import atexit, sys, streamsrv
        from streamsrv.cli import main, attach, cp, logs, portforward
        streamsrv.Client
        atexit.register(lambda: print(*sys.modules))
        main(["exec", "sleeper", "--", "true"])"""
    loaded = set(python("-c", script, env=cli.env).split())
    assert "streamsrv.wire.remote.command" in loaded
    server = ("server.api", "server.runtime", "server.service", "cli.daemon")
    heavy = {"cryptography", "google", "h2", "httpx", "hypercorn", "prometheus_client"}
    assert not loaded & ({f"streamsrv.{name}" for name in server} | heavy)


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_run(server, transport):
    client = Client(server.kubeconfig, namespace="shop", transport=transport)
    command = ["sh", "-c", "wc -c; echo $WHO >&2; exit 5"]
    result = await client.run("pair", command, container="first", stdin=bytes(2_000_000))
    assert result == Result(5, b"2000000\n", b"first\n")


async def test_run_raises_plain_errors(server):
    client = Client(server.kubeconfig)
    with pytest.raises(NotFound):
        await client.run("nobody", ["true"])
    with pytest.raises(StreamError, match="over max_output"):
        await client.run("sleeper", ["yes"], max_output=1000)
    with pytest.raises(TypeError, match="list of words"):
        await client.run("sleeper", "ls -l")


async def test_cancelling_hangs_up_on_the_command(server):
    command, pids = ["sh", "-c", "echo $$; exec sleep 600"], []
    with leaking_no_socket():
        for client in clients(server):
            with trio.CancelScope() as scope:
                async with client.exec("sleeper", command, container="main") as process:
                    pids.append(int(await process.stdout.receive_some()))
                    scope.cancel()
                    await process.wait()
    wait_until(lambda: not any(Path(f"/proc/{pid}").exists() for pid in pids))


async def test_a_command_may_exit_while_its_input_is_being_sent(server):
    command = ["sh", "-c", "echo out; echo err >&2; exit 3"]
    with leaking_no_socket():
        for client in clients(server):
            result = await client.run("sleeper", command, container="main", stdin=bytes(200_000))
            assert result == Result(3, b"out\n", b"err\n")


async def test_exec_with_a_terminal(server):
    stdio = Stdio(tty=True, size=TerminalSize(100, 30))
    # The size follows the upgrade, and the server starts the command without it if it is late.
    script = 'while [ "$(stty size)" != "30 100" ] && [ $((n += 1)) -lt 600 ]; do sleep 0.05; done'
    command = ["sh", "-c", f"{script}; stty size"]
    async with Client(server.kubeconfig).exec("sleeper", command, stdio=stdio) as process:
        assert b"".join([data async for data in process.stdout]) == b"30 100\r\n"
        assert await process.wait() == 0


async def test_a_stream_that_is_cut_off_does_not_just_end(fake_cluster):
    fake_cluster.script(stdout="half", drop=True)
    for client in clients(fake_cluster):
        async with client.exec("demo", ["dump"], container="main") as process:
            assert await process.stdout.receive_some() == b"half"
            with pytest.raises(StreamError, match="without a status"):
                await process.stdout.receive_some()


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_an_exception_in_the_block_does_not_end_the_input(server, tmp_path, transport):
    script = 'cd "$0"; trap "echo hup > ending; exit" HUP; head -c 4; cat && echo eof > ending'
    client, command = Client(server.kubeconfig, transport=transport), ["sh", "-c", script]
    with pytest.raises(Unsupported, match="cannot send a signal"):
        async with client.exec("sleeper", [*command, str(tmp_path)], stdio=Stdio(True)) as process:
            await process.stdin.send_all(b"half")
            await process.stdout.receive_some()
            process.send_signal(signal.SIGTERM)
    ending = tmp_path / "ending"
    assert wait_until(lambda: ending.exists() and ending.read_text()) == "hup\n"


@pytest.mark.parametrize("flavour", ["websocket", "spdy"])
@pytest.mark.parametrize("raises", [False, True])
async def test_an_interrupted_server_tells_its_clients(tmp_path, flavour, raises):
    sandbox = runpy.run_path(EXAMPLES / "embedded_server.py")["Sandbox"]()
    settings = streamsrv.Settings(listen="127.0.0.1:0", state_dir=tmp_path, shutdown_grace=1000)
    with ExitStack() as stack:
        with trio.CancelScope() as scope, suppress(ZeroDivisionError):
            async with streamsrv.open_server(sandbox, settings) as server:
                kubectl = stack.enter_context(Kubectl(server.kubeconfig, flavour))
                client = kubectl.start("exec", "sandbox", "--", "sh", "-c", "echo; sleep inf")
                await trio.to_thread.run_sync(client.stdout.readline)
                if raises:
                    raise ZeroDivisionError
                scope.cancel()
                await trio.sleep_forever()
        assert b"the server is shutting down" in client.communicate(timeout=60)[1]
        assert client.returncode == 1


@pytest.mark.parametrize("flavour", FLAVOURS)
def test_the_double_serves_kubectl(fake_cluster, flavour):
    kubectl = Kubectl(fake_cluster.kubeconfig, flavour)
    fake_cluster.add_pod("db", namespace="shop", containers=["a", "b"])
    fake_cluster.script(["load"], stdout="older")
    fake_cluster.script(["load"], stdout="out", stderr="err", exit_code=4, wait_for_stdin=True)
    fake_cluster.script(["load"], pod="demo", stdout="another pod's")
    done = kubectl.run("exec", "-i", "-nshop", "db", "-cb", "--", "load", input=b"rows")
    assert (done.returncode, done.stdout, done.stderr[:3]) == (4, b"out", b"err")
    assert fake_cluster.calls == [Call("shop", "db", "b", ["load"], b"rows")]
    assert (
        b"no script for the command ls -l" in kubectl.run("exec", "demo", "--", "ls", "-l").stderr
    )


async def test_a_dropped_link_spares_other_sessions(fake_cluster):
    client = Client(fake_cluster.kubeconfig)
    fake_cluster.script(["wait"], stdout="ready", wait_for_stdin=True)
    fake_cluster.script(["drop"], stdout=bytes(3_000_000), drop=True)
    async with client.exec("demo", ["wait"], stdio=Stdio(stdin=True)) as process:
        await process.stdout.receive_some()
        with pytest.raises(StreamError, match="without a status"):
            await client.run("demo", ["drop"])
        await process.stdin.aclose()
        assert await process.wait() == 0


def test_the_double_needs_no_pytest_and_leaves_nothing():
    script = """if True:
        import sys, threading
        sys.modules["pytest"] = None
        from streamsrv.testing import FakeCluster
        with FakeCluster() as cluster:
            print(cluster.kubeconfig.exists())
        print(cluster.kubeconfig.exists(), threading.active_count())"""
    assert python("-c", script) == "True\nFalse 1\n"


def test_every_example_is_run_here():
    for example in EXAMPLES.glob("*.py"):
        assert f'EXAMPLES / "{example.name}"' in Path(__file__).read_text()


def test_the_client_example(cli):
    output = python(EXAMPLES / "client.py", "sleeper", env=cli.env)
    assert output == "HELLO, exit code 0\n3\n2\n1\nexit code 7\n"


def test_the_blocking_and_asyncio_examples(cli):
    output = python(EXAMPLES / "blocking_client.py", "sleeper", env=cli.env)
    assert output == "hello from /tmp\n3\n2\n1\n"
    assert python(EXAMPLES / "asyncio_client.py", env=cli.env) == "shell Linux\nsleeper Linux\n"


def test_the_double_example(tmp_path):
    example = EXAMPLES / "test_with_fake_cluster.py"
    assert "3 passed" in python("-m", "pytest", "-p", "no:cacheprovider", example, cwd=tmp_path)


def test_the_embedded_server_example(tmp_path):
    argv = [sys.executable, EXAMPLES / "embedded_server.py", tmp_path]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as server:
        try:
            kubeconfig = Path(shlex.split(server.stdout.readline())[2])
            for flavour in ("websocket", "spdy"):
                command = ["-i", "sandbox", "--", "sh", "-c", "cat; exit 3"]
                done = Kubectl(kubeconfig, flavour).run("exec", *command, input=b"hi")
                assert (done.returncode, done.stdout) == (3, b"hi")
        finally:
            server.kill()


async def test_an_embedded_server_says_where_it_is(tmp_path):
    sandbox = runpy.run_path(EXAMPLES / "embedded_server.py")["Sandbox"]()
    settings = streamsrv.Settings(listen="127.0.0.1:0", state_dir=tmp_path)
    async with streamsrv.open_server(sandbox, settings) as server:
        assert server.url == f"https://127.0.0.1:{server.port}"
        assert server.kubeconfig == tmp_path / "kubeconfig"


async def test_the_embedded_runtime_keeps_the_contract():
    sandbox = runpy.run_path(EXAMPLES / "embedded_server.py")["Sandbox"]()
    await streamsrv.testing.check_runtime(sandbox, "sandbox", skip=["terminal"])
