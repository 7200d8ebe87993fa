"""The real kubelet on our CRI socket, while each part in turn restarts."""

import json
import subprocess

import pytest

from tests.support.lab import lab
from tests.support.tools import CONTAINERD
from tests.support.waiting import wait_until

SOCKET = "unix:///run/streamsrv-restarts.sock"


@pytest.mark.lab
@pytest.mark.disruptive
def test_pods_live_as_before(serve, admin, start_pod, tmp_path, request):
    audit = tmp_path / "audit"
    flags = ["--runtime=cri", f"--cri-listen={SOCKET}", f"--audit-log={audit}"]
    server = serve(*flags)
    request.addfinalizer(lambda: lab("cri", CONTAINERD))
    lab("cri", SOCKET)
    probe = {"exec": {"command": ["touch", "/tmp/probed"]}, "periodSeconds": 1, "timeoutSeconds": 9}
    pod = start_pod({"readinessProbe": probe, "command": ["sh", "-c", "echo up; exec sleep inf"]})

    def first_run_answers(word):
        argv = ["exec", pod, "--", "ls", "/tmp/probed", "/tmp/mark", f"/{word}/.."]
        wait_until(lambda: b"/tmp/mark\n/tmp/probed\n" in admin.run(*argv).stdout, 60)
        assert json.loads(audit.read_text().splitlines()[-1])["command"] == argv[3:]

    admin.sh("touch /tmp/mark", pod)
    assert admin.output("logs", pod) == "up\n"
    server.process.kill()
    server.process.wait()
    serve(*flags)
    first_run_answers("streamsrv")
    for part in "containerd", "kubelet":
        lab("stop", part)
        lab("start", part)
        first_run_answers(part)

    field = "-ojsonpath={.status.containerStatuses[0].containerID}"
    container = admin.output("get", "pod", pod, field).partition("://")[2]
    tasks = ["ctr", "--namespace=k8s.io", "tasks", "list"]
    assert container in subprocess.check_output(tasks, text=True)
    admin.output("delete", "pod", pod, "--grace-period=1")
    assert container not in subprocess.check_output(tasks, text=True)
