"""The real kubelet on our CRI socket, while each part in turn restarts."""

import json
import os
import re
import shutil
import signal
import subprocess

import httpx
import pytest

from tests.streams import host
from tests.support.lab import lab
from tests.support.tools import ROOT, RUNTIME_ENDPOINT
from tests.support.waiting import wait_until

SOCKET = "unix:///run/streamsrv-restarts.sock"


@pytest.mark.lab
@pytest.mark.disruptive
@pytest.mark.containerd
def test_pods_live_as_before(serve, admin, start_pod, tmp_path, request):
    audit = tmp_path / "audit"
    flags = ["--runtime=cri", f"--cri-listen={SOCKET}", f"--audit-log={audit}"]
    server = serve(*flags)
    request.addfinalizer(lambda: lab("cri", RUNTIME_ENDPOINT))
    lab("cri", SOCKET)
    probe = {"exec": {"command": ["touch", "/tmp/probed"]}, "periodSeconds": 1, "timeoutSeconds": 9}
    pod = start_pod({"readinessProbe": probe, "command": ["sh", "-c", "echo up; exec sleep inf"]})

    def first_run_answers(word):
        argv = ["exec", pod, "--", "ls", "/tmp/probed", "/tmp/mark", f"/{word}/.."]
        wait_until(lambda: b"/tmp/mark\n/tmp/probed\n" in admin.run(*argv).stdout, 60)
        assert json.loads(audit.read_text().splitlines()[-1])["command"] == argv[3:]

    admin.sh("touch /tmp/mark", pod)
    assert admin.output("logs", pod) == "up\n"
    client = admin.start("exec", pod, "--", "sh", "-c", "echo started; sleep inf")
    assert client.stdout.readline() == b"started\n"
    os.kill(server.worker, signal.SIGKILL)
    assert client.wait(60) == 1
    first_run_answers("worker")
    server.process.kill()
    server.process.wait()
    serve(*flags)
    first_run_answers("streamsrv")
    for part in "runtime", "kubelet":
        lab("stop", part)
        lab("start", part)
        first_run_answers(part)

    field = "-ojsonpath={.status.containerStatuses[0].containerID}"
    container = admin.output("get", "pod", pod, field).partition("://")[2]
    tasks = ["ctr", "--namespace=k8s.io", "tasks", "list"]
    assert container in subprocess.check_output(tasks, text=True)
    admin.output("delete", "pod", pod, "--grace-period=1")
    assert container not in subprocess.check_output(tasks, text=True)


@pytest.mark.lab
@pytest.mark.disruptive
def test_the_node_works_with_no_worker_at_all(serve, admin, start_pod, tmp_path, request):
    shutil.copytree(ROOT / "streamsrv", tmp_path / "streamsrv")
    server = serve("--runtime=cri", f"--cri-listen={SOCKET}", cwd=tmp_path)
    request.addfinalizer(lambda: lab("cri", RUNTIME_ENDPOINT))
    lab("cri", SOCKET)
    (tmp_path / "streamsrv/cli/worker.py").write_text("raise SystemExit('half installed')")
    os.kill(server.worker, signal.SIGKILL)
    server.wait_for_log("no worker is serving: the worker could not start: half installed")

    script = "echo hi >/tmp/index.html; httpd -h /tmp; while read line; do echo got $line; done"
    pod = start_pod({"command": ["sh", "-c", script], "stdin": True})
    assert admin.sh("echo in", pod) == "in\n"
    attached = admin.start("attach", "-qi", pod, bufsize=0)
    attached.stdin.write(b"it\n")
    assert host.read_line(attached.stdout) == b"got it\n"
    forwarding = admin.start("port-forward", pod, ":80")
    port = re.search(rb":(\d+) ", host.read_line(forwarding.stdout))[1].decode()
    assert httpx.get(f"http://127.0.0.1:{port}", trust_env=False, timeout=60).text == "hi\n"
    admin.output("delete", "pod", pod, "--grace-period=1")
    assert server.log.count("goes to the runtime's own server") == 3
