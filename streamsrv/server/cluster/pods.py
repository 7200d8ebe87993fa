"""The pod workers of a node: one for each pod that is assigned to it."""

from collections.abc import Sequence

import trio

from streamsrv.wire.remote.kubeapi import Json
from .podworker import NodeServices, PodWorker


class PodWorkers:
    """Starts a pod worker in `nursery` for each new pod, and passes later changes on to it.

    The `PodWatch` calls its methods, none of which waits. A pod worker is kept until its pod has
    stopped and left the API server; then the pod's logs are removed too.
    """

    def __init__(self, node: NodeServices, nursery: trio.Nursery) -> None:
        self._node = node
        self._nursery = nursery
        self._workers: dict[str, PodWorker] = {}
        self._name_locks: dict[tuple[str, str], trio.Lock] = {}

    def replace(self, pods: Sequence[Json]) -> None:
        """Apply a full list of the node's pods. A pod that is not in it has been deleted."""
        for uid in self._workers.keys() - {pod["metadata"]["uid"] for pod in pods}:
            self._workers[uid].remove()
        for pod in pods:
            self.update(pod)
        self._node.runtime.remove_logs_except(self._workers.keys())

    def update(self, pod: Json) -> None:
        if worker := self._workers.get(pod["metadata"]["uid"]):
            worker.update(pod)
        else:
            worker = PodWorker(self._node, pod)
            self._workers[worker.uid] = worker
            self._nursery.start_soon(self._run, worker)

    def remove(self, pod: Json) -> None:
        if worker := self._workers.get(pod["metadata"]["uid"]):
            worker.remove()

    async def _run(self, worker: PodWorker) -> None:
        # After a forced deletion, a new pod can have the name of one that is still stopping.
        async with self._name_locks.setdefault(worker.key, trio.Lock()):
            await worker.run()
        del self._workers[worker.uid]
        if all(other.key != worker.key for other in self._workers.values()):
            del self._name_locks[worker.key]
        self._node.runtime.remove_logs_except(self._workers.keys())
