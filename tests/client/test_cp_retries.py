"""`streamsrv cp --retries`, through a relay that cuts, with GNU's tools and with busybox."""

import random
from types import SimpleNamespace

import pytest

from streamsrv import StreamError, sync
from streamsrv.client.cp import copier as copy
from streamsrv.common.errors import NoExitCode
from tests.support.cutter import Cutter
from tests.support.tools import LAB
from .support import Cli
from .test_cp import tree

DATA = random.Random(1).randbytes(6_000_000)


@pytest.fixture(params=["gnu", pytest.param("busybox", marks=pytest.mark.lab)])
def pod(request, tmp_path):
    """A folder in a pod, with the file `big`. Connections through `cutter` carry `allowance`."""
    is_ours = request.param == "gnu"
    kubeconfig = (
        request.getfixturevalue("server").kubeconfig if is_ours else LAB / "admin.kubeconfig"
    )
    pod = SimpleNamespace(direct=sync.Client(kubeconfig), allowance=lambda: 2_500_000)
    pod.sh = lambda script: pod.direct.run("sleeper", ["sh", "-c", script], workdir=pod.folder)
    pod.folder = pod.direct.run("sleeper", ["mktemp", "-d"]).stdout.decode().strip()
    pod.direct.write_file("sleeper", f"{pod.folder}/big", DATA)
    with (
        Cutter.before(kubeconfig, tmp_path, allowance=lambda: pod.allowance()) as pod.cutter,
        Cli(pod.cutter.kubeconfig) as pod.cli,
    ):
        pod.client = sync.Client(pod.cutter.kubeconfig)
        yield pod
    pod.sh('rm -r "$PWD"')


@pytest.mark.sampled
def test_a_download_goes_on_from_where_it_was_cut(pod, tmp_path):
    pod.sh("mkdir sub; echo small > sub/small; ln -s big link")
    source = f"sleeper:{pod.folder}"
    for flags in [], ["--retries=1"]:
        assert pod.cli.run("cp", *flags, source, tmp_path / "copy").returncode == 1
        assert not (tmp_path / "copy").exists()
    done = pod.cli.run("cp", "--retries=9", source, tmp_path / "copy")
    assert (done.returncode, b"trying again" in done.stderr) == (0, True), done.stderr
    expected = {"big": DATA, "sub": None, "sub/small": b"small\n", "link": "-> big"}
    assert tree(tmp_path / "copy") == expected
    assert pod.cli.run("cp", "--retries=-1", f"{source}/link", "-").stdout == DATA
    assert "no such file" in pod.cli.error("cp", "--retries=-1", f"{source}/none", tmp_path)


@pytest.mark.parametrize("as_stream", [False, True])
def test_a_file_that_changes_during_a_cut_is_no_splice(pod, tmp_path, monkeypatch, as_stream):
    def change(text):  # with its size and time kept
        pod.sh("touch -r big t; printf XXXX | dd of=big conv=notrunc; touch -r t big")

    monkeypatch.setattr("streamsrv.client.library._warn", change)
    with pytest.raises(StreamError, match="changed"):
        if as_stream:
            pod.client.read_file("sleeper", f"{pod.folder}/big", retries=9)
        else:
            pod.client.download("sleeper", f"{pod.folder}/big", tmp_path / "copy", retries=9)
    assert not (tmp_path / "copy").exists()


def test_an_upload_is_tried_again(pod, tmp_path):
    (source := tmp_path / "source").mkdir()
    (source / "big").write_bytes(DATA)
    pod.allowance = lambda: 2_500_000 if pod.cutter.cuts < 2 else 10**9
    pod.cli.output("cp", "--retries=5", source, f"sleeper:{pod.folder}/new")
    assert pod.cutter.cuts >= 2
    assert pod.sh("cmp big new/big && ls -A . new").stdout.split() == b".: big new new: big".split()
    assert "stdin" in pod.cli.error("cp", "--retries=1", "-", "sleeper:x")


def test_an_upload_whose_confirmation_is_lost_is_not_nested(pod, tmp_path, monkeypatch):
    async def attempt(*arguments):
        await real(*arguments)
        if not lost:
            lost.append(True)
            raise NoExitCode("cut")

    real, lost = copy.Copier._attempt, []
    monkeypatch.setattr(copy.Copier, "_attempt", attempt)
    (source := tmp_path / "source").mkdir()
    (source / "file").write_text("text")
    pod.client.upload("sleeper", source, f"{pod.folder}/new", retries=1)
    assert (lost, pod.sh("find new").stdout) == ([True], b"new\nnew/file\n")
