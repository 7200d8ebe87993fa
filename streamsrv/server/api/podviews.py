"""Get, list and watch for pods."""

import json
from collections.abc import Iterable, Sequence

from streamsrv.common.errors import Refused
from streamsrv.common.pods import Pod
from .columns import POD_COLUMNS, WIDE_POD_COLUMNS, pod_cells
from .exchange import Exchange
from .index import Change, PodIndex
from .objects import Json, pod_object
from .refusals import DetailedRefusal
from .selectors import Selector
from .views import Views


def pod_not_found(name: str) -> Refused:
    return DetailedRefusal(404, f'pods "{name}" not found', details={"name": name, "kind": "pods"})


class PodViews(Views[Pod]):
    """Answers one request for the pods that its namespace, name and selectors leave."""

    kind, columns, wide_columns = "Pod", POD_COLUMNS, WIDE_POD_COLUMNS

    def __init__(self, exchange: Exchange, index: PodIndex, node: str) -> None:
        super().__init__(exchange, index)
        self._node = node
        self._selector = Selector(exchange, self._fields(Pod("", ())))

    async def _get(self) -> None:
        request = self._exchange.request
        await self._index.refresh()
        if not (pod := self._index.get(request.namespace, request.pod)):
            raise pod_not_found(request.pod)
        await self._exchange.respond_json(self._one(pod, self._index.version_of(pod)))

    async def _items(self) -> Iterable[tuple[Pod, int]]:
        return [(p, self._index.version_of(p)) for p in self._index.all() if self._is_wanted(p)]

    async def _events(self, changes: Sequence[Change]) -> Iterable[tuple[str, Pod, int]]:
        """A pod that starts to match the watch's selectors is ADDED; one that stops is DELETED."""
        events = []
        for change in changes:
            before = change.before if change.before and self._is_wanted(change.before) else None
            if change.after and self._is_wanted(change.after):
                events.append(("MODIFIED" if before else "ADDED", change.after, change.version))
            elif before:
                events.append(("DELETED", before, change.version))
        return events

    def _object(self, item: Pod, version: int) -> Json:
        return pod_object(item, version, self._node)

    def _cells(self, item: Pod, shown: Json) -> list[str]:
        return pod_cells(shown)

    def _is_wanted(self, pod: Pod) -> bool:
        request = self._exchange.request
        return (
            request.namespace in ("", pod.namespace)
            and request.pod in ("", pod.name)
            and self._selector.matches(pod.labels, lambda: self._fields(pod))
        )

    def _fields(self, pod: Pod) -> dict[str, str]:
        spec = json.loads(pod.api_object or "{}").get("spec", {})
        return {
            "metadata.name": pod.name,
            "metadata.namespace": pod.namespace,
            "spec.nodeName": spec.get("nodeName", self._node),
            "spec.restartPolicy": pod.restart_policy,
            "spec.schedulerName": spec.get("schedulerName", ""),
            "spec.serviceAccountName": spec.get("serviceAccountName", ""),
            "spec.hostNetwork": str(pod.host_network).lower(),
            "status.phase": pod.phase,
            "status.podIP": pod.ip,
            "status.nominatedNodeName": "",
        }
