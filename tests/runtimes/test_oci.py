"""What is particular to `--runtime oci`."""

import subprocess
import urllib.request

import pytest

from tests.support.oci import SLEEPER, bare_container
from tests.support.tools import RUNC_ROOT, STREAMSRV
from tests.support.waiting import wait_until


def test_a_missing_binary_is_named(tmp_path):
    flags = ["--runtime=oci", f"--runtime-root={tmp_path}", "--oci-binary=no-such-runc"]
    argv = [*STREAMSRV, "serve", f"--state-dir={tmp_path}", *flags]
    done = subprocess.run(argv, capture_output=True, timeout=60)
    assert done.returncode == 1
    assert b"no-such-runc is not installed" in done.stderr


@pytest.mark.lab
@pytest.mark.parametrize("binary", ["runc", "crun"])
@pytest.mark.sampled
def test_bare_containers(serve, connect, tmp_path, binary):
    root = tmp_path / "root"
    kubectl = connect(serve("--runtime=oci", f"--runtime-root={root}", f"--oci-binary={binary}"))
    assert f"cannot read {root}".encode() in kubectl.run("get", "pods").stderr
    web = ["sh", "-c", "echo hello > /tmp/index.html; exec httpd -f -p 8080 -h /tmp"]
    with (
        bare_container(binary, tmp_path, SLEEPER),
        bare_container(binary, tmp_path, {}, web) as name,
    ):
        assert kubectl.output("get", "pods", "-oname").split() == [f"pod/{name}", "pod/sleeper"]
        assert b"keeps no logs" in kubectl.run("logs", name).stderr
        assert b"does not hold a container's streams" in kubectl.run("attach", name).stderr

        wait_until(lambda: ":8080" in kubectl.sh("netstat -ltn", name))
        address = kubectl.start("port-forward", name, ":8080").stdout.readline().split()[2]
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert direct.open(f"http://{address.decode()}", timeout=30).read() == b"hello\n"

        subprocess.run([binary, f"--root={root}", "kill", name, "KILL"], check=True)
        wait_until(lambda: "Stopped" in kubectl.output("get", "pod", name))
        assert kubectl.run("exec", name, "--", "true").returncode == 1
    assert kubectl.output("get", "pods", "-oname") == ""


@pytest.mark.lab
def test_containerds_own_folder_is_shown_by_pod(serve, connect):
    kubectl = connect(serve("--runtime=oci", f"--runtime-root={RUNC_ROOT}"))
    assert kubectl.output("get", "pod", "web", "-ojsonpath={.spec.containers[*].name}") == "main"
    assert kubectl.sh("hostname", "web") == "web\n"
