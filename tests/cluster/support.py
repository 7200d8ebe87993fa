import socket
from contextlib import contextmanager

import trio
import yaml

from streamsrv.certs.contexts import client_context
from tests.support.node import api, unique
from tests.support.tools import LAB, ROOT
from tests.support.waiting import wait_until

DEPLOY = ROOT / "deploy"
RBAC = "/apis/rbac.authorization.k8s.io/v1"
# A shell runs a trap only between commands, and is ready for the signal once it has said so.
FOREVER = "echo ready; while true; do sleep 0.1; done"
QUICK = {"periodSeconds": 1, "failureThreshold": 1, "timeoutSeconds": 20}  # for a probe


def container(script="sleep inf", name="main", **fields):
    return {"name": name, "image": "none", "command": ["sh", "-c", script], **fields}


def manifest(*containers, name=None, **spec):
    spec = {"containers": containers or [container()], "terminationGracePeriodSeconds": 1, **spec}
    return {"metadata": {"name": name or unique("pod")}, "spec": spec}


def start(node, *containers, **fields):
    """Create a pod on `node`, and return its name."""
    return node.create(manifest(*containers, **fields))["metadata"]["name"]


def in_phase(phase):
    return lambda pod: pod["status"]["phase"] == phase


def main_status(pod):
    return pod["status"].get("containerStatuses", [{"restartCount": 0, "state": {}}])[0]


def events(node, pod):
    path = f"/api/v1/namespaces/{node.namespace}/events"
    return api("GET", path, fieldSelector=f"involvedObject.name={pod}")["items"]


def wait_for_event(node, pod, reason, count=1):
    def look():
        found = (e for e in events(node, pod) if e["reason"] == reason and e["count"] >= count)
        return next(found, None)

    return wait_until(look, what=f"the event {reason}")


def deployed(path, kind):
    documents = yaml.safe_load_all((DEPLOY / path).read_text())
    return [document for document in documents if document["kind"] == kind]


def is_allowed(user, verb, resource, group="", namespace="", name=""):
    resource, _, subresource = resource.partition("/")
    attributes = {"verb": verb, "group": group, "resource": resource, "subresource": subresource}
    spec = {"user": user, "resourceAttributes": attributes | {"namespace": namespace, "name": name}}
    review = api("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", {"spec": spec})
    return review["status"]["allowed"]


def rule(verb, resource):
    return {"apiGroups": [""], "resources": [resource], "verbs": [verb]}


@contextmanager
def closed_port():
    """The URL of a port that refuses connections."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield f"https://127.0.0.1:{holder.getsockname()[1]}"


def echoes(session, text):
    """Whether a running `cat` still answers."""
    session.stdin.write(text + b"\n")
    session.stdin.flush()
    return session.stdout.readline() == text + b"\n"


async def until(condition):
    with trio.fail_after(60):
        while not condition():
            await trio.sleep(0.02)


def tls(server, pem=None):
    authorities = (folder / "ca.crt" for folder in (server.state, LAB))
    return client_context(b"".join(path.read_bytes() for path in authorities), pem)


def status(server, path, headers=None, pem=None):
    return server.request(path, headers=headers, tls=tls(server, pem)).status
