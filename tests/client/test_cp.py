import io
import os
import random
import shutil
import signal
import tarfile
import uuid

import pytest
import trio

from streamsrv import StreamError
from streamsrv.client.container import PodContainer
from streamsrv.client.cp.copier import Copier
from streamsrv.client.offers import OfferPolicy
from streamsrv.client.podclient import PodClient
from streamsrv.wire.kubeconfig.loading import load_kubeconfig
from tests.support.waiting import wait_until


def tree(folder):
    def describe(path):
        if path.is_symlink():
            return f"-> {os.readlink(path)}"
        return None if path.is_dir() else path.read_bytes()

    return {str(path.relative_to(folder)): describe(path) for path in folder.rglob("*")}


def archive(*entries):
    """Each entry is a name and its content, or a name, a type and the name that it links to."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as tar:
        for name, *rest in entries:
            entry, content = tarfile.TarInfo(name), b""
            if len(rest) == 2:
                entry.type, entry.linkname = rest
            else:
                entry.size, entry.mode = len(content := rest[0]), 0o4755
            tar.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


class Copy:
    """What `streamsrv cp` does, without a process for each case."""

    def __init__(self, kubeconfig, pod):
        self.warnings = []
        client = PodClient(load_kubeconfig(kubeconfig), None, OfferPolicy())
        self._copier = Copier(PodContainer(client, pod, "main").command, self.warnings.append)

    def up(self, source, target):
        trio.run(lambda: self._copier.upload([str(source)], str(target), preserve=True))

    def down(self, source, target):
        trio.run(self._copier.download, [str(source)], str(target))


@pytest.fixture
def copy(server):
    """This server's pods see the test's own files."""
    return Copy(server.kubeconfig, "sleeper")


@pytest.fixture
def fake_copy(fake_cluster):
    return Copy(fake_cluster.kubeconfig, "demo")


@pytest.fixture(params=["up", "down"])
def either_way(copy, request):
    return getattr(copy, request.param)


@pytest.mark.sampled
def test_a_tree_goes_there_and_back(each_cli, tmp_path):
    (source := tmp_path / "source").joinpath("sub/empty").mkdir(parents=True)
    (source / "big").write_bytes(random.Random(2).randbytes(3_000_000))
    for name in ("-rf", "..dots", "a b;$(c)*'\"", "é" * 100, "new\nline"):
        (source / "sub" / name).write_text(name)
    (source / "big").chmod(0o750)
    (source / "hard").hardlink_to(source / "big")
    (source / "sub/soft").symlink_to("../big")
    remote = f"/tmp/-{uuid.uuid4()} $x"
    try:
        each_cli.output("cp", source, f"sleeper:{remote}")
        each_cli.output("cp", "--no-preserve", f"{source}/.", f"sleeper:{remote}")
        each_cli.output("cp", f"default/sleeper:{remote}", back := tmp_path / "back")
    finally:
        each_cli.sh('rm -rf "$1"', remote)
    assert tree(back) == tree(source)
    assert (back / "hard").samefile(back / "big")
    assert (back / "big").stat().st_mode & 0o777 == 0o750


def test_a_file_goes_into_a_folder_or_over_a_file(either_way, tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "file").write_text("new")
    (tmp_path / "other").write_text("old, and longer")
    either_way(tmp_path / "file", tmp_path / "folder")
    either_way(tmp_path / "file", tmp_path / "other")
    assert tree(tmp_path) == {
        "file": b"new",
        "folder": None,
        "folder/file": b"new",
        "other": b"new",
    }


def test_folders_land_where_kubectl_puts_them(copy, tmp_path):
    for name in ("source", "up", "down"):
        (tmp_path / name).mkdir()
        (tmp_path / name / f"{name}.txt").touch()
    copy.up(tmp_path / "source", tmp_path / "up")
    copy.down(tmp_path / "source", tmp_path / "down")
    assert set(tree(tmp_path / "up")) == {"up.txt", "source", "source/source.txt"}
    assert set(tree(tmp_path / "down")) == {"down.txt", "source.txt"}


def test_a_link_that_is_named_is_followed(either_way, tmp_path):
    (tmp_path / "..2026").mkdir()
    (tmp_path / "..2026/key").write_text("value")
    (tmp_path / "..data").symlink_to("..2026")
    (tmp_path / "key").symlink_to("..data/key")
    either_way(tmp_path / "key", tmp_path / "copy")
    assert tree(tmp_path)["copy"] == b"value"


def test_a_pipe_in_the_pod_is_not_replaced(copy, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    with pytest.raises(StreamError, match="fifo: it is not a file"):
        copy.up(__file__, tmp_path / "fifo")
    assert os.listdir(tmp_path) == ["fifo"]


@pytest.mark.parametrize(
    "entries",
    [
        [("d/../../outside/x", b"x")],
        [("../outside/x", b"x")],
        [("{outside}/x", b"x")],
        [("sibling", b"x")],
        [("d/l", tarfile.SYMTYPE, "{outside}"), ("d/l/x", b"x")],
        [("d", tarfile.SYMTYPE, "{outside}"), ("d/x", b"x")],
        [("d/l", tarfile.LNKTYPE, "{outside}/secret"), ("d/l", b"x")],
        [("d/l", tarfile.LNKTYPE, "d/../../outside/secret")],
    ],
)
def test_an_entry_that_escapes_is_refused(fake_cluster, fake_copy, tmp_path, entries):
    (outside := tmp_path / "outside").mkdir()
    (outside / "secret").write_text("kept")
    entries = [[p.format(outside=outside) if type(p) is str else p for p in e] for e in entries]
    fake_cluster.script(stdout=archive(("d/fine", b"x"), *entries))
    with pytest.raises(StreamError, match="escapes the target"):
        fake_copy.down("/d", tmp_path / "target")
    assert tree(tmp_path) == {"outside": None, "outside/secret": b"kept"}


def test_links_that_lead_out_and_devices_are_skipped(fake_cluster, fake_copy, tmp_path):
    links = {"abs": "/etc", "up": "../x", "sub/top": "..", "sly": "sub/top/..", "in": "sub/f"}
    entries = [(f"d/{name}", tarfile.SYMTYPE, target) for name, target in links.items()]
    entries += [("d/sub/f", b"x"), ("d/device", tarfile.CHRTYPE, "")]
    fake_cluster.script(stdout=archive(*entries, ("d/moved", tarfile.LNKTYPE, "d/sub/top")))
    fake_copy.down("/d", tmp_path)
    assert tree(tmp_path) == {"sub": None, "sub/f": b"x", "sub/top": "-> ..", "in": "-> sub/f"}
    assert len(fake_copy.warnings) == 5
    assert not (tmp_path / "sub/f").stat().st_mode & 0o4000


def test_a_link_already_in_the_target_is_not_written_through(fake_cluster, fake_copy, tmp_path):
    for name in ("outside", "target"):
        (tmp_path / name).mkdir()
    (tmp_path / "target/l").symlink_to(tmp_path / "outside")
    before = tree(tmp_path)
    fake_cluster.script(stdout=archive(("d/a", b"x"), ("d/l/x", b"x")))
    with pytest.raises(StreamError, match="is not a folder"):
        fake_copy.down("/d", tmp_path / "target")
    assert tree(tmp_path) == before


WHOLE = archive(("f", bytes(range(256)) * 8))


@pytest.mark.parametrize(
    ("script", "why"),
    [
        ({"stdout": WHOLE[:1500], "drop": True}, "without a status"),
        ({"stdout": WHOLE, "drop": True}, "without a status"),
        ({"stdout": WHOLE[:1500]}, "incomplete"),
        ({"stdout": WHOLE[:2560]}, "incomplete"),
        ({"stdout": WHOLE[:2560] + b"x" * 2000}, "damaged"),
        ({"stdout": archive(("f" * 2_000_000, b""))}, "header of over"),
        ({"stdout": WHOLE, "stderr": "tar: f: Read error", "exit_code": 2}, "Read error"),
        ({"stderr": "tar: f: No such file", "exit_code": 1}, "/f: no such file"),
    ],
)
def test_a_failed_download_changes_nothing(fake_cluster, fake_copy, tmp_path, script, why):
    (tmp_path / "f").write_text("old")
    fake_cluster.script(**script)
    with pytest.raises(StreamError, match=why):
        fake_copy.down("/f", tmp_path / "f")
    assert tree(tmp_path) == {"f": b"old"}


def test_an_upload_must_be_confirmed(fake_cluster, fake_copy):
    fake_cluster.script(wait_for_stdin=True)
    with pytest.raises(StreamError, match="before the container confirmed"):
        fake_copy.up(__file__, "/f")


@pytest.mark.parametrize(
    ("remote", "ending"), [("target", signal.SIGKILL), ("source", signal.SIGINT)]
)
def test_an_interrupted_copy_leaves_nothing(cli, tmp_path, remote, ending):
    with open(tmp_path / "source", "wb") as source:
        source.truncate(20 << 30)
    (tmp_path / "target").write_text("old")
    names = ("source", "target")
    process = cli.start("cp", *("sleeper:" * (n == remote) + str(tmp_path / n) for n in names))
    wait_until(lambda: list(tmp_path.glob(".*/*")))
    process.send_signal(ending)
    assert process.wait(30) == -ending
    wait_until(lambda: len(os.listdir(tmp_path)) == 2)
    assert (tmp_path / "target").read_text() == "old"


def test_a_missing_tar_is_named(serve, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/sh").symlink_to(shutil.which("sh"))
    (tmp_path / "pod.yaml").write_text(f"""
        apiVersion: v1
        kind: Pod
        metadata: {{name: bare}}
        spec:
          containers:
            - name: main
              command: [{shutil.which("sleep")}, inf]
              env: [{{name: PATH, value: {tmp_path}/bin}}]""")
    copy = Copy(serve("--pods", tmp_path / "pod.yaml").kubeconfig, "bare")
    for way in (copy.up, copy.down):
        with pytest.raises(StreamError, match="the container has no tar"):
            way(__file__, tmp_path / "copy")


def test_progress_is_shown_on_a_terminal_only(cli, tmp_path):
    (tmp_path / "file").write_bytes(bytes(2_000_000))
    args = ("cp", tmp_path / "file", f"sleeper:{tmp_path}/copy")
    terminal = cli.on_terminal(*args)
    terminal.expect(b"100%  2.0 MB")
    assert terminal.finish() == 0
    assert cli.run(*args).stderr == b""
