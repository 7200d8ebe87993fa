"""What `streamsrv cp` does with targets that exist, and with several sources."""

import os
import subprocess

import pytest

from tests.streams.targets import LAB_PODS, manifest
from tests.support.node import api, condition, unique
from tests.support.waiting import wait_until
from .test_cp import tree

IS_ROOT = os.geteuid() == 0


def test_a_download_keeps_what_was_set_on_the_files_that_it_replaces(cli, tmp_path):
    for folder in "source", "target":
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "file").write_text(folder)
    (file := tmp_path / "target/file").chmod(0o600)
    owner = (1234, 1235) if IS_ROOT else (os.getuid(), os.getgid())
    os.chown(file, *owner)
    os.setxattr(file, "user.mine", b"kept")
    for source, target in ("source/file", file), ("source/file", file.parent), ("source", "target"):
        file.write_text("old")
        cli.output("cp", f"sleeper:{tmp_path / source}", tmp_path / target)
        status = file.stat()
        assert (status.st_mode & 0o7777, status.st_uid, status.st_gid) == (0o600, *owner)
        assert (file.read_text(), os.getxattr(file, "user.mine")) == ("source", b"kept")


@pytest.mark.sampled
def test_an_upload_keeps_the_modes_of_the_files_that_it_replaces(remote, tmp_path):
    for name in "a", "b", "c d", "new":
        (tmp_path / name).write_text("new")
        (tmp_path / name).chmod(0o644)
    remote.sh("touch a b 'c d'; chmod 600 a 'c d'; chmod 750 b")
    for source in tmp_path / "a", f"{tmp_path}/.":
        remote.cli.output("cp", source, remote / "")
    assert remote.sh("stat -c '%a %s' *").splitlines() == ["600 3", "750 3", "600 3", "644 3"]


@pytest.mark.sampled
def test_a_file_in_a_closed_folder_is_written_in_place(remote, tmp_path):
    (tmp_path / "new").write_text("new")
    (closed := tmp_path / "closed").mkdir()
    (closed / "file").write_text("old")
    closed.chmod(0o500)
    remote.sh("echo old > file; chmod 500 .")
    remote.cli.output("cp", tmp_path / "new", remote / "file")
    remote.cli.output("cp", remote / "file", closed / "file")
    assert tree(closed) == {"file": b"new"}
    assert "ermission denied" in remote.cli.error("cp", tmp_path / "new", remote / "other")
    assert "cannot write in" in remote.cli.error("cp", remote / "file", closed / "other")


@pytest.mark.lab
def test_a_mounted_file_is_written_in_place(lab_cli, tmp_path):
    pod = manifest(name := unique("mounted"), "sleep inf")
    api("POST", LAB_PODS, pod | {"spec": pod["spec"] | {"nodeName": "real"}})
    wait_until(lambda: condition(api("GET", f"{LAB_PODS}/{name}"), "Ready") == "True", 90)
    (tmp_path / "hosts").write_text("127.0.0.1 mine\n")
    for source, target in ("hosts", "/etc/hosts"), ("hosts", "/etc"), ("-", "/etc/hosts"):
        lab_cli.output("exec", name, "--", "sh", "-c", ": > /etc/hosts")
        lab_cli.output("cp", source, f"{name}:{target}", cwd=tmp_path, input=b"127.0.0.1 mine\n")
        script = "cat /etc/hosts; find /etc /tmp /dev/shm -name '.streamsrv*'"
        assert lab_cli.output("exec", name, "--", "sh", "-c", script) == "127.0.0.1 mine\n"
    api("DELETE", f"{LAB_PODS}/{name}")


def test_process_substitution_and_devices(cli, tmp_path):
    script = """
        "$@" cp <(echo piped) "sleeper:$PWD/file" && "$@" cp "sleeper:$PWD/file" >(tr a-z A-Z) &&
        "$@" cp "sleeper:$PWD/file" /dev/null && "$@" cp file sleeper:/dev/null"""
    done = subprocess.run(
        ["bash", "-c", script, "bash", *cli.argv], cwd=tmp_path, env=cli.env, capture_output=True
    )
    assert (done.returncode, done.stdout, tree(tmp_path)) == (0, b"PIPED\n", {"file": b"piped\n"})


@pytest.mark.sampled
def test_several_sources_and_patterns(remote, tmp_path):
    (source := tmp_path / "source").joinpath("sub").mkdir(parents=True)
    for name in "a b.xml", "b.xml", "[b].xml", "c.txt", "sub/d":
        (source / name).write_text(name)
    (source / "link.xml").symlink_to("c.txt")
    remote.cli.output("cp", source / "*.xml", source / "sub", source / "c.txt", remote / "")
    remote.sh("ln -sf c.txt link.xml")
    remote.cli.output("cp", remote / "*.xml", remote / "c.txt", remote / "sub/", f"{tmp_path}/all/")
    assert tree(tmp_path / "all") == tree(source) | {"link.xml": b"c.txt"}
    remote.cli.output("cp", remote / "[b].xml", tmp_path / "one")
    remote.cli.output("cp", source / "[b].xml", remote / "one")
    assert (tmp_path / "one").read_text() == remote.sh("cat one") == "[b].xml"


@pytest.mark.sampled
def test_several_sources_are_copied_all_or_not_at_all(remote, tmp_path):
    remote.sh("mkdir sub; echo a > a; echo other > sub/a")
    for sources, target, why in [
        (["a", "none"], tmp_path, "none: no such file"),
        (["a", "*.none"], tmp_path, "*.none: no such file"),
        (["a", "sub/a"], tmp_path, "the same name"),
        (["a", "sub"], tmp_path / "none", "is not a folder"),
    ]:
        assert why in remote.cli.error("cp", *(remote / name for name in sources), target)
    assert tree(tmp_path) == {}
    assert "no such folder" in remote.cli.error("cp", __file__, os.__file__, remote / "none")
