"""Events about pods: queued so that nobody waits, then counted, combined and rate limited."""

import logging
import random
import time
from dataclasses import dataclass, replace
from datetime import UTC, datetime

import trio

from ..api.objects import timestamp
from ..errors import Refused, Unavailable
from .api import ApiClient, Json, unless
from .recent import Recent

logger = logging.getLogger(__name__)

_QUEUE = 1000
_BURST, _REFILL_INTERVAL = 25, 300
_COMBINE_FROM, _SIMILAR_FOR = 10, 600
_TRIES, RETRY_INTERVAL = 12, 10
_MAX_MESSAGE = 1024
_COMBINED = "(combined from similar events): "


@dataclass(frozen=True)
class Event:
    namespace: str
    pod: str
    uid: str
    type: str
    reason: str
    message: str
    field_path: str = ""

    @classmethod
    def about(
        cls, pod: Json, reason: str, message: str, field_path: str = "", *, warning: bool = False
    ) -> "Event":
        namespace, name, uid = (pod["metadata"][key] for key in ("namespace", "name", "uid"))
        kind = "Warning" if warning else "Normal"
        return cls(namespace, name, uid, kind, reason, message[:_MAX_MESSAGE], field_path)


@dataclass
class _Series:
    """One Event object in the cluster, which stands for all repeats."""

    name: str
    first: datetime
    count: int = 0


class Events:
    def __init__(self, cluster: ApiClient, node: str) -> None:
        self._cluster = cluster
        self._node = node
        self._queue, self._queued = trio.open_memory_channel[tuple[Event, datetime]](_QUEUE)
        self._series: Recent[_Series] = Recent()
        self._messages: Recent[frozenset[str]] = Recent()
        self._allowances: Recent[tuple[float, float]] = Recent()

    def record(self, event: Event) -> None:
        try:
            self._queue.send_nowait((event, datetime.now(UTC)))
        except trio.WouldBlock:
            logger.debug("dropped an event, as %d are waiting", _QUEUE)

    async def keep_sending(self) -> None:
        async for event, when in self._queued:
            key = event
            if self._is_one_of_many(event):
                key = replace(event, message="", field_path="")
                event = replace(key, message=_COMBINED + event.message)
            name = f"{event.pod[:236].rstrip('.-')}.{time.time_ns():x}"  # at most 253 in all
            series = self._series.get(key) or _Series(name, when)
            self._series.put(key, series)
            series.count += 1  # even if it is not sent now, so that the next one tells the truth
            if self._is_within_rate(event):
                await self._deliver(event, series, when)

    def _is_one_of_many(self, event: Event) -> bool:
        key = event.uid, event.type, event.reason
        messages = self._messages.get(key) or frozenset()
        if len(messages) < _COMBINE_FROM:
            messages |= {event.message}
        self._messages.put(key, messages, _SIMILAR_FOR)
        return len(messages) == _COMBINE_FROM

    def _is_within_rate(self, event: Event) -> bool:
        key, now = (event.uid, event.type), trio.current_time()
        allowance, as_of = self._allowances.get(key) or (_BURST, now)
        allowance = min(_BURST, allowance + (now - as_of) / _REFILL_INTERVAL)
        self._allowances.put(key, (allowance - 1 if allowance >= 1 else allowance, now))
        return allowance >= 1

    async def _deliver(self, event: Event, series: _Series, when: datetime) -> None:
        for attempt in range(_TRIES):
            if attempt:
                await trio.sleep(RETRY_INTERVAL * (random.random() if attempt == 1 else 1))
            try:
                return await self._send(event, series, when)
            except Unavailable as error:
                why = str(error)
            except Refused as error:
                why = str(error)
                break
        logger.warning("dropped the event %s of pod %s: %s", event.reason, event.pod, why)

    async def _send(self, event: Event, series: _Series, when: datetime) -> None:
        path = f"/api/v1/namespaces/{event.namespace}/events"
        news = {"count": series.count, "lastTimestamp": timestamp(when), "message": event.message}
        if series.count > 1:
            if await unless(404, self._cluster.patch(f"{path}/{series.name}", news)):
                return
        # A conflict means that an earlier try arrived, and only its answer was lost.
        await unless(409, self._cluster.create(path, self._object(event, series) | news))

    def _object(self, event: Event, series: _Series) -> Json:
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
