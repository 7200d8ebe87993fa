"""Get, list and watch for pods."""

import json
import math
from collections.abc import Callable, Iterator, Sequence

import trio

from .. import limits
from ..errors import Refused
from ..pods import Pod
from . import objects
from .exchange import JSON, Exchange, PlainExchange
from .index import Change, PodIndex
from .logoptions import integer
from .refusals import DetailedRefusal, status_object
from .selectors import selector


def pod_not_found(name: str) -> Refused:
    return DetailedRefusal(404, f'pods "{name}" not found', details={"name": name, "kind": "pods"})


class PodViews:
    """Answers one get, list or watch. Call exactly one of those three methods."""

    def __init__(self, exchange: Exchange, index: PodIndex, node: str) -> None:
        self._exchange = exchange
        self._index = index
        self._node = node
        self._namespace = exchange.request.namespace
        self._as_table = "as=Table" in (exchange.header("accept") or "").split(",")[0]

    async def get(self) -> None:
        await self._index.refresh()
        if not (pod := self._index.get(self._namespace, self._exchange.request.pod)):
            raise pod_not_found(self._exchange.request.pod)
        await self._exchange.respond_json(self._one(pod, self._index.version_of(pod)))

    async def list(self) -> None:
        wanted = self._selector()
        await self._index.refresh()
        rows = [
            self._row(pod, self._index.version_of(pod)) for pod in self._index.all() if wanted(pod)
        ]
        if self._as_table:
            await self._exchange.respond_json(self._table(rows, self._index.version))
        else:
            items = [item for _, item in rows]
            await self._exchange.respond_json(objects.pod_list(items, self._index.version))

    async def watch(self) -> None:
        exchange, index = self._exchange, self._index
        if not isinstance(exchange, PlainExchange):
            raise Refused(400, "a watch is served over plain HTTP only")
        if exchange.parameter("sendInitialEvents") == "true":
            raise Refused(422, "sendInitialEvents is not supported; list, then watch")
        wanted, version = self._selector(), integer(exchange, "resourceVersion")
        timeout = max(0, integer(exchange, "timeoutSeconds") or 0) or math.inf
        await index.refresh()
        changes = [] if version else [Change(index.version_of(p), None, p) for p in index.all()]
        version = version or index.version
        await exchange.start_body(JSON)
        with trio.move_on_after(timeout):
            try:
                while True:
                    for kind, shown in self._events(changes, wanted):
                        await _send_event(exchange, kind, shown)
                    while version == index.version:
                        await index.changed.wait()
                    changes, version = index.changes_since(version), index.version
            except Refused as too_old:
                await _send_event(exchange, "ERROR", status_object(too_old))
        with trio.move_on_after(limits.RESPONSE_TIMEOUT):
            await exchange.end_body()

    def _events(
        self, changes: Sequence[Change], wanted: Callable[[Pod], bool]
    ) -> Iterator[tuple[str, objects.Json]]:
        """A pod that starts to match the watch's selectors is ADDED; one that stops is DELETED."""
        for change in changes:
            before = change.before if change.before and wanted(change.before) else None
            if change.after and wanted(change.after):
                yield "MODIFIED" if before else "ADDED", self._one(change.after, change.version)
            elif before:
                yield "DELETED", self._one(before, change.version)

    def _selector(self) -> Callable[[Pod], bool]:
        labels = self._exchange.parameter("labelSelector") or ""
        matches = selector(labels, self._exchange.parameter("fieldSelector") or "", self._node)
        name = self._exchange.request.pod
        return lambda pod: (
            self._namespace in ("", pod.namespace) and name in ("", pod.name) and matches(pod)
        )

    def _row(self, pod: Pod, version: int) -> tuple[Pod, objects.Json]:
        return pod, objects.pod_object(pod, version, self._node)

    def _one(self, pod: Pod, version: int) -> objects.Json:
        row = self._row(pod, version)
        return self._table([row], version) if self._as_table else row[1]

    def _table(self, rows: Sequence[tuple[Pod, objects.Json]], version: int) -> objects.Json:
        whole = self._exchange.parameter("includeObject") == "Object"
        return objects.table(rows, version, whole_objects=whole)


async def _send_event(exchange: PlainExchange, kind: str, shown: object) -> None:
    with trio.move_on_after(limits.RESPONSE_TIMEOUT) as sending:
        await exchange.send(json.dumps({"type": kind, "object": shown}).encode() + b"\n")
    if sending.cancelled_caught:
        raise trio.BrokenResourceError("the watcher has stopped reading")
