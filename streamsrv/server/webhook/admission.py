"""Reading an AdmissionReview, and the configuration that has an API server send them. No I/O."""

import base64
import posixpath
from collections.abc import Sequence
from typing import Any

import msgspec

from streamsrv.server.identity.notes import proxy_key, request_key
from streamsrv.server.request import User

NAME = "streamsrv-identity"
TIMEOUT = 2  # after which an API server admits the request without us
_KUBELET_VERBS = "exec", "attach", "portForward"


class _UserInfo(msgspec.Struct):
    """Who asks, after any impersonation."""

    username: str
    groups: tuple[str, ...] = ()
    uid: str = ""
    extra: dict[str, list[str]] = {}


class _ConnectOptions(msgspec.Struct):
    """The fields that matter in PodExecOptions, PodAttachOptions and NodeProxyOptions."""

    container: str = ""
    command: Sequence[str] | None = None
    stdin: bool = False
    path: str = ""


class AdmissionRequest(msgspec.Struct, rename="camel"):
    """A CONNECT to a pod's exec, attach or portforward, or to a node's proxy."""

    uid: str
    user_info: _UserInfo
    name: str
    sub_resource: str
    object: _ConnectOptions
    namespace: str = ""

    @property
    def user(self) -> User:
        info = self.user_info
        return User(info.username, info.groups, info.uid, info.extra)

    def target(self) -> tuple[str, str] | None:
        """The namespace of its session and the key of its note, if it leads to a session."""
        options = self.object
        if self.sub_resource != "proxy":
            where = self.sub_resource, self.namespace, self.name
            return self.namespace, request_key(*where, options.command or (), options.stdin)
        match posixpath.normpath(f"/{options.path}").strip("/").split("/"):
            case [verb, namespace, pod, *_] if verb in _KUBELET_VERBS:
                return namespace, proxy_key(namespace, pod)
        return None


class _AdmissionReview(msgspec.Struct):
    """The body of an API server's call."""

    request: AdmissionRequest


def parse_review(body: bytes) -> AdmissionRequest:
    """Raises `msgspec.DecodeError` or `UnicodeError`."""
    return msgspec.json.decode(body, type=_AdmissionReview).request


def allowing(request: AdmissionRequest) -> dict[str, Any]:
    response = {"uid": request.uid, "allowed": True}
    return {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}


def configuration(url: str, ca: bytes) -> dict[str, Any]:
    """The ValidatingWebhookConfiguration of one replica. The chart has the same for each."""

    def webhook(name: str, *resources: str) -> dict[str, Any]:
        rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CONNECT"]}
        return {
            "name": f"{name}.identity.streamsrv",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "failurePolicy": "Ignore",
            "timeoutSeconds": TIMEOUT,
            "clientConfig": {"url": url, "caBundle": base64.b64encode(ca).decode()},
            "rules": [rule | {"resources": list(resources)}],
        }

    is_session = f"has(object.path) && object.path.matches('{'|'.join(_KUBELET_VERBS)}')"
    conditions = {"matchConditions": [{"name": "sessions", "expression": is_session}]}
    return {
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": "ValidatingWebhookConfiguration",
        "metadata": {"name": NAME},
        "webhooks": [
            webhook("pods", "pods/exec", "pods/attach", "pods/portforward"),
            webhook("nodes", "nodes/proxy") | conditions,
        ],
    }
