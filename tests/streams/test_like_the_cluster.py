"""kube-apiserver and streamsrv are asked the same questions about the same pods."""

import json
import re
from contextlib import ExitStack

import pytest

from tests.support.kubectl import Kubectl
from tests.support.node import api, unique
from tests.support.server import ServerProcess
from tests.support.tools import LAB
from tests.support.waiting import wait_until
from . import host

pytestmark = pytest.mark.lab

ADMIN = LAB and LAB / "admin.kubeconfig"
GROUPS = ("initContainers", "containers", "ephemeralContainers")
NEVER_READY = {"exec": {"command": ["false"]}, "periodSeconds": 60}
HTTP = [{"name": "http", "containerPort": 8080, "protocol": "TCP"}]


def container(name, script="echo $WHO; sleep inf", **fields):
    image = {"image": "localhost/busybox:lab", "imagePullPolicy": "Never"}
    env = [{"name": "WHO", "value": name}]
    return {"name": name, **image, "env": env, "command": ["sh", "-c", script], **fields}


MAIN, SIDECAR = container("main"), container("side", restartPolicy="Always")
CRASH = "cat /proc/sys/kernel/random/uuid; exit 3"
# Each pod's spec, and what the cluster's READY and STATUS come to
PODS = {
    "two": ({"containers": [container("zebra"), container("ant")]}, "2/2 Running"),
    "sidecar": ({"initContainers": [SIDECAR, container("once", "true")]}, "2/2 Running"),
    "only-sidecar": ({"initContainers": [SIDECAR]}, "2/2 Running"),
    "initializing": ({"initContainers": [container("a", "true"), container("b")]}, "0/1 Init:1/2"),
    "debugged": ({}, "1/1 Running"),
    "crashing": ({"containers": [container("main", CRASH)]}, "0/1 CrashLoopBackOff"),
    "done": (
        {"containers": [container("main", "echo bye")], "restartPolicy": "Never"},
        "0/1 Completed",
    ),
    "failed": ({"containers": [container("main", CRASH)], "restartPolicy": "Never"}, "0/1 Error"),
    "unready": ({"containers": [MAIN | {"readinessProbe": NEVER_READY}]}, "0/1 Running"),
    "web": ({"containers": [container("main", "httpd -fp 8080", ports=HTTP)]}, "1/1 Running"),
}
RUNNING = ["two", "sidecar", "only-sidecar", "debugged", "unready", "web"]


class Comparison(ExitStack):
    """A namespace with each of `PODS`, and a server that has no flags about the cluster."""

    def __init__(self, folder):
        super().__init__()
        try:
            self._set_up(folder)
        except BaseException:
            self.close()
            raise

    def _set_up(self, folder):
        self.namespace = unique("alike")
        api("POST", "/api/v1/namespaces", {"metadata": {"name": self.namespace}})
        self.callback(api, "DELETE", f"/api/v1/namespaces/{self.namespace}")
        self.theirs = self._kubectl(ADMIN)
        common = {"containers": [MAIN], "nodeName": "real", "terminationGracePeriodSeconds": 0}
        pods = [
            {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": common | spec}
            for name, (spec, _) in PODS.items()
        ]
        self.theirs.output("create", "-f-", input="\n".join(map(json.dumps, pods)).encode())
        self.wait_until_settled(RUNNING)
        path = f"/api/v1/namespaces/{self.namespace}/pods/debugged"
        debugger = {"spec": {"ephemeralContainers": [container("debugger")]}}
        api("PATCH", f"{path}/ephemeralcontainers", debugger)
        statuses = "ephemeralContainerStatuses"
        wait_until(lambda: "running" in str(api("GET", path)["status"].get(statuses)), 120)
        self.server = self.enter_context(ServerProcess(folder, "--runtime=cri"))
        self.ours = self._kubectl(self.server.kubeconfig)

    def _kubectl(self, kubeconfig):
        (kubectl := self.enter_context(Kubectl(kubeconfig))).argv.append(f"-n{self.namespace}")
        return kubectl

    def wait_until_settled(self, names):
        expected = {name: PODS[name][1] for name in names}.items()
        wait_until(lambda: expected <= columns(self.theirs).items(), 120)

    def both(self, *args):
        return [kubectl.output(*args) for kubectl in (self.ours, self.theirs)]


def columns(kubectl):
    rows = map(str.split, kubectl.output("get", "pods", "--no-headers").splitlines())
    return {name: f"{ready} {status}" for name, ready, status, *_ in rows}


def outline(pod):
    """What a client chooses a container or a port by."""
    fields = ("name", "restartPolicy", "ports")
    return [[[c.get(f) for f in fields] for c in pod["spec"].get(group, [])] for group in GROUPS]


def states(pod):
    groups = ("initContainerStatuses", "containerStatuses", "ephemeralContainerStatuses")
    found = [status for group in groups for status in pod["status"].get(group, [])]
    return pod["status"]["phase"], {
        status["name"]: (
            {
                kind: (why.get("reason"), why.get("exitCode"))
                for kind, why in status["state"].items()
            },
            status.get("containerID"),
        )
        for status in found
    }


def check_views(pods):
    names = PODS.keys() - {"crashing"}
    pods.wait_until_settled(names)
    shown = columns(pods.ours)
    for name in names:
        ours, theirs = map(json.loads, pods.both("get", "pod", name, "-ojson"))
        assert outline(ours) == outline(theirs), name
        assert states(ours) == states(theirs), name
        for field in "uid", "labels", "annotations":
            assert ours["metadata"].get(field) == theirs["metadata"].get(field), name
        assert shown[name] == PODS[name][1]


def check_default_containers(pods):
    for name in "two", "sidecar", "only-sidecar", "debugged":
        for question in ["exec", name, "--", "sh", "-c", "echo $WHO"], ["logs", name]:
            ours, theirs = pods.both(*question)
            assert ours == theirs == ("zebra\n" if name == "two" else "main\n")


def check_named_port(pods):
    forward = pods.ours.start("port-forward", "--address=127.0.0.1", "web", ":http")
    assert host.read_line(forward.stdout).endswith(b" -> 8080\n")


def check_crash_loop(pods):
    def answers():
        """None unless the cluster showed one and the same back-off before and after them."""

        def run():
            pod = api("GET", f"/api/v1/namespaces/{pods.namespace}/pods/crashing")
            (status,) = pod["status"]["containerStatuses"]
            return "waiting" in status["state"] and status["restartCount"]

        if before := run():
            logs = [
                kubectl.run("logs", "crashing", *flags).stdout.decode()
                for kubectl in (pods.ours, pods.theirs)
                for flags in (["--previous"], [])
            ]
            found = logs, columns(pods.ours)["crashing"]
            return found if run() == before else None

    # The cluster hears of a restart a moment after the runtime does, so that alone may differ.
    def agree():
        logs, shown = answers() or ([], "")
        return shown == PODS["crashing"][1] and len(set(logs)) == 1 and logs[0]

    assert re.fullmatch(r"[-0-9a-f]{36}\n", wait_until(agree, 180))


@pytest.mark.full_size
def test_clients_get_the_clusters_answers(tmp_path):
    with Comparison(tmp_path) as pods:
        check_views(pods)
        check_default_containers(pods)
        check_named_port(pods)
        check_crash_loop(pods)
