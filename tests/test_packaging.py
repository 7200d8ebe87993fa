"""What users install serves, with no checkout in sight."""

import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support.kubectl import Kubectl
from tests.support.tools import ROOT

SOURCES = ["streamsrv", "protocols", "certs"]


def run(*argv, cwd=None):
    done = subprocess.run(argv, cwd=cwd, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture
def source(tmp_path):
    copy = tmp_path / "source"
    for name in SOURCES:
        shutil.copytree(ROOT / name, copy / name, True, shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, copy)
    return copy


@pytest.fixture
def install_and_serve(serve, source, tmp_path):
    def check(requirement):
        # The libraries are this environment's; with -S, its editable streamsrv is not.
        target = tmp_path / "installed"
        run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", target, requirement)
        shutil.rmtree(source)
        libraries = next(path for path in sys.path if path.endswith("site-packages"))
        environment = {"PYTHONPATH": f"{target}:{libraries}", "PATH": "/usr/bin:/bin"}
        program = [sys.executable, "-S", target / "bin/streamsrv"]
        server = serve(program=program, env=environment, cwd=tmp_path)
        with Kubectl(server.kubeconfig, "spdy") as kubectl:
            assert kubectl.sh("echo hello", "demo") == "hello\n"

    return check


def test_the_wheel_built_from_the_sdist(source, install_and_serve, tmp_path):
    paths = [path for name in SOURCES for path in (source / name).rglob("*") if path.is_file()]
    expected = {str(path.relative_to(source)).removeprefix("streamsrv/") for path in paths}
    (source / "certs/stray.key").write_text("not to be shipped")
    run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", source)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {n.removeprefix("streamsrv/") for n in names if ".dist-info/" not in n} == expected
    install_and_serve(wheel)


@pytest.mark.full_size
def test_a_git_url(source, install_and_serve):
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in ["init"], ["add", "."], [*identity, "commit", "--message=All of it"]:
        run("git", *command, cwd=source)
    install_and_serve(f"git+file://{source}")
