"""The bundle and its image, on a system that has glibc 2.28, busybox and nothing else."""

import json
import subprocess
import tarfile
import tomllib

import pytest
from packaging.requirements import Requirement

from streamsrv import __version__
from tests.support.tools import ROOT

USE = """
! command -v python3
mv /opt/streamsrv '/tmp/any path'; ln -s '/tmp/any path/bin/streamsrv' /tmp/link; cd /tmp
./link --version
for command in install status uninstall conform agent; do ./link $command --help > /dev/null; done
./link serve --state-dir state --listen 127.0.0.1:0 --toolbox '/tmp/any path/bin/busybox' >&2 &
until [ -e state/kubeconfig ]; do kill -0 $!; sleep 0.1; done
./link exec --kubeconfig state/kubeconfig --job once demo -- echo hi
kill $!; wait $!
timeout 60 './any path/python/bin/python3' -I -c 'import streamsrv.server.service.relaying'
./link install 2>&1 || true
"""


@pytest.mark.lab  # for its root and its tools
@pytest.mark.slow
def test_the_image_runs_a_bundle_from_any_path_with_no_python(tmp_path):
    bundle = next(ROOT.glob(f"dist/streamsrv-{__version__}-linux-*.tar.gz"), None)
    if not bundle:
        pytest.skip("there is no bundle; run make bundle, outside the lab")
    assert bundle.stat().st_size < 50 * 10**6
    subprocess.run([ROOT / "tests/lab/image", tmp_path / "image.tar"], check=True)
    (root := tmp_path / "root").mkdir()
    with tarfile.open(tmp_path / "image.tar") as image:
        for layer in json.load(image.extractfile("manifest.json"))[0]["Layers"]:
            subprocess.run(["tar", "-xC", root], input=image.extractfile(layer).read(), check=True)
    assert (root / "lib64/libc-2.28.so").exists()
    entering = 'mkdir -p dev proc; mount --rbind /dev dev; mount -t proc proc proc; chroot . "$@"'
    argv = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "sh", "-ec", entering, "-"]
    argv += ["/bin/env", "-i", "PATH=/bin", "HOME=/tmp", "/bin/sh", "-ec", USE]
    done = subprocess.run(argv, cwd=root, capture_output=True, text=True, timeout=300)
    assert done.stdout.splitlines() == [
        f"streamsrv, version {__version__}",
        "hi",
        "Error: this host is not run by systemd. Nothing has been changed",
    ], done.stderr


def test_the_lock_file_meets_the_projects_requirements():
    lines = (ROOT / "deploy/bundle/requirements.txt").read_text().splitlines()
    locked = dict(line.split()[0].split("==") for line in lines if "==" in line)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for requirement in map(Requirement, project["dependencies"]):
        assert locked[requirement.name] in requirement.specifier, requirement
