"""Pods that a workload has to itself. Deleting one ends the commands that the kubelet leaves."""

import json
import secrets
from contextlib import contextmanager

from tests.support.kubectl import Kubectl
from tests.support.tools import LAB


def _kubectl(*args, **options):
    return Kubectl(LAB / "admin.kubeconfig").output(*args, timeout=180, **options)


@contextmanager
def scratch_pod(script="", cpu=None, runtime_class=None):
    """Yield the name of a running pod, whose container runs `script` and then sleeps."""
    name = f"bench-{secrets.token_hex(4)}"
    container = {
        "name": "main",
        "image": "localhost/busybox:lab",
        "imagePullPolicy": "Never",
        "command": ["sh", "-c", f"{script}\nexec sleep inf"],
        "resources": {"limits": {"cpu": cpu}} if cpu else {},
    }
    spec = {"nodeName": "real", "terminationGracePeriodSeconds": 1, "containers": [container]}
    spec["runtimeClassName"] = runtime_class
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
    _kubectl("create", "-f", "-", input=json.dumps(pod).encode())
    try:
        _kubectl("wait", "--for=condition=Ready", "--timeout=120s", f"pod/{name}")
        yield name
    finally:
        _kubectl("delete", "pod", name)


def container_id(pod):
    field = "-ojsonpath={.status.containerStatuses[0].containerID}"
    return _kubectl("get", "pod", pod, field).rpartition("/")[2]
