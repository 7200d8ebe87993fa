"""Pods as the Kubernetes API shows them: objects, lists and Tables."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from ..pods import Container, Pod

Json = dict[str, Any]

_COLUMNS = ("Name", "Ready", "Status", "Restarts", "Age")
_WIDE_COLUMNS = ("IP", "Node", "Nominated Node", "Readiness Gates")


def timestamp(moment: datetime | None) -> str | None:
    return moment.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ") if moment else None


def _set_only(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value}


def pod_object(pod: Pod, version: int, node: str) -> Json:
    def specs(init: bool) -> list[Json]:
        return [
            {"name": c.name, "image": c.image}
            | _set_only(stdin=c.stdin, stdinOnce=c.stdin_once, tty=c.tty)
            for c in pod.containers
            if c.init == init
        ]

    metadata = _set_only(
        name=pod.name,
        namespace=pod.namespace,
        uid=pod.uid,
        resourceVersion=str(version),
        creationTimestamp=timestamp(pod.created),
        labels=dict(pod.labels),
        annotations=dict(pod.annotations),
    )
    spec = {"containers": specs(False), "nodeName": node, "restartPolicy": pod.restart_policy}
    spec |= _set_only(initContainers=specs(True))
    status = pod_status(pod)
    return {"kind": "Pod", "apiVersion": "v1", "metadata": metadata, "spec": spec, "status": status}


def pod_status(pod: Pod) -> Json:
    main = [container for container in pod.containers if not container.init]
    ready = pod.phase == "Running" and all(container.state == "running" for container in main)
    conditions = {
        "PodScheduled": True,
        "Initialized": not any(c.reason == "PodInitializing" for c in main),
        "ContainersReady": ready,
        "Ready": ready,
    }
    return _set_only(
        phase=pod.phase,
        conditions=[{"type": kind, "status": str(holds)} for kind, holds in conditions.items()],
        podIP=pod.ip,
        podIPs=pod.ip and [{"ip": pod.ip}],
        startTime=timestamp(pod.created),
        initContainerStatuses=[_container_status(c) for c in pod.containers if c.init],
        containerStatuses=[_container_status(c) for c in main],
    )


def _container_status(container: Container) -> Json:
    why = _set_only(reason=container.reason, message=container.message)
    started = _set_only(startedAt=timestamp(container.started))
    ended = {"exitCode": container.exit_code or 0} | started
    ended |= _set_only(finishedAt=timestamp(container.finished))
    details = {"waiting": why, "running": started, "terminated": ended | why}[container.state]
    ran_before = container.state == "waiting" and container.exit_code is not None
    return {
        "name": container.name,
        "state": {container.state: details},
        "lastState": {"terminated": ended} if ran_before else {},
        "ready": container.state == "running" or (container.init and container.exit_code == 0),
        "started": container.state == "running",
        "restartCount": container.restart_count,
        "image": container.image,
        "imageID": "",
    } | _set_only(containerID=container.id)


def pod_list(objects: Sequence[Json], version: int) -> Json:
    metadata = {"resourceVersion": str(version)}
    return {"kind": "PodList", "apiVersion": "v1", "metadata": metadata, "items": objects}


def table(rows: Sequence[tuple[Pod, Json]], version: int, *, whole_objects: bool) -> Json:
    def attached(obj: Json) -> Json:
        partial = {"kind": "PartialObjectMetadata", "apiVersion": "meta.k8s.io/v1"}
        return obj if whole_objects else {**partial, "metadata": obj["metadata"]}

    columns = [
        {
            "name": name,
            "type": "string",
            "format": "name" if name == "Name" else "",
            "description": "",
            "priority": int(name in _WIDE_COLUMNS),
        }
        for name in _COLUMNS + _WIDE_COLUMNS
    ]
    return {
        "kind": "Table",
        "apiVersion": "meta.k8s.io/v1",
        "metadata": {"resourceVersion": str(version)},
        "columnDefinitions": columns,
        "rows": [{"cells": _cells(pod, obj), "object": attached(obj)} for pod, obj in rows],
    }


def _cells(pod: Pod, obj: Json) -> list[str]:
    main = [container for container in pod.containers if not container.init]
    running = sum(container.state == "running" for container in main)
    restarts = sum(container.restart_count for container in pod.containers)
    cells = [pod.name, f"{running}/{len(main)}", _summary(pod), str(restarts), _age(pod.created)]
    return [*cells, pod.ip or "<none>", obj["spec"]["nodeName"], "<none>", "<none>"]


def _summary(pod: Pod) -> str:
    init = [container for container in pod.containers if container.init]
    main = [container for container in pod.containers if not container.init]
    if init and not any(container.started for container in main):
        if failed := next((container for container in init if container.exit_code), None):
            return f"Init:{failed.reason}"
        return f"Init:{sum(container.exit_code == 0 for container in init)}/{len(init)}"
    reasons = [c.reason for c in main if c.state != "running" and c.reason]
    if any(container.state == "running" for container in main):
        reasons = [reason for reason in reasons if reason != "Completed"]
    return reasons[0] if reasons else pod.phase


def _age(created: datetime | None) -> str:
    seconds = max(0, int((datetime.now(UTC) - created).total_seconds())) if created else 0
    for unit, size, up_to in (("s", 1, 120), ("m", 60, 180), ("h", 3600, 48)):
        if seconds // size < up_to:
            return f"{seconds // size}{unit}"
    return f"{seconds // 86400}d"
