"""`client.shell`, on dash, bash and busybox, against our server and a stock cluster."""

import asyncio
import errno
import os
import random
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamsrv import (
    ConfigError,
    ExecOptions,
    FileError,
    NoSuchFile,
    NoSuchFolder,
    NoSuchProgram,
    Result,
    StreamError,
    Unsupported,
    aio,
    sync,
)
from tests.streams.targets import LAB_PODS, manifest
from tests.support.cutter import Cutter
from tests.support.node import api, condition, unique
from tests.support.tools import LAB, need
from tests.support.waiting import wait_until
from .flavours import FLAVOURS, drive, leaving_nothing

TOOLS = "cat", "dd", "env", "head", "setsid", "sleep", "stat"
SHELLS = ["dash", "bash", "bash without setsid", pytest.param("busybox", marks=pytest.mark.lab)]
HABITS = [
    'printf "[%s]" "$@"',
    'printf "%s" "$A" >&2',
    "cat",
    "head -c 3 >/dev/null; cat >/dev/null",
    "head -c 70000 /dev/zero",
    "printf '\\0\\377\\n\\n' > /dev/stderr",
    "{ sleep 0.01; echo late >&2; } & wait",
    "exec <&-",
    "exit 124",
    "kill -TERM $$",
]
words = st.binary(max_size=12).map(lambda data: os.fsdecode(data.replace(b"\0", b"\n")))
words |= st.sampled_from([".", "", "=", "--", "-n", "\\c", "\\0101", "%s", " a ", "$(x)", "a\n\n"])


def image_with(folder, name):
    """The options of a shell whose `sh` and tools are those of `name`."""
    folder.mkdir()
    for tool in "sh", *TOOLS:
        if tool != "setsid" or "without" not in name:
            is_own = name == "busybox" or tool == "sh"
            (folder / tool).symlink_to(need(name.split()[0] if is_own else tool))
    return ExecOptions(env={"PATH": str(folder)})


@pytest.mark.parametrize("name", SHELLS)
def test_it_gives_what_subprocess_gives(server, tmp_path, name):
    options = image_with(tmp_path / "bin", name)

    @settings(max_examples=40)
    @given(
        st.lists(st.sampled_from(HABITS), min_size=1, max_size=3),
        st.lists(words, max_size=4),
        words,
        st.none() | st.binary() | st.just(b"0\n.\n" * 50_000),
    )
    def compare(habits, arguments, variable, stdin):
        command, env = ["sh", "-c", "; ".join(habits), "sh", *arguments], {"A": variable}
        theirs = subprocess.run(
            command, input=stdin or b"", env=options.env | env, capture_output=True
        )
        code = theirs.returncode if theirs.returncode >= 0 else 128 - theirs.returncode
        assert shell.run(command, stdin=stdin, env=env) == Result(
            code, theirs.stdout, theirs.stderr
        )

    with sync.Client(server.kubeconfig).shell("sleeper", options=options) as shell:
        compare()
        assert shell.run(["sh", "-c", "sleep 600 & wait"], timeout=0.1).timed_out


def sh(shell, script, **options):
    return shell.run(["sh", "-c", script], **options)


def is_running(mark):
    return not subprocess.run(["pgrep", "-f", f"^sleep {mark}"], capture_output=True).returncode


def new_mark():
    return random.SystemRandom().randrange(10**8, 10**9)


@pytest.fixture
def shell(kubeconfig):
    with leaving_nothing(), sync.Client(kubeconfig).shell("sleeper") as shell:
        yield shell


@pytest.mark.sampled
def test_commands_cannot_disturb_each_other(shell):
    daemon = new_mark()
    pids = f"/tmp/pids-{daemon}"
    sh(shell, f"sleep {daemon} >/dev/null 2>&1 & echo $! > {pids}")
    for script, options, expected in [
        ("(sleep 0.2; echo late) & echo early", {}, Result(0, b"early\nlate\n", b"")),
        ("true", {"stdin": bytes(3_000_000)}, Result(0, b"", b"")),
        ("kill 0", {}, Result(143, b"", b"")),
        ("kill -9 0", {"stdin": b"x\n=touch\n=/tmp/never\n.\n" * 200_000}, Result(137, b"", b"")),
        ("trap '' TERM; echo so far; sleep 600", {"timeout": 1}, Result(124, b"so far\n", b"")),
        ("sleep 600", {"timeout": 0.1, "stdin": bytes(9_000_000)}, Result(124, b"", b"")),
        (
            f"setsid sleep 600 & echo $! >> {pids}; echo left",
            {"timeout": 1},
            Result(124, b"left\n", b""),
        ),
    ]:
        result = sh(shell, script, **options)
        assert (result, result.timed_out) == (expected, "timeout" in options)
        assert sh(shell, "echo next; echo one >&2") == Result(0, b"next\n", b"one\n")
    everything = sh(shell, "cat /proc/$PPID/cmdline /proc/$PPID/environ; set; echo end")
    assert everything.stdout.endswith(b"end\n")
    with pytest.raises(StreamError, match="over max_output"):
        sh(shell, f"sleep {(flooding := new_mark())} & yes", max_output=1000)
    wait_until(lambda: not is_running(flooding))
    assert is_running(daemon)
    sh(shell, f"kill $(cat {pids}); rm {pids}")


def test_what_cannot_start_is_told_as_by_the_client(shell):
    for stdin in None, b"unread":
        with pytest.raises(NoSuchProgram):
            shell.run(["nothing"], stdin=stdin)
        with pytest.raises(NoSuchFolder):
            shell.run(["true"], workdir="/no/dir", stdin=stdin)
    with pytest.raises(ConfigError, match="NUL"):
        shell.run(["echo", "a\0b"])
    assert shell.run(["pwd"], workdir="/dev").stdout == b"/dev\n"


def test_files(shell):
    top = shell.run(["mktemp", "-d"]).stdout.decode().strip()
    odd, data = "-a b\n*é", random.Random(1).randbytes(2_500_000)
    shell.write_file(f"{top}/sub/{odd}", data, parents=True)
    assert shell.read_file(f"{top}/sub/{odd}") == data
    shell.make_dir(f"{top}/.x/y", parents=True)
    sh(shell, "ln -s sub link; seq 450 | sed 's,^,.x/y/,' | xargs touch", workdir=top)
    listed = [(info.name, info.kind) for info in shell.list_dir(top)]
    assert listed == [(".x", "folder"), ("link", "link"), ("sub", "folder")]
    assert len(shell.list_dir(f"{top}/.x/y")) == 450
    (info,) = shell.list_dir(f"{top}/link")
    assert (info, info.name, info.size) == (shell.stat(f"{top}/sub/{odd}"), odd, len(data))
    assert shell.stat(f"{top}/link").kind == "folder"
    assert shell.stat(f"{top}/link", follow_links=False).kind == "link"
    shell.rename(f"{top}/sub/{odd}", f"{top}/file")
    for call, paths, number in [
        (shell.stat, ["none"], errno.ENOENT),
        (shell.list_dir, ["none"], errno.ENOENT),
        (shell.list_dir, ["file"], errno.ENOTDIR),
        (shell.read_file, ["sub"], errno.EISDIR),
        (shell.make_dir, ["sub"], errno.EEXIST),
        (shell.make_dir, ["none/deep"], errno.ENOENT),
        (shell.remove, [".x"], errno.ENOTEMPTY),
        (shell.remove, ["none"], errno.ENOENT),
        (shell.rename, ["file", "sub"], errno.EISDIR),
        (shell.rename, ["sub", "file"], errno.ENOTDIR),
        (shell.rename, ["sub", ".x"], errno.ENOTEMPTY),
    ]:
        with pytest.raises(FileError) as raised:
            call(*(f"{top}/{path}" for path in paths))
        error = raised.value
        assert (error.errno, isinstance(error, NoSuchFile)) == (number, number == errno.ENOENT)
    shell.rename(f"{top}/.x", f"{top}/sub")
    for name in "link", "file":
        shell.remove(f"{top}/{name}")
    assert [info.name for info in shell.list_dir(f"{top}/sub")] == ["y"]
    shell.remove(top, recursive=True)
    with pytest.raises(NoSuchFile):
        shell.stat(top)


@pytest.mark.lab
def test_a_read_only_root_and_an_image_with_no_shell(serve):
    rights = {"readOnlyRootFilesystem": True, "runAsUser": 1000}
    pod = manifest(name := unique("locked"), "sleep inf", securityContext=rights)
    bare = {"name": "bare", "image": "localhost/bare:lab", "command": ["/app/sleep", "inf"]}
    pod["spec"]["containers"].append(pod["spec"]["containers"][0] | bare)
    api("POST", LAB_PODS, pod | {"spec": pod["spec"] | {"nodeName": "real"}})
    wait_until(lambda: condition(api("GET", f"{LAB_PODS}/{name}"), "Ready") == "True", 90)
    stock = sync.Client(LAB / "admin.kubeconfig")
    with pytest.raises(Unsupported, match="toolbox"), stock.shell(name, container="bare"):
        pass
    ours = sync.Client(serve("--runtime=cri", "--toolbox=/bin/busybox").kubeconfig)
    for client, container in (stock, "main"), (ours, "bare"):
        with client.shell(name, container=container) as shell:
            assert shell.run(["cat"], stdin="in").stdout == b"in"
            with pytest.raises(FileError) as raised:
                shell.write_file("/tmp/file", "")
            assert raised.value.errno == errno.EROFS
    api("DELETE", f"{LAB_PODS}/{name}")


def test_missing_tools_are_named(server, tmp_path):
    options = image_with(tmp_path / "bin", "dash without setsid")
    with (
        pytest.raises(Unsupported, match="neither setsid nor bash"),
        sync.Client(server.kubeconfig).shell("sleeper", options=options),
    ):
        pass


@pytest.mark.parametrize("flavour", FLAVOURS)
def test_each_library_has_it(server, flavour):
    async def test(client):
        async with client.shell("sleeper") as shell:
            assert await shell.run(["cat"], stdin="é") == Result(0, "é".encode(), b"")
            assert (await shell.stat("/")).kind == "folder"
        with pytest.raises(StreamError, match=r"closed|left"):
            await shell.run(["true"])

    with leaving_nothing():
        drive(flavour, test, server.kubeconfig)


def test_threads_share_it(shell):
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda number: shell.run(["cat"], stdin=str(number)), range(100))
        assert [int(result.stdout) for result in results] == list(range(100))


def test_a_call_that_is_cancelled_ends_its_command(kubeconfig):
    chance, mark = random.Random(1), new_mark()

    async def main():
        async with aio.Client(kubeconfig).shell("sleeper") as shell:
            for _ in range(10):
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(shell.run(["sleep", f"{mark}"]), chance.uniform(0, 0.01))
                assert (await shell.run(["echo"])).stdout == b"\n"

    asyncio.run(main())
    wait_until(lambda: not is_running(mark))


def test_a_cut_raises_and_gives_no_command_a_part_of_its_input(server, tmp_path):
    mark = new_mark()
    with (
        Cutter.before(server.kubeconfig, tmp_path, allowance=lambda: 3_000_000) as cutter,
        sync.Client(cutter.kubeconfig).shell("sleeper") as shell,
    ):
        with pytest.raises(StreamError):
            script = f"trap '' HUP; sleep {mark} >/dev/null & cat > part && mv part whole"
            sh(shell, script, stdin=bytes(6_000_000), workdir=str(tmp_path))
        with pytest.raises(StreamError):
            sh(shell, f"sleep {mark} & head -c 6000000 /dev/zero")
        assert shell.run(["echo"]).stdout == b"\n"
    wait_until(lambda: not is_running(mark))
    assert not (tmp_path / "whole").exists()


def test_with_reconnect_each_command_runs_once(server, tmp_path):
    data = random.Random(1).randbytes(200_000)
    with (
        Cutter.before(server.kubeconfig, tmp_path, allowance=lambda: 700_000) as cutter,
        sync.Client(cutter.kubeconfig).shell("sleeper", reconnect=60) as shell,
    ):
        for number in range(10):
            result = sh(shell, f"echo {number} >> runs; cat", stdin=data, workdir=str(tmp_path))
            assert result == Result(0, data, b"")
    assert cutter.cuts >= 3
    assert (tmp_path / "runs").read_text().split() == [*"0123456789"]
