"""Recording Kubernetes Events about pods."""

import logging
import random
import time
from dataclasses import dataclass, replace
from datetime import UTC, datetime

import trio

from streamsrv.common.cache import LruCache
from streamsrv.common.errors import Refused, Unavailable
from streamsrv.server.api.objects import timestamp
from streamsrv.wire.apiclient import ApiClient, unless
from streamsrv.wire.remote.kubeapi import Json

logger = logging.getLogger(__name__)

_QUEUE_SIZE = 1000
_BURST, _REFILL_INTERVAL = 25, 300
_COMBINE_FROM, _COMBINE_WINDOW = 10, 600
_TRIES, RETRY_INTERVAL = 12, 10
_MAX_MESSAGE = 1024
_NORMAL_REASONS = ("Started", "Completed", "Killing")
_COMBINED = "(combined from similar events): "


@dataclass(frozen=True)
class PodEvent:
    """Something that happened to a pod. Equal values are repeats of one Kubernetes Event."""

    namespace: str
    pod: str
    uid: str
    type: str
    reason: str
    message: str
    field_path: str = ""

    @classmethod
    def about(cls, pod: Json, reason: str, message: str, field_path: str = "") -> "PodEvent":
        namespace, name, uid = (pod["metadata"][key] for key in ("namespace", "name", "uid"))
        kind = "Normal" if reason in _NORMAL_REASONS else "Warning"
        return cls(namespace, name, uid, kind, reason, message[:_MAX_MESSAGE], field_path)


@dataclass
class _EventSeries:
    """The Event object in the cluster that counts the repeats of one `PodEvent`."""

    name: str
    first: datetime
    count: int = 0


class EventRecorder:
    """Sends a node's events to the API server: counts repeats, combines and rate limits them.

    `record` never waits, and drops the event if the queue is full. The node runs `keep_sending`
    in one task, which delivers the events in order.
    """

    def __init__(self, api: ApiClient, node: str) -> None:
        self._api = api
        self._node = node
        self._queue, self._queued = trio.open_memory_channel[tuple[PodEvent, datetime]](_QUEUE_SIZE)
        self._series: LruCache[_EventSeries] = LruCache()
        self._messages: LruCache[frozenset[str]] = LruCache()
        self._buckets: LruCache[tuple[float, float]] = LruCache()

    def record(self, event: PodEvent) -> None:
        try:
            self._queue.send_nowait((event, datetime.now(UTC)))
        except trio.WouldBlock:
            logger.debug("dropped an event, as %d are waiting", _QUEUE_SIZE)

    async def keep_sending(self) -> None:
        async for event, when in self._queued:
            key = event
            if self._should_combine(event):
                key = replace(event, message="", field_path="")
                event = replace(key, message=_COMBINED + event.message)
            name = f"{event.pod[:236].rstrip('.-')}.{time.time_ns():x}"  # a name's limit is 253
            series = self._series.get(key) or _EventSeries(name, when)
            self._series.put(key, series)
            series.count += 1  # even if rate limited, so that the next update has the true count
            if self._take_token(event):
                await self._deliver(event, series, when)

    def _should_combine(self, event: PodEvent) -> bool:
        """Whether this pod and reason have had too many different messages of late."""
        key = event.uid, event.type, event.reason
        messages = self._messages.get(key) or frozenset()
        if len(messages) < _COMBINE_FROM:
            messages |= {event.message}
        self._messages.put(key, messages, _COMBINE_WINDOW)
        return len(messages) == _COMBINE_FROM

    def _take_token(self, event: PodEvent) -> bool:
        """Take a token from the bucket for this pod and type of event, if there is one."""
        key, now = (event.uid, event.type), trio.current_time()
        tokens, as_of = self._buckets.get(key) or (_BURST, now)
        tokens = min(_BURST, tokens + (now - as_of) / _REFILL_INTERVAL)
        self._buckets.put(key, (tokens - 1 if tokens >= 1 else tokens, now))
        return tokens >= 1

    async def _deliver(self, event: PodEvent, series: _EventSeries, when: datetime) -> None:
        for attempt in range(_TRIES):
            if attempt:
                await trio.sleep(RETRY_INTERVAL * (random.random() if attempt == 1 else 1))
            try:
                await self._send(event, series, when)
                return
            except Unavailable as error:
                why = str(error)
            except Refused as error:
                why = str(error)
                break
        logger.warning("dropped the event %s of pod %s: %s", event.reason, event.pod, why)

    async def _send(self, event: PodEvent, series: _EventSeries, when: datetime) -> None:
        path = f"/api/v1/namespaces/{event.namespace}/events"
        fields = {"count": series.count, "lastTimestamp": timestamp(when), "message": event.message}
        if series.count > 1:
            if await unless(404, self._api.patch(f"{path}/{series.name}", fields)):
                return
        # A conflict means that an earlier try created the Event, and its response was lost.
        await unless(409, self._api.create(path, self._object(event, series) | fields))

    def _object(self, event: PodEvent, series: _EventSeries) -> Json:
        return {
            "metadata": {"name": series.name},
            "involvedObject": {
                "kind": "Pod",
                "apiVersion": "v1",
                "namespace": event.namespace,
                "name": event.pod,
                "uid": event.uid,
                "fieldPath": event.field_path,
            },
            "type": event.type,
            "reason": event.reason,
            "firstTimestamp": timestamp(series.first),
            "source": {"component": "streamsrv", "host": self._node},
            "reportingComponent": "streamsrv",
            "reportingInstance": self._node,
        }
