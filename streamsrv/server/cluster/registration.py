"""Registering the Node object, and renewing the Lease that keeps it Ready."""

import logging
import os
from datetime import UTC, datetime

import trio

from streamsrv import __version__
from streamsrv.common.errors import ConfigError, Refused, Unavailable
from streamsrv.server.api.discovery import KUBERNETES_VERSION
from streamsrv.server.api.objects import timestamp
from streamsrv.wire.apiclient import ApiClient, unless
from streamsrv.wire.remote.kubeapi import Json
from .backoff import Backoff

logger = logging.getLogger(__name__)

TAINT = {"key": "streamsrv/unisolated", "value": "true", "effect": "NoSchedule"}
_RUNTIME = "streamsrv://"
_LEASES = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases"
_LEASE_DURATION = 40
_RENEW_INTERVAL = 10
_REPORT_INTERVAL = 300
_MAX_PODS = 110
# The controller manager adds these conditions, as Unknown, to a node that missed its heartbeats.
# This node never measures them, so it deletes them when it reports.
_UNMEASURED = ("MemoryPressure", "DiskPressure", "PIDPressure")


class NodeRegistration:
    """Creates this node's Node object, and sends its heartbeats: the Lease and the Node's status.

    The node runs `keep_ready` in one task for as long as it serves. Both objects stay afterwards.
    """

    def __init__(self, api: ApiClient, name: str, ip: str, port: int) -> None:
        self._api = api
        self._name = name
        self._ip = ip
        self._port = port
        self._path = f"/api/v1/nodes/{name}"
        self._labels = {
            "kubernetes.io/hostname": name,
            "kubernetes.io/os": "linux",
            "kubernetes.io/arch": _architecture(),
            TAINT["key"]: TAINT["value"],  # so that a pod that tolerates every taint can keep away
        }
        self._reported_at = -float("inf")

    async def keep_ready(
        self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        """Counts as started once the node is registered, and never returns.

        Raises `ConfigError` if the Node belongs to a kubelet, or cannot be given its taint.
        """
        await self._heartbeat()
        logger.info("registered as the node %s", self._name)
        task_status.started()
        while True:
            await trio.sleep(_RENEW_INTERVAL)
            await self._heartbeat()

    async def _heartbeat(self) -> None:
        backoff = Backoff(f"report the node {self._name}", longest=_RENEW_INTERVAL / 2)
        while True:
            try:
                node = await self._find_or_create()
                await self._renew_lease(node["metadata"]["uid"])
                await self._report(node)
                return
            except (Refused, Unavailable) as error:
                await backoff.wait(error)

    async def _find_or_create(self) -> Json:
        if not (node := await unless(404, self._api.get(self._path))):
            metadata = {"name": self._name, "labels": self._labels}
            node = {"metadata": metadata, "spec": {"taints": [TAINT]}, "status": self._status()}
            return await self._api.create("/api/v1/nodes", node)
        runtime = node["status"]["nodeInfo"]["containerRuntimeVersion"]
        if runtime and not runtime.startswith(_RUNTIME):
            raise ConfigError(
                f"the node {self._name} belongs to a kubelet with {runtime}; "
                "choose another --node-name, or delete that node"
            )
        taints = node["spec"].get("taints", [])
        if not runtime and all(taint["key"] != TAINT["key"] for taint in taints):
            # Taint only a Node that has never reported: later, the operator may remove the taint.
            tainting = self._api.patch(self._path, {"spec": {"taints": [*taints, TAINT]}})
            if not await unless(403, tainting):
                raise ConfigError(
                    f"the node {self._name} lacks the taint {TAINT['key']}, and may not add it "
                    "itself; add it, or delete that node"
                )
        # The Node may have been made by the operator, with fewer labels.
        present = node["metadata"].get("labels", {})
        if missing := {key: value for key, value in self._labels.items() if key not in present}:
            await unless(403, self._api.patch(self._path, {"metadata": {"labels": missing}}))
        return node

    async def _renew_lease(self, node_uid: str) -> None:
        owner = {"apiVersion": "v1", "kind": "Node", "name": self._name, "uid": node_uid}
        lease = {
            "metadata": {"name": self._name, "ownerReferences": [owner]},
            "spec": {
                "holderIdentity": self._name,
                "leaseDurationSeconds": _LEASE_DURATION,
                "renewTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
            },
        }
        if not await unless(404, self._api.patch(f"{_LEASES}/{self._name}", lease)):
            await self._api.create(_LEASES, lease)

    async def _report(self, node: Json) -> None:
        """Patch the Node's status if it is not Ready, and otherwise every five minutes."""
        conditions = node["status"].get("conditions", [])
        is_ready = any(c["type"] == "Ready" and c["status"] == "True" for c in conditions)
        if is_ready and trio.current_time() - self._reported_at < _REPORT_INTERVAL:
            return
        now = timestamp(datetime.now(UTC))
        ready = {"type": "Ready", "status": "True", "lastHeartbeatTime": now}
        ready |= {"reason": "StreamsrvReady", "message": "streamsrv runs pods as local processes"}
        if not is_ready:
            ready["lastTransitionTime"] = now
        # With no list to merge into, the API server would store a `$patch` directive as data.
        deletions = [{"type": kind, "$patch": "delete"} for kind in _UNMEASURED if conditions]
        status = {**self._status(), "conditions": [ready, *deletions]}
        await self._api.patch(f"{self._path}/status", {"status": status})
        self._reported_at = trio.current_time()

    def _status(self) -> Json:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        resources = {
            "cpu": str(len(os.sched_getaffinity(0))),
            "memory": f"{memory // 1024}Ki",
            "pods": str(_MAX_PODS),
        }
        return {
            # The API server would dial a Hostname address first, even one that does not resolve.
            "addresses": [{"type": "InternalIP", "address": self._ip}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": self._port}},
            # From 1.36, an API server then passes WebSocket on untranslated. Older ones drop this.
            "declaredFeatures": ["ExtendWebSocketsToKubelet"],
            "capacity": resources,
            "allocatable": resources,
            "nodeInfo": {
                "kubeletVersion": KUBERNETES_VERSION,
                "containerRuntimeVersion": _RUNTIME + __version__,
                "operatingSystem": "linux",
                "architecture": _architecture(),
                "kernelVersion": os.uname().release,
            },
        }


def _architecture() -> str:
    machine = os.uname().machine
    return {"x86_64": "amd64", "aarch64": "arm64"}.get(machine, machine)
