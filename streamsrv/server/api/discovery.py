"""What the server tells clients that it serves: resources, their verbs, and its version."""

import os

from streamsrv import __version__
from streamsrv.common.errors import Refused
from .exchange import Exchange

KUBERNETES_VERSION = f"v1.34.0+streamsrv-{__version__}"  # the release whose API this imitates
READS = ("get", "list", "watch")

# The kind of each resource in the core group, and its verbs
RESOURCES = {
    "pods": ("Pod", READS),
    "pods/attach": ("PodAttachOptions", ("create", "get")),
    "pods/exec": ("PodExecOptions", ("create", "get")),
    "pods/log": ("Pod", ("get",)),
    "pods/portforward": ("PodPortForwardOptions", ("create", "get")),
    "pods/status": ("Pod", ("get",)),
    "namespaces": ("Namespace", READS),
}
_DETAILS: dict[str, dict[str, object]] = {
    "pods": {"singularName": "pod", "shortNames": ["po"], "categories": ["all"]},
    "namespaces": {"singularName": "namespace", "shortNames": ["ns"], "namespaced": False},
}

DOCUMENTS: dict[str, object] = {
    "/api": {"kind": "APIVersions", "versions": ["v1"], "serverAddressByClientCIDRs": []},
    "/apis": {"kind": "APIGroupList", "apiVersion": "v1", "groups": []},
    "/api/v1": {
        "kind": "APIResourceList",
        "groupVersion": "v1",
        "resources": [
            {"name": name, "singularName": "", "namespaced": True, "kind": kind, "verbs": verbs}
            | _DETAILS.get(name, {})
            for name, (kind, verbs) in RESOURCES.items()
        ],
    },
    "/version": {
        "major": "1",
        "minor": "34",
        "gitVersion": KUBERNETES_VERSION,
        "platform": f"linux/{os.uname().machine}",
        # Generated clients, such as the Python one, require these fields.
        **dict.fromkeys(["gitCommit", "gitTreeState", "buildDate", "goVersion", "compiler"], ""),
    },
}


async def discover(exchange: Exchange, path: str) -> None:
    if path not in DOCUMENTS:
        raise Refused(404, "the server could not find the requested resource")
    await exchange.respond_json(DOCUMENTS[path])
