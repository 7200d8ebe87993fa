"""Resolving `deploy/NAME`, `svc/NAME` and similar arguments to a pod."""

from dataclasses import dataclass
from typing import Self
from urllib.parse import urlencode

from ..errors import ConfigError, StreamError
from .podclient import Json, PodClient

# For each resource: the path of its API group, and kubectl's short name for it
_KINDS = {
    "pods": ("api/v1", "po"),
    "services": ("api/v1", "svc"),
    "deployments": ("apis/apps/v1", "deploy"),
    "statefulsets": ("apis/apps/v1", "sts"),
    "daemonsets": ("apis/apps/v1", "ds"),
    "replicasets": ("apis/apps/v1", "rs"),
    "jobs": ("apis/batch/v1", "job"),
}


@dataclass(frozen=True)
class Workload:
    """A pod, or an object that selects pods, such as a Deployment or a Service."""

    kind: str
    name: str

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse `KIND/NAME`. A bare `NAME` means a pod."""
        asked, slash, name = text.rpartition("/")
        asked = asked.lower().partition(".")[0] if slash else "pod"
        for kind, (_, short) in _KINDS.items():
            if asked in (kind, kind[:-1], short):
                return cls(kind, name)
        shorts = ", ".join(short for _, short in _KINDS.values())
        raise ConfigError(f"{text} has no pods; write NAME, or KIND/NAME with one of {shorts}")

    async def spec(self, client: PodClient) -> Json:
        path = client.object_path(self.kind, self.name, _KINDS[self.kind][0])
        return dict((await client.get_json(path)).get("spec", {}))

    async def pod(self, client: PodClient) -> str:
        """Return the name of one of its pods, preferring one that is running and ready."""
        if self.kind == "pods":
            return self.name
        selector = (await self.spec(client)).get("selector") or {}
        if terms := _terms({"matchLabels": selector} if self.kind == "services" else selector):
            query = urlencode({"labelSelector": ",".join(terms)})
            if pods := (await client.get_json(f"{client.object_path('pods')}?{query}"))["items"]:
                return str(max(pods, key=_rank)["metadata"]["name"])
        raise StreamError(f"{self.kind}/{self.name} has no pods now")


def _terms(selector: Json) -> list[str]:
    """Translate a LabelSelector object into the terms of a `labelSelector` query."""
    terms = [f"{key}={value}" for key, value in selector.get("matchLabels", {}).items()]
    for term in selector.get("matchExpressions", []):
        key, operator = term["key"], term["operator"]
        if values := term.get("values"):
            terms.append(f"{key} {operator.lower()} ({','.join(values)})")
        else:
            terms.append(key if operator == "Exists" else f"!{key}")
    return terms


def _rank(pod: Json) -> tuple[bool, ...]:
    status = pod.get("status", {})
    conditions = [c["type"] for c in status.get("conditions", []) if c["status"] == "True"]
    not_deleted = "deletionTimestamp" not in pod["metadata"]
    return status.get("phase") == "Running", not_deleted, "Ready" in conditions
