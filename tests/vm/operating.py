"""What the checks of every boot do to the node, and what must hold after each."""

import json
import time
from pathlib import Path

import pytest

from . import kubelet
from .node import IS_VM, containers, journal, main_pid, sh, show, succeeds, wait_until

AUDIT_LOG = Path("/var/log/streamsrv-audit.jsonl")
BUNDLE = "/root/streamsrv-*/bin/streamsrv"  # which outlives /opt/streamsrv
HELM = "helm --namespace streamsrv"
PROOF_TIMEOUT = 60 if IS_VM else 20
in_namespaces = pytest.mark.skipif(IS_VM, reason="it needs no kernel of its own, and is slow")


def node():
    return json.loads(sh("kubectl get node vm --output json"))


def labels():
    """The node's labels that are streamsrv's."""
    found = node()["metadata"]["labels"].items()
    return {
        name.removeprefix("streamsrv/"): v for name, v in found if name.startswith("streamsrv/")
    }


def ready_since():
    [ready] = [each for each in node()["status"]["conditions"] if each["type"] == "Ready"]
    return ready["status"] == "True" and ready["lastTransitionTime"]


def events(reason):
    chosen = f"--field-selector source=streamsrv,reason={reason}"
    return [
        each["message"] for each in json.loads(sh(f"kubectl get events {chosen} -ojson"))["items"]
    ]


def wait_for_node():
    """After a boot, the API server still has the node's status from before it."""
    booted = time.strftime("%FT%TZ", time.gmtime(time.time() - float(sh("ps -o etimes= 1"))))

    def has_reported():
        conditions = node()["status"]["conditions"]
        return ready_since() and all(each["lastHeartbeatTime"] >= booted for each in conditions)

    wait_until(lambda: succeeds("kubectl get node vm") and has_reported())


@pytest.fixture(autouse=True)
def unharmed(pods):
    """No container restarts, and the node is never NotReady."""
    before = ready_since()
    yield
    assert containers() == pods
    assert ready_since() == before


@pytest.fixture
def no_service_restarts():
    before = main_pid(), main_pid("kubelet")
    yield
    assert (main_pid(), main_pid("kubelet")) == before


def wait_until_served_by(unit):
    def serves():
        kubelet.wait_for_exec()
        try:
            return kubelet.who_serves() == unit
        except (AssertionError, OSError, kubelet.websocket.WebSocketException):
            return False  # the kubelet's connection is being moved

    wait_until(serves)


def wait_for_streamsrv(old_pid=0):
    wait_until(lambda: main_pid() not in (old_pid, 0) and show("ActiveState") == "active")
    wait_until(lambda: succeeds("streamsrv status"))
    wait_until_served_by("streamsrv.service")


def alarms():
    return journal("streamsrv-bypass").count("NOT AUDITED")


def create_and_delete_a_pod():
    before = containers()
    sh("kubectl run new --image localhost/busybox:vm --image-pull-policy Never")
    sh("kubectl wait --for condition=Ready pod/new --timeout 5m")
    assert sh("kubectl exec new -- hostname") == "new"
    sh("kubectl delete pod new --grace-period 1")
    wait_until(lambda: containers() == before)


def seconds_until_exec():
    began = time.monotonic()
    kubelet.wait_for_exec()
    return time.monotonic() - began
