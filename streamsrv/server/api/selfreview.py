"""SelfSubjectAccessReview, by which k9s and `kubectl auth can-i` ask what their user may do."""

import msgspec

from streamsrv.common.errors import Refused
from streamsrv.protocols import kubeproto
from streamsrv.protocols.errors import ProtocolError
from streamsrv.server.request import Action
from .discovery import DOCUMENTS, RESOURCES
from .exchange import Exchange

GROUP = "authorization.k8s.io"
SELF_REVIEW = Action("create", "selfsubjectaccessreviews", group=GROUP)

# The resources that the kubelet's routes are checked against
_NODE_VERBS = {
    "nodes/proxy": ("get", "create"),
    **dict.fromkeys(["nodes/pods", "nodes/healthz", "nodes/metrics"], ("get",)),
}


class _ResourceAttributes(msgspec.Struct, omit_defaults=True):
    """A review's question about a resource. The fields are in the order of their numbers."""

    namespace: str = ""
    verb: str = ""
    group: str = ""
    version: str = ""
    resource: str = ""
    subresource: str = ""
    name: str = ""


class _PathAttributes(msgspec.Struct, omit_defaults=True):
    """A review's question about a bare path. The fields are in the order of their numbers."""

    path: str = ""
    verb: str = ""


class _ReviewSpec(msgspec.Struct, rename="camel", omit_defaults=True):
    """Holds one of the two questions."""

    resource_attributes: _ResourceAttributes | None = None
    non_resource_attributes: _PathAttributes | None = None


class _SelfReview(msgspec.Struct):
    """The body of the request."""

    spec: _ReviewSpec = msgspec.field(default_factory=_ReviewSpec)


async def review_own_access(exchange: Exchange) -> None:
    """The answer is about this server: it is no for what is not served here, whoever asks."""
    spec = _parse(await exchange.body())
    action = _served_action(spec)
    status: dict[str, object] = {"allowed": action is not None and await exchange.may(action)}
    if not action:
        status["reason"] = "this server does not serve that"
    review = {"kind": "SelfSubjectAccessReview", "apiVersion": f"{GROUP}/v1", "metadata": {}}
    await exchange.respond_json(review | {"spec": msgspec.to_builtins(spec), "status": status}, 201)


def _parse(body: bytes) -> _ReviewSpec:
    try:
        if not body.startswith(kubeproto.MAGIC):
            return msgspec.json.decode(body, type=_SelfReview).spec
        spec = kubeproto.fields(kubeproto.unwrap(body).get(2, b""))
        return _ReviewSpec(
            _ResourceAttributes(*kubeproto.strings(spec[1], 7)) if 1 in spec else None,
            _PathAttributes(*kubeproto.strings(spec[2], 2)) if 2 in spec else None,
        )
    except (msgspec.DecodeError, UnicodeError, RecursionError, ProtocolError):
        raise Refused(400, "the body is no SelfSubjectAccessReview in JSON or protobuf") from None


def _served_action(spec: _ReviewSpec) -> Action | None:
    match spec:
        case _ReviewSpec(_ResourceAttributes() as asked, None):
            return _resource_action(asked)
        case _ReviewSpec(None, _PathAttributes(path, verb)):
            return Action(verb, path=path) if verb == "get" and path in DOCUMENTS else None
    raise Refused(422, "spec must have either resourceAttributes or nonResourceAttributes")


def _resource_action(asked: _ResourceAttributes) -> Action | None:
    if Action(asked.verb, asked.resource, group=asked.group) == SELF_REVIEW:
        return SELF_REVIEW
    name = f"{asked.resource}/{asked.subresource}".removesuffix("/")
    verbs = RESOURCES[name][1] if name in RESOURCES else _NODE_VERBS.get(name, ())
    if asked.group or asked.verb not in verbs:
        return None
    # An exec, attach or port-forward needs `create` here, even when it comes as a GET.
    verb = "create" if name in RESOURCES and "create" in verbs else asked.verb
    return Action(verb, asked.resource, (asked.subresource,), asked.namespace, asked.name)
