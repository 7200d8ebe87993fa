"""`--runtime cri` in a cluster: the runtime's pods, as the cluster shows them."""

import json
import logging
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

import trio

from streamsrv.common.errors import ConfigError, Refused, StreamError, Unavailable
from streamsrv.common.pods import Container, Pod
from streamsrv.common.tasks import background
from streamsrv.server.runtime.cri.inventory import PodKey
from streamsrv.server.runtime.cri.podspecs import outline_of_spec
from streamsrv.server.runtime.cri.podstates import container_states
from streamsrv.server.runtime.cri.runtime import CriRuntime
from streamsrv.server.unix.blocking import run_blocking
from streamsrv.wire.apiclient import ApiClient
from streamsrv.wire.remote.kubeapi import Json
from .backoff import Backoff
from .kubelet import Kubelet, find_kubelet

logger = logging.getLogger(__name__)

_PODS = "/api/v1/pods"
_MIRROR_OF = "kubernetes.io/config.mirror"  # a static pod's uid, in the pod that stands for it
_GROUPS = ("initContainerStatuses", "containerStatuses", "ephemeralContainerStatuses")
_WATCH_SECONDS = 300, 600
_FIRST_LIST_WAIT = 2
_FORBIDDEN_RETRY = 60
_KUBELET_POLL_INTERVAL = 5
_CHANGE_INTERVAL = 0.1  # a pod that changes without pause must not keep the runtime listing


@dataclass(frozen=True)
class _ClusterPod:
    """One pod of the API server's. `pod` is all that there is to show if the runtime lacks it."""

    pod: Pod
    statuses: dict[str, Json]  # by container name
    without_status: str  # the `api_object` for when the status may be out of date


class PodSource(NamedTuple):
    """An API server to ask for pods, and the node to ask about."""

    api: ApiClient
    node: str


class ClusterCriRuntime(CriRuntime):
    """A CRI runtime that also watches this node's pods at the API server, if there is one.

    It borrows the credentials of the kubelet that uses this runtime, directly or through `relay`,
    and lends them out through `cluster_api`. Without such a kubelet it uses `fallback`.

    The cluster decides how a pod is shown, and the runtime what a session can enter. While the
    cluster is out of reach, the specs that it gave are kept, and statuses come from the runtime.
    """

    def __init__(
        self, relay: str | None, fallback: PodSource | None, *args: Any, **options: Any
    ) -> None:
        super().__init__(*args, **options)
        self._endpoints = [self.path, relay] if relay else [self.path]
        self._fallback = fallback
        self._kubelet: Kubelet | None = None  # the last one found, since it may be restarting
        self._api: ApiClient | None = None
        self._known: dict[PodKey, _ClusterPod] = {}
        self._is_current = False
        self._knows_node = False  # the cluster has had a pod on it, so its name is right
        self._changed = trio.Event()
        self._first_list = trio.Event()  # has succeeded, failed or taken too long

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async def stop_waiting() -> None:
            await trio.sleep(_FIRST_LIST_WAIT)
            self._first_list.set()

        async with background() as nursery:
            nursery.start_soon(self._follow)
            nursery.start_soon(stop_waiting)
            await super().run(task_status)

    def cluster_api(self) -> ApiClient:
        if not self._api:
            raise Unavailable("found no kubelet, and so no cluster to ask")
        return self._api

    async def wait_for_change(self) -> None:
        await self._changed.wait()
        await trio.sleep(_CHANGE_INTERVAL)
        self._changed = trio.Event()

    async def pods(self) -> Sequence[Pod]:
        await self._first_list.wait()
        shown = {}
        for pod in await super().pods():
            if known := self._known.get((pod.namespace, pod.name, pod.uid)):
                shown[pod.namespace, pod.name] = _combined(pod, known, self._is_current)
            elif pod.phase in ("Pending", "Running") or not (self._is_current and self._knows_node):
                shown[pod.namespace, pod.name] = pod  # the others are remains of deleted pods
        if self._is_current:
            for known in self._known.values():
                shown.setdefault((known.pod.namespace, known.pod.name), known.pod)
        return list(shown.values())

    async def _follow(self) -> None:
        backoff, was_forbidden = Backoff("follow the cluster's pods", longest=10), False
        while True:
            try:
                if source := await self._find_source():
                    self._api, self.node_name = source
                    await self._list_and_watch(*source)
                else:
                    self._first_list.set()
                    await trio.sleep(_KUBELET_POLL_INTERVAL)
            except Exception as error:  # no answer from the cluster may end the worker's sessions
                if not isinstance(error, StreamError | OSError):
                    logger.exception("following the cluster's pods hit a bug")
                self._is_current = False
                self._changed.set()
                self._first_list.set()
                if not (isinstance(error, Refused) and error.status == 403):
                    await backoff.wait(error)
                    continue
                if not was_forbidden:  # the role is optional
                    logger.info("pods are shown only as the runtime knows them: %s", error)
                was_forbidden = True
                await trio.sleep(_FORBIDDEN_RETRY)

    async def _find_source(self) -> PodSource | None:
        """Called for each list, so a new kubelet or a rotated certificate needs no other care."""
        found = await run_blocking(partial(find_kubelet, self._endpoints), abandon_on_cancel=True)
        if found and not self._kubelet:
            logger.info("listing pods with the kubelet's kubeconfig, %s", found.path("kubeconfig"))
        kubelet = self._kubelet = found or self._kubelet
        if not kubelet:
            return self._fallback
        kubeconfig = kubelet.path("kubeconfig")
        try:
            api = await run_blocking(
                partial(ApiClient.for_node, kubeconfig), abandon_on_cancel=True
            )
        except ConfigError:  # a kubelet that is still joining its cluster has not written it yet
            if self._fallback:
                return self._fallback
            raise
        return PodSource(api, kubelet.node)

    async def _list_and_watch(self, api: ApiClient, node: str) -> None:
        # With this version the API server answers from its cache. Every node makes this call.
        query = {"fieldSelector": f"spec.nodeName={node}", "resourceVersion": "0"}
        listed, began = await api.get(_PODS, query), trio.current_time()
        if not self._is_current:
            logger.info("the cluster has %d pods on the node %s", len(listed["items"]), node)
        self._known.clear()
        self.inventory.outlines.clear()
        for pod in listed["items"]:
            self._apply("ADDED", pod)
        self._is_current = True
        self._changed.set()
        self._first_list.set()
        query["resourceVersion"] = listed["metadata"]["resourceVersion"]
        await api.watch(_PODS, query, random.randint(*_WATCH_SECONDS), self._apply)
        if trio.current_time() - began < 1:
            raise Unavailable("the watch ended at once")

    def _apply(self, change: str, pod: Json) -> None:
        metadata = pod["metadata"]
        uid = metadata["uid"]
        if _MIRROR_OF in (annotations := metadata.get("annotations", {})):
            uid = annotations[_MIRROR_OF]
        # Whoever creates a pod can set that annotation, so the uid alone must not identify one.
        key = metadata["namespace"], metadata["name"], uid
        self._changed.set()
        if change == "DELETED":
            self._known.pop(key, None)
            self.inventory.outlines.pop(key, None)
            return
        self._knows_node = True
        self.inventory.outlines[key] = outline = outline_of_spec(pod["spec"])
        metadata.pop("managedFields", None)  # half of its size, and of use only to writers
        spec, status = pod["spec"], pod["status"]
        statuses = {entry["name"]: entry for group in _GROUPS for entry in status.get(group, [])}
        waiting = container_states(outline, {}, is_up=False)
        alone = Pod(
            metadata["name"],
            tuple(_as_reported(container, statuses) for container in waiting),
            namespace=metadata["namespace"],
            uid=uid,
            labels=metadata.get("labels", {}),
            annotations=annotations,
            created=datetime.fromisoformat(metadata["creationTimestamp"]),
            phase=status.get("phase", "Pending"),
            restart_policy=outline.restart_policy,
            node=spec.get("nodeName", ""),
            node_ip=status.get("hostIP", ""),
            ip=status.get("podIP", ""),
            host_network=spec.get("hostNetwork", False),
            api_object=json.dumps(pod),
            ephemeral_storage_limit=outline.ephemeral_storage_limit,
        )
        without_status = json.dumps({"metadata": metadata, "spec": spec})
        self._known[key] = _ClusterPod(alone, statuses, without_status)


def _combined(pod: Pod, known: _ClusterPod, is_current: bool) -> Pod:
    if not is_current:
        return replace(
            pod, labels=known.pod.labels, node_ip=known.pod.node_ip, api_object=known.without_status
        )
    containers = tuple(_as_reported(container, known.statuses) for container in pod.containers)
    return replace(known.pod, containers=containers, id=pod.id)


def _as_reported(container: Container, statuses: dict[str, Json]) -> Container:
    """Add what only the kubelet knows: readiness, why it waits, and which run is `--previous`."""
    status = statuses.get(container.name, {})
    container = replace(container, ready=status.get("ready", False))
    if container.state == "waiting" and (waiting := status.get("state", {}).get("waiting")):
        container = replace(container, reason=waiting.get("reason", ""))
    if container.id and _run_id(status) == container.id:  # or else the runtime is a run ahead
        last_id = _run_id(status.get("lastState", {}).get("terminated", {}))
        last_run = Container(container.name, id=last_id, state="terminated") if last_id else None
        container = replace(container, last_run=last_run)
    return container


def _run_id(status: Json) -> str:
    return str(status.get("containerID", "")).rpartition("://")[2]
