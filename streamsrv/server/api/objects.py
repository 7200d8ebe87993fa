"""Pods as the Kubernetes API shows them."""

import json
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from streamsrv.common.pods import Container, Pod

Json = dict[str, Any]


def timestamp(moment: datetime | None) -> str | None:
    return moment.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ") if moment else None


def _set_only(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value}


def pod_object(pod: Pod, version: int, node: str) -> Json:
    given = json.loads(pod.api_object or "{}")
    return {
        "kind": "Pod",
        "apiVersion": "v1",
        "metadata": (given.get("metadata") or _metadata(pod)) | {"resourceVersion": str(version)},
        "spec": given.get("spec") or _spec(pod, node),
        "status": given.get("status") or pod_status(pod),
    }


def object_list(kind: str, items: Sequence[Json], version: int) -> Json:
    metadata = {"resourceVersion": str(version)}
    return {"kind": f"{kind}List", "apiVersion": "v1", "metadata": metadata, "items": items}


def _metadata(pod: Pod) -> Json:
    return _set_only(
        name=pod.name,
        namespace=pod.namespace,
        uid=pod.uid,
        creationTimestamp=timestamp(pod.created),
        deletionTimestamp=timestamp(pod.deleted),
        labels=dict(pod.labels),
        annotations=dict(pod.annotations),
    )


def _spec(pod: Pod, node: str) -> Json:
    return {
        "containers": [_container_spec(c) for c in ordinary_containers(pod)],
        "nodeName": node,
        "securityContext": {},  # an API server always adds it, and `kubectl debug` relies on that
    } | _set_only(
        initContainers=[_container_spec(c) for c in pod.containers if c.init],
        ephemeralContainers=[_container_spec(c) for c in pod.containers if c.ephemeral],
        restartPolicy=pod.restart_policy,
        hostNetwork=pod.host_network,
    )


def ordinary_containers(pod: Pod) -> list[Container]:
    return [c for c in pod.containers if not (c.init or c.ephemeral)]


def _container_spec(container: Container) -> Json:
    return {"name": container.name, "image": container.image} | _set_only(
        ports=[
            _set_only(name=port.name, containerPort=port.number, protocol=port.protocol)
            for port in container.ports
        ],
        restartPolicy=container.sidecar and "Always",
        stdin=container.stdin,
        stdinOnce=container.stdin_once,
        tty=container.tty,
    )


def pod_status(pod: Pod) -> Json:
    def statuses(containers: Sequence[Container]) -> list[Json]:
        return [_container_status(container, pod.runtime_name) for container in containers]

    return _set_only(
        phase=pod.phase,
        conditions=_conditions(pod),
        podIP=pod.ip,
        podIPs=pod.ip and [{"ip": pod.ip}],
        startTime=timestamp(pod.created),
        initContainerStatuses=statuses([c for c in pod.containers if c.init]),
        containerStatuses=statuses(ordinary_containers(pod)),
        ephemeralContainerStatuses=statuses([c for c in pod.containers if c.ephemeral]),
    )


def _conditions(pod: Pod) -> list[Json]:
    ordinary = ordinary_containers(pod)
    initialized = any(c.state != "waiting" or c.started for c in ordinary) or all(
        c.state == "running" if c.sidecar else c.exit_code == 0 for c in pod.containers if c.init
    )
    serving = [c for c in pod.containers if c.sidecar or c in ordinary]
    ready = pod.phase == "Running" and all(map(_is_ready, serving))
    return [
        {"type": "PodScheduled", "status": "True"},
        {"type": "Initialized", "status": str(initialized)},
        {"type": "ContainersReady", "status": str(ready)},
        {"type": "Ready", "status": str(ready)},
    ]


def _is_ready(container: Container) -> bool:
    if container.ephemeral:
        return False
    if container.init and not container.sidecar:
        return container.state == "terminated" and container.exit_code == 0
    return container.state == "running" and container.ready


def _container_status(container: Container, runtime_name: str) -> Json:
    def run_id(run: Container) -> Json:
        scheme = f"{runtime_name}://" if runtime_name else ""
        return _set_only(containerID=run.id and scheme + run.id)

    def why(run: Container) -> Json:
        return _set_only(reason=run.reason, message=run.message)

    def ending(run: Container) -> Json:
        times = _set_only(startedAt=timestamp(run.started), finishedAt=timestamp(run.finished))
        return {"exitCode": run.exit_code or 0} | times | run_id(run)

    details = {
        "waiting": why(container),
        "running": _set_only(startedAt=timestamp(container.started)),
        "terminated": ending(container) | why(container),
    }
    last_state = {}
    if last_run := container.last_run:
        last_state = {"terminated": ending(last_run) | why(last_run)}
    elif container.state == "waiting" and container.exit_code is not None:
        last_state = {"terminated": ending(container)}
    return {
        "name": container.name,
        "state": {container.state: details[container.state]},
        "lastState": last_state,
        "ready": _is_ready(container),
        "started": container.state == "running",
        "restartCount": container.restart_count,
        "image": container.image,
        "imageID": "",
    } | run_id(container)
