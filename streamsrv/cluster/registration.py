"""The Node object, and the Lease that keeps it Ready."""

import logging
import os
from datetime import UTC, datetime

import trio

from .. import __version__
from ..api.apiserver import KUBERNETES_VERSION
from ..api.objects import timestamp
from ..errors import ConfigError, Refused, Unavailable
from .api import ApiClient, Json, unless
from .backoff import Backoff

logger = logging.getLogger(__name__)

TAINT = {"key": "streamsrv/unisolated", "value": "true", "effect": "NoSchedule"}
_RUNTIME = "streamsrv://"
_LEASES = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases"
_LEASE_DURATION = 40
_RENEW_INTERVAL = 10
_REPORT_INTERVAL = 300
_MAX_PODS = 110
# The controller manager adds these as Unknown to a node that was away. We measure none of them.
_UNMEASURED = ("MemoryPressure", "DiskPressure", "PIDPressure")


class Registration:
    def __init__(self, cluster: ApiClient, name: str, ip: str, port: int) -> None:
        self._cluster = cluster
        self._name = name
        self._ip = ip
        self._port = port
        self._path = f"/api/v1/nodes/{name}"
        self._reported_at = -float("inf")

    async def keep_ready(
        self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        """Started once the node is registered. Raises `ConfigError` if it is somebody else's."""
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
                return await self._report(node)
            except (Refused, Unavailable) as error:
                await backoff.wait(error)

    async def _find_or_create(self) -> Json:
        if not (node := await unless(404, self._cluster.get(self._path))):
            labels = {"hostname": self._name, "os": "linux", "arch": _architecture()}
            metadata = {
                "name": self._name,
                "labels": {f"kubernetes.io/{key}": value for key, value in labels.items()},
            }
            node = {"metadata": metadata, "spec": {"taints": [TAINT]}, "status": self._status()}
            return await self._cluster.create("/api/v1/nodes", node)
        runtime = node["status"]["nodeInfo"]["containerRuntimeVersion"]
        if runtime and not runtime.startswith(_RUNTIME):
            raise ConfigError(
                f"the node {self._name} belongs to a kubelet with {runtime}; "
                "choose another --node-name, or delete that node"
            )
        taints = node["spec"].get("taints", [])
        if not runtime and all(taint["key"] != TAINT["key"] for taint in taints):
            # Made for us in advance. Later on, a missing taint is the operator's decision.
            tainting = self._cluster.patch(self._path, {"spec": {"taints": [*taints, TAINT]}})
            if not await unless(403, tainting):
                raise ConfigError(
                    f"the node {self._name} lacks the taint {TAINT['key']}, and may not add it "
                    "itself; add it, or delete that node"
                )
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
        if not await unless(404, self._cluster.patch(f"{_LEASES}/{self._name}", lease)):
            await self._cluster.create(_LEASES, lease)

    async def _report(self, node: Json) -> None:
        conditions = node["status"].get("conditions", [])
        is_ready = any(c["type"] == "Ready" and c["status"] == "True" for c in conditions)
        if is_ready and trio.current_time() - self._reported_at < _REPORT_INTERVAL:
            return
        now = timestamp(datetime.now(UTC))
        ready = {"type": "Ready", "status": "True", "lastHeartbeatTime": now}
        ready |= {"reason": "StreamsrvReady", "message": "streamsrv runs pods as local processes"}
        if not is_ready:
            ready["lastTransitionTime"] = now
        conditions = [ready, *({"type": kind, "$patch": "delete"} for kind in _UNMEASURED)]
        if not node["status"].get("conditions"):
            conditions = [ready]  # with nothing to merge into, a directive would be stored as is
        status = {**self._status(), "conditions": conditions}
        await self._cluster.patch(f"{self._path}/status", {"status": status})
        self._reported_at = trio.current_time()

    def _status(self) -> Json:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        resources = {
            "cpu": str(len(os.sched_getaffinity(0))),
            "memory": f"{memory // 1024}Ki",
            "pods": str(_MAX_PODS),
        }
        return {
            # No Hostname: the API server would prefer it, whether or not it resolves.
            "addresses": [{"type": "InternalIP", "address": self._ip}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": self._port}},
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
