"""Get, list and watch, for any kind of object that derives from the runtime's pods."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import ClassVar, Generic, TypeVar

import trio

from streamsrv.common.errors import Refused
from .exchange import Exchange
from .index import Change, PodIndex
from .logoptions import integer, is_true
from .objects import Json, object_list
from .refusals import status_object
from .watchers import open_watcher

Item = TypeVar("Item")

_INITIAL_EVENTS_END = {"k8s.io/initial-events-end": "true"}
_METADATA_ONLY = "PartialObjectMetadata"


class Views(ABC, Generic[Item]):
    """Answers one request, in the form that its Accept header asks for.

    That is the whole object, only its metadata, or a Table. A subclass supplies the items, each
    with the version at which it last changed, and says how one is shown.
    """

    kind: ClassVar[str]
    columns: ClassVar[Sequence[str]]
    wide_columns: ClassVar[Sequence[str]] = ()

    def __init__(self, exchange: Exchange, index: PodIndex) -> None:
        self._exchange = exchange
        self._index = index
        first = (exchange.header("accept") or "").partition(",")[0]
        wishes = dict(re.findall(r"; *(as|v)=(\w+)", first))
        self._form = wishes.get("as", "").removesuffix("List")
        self._meta_version = "meta.k8s.io/" + ("v1beta1" if wishes.get("v") == "v1beta1" else "v1")

    async def serve(self, verb: str) -> None:
        await {"get": self._get, "list": self._list, "watch": self._watch}[verb]()

    @abstractmethod
    async def _get(self) -> None: ...

    @abstractmethod
    async def _items(self) -> Iterable[tuple[Item, int]]:
        """Those that the request selects. It reads the index before it first waits."""

    @abstractmethod
    async def _events(self, changes: Sequence[Change]) -> Iterable[tuple[str, Item, int]]:
        """What the index's latest `changes` mean to a watch. It too reads the index first."""

    @abstractmethod
    def _object(self, item: Item, version: int) -> Json: ...

    @abstractmethod
    def _cells(self, item: Item, shown: Json) -> list[str]: ...

    async def _list(self) -> None:
        await self._index.refresh()
        version, items = self._index.version, await self._items()
        if self._form == "Table":
            answer = self._table(items, version)
        else:
            answer = object_list(self.kind, [self._one(*item) for item in items], version)
            if self._form == _METADATA_ONLY:
                answer |= {"kind": f"{_METADATA_ONLY}List", "apiVersion": self._meta_version}
        await self._exchange.respond_json(answer)

    async def _watch(self) -> None:
        exchange, index = self._exchange, self._index
        since = integer(exchange, "resourceVersion")
        timeout = max(0, integer(exchange, "timeoutSeconds") or 0) or math.inf
        is_streamed_list = is_true(exchange.parameter("sendInitialEvents"))
        sends_all = is_streamed_list if "sendInitialEvents" in exchange.query else not since
        await index.refresh()
        version = index.version if sends_all or not since else since
        items = await self._items() if sends_all else []
        async with open_watcher(exchange) as send:
            with trio.move_on_after(timeout):
                for item in items:
                    await send("ADDED", self._one(*item))
                del items  # or a long watch would keep pods that have gone
                if is_streamed_list and is_true(exchange.parameter("allowWatchBookmarks")):
                    await send("BOOKMARK", self._end_of_list(version))
                try:
                    while True:
                        while not (changes := index.changes_since(version)):
                            await index.changed.wait()
                        version = changes[-1].version
                        for event, changed, at in await self._events(changes):
                            await send(event, self._one(changed, at))
                except Refused as refusal:
                    await send("ERROR", status_object(refusal))

    def _one(self, item: Item, version: int) -> Json:
        if self._form == "Table":
            return self._table([(item, version)], version)
        shown = self._object(item, version)
        return self._metadata_of(shown) if self._form == _METADATA_ONLY else shown

    def _metadata_of(self, shown: Json) -> Json:
        kind = {"kind": _METADATA_ONLY, "apiVersion": self._meta_version}
        return {**kind, "metadata": shown["metadata"]}

    def _end_of_list(self, version: int) -> Json:
        metadata = {"resourceVersion": str(version), "annotations": _INITIAL_EVENTS_END}
        bookmark = {"kind": self.kind, "apiVersion": "v1", "metadata": metadata}
        if self._form == "Table":
            row = {"cells": [""] * len(self.columns), "object": self._metadata_of(bookmark)}
            return self._table([], version) | {"rows": [row]}
        return self._metadata_of(bookmark) if self._form == _METADATA_ONLY else bookmark

    def _table(self, items: Iterable[tuple[Item, int]], version: int) -> Json:
        def row(item: Item, changed_at: int) -> Json:
            shown = self._object(item, changed_at)
            choices = {"Object": shown, "None": None}
            attached = choices.get(include or "", self._metadata_of(shown))
            return {"cells": self._cells(item, shown), "object": attached}

        include = self._exchange.parameter("includeObject")
        columns = [
            {
                "name": name,
                "type": "string",
                "format": "name" if name == "Name" else "",
                "description": "",
                "priority": int(name in self.wide_columns),
            }
            for name in (*self.columns, *self.wide_columns)
        ]
        return {
            "kind": "Table",
            "apiVersion": self._meta_version,
            "metadata": {"resourceVersion": str(version)},
            "columnDefinitions": columns,
            "rows": [row(*item) for item in items],
        }
