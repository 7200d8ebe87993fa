"""This host's Node object, reached with its kubelet's own credentials."""

from collections.abc import Mapping
from datetime import datetime
from pathlib import Path

from streamsrv.common.errors import StreamError
from streamsrv.server.cluster.kubelet import Kubelet
from streamsrv.wire.apiclient import ApiClient
from streamsrv.wire.remote.kubeapi import Json

VERSION_LABEL = "streamsrv/version"
# The chart's: which Helm release has converted the node, and with which of its revisions
RELEASE_LABEL, REVISION_LABEL = "streamsrv/release", "streamsrv/revision"
_REVIEWS = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
_NODE_USER = "system:node:"


async def why_not_ready(kubelet: Kubelet, since: datetime | None = None) -> str:
    """Empty if the node is Ready, or has no cluster. With `since`, by a report after that time."""
    if not (kubeconfig := kubelet.path("kubeconfig")):
        return ""
    try:
        api, path = await _reach(kubelet, kubeconfig)
        ready = ready_condition(await api.get(path))
    except StreamError as error:
        return f"the API server cannot be asked about the node: {error}"
    if not ready or (since and datetime.fromisoformat(ready["lastHeartbeatTime"]) < since):
        return "the kubelet has not reported the node's status"
    return "" if ready["status"] == "True" else f"the node is not Ready: {ready.get('message')}"


def ready_condition(node: Json) -> Json:
    conditions = node["status"].get("conditions", [])
    return next((each for each in conditions if each["type"] == "Ready"), {})


async def set_labels(kubelet: Kubelet, labels: Mapping[str, str | None]) -> None:
    """None removes a label."""
    if kubeconfig := kubelet.path("kubeconfig"):
        api, path = await _reach(kubelet, kubeconfig)
        await api.patch(path, {"metadata": {"labels": labels}})


async def _reach(kubelet: Kubelet, kubeconfig: Path) -> tuple[ApiClient, str]:
    """A cloud provider, or k3s, can name the node in ways that the kubelet's flags do not show."""
    api = ApiClient.for_node(kubeconfig)
    review = await api.create(_REVIEWS, {"kind": "SelfSubjectReview"})
    user = review["status"]["userInfo"]["username"]
    name = user.removeprefix(_NODE_USER) if user.startswith(_NODE_USER) else kubelet.node
    return api, f"/api/v1/nodes/{name}"
