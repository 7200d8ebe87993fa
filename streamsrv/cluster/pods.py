"""A worker for each pod that the watch tells of."""

from collections.abc import Sequence

import trio

from .api import Json
from .podworker import Node, PodWorker


class Pods:
    def __init__(self, node: Node, nursery: trio.Nursery) -> None:
        self._node = node
        self._nursery = nursery
        self._workers: dict[str, PodWorker] = {}
        self._names: dict[tuple[str, str], trio.Lock] = {}

    def replace(self, pods: Sequence[Json]) -> None:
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
        async with self._names.setdefault(worker.key, trio.Lock()):
            await worker.run()
        del self._workers[worker.uid]
        if all(other.key != worker.key for other in self._workers.values()):
            del self._names[worker.key]
        self._node.runtime.remove_logs_except(self._workers.keys())
