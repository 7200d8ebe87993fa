"""Following the pods that are assigned to a node."""

import logging
import random
from collections.abc import Sequence
from typing import Protocol

import trio

from ..errors import Refused, StreamError, Unavailable
from .api import ApiClient, Json
from .backoff import Backoff

logger = logging.getLogger(__name__)

_PODS = "/api/v1/pods"
WATCH_SECONDS = 300, 600


class Follower(Protocol):
    def replace(self, pods: Sequence[Json]) -> None: ...

    def update(self, pod: Json) -> None: ...

    def remove(self, pod: Json) -> None: ...


class PodWatch:
    def __init__(self, cluster: ApiClient, node: str, follower: Follower) -> None:
        self.version = "0"  # any will do for the first list
        self._cluster = cluster
        self._selector = {"fieldSelector": f"spec.nodeName={node}"}
        self._follower = follower

    async def run(self) -> None:
        backoff = Backoff("follow the node's pods")
        must_list = True
        while True:
            try:
                if must_list:
                    await self._list()
                    must_list = False
                await self._watch()
            except StreamError as error:
                if isinstance(error, Refused) and error.status != 429:
                    must_list = True
                await backoff.wait(error)

    async def _list(self) -> None:
        try:
            query = {**self._selector, "resourceVersion": self.version}
            pods = await self._cluster.get(_PODS, query)
        except Refused as error:
            if error.status not in (410, 504):  # our version is too old, or from the future
                raise
            pods = await self._cluster.get(_PODS, self._selector)
        self.version = pods["metadata"]["resourceVersion"]
        logger.info("the cluster has %d pods for this node", len(pods["items"]))
        self._follower.replace(pods["items"])

    async def _watch(self) -> None:
        began, version = trio.current_time(), self.version
        query = {**self._selector, "resourceVersion": version, "allowWatchBookmarks": "true"}
        await self._cluster.watch(_PODS, query, random.randint(*WATCH_SECONDS), self._apply)
        if self.version == version and trio.current_time() - began < 1:
            raise Unavailable("the watch ended at once")

    def _apply(self, change: str, pod: Json) -> None:
        if change == "DELETED":
            self._follower.remove(pod)
        elif change != "BOOKMARK":
            self._follower.update(pod)
        self.version = pod["metadata"]["resourceVersion"]
