import json
import secrets
from contextlib import ExitStack

import pytest

from tests.support.kubectl import Kubectl
from tests.support.tools import LAB


@pytest.fixture
def connect():
    """kubectl for a server, or for a kubeconfig."""
    with ExitStack() as stack:
        yield lambda to, *flavour: stack.enter_context(
            Kubectl(getattr(to, "kubeconfig", to), *flavour)
        )


@pytest.fixture
def admin(connect):
    """kubectl for the lab's API server."""
    return connect(LAB / "admin.kubeconfig")


@pytest.fixture
def start_pod(admin):
    """Have the lab's kubelet run a pod, and return its name once it is ready."""
    names = []

    def containers(changes):
        image = {"image": "localhost/busybox:lab", "imagePullPolicy": "Never"}
        return [{"name": "main", "command": ["sleep", "inf"], **image, **each} for each in changes]

    def start(*main, init=(), annotations=None, **spec):
        names.append(name := f"runtimes-{secrets.token_hex(4)}")
        spec |= {"nodeName": "real", "terminationGracePeriodSeconds": 0}
        spec |= {"containers": containers(main or [{}]), "initContainers": containers(init)}
        metadata = {"name": name, "labels": {"app": name}, "annotations": annotations}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
        admin.output("create", "--validate=false", "-f-", input=json.dumps(pod).encode())
        admin.output("wait", "--for=condition=Ready", "--timeout=55s", f"pod/{name}")
        return name

    yield start
    if names:
        admin.output("delete", "pod", "--wait=false", "--ignore-not-found", *names)
