"""What the node writes into a pod's status."""

from collections.abc import Mapping
from datetime import UTC, datetime

from streamsrv.common.pods import Pod
from streamsrv.server.api.objects import pod_status, timestamp
from streamsrv.wire.remote.kubeapi import Json
from .probes import Prober

FINAL_PHASES = ("Succeeded", "Failed")
UNSUPPORTED = "Unsupported"
# The lists of containers in a status, and those in the spec that they describe
_GROUPS = {"initContainerStatuses": "initContainers", "containerStatuses": "containers"}


def container_statuses(status: Json) -> list[Json]:
    return [container for group in _GROUPS for container in status.get(group, [])]


def runs_so_far(status: Json) -> dict[str, int]:
    """How often each container has been started. Those never started are left out."""
    return {
        container["name"]: container["restartCount"] + 1
        for container in container_statuses(status)
        if container.get("lastState") or "waiting" not in container["state"]
    }


def live_status(
    pod: Json, now: Pod, probers: Mapping[str, Prober], earlier_runs: Mapping[str, int]
) -> Json:
    """The status patch for a pod that was started, given the runtime's snapshot `now`.

    `earlier_runs` counts each container's runs from before this server started.
    """
    status = pod_status(now)
    for container in container_statuses(status):
        container["restartCount"] += earlier_runs.get(container["name"], 0)
        if prober := probers.get(container["name"]):
            container.update(started=prober.started, ready=prober.ready)
    containers_ready = now.phase == "Running" and all(
        container["ready"] for container in container_statuses(status)
    )
    gates = {gate["conditionType"] for gate in pod["spec"].get("readinessGates", [])}
    passed = {c["type"] for c in pod["status"].get("conditions", []) if c["status"] == "True"}
    conditions = {c["type"]: c["status"] == "True" for c in status["conditions"]}
    conditions |= {
        "ContainersReady": containers_ready,
        "Ready": containers_ready and gates <= passed and not is_deleted(pod),
    }
    addresses = [{"ip": now.ip}, {"$patch": "replace"}]
    return status | {
        "conditions": _conditions(pod, conditions),
        "startTime": pod["status"].get("startTime") or status["startTime"],
        "hostIP": now.ip,
        "hostIPs": addresses if "hostIPs" in pod["status"] else addresses[:1],
        "podIPs": addresses if "podIPs" in pod["status"] else addresses[:1],
        "ephemeralContainerStatuses": _ephemeral_statuses(pod),
        **_no_longer_waiting(pod),
    }


def waiting_status(pod: Json, message: str) -> Json:
    """The status patch for a pod that this node cannot run as it is written.

    It stays Pending, as under a kubelet that cannot find its ConfigMap. If it failed, a controller
    would at once replace it with an equal pod, over and over.
    """
    why = {"reason": UNSUPPORTED, "message": message}
    before = {container["name"]: container for container in container_statuses(pod["status"])}

    def waiting(spec: Json) -> Json:
        container: Json = before.get(spec["name"], spec)
        state = container.get("state", {})
        if "terminated" in state:
            return container
        last = _lost(container)["state"] if "running" in state else container.get("lastState", {})
        return _in_state(container, {"waiting": why}) | {"lastState": last}

    conditions = {"ContainersReady": False, "Ready": False}
    conditions["Initialized"] = "initContainers" not in pod["spec"]
    return {
        "phase": "Pending",
        **why,
        "conditions": _conditions(pod, conditions),
        "startTime": pod["status"].get("startTime") or timestamp(datetime.now(UTC)),
        "ephemeralContainerStatuses": _ephemeral_statuses(pod),
        **{group: list(map(waiting, pod["spec"].get(key, []))) for group, key in _GROUPS.items()},
    }


def abandoned_status(pod: Json, message: str) -> Json:
    """The status patch for a pod that this server will not start."""
    status: Json = {"phase": "Failed"}
    status["conditions"] = _conditions(pod, {"ContainersReady": False, "Ready": False})
    for group in _GROUPS:
        status[group] = [
            container if "terminated" in container["state"] else _lost(container, message)
            for container in pod["status"].get(group, [])
        ]
    return status


def is_deleted(pod: Json) -> bool:
    return "deletionTimestamp" in pod["metadata"]


def _no_longer_waiting(pod: Json) -> Json:
    """Removes what `waiting_status` wrote under an earlier server, which could do less."""
    return {"reason": None, "message": None} if pod["status"].get("reason") == UNSUPPORTED else {}


def _ephemeral_statuses(pod: Json) -> list[Json]:
    return [
        _terminated(container, 128, UNSUPPORTED, "this node runs no ephemeral containers")
        for container in pod["spec"].get("ephemeralContainers", [])
    ]


def _lost(container: Json, message: str = "streamsrv was stopped") -> Json:
    return _terminated(container, 137, "ContainerStatusUnknown", message)


def _terminated(container: Json, code: int, reason: str, message: str) -> Json:
    ended = {"exitCode": code, "reason": reason, "message": message}
    return _in_state(container, {"terminated": ended})


def _in_state(container: Json, state: Json) -> Json:
    return {
        "name": container["name"],
        "image": container["image"],
        "restartCount": container.get("restartCount", 0),
        "state": state,
    }


def _conditions(pod: Json, holding: Mapping[str, bool]) -> list[Json]:
    """Conditions to patch in. They merge by type, so an unchanged one keeps its transition time."""
    before = {c["type"]: c["status"] for c in pod["status"].get("conditions", [])}
    since = {"lastTransitionTime": timestamp(datetime.now(UTC))}
    return [
        {"type": kind, "status": str(holds), **({} if before.get(kind) == str(holds) else since)}
        for kind, holds in holding.items()
    ]
