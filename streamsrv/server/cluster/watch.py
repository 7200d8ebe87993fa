"""Watching the pods that are assigned to a node."""

import logging
import random

import trio

from streamsrv.common.errors import Refused, StreamError, Unavailable
from streamsrv.wire.apiclient import ApiClient
from streamsrv.wire.remote.kubeapi import Json
from .backoff import Backoff
from .pods import PodWorkers

logger = logging.getLogger(__name__)

_PODS = "/api/v1/pods"
WATCH_SECONDS = 300, 600


class PodWatch:
    """Lists and then watches the pods of one node, and passes every change to its pod workers.

    The node runs `run` in one task. A watch that ends or loses its connection resumes from
    `version`, the last resourceVersion seen. One that is refused, other than by a rate limit,
    starts over with a list.
    """

    def __init__(self, api: ApiClient, node: str, workers: PodWorkers) -> None:
        self.version = "0"  # lets the API server answer the first list from its cache
        self._api = api
        self._selector = {"fieldSelector": f"spec.nodeName={node}"}
        self._workers = workers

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
            pods = await self._api.get(_PODS, query)
        except Refused as error:
            if error.status not in (410, 504):  # too old, or newer than the API server has
                raise
            pods = await self._api.get(_PODS, self._selector)
        self.version = pods["metadata"]["resourceVersion"]
        logger.info("the cluster has %d pods for this node", len(pods["items"]))
        self._workers.replace(pods["items"])

    async def _watch(self) -> None:
        began, version = trio.current_time(), self.version
        query = {**self._selector, "resourceVersion": version, "allowWatchBookmarks": "true"}
        await self._api.watch(_PODS, query, random.randint(*WATCH_SECONDS), self._apply)
        if self.version == version and trio.current_time() - began < 1:
            raise Unavailable("the watch ended at once")

    def _apply(self, change: str, pod: Json) -> None:
        if change == "DELETED":
            self._workers.remove(pod)
        elif change != "BOOKMARK":
            self._workers.update(pod)
        self.version = pod["metadata"]["resourceVersion"]
