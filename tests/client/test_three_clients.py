"""The trio, asyncio and blocking clients, against our server and against a stock cluster."""

import asyncio
import inspect
import os
import random
import signal
import socket
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import streamsrv
from streamsrv import ConfigError, NotFound, Result, Stdio, StreamError, Unsupported, aio, sync
from streamsrv.client.lines import MAX_LINE, Unread
from streamsrv.wire.kubeconfig import loading as config
from tests.support.node import api, unique
from tests.support.tools import LAB, ROOT
from tests.support.waiting import wait_until
from .flavours import FLAVOURS, drive, leaving_nothing
from .support import REPEATS
from .test_cp import tree

HOSTILE = "two  words=$HOME $(id) `id`;'\"é\n-"


@pytest.fixture(params=FLAVOURS)
def each(request, kubeconfig):
    """Runs the decorated function with a client, and checks that it leaves nothing behind."""

    def run(test):
        with leaving_nothing():
            drive(request.param, test, kubeconfig)

    return run


def test_they_have_the_same_constructor_and_methods():
    def parameters(kind):
        names = ["__init__", *(name for name in dir(kind) if name[0] != "_")]
        return {name: inspect.signature(getattr(kind, name)).parameters for name in names}

    assert parameters(sync.Client) == parameters(aio.Client) == parameters(streamsrv.Client)


def test_they_are_typed(tmp_path):
    (program := tmp_path / "program.py").write_text("""if True:
        from typing import assert_type
        import streamsrv
        from streamsrv import Result, aio, sync

        def blocking(client: sync.Client) -> None:
            assert_type(client.run(pod="p", command=["x"], env={"A": "b"}), Result)
            client.run("p", ["x"], timeout="soon")  # type: ignore[arg-type]
            with client.exec("p", ["x"]) as process, client.forward("p", 80) as port:
                assert_type((process.stdout, port), tuple[sync.Output | None, int])
            assert_type(next(client.logs("p")), str)

        async def waiting(client: aio.Client | streamsrv.Client) -> None:
            assert_type(await client.read_file("p", "f"), bytes)
            await client.pods(lables="x")  # type: ignore[call-arg]
            async for line in client.logs("p", follow=True):
                assert_type(line, str)
        """)
    argv = [sys.executable, "-m", "mypy", "--strict", program]
    done = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_run(each):
    @each
    async def _(client):
        command = ["sh", "-c", "wc -c; echo err >&2; exit 5"]
        result = await client.run("sleeper", command, stdin=bytes(2_000_000))
        assert result == Result(5, b"2000000\n", b"err\n")
        env = {"A": HOSTILE, "B": "", "odd.name": "x"}
        command = ["sh", "-c", 'printf "%s|" "$PWD" "$A" "${B-unset}" "$1"; cat', "sh", HOSTILE]
        result = await client.run("pod/sleeper", command, workdir="/dev", env=env, stdin="é")
        assert result == Result(0, f"/dev|{HOSTILE}||{HOSTILE}|é".encode(), b"")
        assert b"odd.name=x\n" in (await client.run("sleeper", ["env"], env=env)).stdout
        with pytest.raises(NotFound):
            await client.run("nobody", ["true"])


def test_what_cannot_start_raises_and_is_named(kubeconfig):
    client = sync.Client(kubeconfig)
    for folder in "/no/such", "-":
        with pytest.raises(StreamError, match=folder):
            client.run("sleeper", ["true"], workdir=folder)
    with pytest.raises(StreamError, match="no-such-program"):
        client.run("sleeper", ["no-such-program"], env={"A": "b"})
    for wrong in {"env": {"A=b": "c"}}, {"timeout": 0}, {"workdir": ""}:
        with pytest.raises(ConfigError):
            client.run("sleeper", ["true"], **wrong)


@pytest.mark.parametrize("trap", ["", "trap '' TERM;"])
def test_a_timeout_ends_the_group(kubeconfig, trap):
    client, mark = sync.Client(kubeconfig), str(random.randrange(10**8, 10**9))
    script = f"{trap} echo so far; sleep {mark} & wait"
    assert client.run("sleeper", ["sh", "-c", script], timeout=2) == Result(124, b"so far\n", b"")
    wait_until(lambda: subprocess.run(["pgrep", "-f", f"^sleep {mark}"]).returncode)
    assert client.run("sleeper", ["sh", "-c", "exit 3"], timeout=1000).exit_code == 3


@pytest.mark.lab
def test_a_stock_node_refuses_what_a_shell_cannot_do():
    client = sync.Client(LAB / "admin.kubeconfig")
    with pytest.raises(Unsupported, match="does not run streamsrv"):
        client.run("sleeper", ["true"], options=streamsrv.ExecOptions(user="1"), workdir="/")
    with client.exec("sleeper", ["pwd"], workdir="/dev", stdio=Stdio(tty=True)) as process:
        assert (list(process.stdout.lines()), process.wait()) == (["/dev"], 0)


def test_streams_lines_and_text(each):
    script = r"""printf 'one\r\nt\303'; read -r a; printf '\251o\n\342\202'; read -r a
        printf '\254'; head -c 1000000 /dev/zero >&2; cat; exit 3"""

    @each
    async def _(client):
        async with client.exec("sleeper", ["sh", "-c", script], stdio=Stdio(True)) as process:
            assert await anext(process.stdout.lines()) == "one"
            await process.stdin.send_all(b"\n")
            assert await process.stdout.readline() == "téo\n"
            await process.stdin.send_all(b"\nrest")
            await process.stdin.aclose()
            assert "".join([text async for text in process.stdout.text()]) == "€rest"
            assert [data async for data in process.stdout] == []
            assert await process.stderr.read() == bytes(1_000_000)
            assert await process.wait() == 3


@given(st.text(alphabet="a\n\ré€😀"), st.lists(st.integers(1, 5), min_size=1), st.booleans())
def test_lines_and_text_do_not_depend_on_the_frames(text, sizes, by_line):
    unread, rest, taken = Unread(), text.encode(), []
    while (piece := unread.take_line() if by_line else unread.take_text()) not in ("", b""):
        if piece is None:
            unread.add(rest[: (size := sizes[len(rest) % len(sizes)])])
            rest = rest[size:]
        else:
            taken.append(piece.decode() if by_line else piece)
    assert "".join(taken) == text
    assert not by_line or [line.count("\n") for line in taken if line] in (
        [1] * text.count("\n") + [0] * extra for extra in (0, 1)
    )


def test_an_endless_line_is_refused():
    (unread := Unread()).add(bytes(MAX_LINE + 1))
    with pytest.raises(StreamError, match="longer than 16 MiB"):
        unread.take_line()


def test_attach_and_logs(each):
    @each
    async def _(client):
        word = unique("word")
        async with aclosing(client.logs("shell", follow=True)) as log:
            async with client.attach("shell", stdio=Stdio(stdin=True, tty=True)) as process:
                await process.stdin.send_all(f"echo {word}-$((1 + 1))\n".encode())
                while f"{word}-2" not in await process.stdout.readline():
                    pass
            while f"{word}-2" not in await anext(log):
                pass
        assert any([f"{word}-2" in line async for line in client.logs("shell", since=600)])


@pytest.mark.sampled
def test_files(each, tmp_path):
    (source := tmp_path / "source").mkdir()
    (source / "big").write_bytes(data := random.Random(1).randbytes(1_000_000))

    @each
    async def _(client):
        folder = (await client.run("sleeper", ["mktemp", "-d"])).stdout.decode().strip()
        await client.upload("sleeper", source, f"{folder}/tree")
        await client.write_file("sleeper", f"{folder}/tree/{HOSTILE}", "é")
        assert await client.read_file("sleeper", f"{folder}/tree/big") == data
        await client.download("sleeper", f"{folder}/tree", tmp_path / "back")
        assert tree(tmp_path / "back") == {"big": data, HOSTILE: "é".encode()}
        with pytest.raises(StreamError, match="over max_bytes"):
            await client.read_file("sleeper", f"{folder}/tree/big", max_bytes=10)
        await client.run("sleeper", ["rm", "-r", folder])
        with pytest.raises(StreamError, match=r"(?i)no such file"):
            await client.read_file("sleeper", f"{folder}/tree/big")


@pytest.mark.lab
@pytest.mark.parametrize("flavour", FLAVOURS[1:])
def test_forward_to_a_stock_cluster(flavour):
    async def test(client):
        await client.write_file("web", "/tmp/page", "page")
        (web,) = [pod for pod in await client.pods() if pod.name == "web"]
        async with client.forward(web, 8080) as port:
            with urllib.request.urlopen(f"http://127.0.0.1:{port}/page", timeout=30) as answer:
                assert answer.read() == b"page"
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port))

    with leaving_nothing():
        drive(flavour, test, LAB / "admin.kubeconfig")


@pytest.mark.parametrize("flavour", FLAVOURS)
def test_pods_and_jobs(server, flavour):
    async def test(client):
        assert [pod.name for pod in await client.pods()] == ["shell", "sleeper"]
        (pair,) = await client.pods({"app": "pair"}, all_namespaces=True)
        assert [pair] == await client.pods("app in (pair)", namespace="shop")
        assert (pair.phase, [c.name for c in pair.containers]) == ("Running", ["first", "second"])
        await client.start_job(
            pair, job := unique("job"), ["sh", "-c", "echo $WHO; exec sleep inf"]
        )
        async with client.attach_job(pair, job) as process:
            assert await process.stdout.readline() == "second\n"
            await client.kill_job(pair, job)
            assert await process.wait() == await client.wait_job(pair, job) == 143
        await client.remove_job(pair, job)
        assert job not in [each.name for each in await client.list_jobs(pair)]

    drive(flavour, test, server.kubeconfig)


@pytest.mark.parametrize("flavour", FLAVOURS)
def test_a_cut_raises_and_keeps_half_a_line_back(fake_cluster, flavour):
    async def test(client):
        async with client.exec("demo", ["dump"]) as process:
            lines = process.stdout.lines()
            assert await anext(lines) == "whole"
            with pytest.raises(StreamError, match="without a status"):
                await anext(lines)

    fake_cluster.script(stdout="whole\nhal", drop=True)
    drive(flavour, test, fake_cluster.kubeconfig)


def test_a_pod_that_is_replaced_is_looked_at_again(fake_cluster):
    client = sync.Client(fake_cluster.kubeconfig)
    fake_cluster.script()
    for containers in ["main"], ["other"], ["first", "main"]:
        fake_cluster.add_pod("demo", containers=containers)
        wait_until(lambda: client.pods()[0].containers[0].name == containers[0])  # noqa: B023
        for _ in range(2):
            client.run("demo", ["true"])
            assert fake_cluster.calls[-1].container == containers[0]


def test_threads_share_a_blocking_client(server):
    client = sync.Client(server.kubeconfig, transport="h2")  # its GETs offer another ALPN
    (pair,) = client.pods(namespace="shop")
    with leaving_nothing(), ThreadPoolExecutor(16) as pool:
        results = pool.map(lambda n: client.run(pair, ["cat"], stdin=str(n)), range(REPEATS))
        assert [int(result.stdout) for result in results] == list(range(REPEATS))


def test_cancelling_at_any_moment_leaves_nothing(server, tmp_path):
    client, chance = aio.Client(server.kubeconfig), random.Random(1)
    mark = str(random.randrange(10**8, 10**9))
    (tmp_path / "big").write_bytes(bytes(20_000_000))

    async def stream():
        async with client.exec("sleeper", ["sleep", mark]) as process:
            await process.stdout.read()

    async def follow():
        async for _ in client.logs("sleeper", follow=True):
            pass

    async def main():
        await client.pods()  # a credential plugin's thread would be abandoned, so load them first
        calls = [stream, follow, lambda: client.run("sleeper", ["sleep", mark])]
        calls += [lambda: client.download("sleeper", f"{tmp_path}/big", tmp_path / "copy")]
        for number in range(REPEATS):
            with leaving_nothing():
                task = asyncio.create_task(calls[number % 4]())
                await asyncio.wait([task], timeout=chance.uniform(0, 0.04))
                task.cancel()
                await asyncio.wait([task])
                assert task.cancelled() or (number % 4 == 3 and not task.exception())

    asyncio.run(main())
    assert {path.name for path in tmp_path.iterdir()} <= {"big", "copy"}
    wait_until(lambda: subprocess.run(["pgrep", "-f", f"^sleep {mark}"]).returncode)


def test_a_read_that_times_out_loses_nothing(server):
    async def main():
        async with aio.Client(server.kubeconfig).exec("sleeper", ["cat"], stdio=Stdio(True)) as cat:
            await cat.stdin.send_all("ha")
            for waiting in cat.stdout.readline, cat.wait:
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(waiting(), 0.1)
            await cat.stdin.send_all("lf\n")
            await cat.stdin.aclose()
            assert (await cat.stdout.readline(), await cat.wait()) == ("half\n", 0)
            with pytest.raises(StreamError, match="has ended"):
                await cat.stdin.send_all("more")

    asyncio.run(main())


@pytest.mark.parametrize(
    "call", ["client.run('sleeper', command)", "client.exec('sleeper', command).__enter__()"]
)
def test_ctrl_c_and_exiting_disconnect(cli, tmp_path, call):
    script = f"""if True:
        import os, sys, threading, streamsrv.sync
        client = streamsrv.sync.Client()
        command = ["sh", "-c", 'echo $$ > "$0"; exec sleep inf', sys.argv[1]]
        before = os.listdir("/proc/self/fd")
        try:
            kept = {call}
            sys.stdin.read()
        except KeyboardInterrupt:
            print(threading.active_count(), os.listdir("/proc/self/fd") == before)"""
    argv = [sys.executable, "-c", script, pid_file := tmp_path / "pid"]
    with subprocess.Popen(argv, env=cli.env, stdin=-1, stdout=-1, stderr=-1) as program:
        pid = int(wait_until(lambda: pid_file.exists() and pid_file.read_text()))
        if is_call := "run" in call:
            program.send_signal(signal.SIGINT)
        assert program.communicate(timeout=30) == (b"1 True\n" * is_call, b"")
    wait_until(lambda: not Path(f"/proc/{pid}").exists())


@pytest.mark.lab
def test_inside_a_pod_the_service_account_is_used_as_it_rotates(tmp_path, monkeypatch):
    accounts, names = "/api/v1/namespaces/default/serviceaccounts", [unique("a"), unique("b")]
    admin = config.load_kubeconfig(LAB / "admin.kubeconfig")
    (tmp_path / "ca.crt").write_bytes(admin.cluster.pem("certificate-authority"))
    (tmp_path / "namespace").write_text("mine")
    monkeypatch.setattr(config, "SERVICE_ACCOUNT", tmp_path)
    environment = {"HOME": str(tmp_path), "KUBERNETES_SERVICE_HOST": "127.0.0.1"}
    environment["KUBERNETES_SERVICE_PORT"] = admin.endpoint().url.rpartition(":")[2]
    monkeypatch.setattr(os, "environ", environment)
    (tmp_path / "token").write_text("none yet")
    client = sync.Client()
    for name in names:
        api("POST", accounts, {"metadata": {"name": name}})
        token = api("POST", f"{accounts}/{name}/token", {"spec": {}})["status"]["token"]
        (tmp_path / "new").write_text(token)
        (tmp_path / "new").replace(tmp_path / "token")
        with pytest.raises(streamsrv.Refused, match=rf'{name}" cannot list.*namespace "mine"'):
            client.pods()
        api("DELETE", f"{accounts}/{name}")
