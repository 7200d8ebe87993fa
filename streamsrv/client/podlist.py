"""Listing and watching pods."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import datetime

from streamsrv.common.errors import StreamError
from streamsrv.common.pods import Container, Pod, Port
from streamsrv.wire.remote.http import Headers
from streamsrv.wire.remote.kubeapi import Json, WatchEvents, with_query
from .podclient import PodClient, container_status, containers

_PAGE = 500


async def list_pods(
    client: PodClient, selector: str | None, *, everywhere: bool = False, headers: Headers = ()
) -> Json:
    """All the pages of a PodList as one. With `headers` that ask for a Table, those of that."""
    path = "/api/v1/pods" if everywhere else client.object_path("pods")
    query = {"labelSelector": selector or None, "limit": _PAGE}
    whole = page = await client.get_json(with_query(path, query), headers)
    key = "rows" if whole.get("kind") == "Table" else "items"
    whole[key] = whole.get(key) or []
    while token := page.get("metadata", {}).get("continue"):
        page = await client.get_json(with_query(path, query | {"continue": token}), headers)
        whole[key] += page.get(key) or []
    return whole


@asynccontextmanager
async def watch_pods(client: PodClient, selector: str, listed: Json) -> AsyncIterator[WatchEvents]:
    """Watch for what happens after `listed`, which `list_pods` returned."""
    version = listed["metadata"].get("resourceVersion")
    query = {"labelSelector": selector, "watch": True, "resourceVersion": version}
    async with client.get(with_query(client.object_path("pods"), query)) as response:
        yield WatchEvents(response)


def as_pod(pod: Json) -> Pod:
    try:
        metadata, spec, status = pod["metadata"], pod["spec"], pod.get("status", {})
        return Pod(
            metadata["name"],
            [_as_container(pod, each) for each in containers(pod)],
            namespace=metadata["namespace"],
            uid=metadata.get("uid", ""),
            labels=metadata.get("labels") or {},
            annotations=metadata.get("annotations") or {},
            created=_time(metadata.get("creationTimestamp")),
            deleted=_time(metadata.get("deletionTimestamp")),
            phase=status.get("phase", "Pending"),
            restart_policy=spec.get("restartPolicy", ""),
            node=spec.get("nodeName", ""),
            ip=status.get("podIP", ""),
            host_network=spec.get("hostNetwork", False),
            api_object=json.dumps(pod),
        )
    except (LookupError, TypeError, ValueError) as error:
        raise StreamError(f"the server has sent a pod that cannot be read: {error!r}") from None


def _as_container(pod: Json, spec: Json) -> Container:
    status = container_status(pod, spec["name"])
    ((state, details),) = (status.get("state") or {"waiting": {}}).items()
    ended = details if state == "terminated" else {}
    if state == "waiting":
        ended = status.get("lastState", {}).get("terminated", {})
    is_init = spec in (pod["spec"].get("initContainers") or [])
    return Container(
        spec["name"],
        id=status.get("containerID", "").rpartition("://")[2],
        image=spec.get("image", ""),
        state=state,
        reason=details.get("reason", ""),
        message=details.get("message", ""),
        exit_code=ended.get("exitCode"),
        restart_count=status.get("restartCount", 0),
        started=_time(details.get("startedAt")),
        finished=_time(details.get("finishedAt")),
        init=is_init,
        sidecar=is_init and spec.get("restartPolicy") == "Always",
        ephemeral=spec in (pod["spec"].get("ephemeralContainers") or []),
        stdin=spec.get("stdin", False),
        stdin_once=spec.get("stdinOnce", False),
        tty=spec.get("tty", False),
        ports=[
            Port(port["containerPort"], port.get("name", ""), port.get("protocol", "TCP"))
            for port in spec.get("ports") or []
        ],
        ready=status.get("ready", False),
    )


def _time(text: str | None) -> datetime | None:
    return datetime.fromisoformat(text) if text else None
