"""Copies of files that are unreadable, changing or odd, with GNU's tools and with busybox."""

import os
import random
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support.waiting import wait_until
from .remote import BUSYBOX, VOLUME_GROUP
from .support import PODS, Cli
from .test_cp import tree


@pytest.mark.parametrize("remote", [BUSYBOX], indirect=True)
@pytest.mark.parametrize("flags", [[], ["--no-preserve"]])
@pytest.mark.sampled
def test_a_volume_keeps_its_group(remote, tmp_path, flags):
    (tmp_path / "folder/sub").mkdir(parents=True)
    (tmp_path / "folder/sub/file").touch()
    for source in "folder", "folder/sub/file", "folder":
        remote.cli.output("cp", *flags, tmp_path / source, remote / "")
    remote.cli.output("cp", "-", remote / "piped")
    groups = remote.sh("touch folder/sub/later; find . -exec stat -c %g {} +").split()
    assert groups == [str(VOLUME_GROUP)] * 7


def test_unreadable_files_need_keep_going_in_a_download(remote, tmp_path):
    remote.sh("echo a > a; echo z > z; echo s > secret; mkdir lost+found; chmod 0 secret lost*")
    assert "--keep-going" in remote.cli.error("cp", remote / "", tmp_path / "copy")
    assert tree(tmp_path) == {}
    done = remote.cli.run("cp", "--keep-going", remote / "", tmp_path / "copy")
    assert done.returncode == 1
    assert b"lost+found" in done.stderr and b"secret" in done.stderr
    assert tree(tmp_path / "copy") | {"lost+found": None} == {
        "a": b"a\n",
        "z": b"z\n",
        "lost+found": None,
    }


@pytest.mark.sampled
def test_unreadable_files_need_keep_going_in_an_upload(remote, tmp_path):
    (tmp_path / "a").write_text("a")
    (tmp_path / "secret").touch(mode=0)
    (tmp_path / "lost+found").mkdir(mode=0)
    assert "--keep-going" in remote.cli.error("cp", tmp_path, remote / "copy")
    assert remote.sh("ls -A") == ""
    done = remote.cli.run("cp", "--keep-going", tmp_path, remote / "copy")
    assert (done.returncode, done.stderr.count(b"not copied")) == (1, 2)
    assert remote.sh("ls -A copy; cat copy/a") == "a\na"


GROW = "head -c 3000000 /dev/zero > log; echo go; while :; do echo 123456789; done >> log"
REWRITE = """head -c 8000000 /dev/zero > log; echo go
    while :; do head -c 65536 /dev/urandom | dd of=log conv=notrunc 2>/dev/null; done"""


def keep_running(remote, script):
    """In the lab nothing hangs the script up, so it ends itself when its stdin does."""
    argv = remote.argv(f"{{ {script}; }} & cat; kill $!")
    writer = remote.cli.start(argv[0], "-i", *argv[1:])
    assert writer.stdout.readline() == b"go\n"


def test_a_file_that_grows_is_copied_as_far_as_it_went(remote, tmp_path):
    keep_running(remote, GROW)
    done = remote.cli.run("cp", remote / "", tmp_path)
    assert (done.returncode, b"log grew while" in done.stderr) == (0, True), done.stderr
    data = (tmp_path / "log").read_bytes()
    assert len(data) >= 3_000_000
    assert data == (bytes(3_000_000) + b"123456789\n" * (len(data) // 10))[: len(data)]


@pytest.mark.sampled
def test_a_file_that_is_being_rewritten_is_not_copied(remote, tmp_path):
    keep_running(remote, REWRITE)
    assert "changed while" in remote.cli.error("cp", remote / "log", tmp_path)
    assert tree(tmp_path) == {}


def test_an_upload_of_a_file_that_grows(remote, tmp_path):
    with subprocess.Popen(["sh", "-c", GROW], cwd=tmp_path, stdout=subprocess.PIPE) as writer:
        remote.cli.callback(writer.kill)
        writer.stdout.readline()
        done = remote.cli.run("cp", tmp_path / "log", remote / "")
        writer.kill()
    assert (done.returncode, b"log grew while" in done.stderr) == (0, True), done.stderr
    data = remote.cli.run("cp", remote / "log", "-").stdout
    assert len(data) >= 3_000_000
    assert (tmp_path / "log").read_bytes().startswith(data)


@pytest.mark.parametrize("path", ["/proc/version", "/sys/devices/system/cpu/possible"])
@pytest.mark.sampled
def test_a_file_whose_stated_size_is_not_its_length(remote, tmp_path, path):
    contents = Path(path).read_text()
    assert os.stat(path).st_size != len(contents)
    remote.cli.output("cp", remote / path, tmp_path / "copy")
    remote.cli.output("cp", path, remote / "copy")
    assert (tmp_path / "copy").read_text() == remote.sh("cat copy") == contents
    assert remote.cli.output("cp", remote / path, "-") == contents


@pytest.mark.parametrize(("stdin", "stdout"), [("-", "-"), ("/dev/stdin", "/dev/stdout")])
@pytest.mark.sampled
def test_stdin_and_stdout(remote, tmp_path, stdin, stdout):
    data = random.Random(3).randbytes(1_000_000)
    remote.sh("echo old > file; chmod 640 file")
    remote.cli.output("cp", stdin, remote / "file", input=data, cwd=tmp_path)
    done = remote.cli.run("cp", remote / "file", stdout, cwd=tmp_path)
    assert (done.returncode, done.stdout == data, tree(tmp_path)) == (0, True, {})
    assert remote.sh("stat -c '%a %n' $(ls -A)") == "640 file\n"


@pytest.mark.sampled
def test_a_stream_needs_a_file(remote):
    assert "is a folder" in remote.cli.error("cp", "-", remote / "")
    assert "is a folder" in remote.cli.error("cp", remote / "", "-")
    assert "o such file" in remote.cli.error("cp", remote / "missing", "-")


@pytest.mark.sampled
def test_stdin_that_is_cut_changes_nothing(remote):
    remote.sh("echo old > file")
    client = remote.cli.start("cp", "-", remote / "file")
    os.write(client.stdin.fileno(), b"half")
    wait_until(lambda: remote.sh("cat .s*/copy 2>/dev/null; true") == "half")
    client.send_signal(signal.SIGKILL)
    wait_until(lambda: remote.sh("ls -A") == "file\n")
    assert remote.sh("cat file") == "old\n"


@pytest.mark.full_size
def test_many_files_onto_a_folder_take_few_processes(serve, tmp_path):
    for folder in "bin", "source", "target":
        (tmp_path / folder).mkdir()
    (tmp_path / "bin/mv").write_text(f'#!/bin/sh\necho >> "$0.calls"; {shutil.which("mv")} "$@"')
    (tmp_path / "bin/mv").chmod(0o755)
    for number in range(3000):
        (tmp_path / f"source/{number}").write_text("new")
        (tmp_path / f"target/{number + 1}").write_text("old")
    server = serve("--pods", PODS, env=os.environ | {"PATH": f"{tmp_path}/bin:{os.defpath}"})
    with Cli(server.kubeconfig) as cli:
        cli.output("cp", f"{tmp_path}/source/.", f"sleeper:{tmp_path}/target")
    assert tree(tmp_path / "target") == tree(tmp_path / "source") | {"3000": b"old"}
    assert len((tmp_path / "bin/mv.calls").read_text()) == 15


def test_a_conflict_is_found_before_anything_is_moved(remote, tmp_path):
    for name in "a", "z":
        (tmp_path / name).write_text("new")
    remote.sh("echo old > a; mkdir z")
    assert "z: it is a folder" in remote.cli.error("cp", f"{tmp_path}/.", remote / "")
    assert remote.sh("ls -A; cat a") == "a\nz\nold\n"
