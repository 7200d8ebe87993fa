"""Get, list and watch for namespaces. The server knows only those that its pods are in."""

from collections import Counter
from collections.abc import Iterable, Sequence

from streamsrv.server.request import Action
from .exchange import Exchange
from .index import Change, PodIndex
from .objects import Json
from .selectors import Selector
from .views import Views

_ALWAYS_THERE = "default"
_NAME_LABEL = "kubernetes.io/metadata.name"


class NamespaceViews(Views[str]):
    """Answers one request for namespaces, or for the one called `name`.

    That a namespace is listed says that it has pods on this node. So a user is shown only those
    in which they may list pods.
    """

    kind, columns = "Namespace", ("Name", "Status", "Age")

    def __init__(self, exchange: Exchange, index: PodIndex, name: str) -> None:
        super().__init__(exchange, index)
        self._name = name
        self._selector = Selector(exchange, _fields(""))

    async def _get(self) -> None:
        """Any name is found: kubectl asks only to tell a missing pod from a missing namespace."""
        await self._exchange.respond_json(self._one(self._name, self._index.version))

    async def _items(self) -> Iterable[tuple[str, int]]:
        version, names = self._index.version, sorted(self._pod_counts())
        return [(name, version) for name in names if await self._is_wanted(name)]

    async def _events(self, changes: Sequence[Change]) -> Iterable[tuple[str, str, int]]:
        counts, events = self._pod_counts(), []
        for change in reversed(changes):  # undo each, to find the counts as they were then
            if change.after and not change.before:
                name = change.after.namespace
                counts[name] -= 1
                if counts[name] == 0:
                    events.append(("ADDED", name, change.version))
            elif change.before and not change.after:
                name = change.before.namespace
                counts[name] += 1
                if counts[name] == 1:
                    events.append(("DELETED", name, change.version))
        return [event for event in reversed(events) if await self._is_wanted(event[1])]

    def _object(self, item: str, version: int) -> Json:
        metadata = {"name": item, "resourceVersion": str(version), "labels": {_NAME_LABEL: item}}
        rest = {"metadata": metadata, "spec": {}, "status": {"phase": "Active"}}
        return {"kind": self.kind, "apiVersion": "v1", **rest}

    def _cells(self, item: str, shown: Json) -> list[str]:
        return [item, "Active", "<unknown>"]

    def _pod_counts(self) -> Counter[str]:
        return Counter([_ALWAYS_THERE, *(pod.namespace for pod in self._index.all())])

    async def _is_wanted(self, name: str) -> bool:
        if self._name not in ("", name):
            return False
        return self._selector.matches({_NAME_LABEL: name}, lambda: _fields(name)) and (
            name == _ALWAYS_THERE
            or await self._exchange.may(Action("list", "pods"))
            or await self._exchange.may(Action("list", "pods", namespace=name))
        )


def _fields(name: str) -> dict[str, str]:
    return {"metadata.name": name, "status.phase": "Active"}
