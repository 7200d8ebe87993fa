"""Resolving `deploy/NAME`, `svc/NAME` and similar arguments to a pod, a container and a port."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import trio

from streamsrv.common.errors import ConfigError, StreamError
from streamsrv.wire.remote.kubeapi import Json, with_query
from .podclient import PodClient, containers

_POLL_INTERVAL = 0.25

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
        """Return the name of one of its pods, preferring one that is running and ready.

        With the client's `pod_running_timeout`, first wait for a pod that is no longer pending.
        """
        if self.kind == "pods" and not client.pod_running_timeout:
            return self.name
        deadline = trio.current_time() + client.pod_running_timeout
        pod = await self._best_pod(client)
        while client.pod_running_timeout and _is_pending(pod):
            if trio.current_time() > deadline:
                within = f"within {client.pod_running_timeout:g} s"
                raise StreamError(f"{self.kind}/{self.name} was not running {within}")
            await trio.sleep(_POLL_INTERVAL)  # a watch would need one more right
            pod = await self._best_pod(client)
        if not pod:
            raise StreamError(f"{self.kind}/{self.name} has no pods now")
        return str(pod["metadata"]["name"])

    async def _best_pod(self, client: PodClient) -> Json | None:
        if self.kind == "pods":
            return await client.pod(self.name) or {"metadata": {"name": self.name}}
        selector = (await self.spec(client)).get("selector") or {}
        terms = _terms({"matchLabels": selector} if self.kind == "services" else selector)
        if not terms:
            return None
        path = with_query(client.object_path("pods"), {"labelSelector": ",".join(terms)})
        pods: list[Json] = (await client.get_json(path))["items"]
        return max(pods, key=_rank, default=None)

    async def ports(self, client: PodClient, texts: Sequence[str]) -> list[tuple[int, int]]:
        """Resolve each `[LOCAL:]PORT` to the numbers of the local port and the pod's port."""
        name = await self.pod(client)
        pod = await client.pod(name)
        service = await self.spec(client) if self.kind == "services" else None
        mappings = [_mapping(text, pod, service) for text in texts]
        if pod and (phase := pod.get("status", {}).get("phase")) != "Running":
            raise StreamError(f"the pod {name} is {phase}; try again once it is Running")
        return mappings


def _is_pending(pod: Json | None) -> bool:
    return not pod or pod.get("status", {}).get("phase") == "Pending"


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


def _mapping(text: str, pod: Json | None, service: Json | None) -> tuple[int, int]:
    named = {
        port.get("name"): str(port["containerPort"])
        for container in containers(pod)
        for port in container.get("ports") or []
    }
    local, colon, asked = text.rpartition(":")
    default_local = remote = named.get(asked, asked)
    if service:
        ports = [p for p in service.get("ports", []) if asked in (str(p["port"]), p.get("name"))]
        if not ports:
            raise ConfigError(f"the service has no port {asked}; name its port, not the pod's")
        default_local, target_port = str(ports[0]["port"]), str(ports[0]["targetPort"])
        remote = named.get(target_port, target_port)
    local = (local or "0") if colon else default_local
    if all(re.fullmatch("[0-9]{1,5}", port) and int(port) <= 0xFFFF for port in (local, remote)):
        if int(remote):
            return int(local), int(remote)
    raise ConfigError(
        f"{text!r} is not PORT, LOCAL:PORT or :PORT, with a port from 1 to 65535 or one that "
        "the pod names"
    )
