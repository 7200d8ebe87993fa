"""From `deploy/NAME`, `svc/NAME` and the like to one of their pods."""

from dataclasses import dataclass
from typing import Self
from urllib.parse import urlencode

from ..errors import ConfigError, StreamError
from .cluster import Json, PodClient

# Each kind's API, and kubectl's short name for it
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
    kind: str
    name: str

    @classmethod
    def parse(cls, text: str) -> Self:
        """`NAME` is a pod's."""
        asked, slash, name = text.rpartition("/")
        asked = asked.lower().partition(".")[0] if slash else "pod"
        for kind, (_, short) in _KINDS.items():
            if asked in (kind, kind[:-1], short):
                return cls(kind, name)
        shorts = ", ".join(short for _, short in _KINDS.values())
        raise ConfigError(f"{text} has no pods; write NAME, or KIND/NAME with one of {shorts}")

    async def spec(self, cluster: PodClient) -> Json:
        path = cluster.object_path(self.kind, self.name, _KINDS[self.kind][0])
        return dict((await cluster.get_json(path)).get("spec", {}))

    async def pod(self, cluster: PodClient) -> str:
        """The name of the pod that is most likely to serve."""
        if self.kind == "pods":
            return self.name
        selector = (await self.spec(cluster)).get("selector") or {}
        if terms := _terms({"matchLabels": selector} if self.kind == "services" else selector):
            query = urlencode({"labelSelector": ",".join(terms)})
            if pods := (await cluster.get_json(f"{cluster.object_path('pods')}?{query}"))["items"]:
                return str(max(pods, key=_fitness)["metadata"]["name"])
        raise StreamError(f"{self.kind}/{self.name} has no pods now")


def _terms(selector: Json) -> list[str]:
    terms = [f"{key}={value}" for key, value in selector.get("matchLabels", {}).items()]
    for term in selector.get("matchExpressions", []):
        key, operator = term["key"], term["operator"]
        if values := term.get("values"):
            terms.append(f"{key} {operator.lower()} ({','.join(values)})")
        else:
            terms.append(key if operator == "Exists" else f"!{key}")
    return terms


def _fitness(pod: Json) -> tuple[bool, ...]:
    status = pod.get("status", {})
    holding = [c["type"] for c in status.get("conditions", []) if c["status"] == "True"]
    staying = "deletionTimestamp" not in pod["metadata"]
    return status.get("phase") == "Running", staying, "Ready" in holding
