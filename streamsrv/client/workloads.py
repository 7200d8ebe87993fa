"""Resolving `deploy/NAME`, `svc/NAME` and similar arguments to a pod, a container and a port."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import trio

from streamsrv.common.errors import ConfigError, StreamError
from streamsrv.common.values import join_address
from streamsrv.wire.remote.kubeapi import Json, with_query
from .cuts import Notice
from .podclient import PodClient, container_status, containers

_POLL_INTERVAL = 0.25
_ROUTE = re.compile(r"(?:([^:]*):(?:([^:]+|\[.+\]):)?)?([^:/]+)(?:/(tcp|udp))?", re.IGNORECASE)
_READY = "Ready", "True"

# For each resource: the path of its API group, and kubectl's short name for it
_KINDS = {
    "pods": ("api/v1", "po"),
    "services": ("api/v1", "svc"),
    "replicationcontrollers": ("api/v1", "rc"),
    "deployments": ("apis/apps/v1", "deploy"),
    "statefulsets": ("apis/apps/v1", "sts"),
    "daemonsets": ("apis/apps/v1", "ds"),
    "replicasets": ("apis/apps/v1", "rs"),
    "jobs": ("apis/batch/v1", "job"),
}


class PortRoute(NamedTuple):
    """Where a local port leads: to a port of the pod, or of `host` as the pod reaches it."""

    local: int
    port: int
    host: str | None = None
    udp: bool = False

    @property
    def needs_tunnel(self) -> bool:
        return bool(self.host) or self.udp

    def __str__(self) -> str:
        return (
            f"{join_address(self.host, self.port) if self.host else self.port}{'/udp' * self.udp}"
        )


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

    async def pod(
        self, client: PodClient, container: str | None = None, notice: Notice | None = None
    ) -> str:
        """Return the name of one of its pods, preferring one that is running and ready.

        With the client's `pod_running_timeout`, first wait until `container` has started, or
        without one until a pod is no longer pending. `notice` is told if there was a choice.
        """
        if self.kind == "pods" and not client.pod_running_timeout:
            return self.name
        deadline = trio.current_time() + client.pod_running_timeout
        while True:
            pods = await self.pods(client)
            ready = [pod for pod in pods if not _is_pending(pod, container)]
            if ready or not client.pod_running_timeout:
                break
            if trio.current_time() > deadline:
                what = f"{container} in " if container else ""
                within = f"within {client.pod_running_timeout:g} s"
                raise StreamError(f"{what}{self.kind}/{self.name} was not running {within}")
            await trio.sleep(_POLL_INTERVAL)  # a watch would need one more right
        if not pods:
            raise StreamError(f"{self.kind}/{self.name} has no pods now")
        name = str((ready or pods)[0]["metadata"]["name"])
        if notice and len(pods) > 1:
            notice(f"Found {len(pods)} pods, using pod/{name}")
        return name

    async def pods(self, client: PodClient) -> list[Json]:
        """Its pods, best first. Of a pod that the user may not get, there is only the name."""
        if self.kind == "pods":
            return [await client.pod(self.name) or {"metadata": {"name": self.name}}]
        selector = (await self.spec(client)).get("selector") or {}
        is_plain = self.kind in ("services", "replicationcontrollers")
        if not (terms := _terms({"matchLabels": selector} if is_plain else selector)):
            return []
        path = with_query(client.object_path("pods"), {"labelSelector": ",".join(terms)})
        return sorted((await client.get_json(path))["items"], key=_rank)

    async def routes(
        self, client: PodClient, texts: Sequence[str], notice: Notice | None = None
    ) -> list[PortRoute]:
        """Resolve each `[LOCAL:][HOST:]PORT[/udp]`."""
        name = await self.pod(client, notice=notice)
        pod = await client.pod(name)
        service = await self.spec(client) if self.kind == "services" else None
        routes = [_route(text, pod, service) for text in texts]
        if pod and (phase := pod.get("status", {}).get("phase")) != "Running":
            raise StreamError(f"the pod {name} is {phase}; try again once it is Running")
        return routes


def _is_pending(pod: Json, container: str | None) -> bool:
    """An init container runs while its pod is pending, and an ephemeral one starts after it."""
    phase = pod.get("status", {}).get("phase")
    if container not in [spec["name"] for spec in containers(pod)]:
        return bool(phase == "Pending" and not container)
    status = container_status(pod, container)
    has_started = status.get("lastState") or (status.get("state") or {}).keys() - {"waiting"}
    return not has_started and phase in ("Pending", "Running")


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


def _rank(pod: Json) -> tuple[bool, bool, bool, str, str]:
    """The least is the best. As in kubectl, that is the one which has been ready for longest."""
    status, metadata = pod.get("status", {}), pod["metadata"]
    ready = [c for c in status.get("conditions", []) if (c["type"], c["status"]) == _READY]
    return (
        status.get("phase") != "Running",
        "deletionTimestamp" in metadata,
        not ready,
        (ready[0].get("lastTransitionTime") or "") if ready else "",
        metadata.get("creationTimestamp") or "",
    )


def _route(text: str, pod: Json | None, service: Json | None) -> PortRoute:
    wrong = ConfigError(
        f"{text!r} is not PORT, LOCAL:PORT, :PORT or LOCAL:HOST:PORT, with a port from 1 to 65535 "
        "or one that the pod names"
    )
    if not (found := _ROUTE.fullmatch(text)):
        raise wrong
    local, host, asked, protocol = found[1], found[2], found[3], (found[4] or "tcp").upper()

    def offered(ports: list[Json] | None) -> list[Json]:
        return [port for port in ports or [] if port.get("protocol", "TCP") == protocol]

    declared = [] if host else [port for c in containers(pod) for port in offered(c.get("ports"))]
    named = {port.get("name"): str(port["containerPort"]) for port in declared}
    default_local = remote = named.get(asked, asked)
    if service and not host:
        ports = [
            p for p in offered(service.get("ports")) if asked in (str(p["port"]), p.get("name"))
        ]
        if not ports:
            raise ConfigError(f"the service has no {protocol} port {asked}; name one of its own")
        default_local = remote = str(ports[0]["port"])
        if service.get("clusterIP") != "None":  # a headless service's clients dial the pod itself
            target_port = str(ports[0]["targetPort"])
            remote = named.get(target_port, target_port)
    local = default_local if local is None else local or "0"
    if not (is_port(local) and is_port(remote) and int(remote)):
        raise wrong
    return PortRoute(int(local), int(remote), host and host.strip("[]"), protocol == "UDP")


def is_port(text: str) -> bool:
    return bool(re.fullmatch("[0-9]{1,5}", text)) and int(text) <= 0xFFFF
