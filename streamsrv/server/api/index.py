"""The runtime's pods, with the versions and the recent history that a watch needs."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from itertools import takewhile

import trio

from streamsrv.common import limits
from streamsrv.common.errors import Refused, StreamError
from streamsrv.common.pods import Pod, uid_of
from streamsrv.common.tasks import Notifier
from streamsrv.server.runtime.base import Runtime

logger = logging.getLogger(__name__)

_POLL_INTERVAL = 1
_MAX_HISTORY_SIZE = 16 * limits.MiB  # a tenant chooses how large its pods' objects are
_MAX_CACHE_AGE = 3  # with an older cache, `find` asks the runtime again
_MAX_LEAD = 10**6  # by which another worker's version can be ahead of the clock


@dataclass(frozen=True, slots=True)
class Change:
    """One change to a pod. `before` is None if it was added, and `after` if it was deleted."""

    version: int
    before: Pod | None
    after: Pod | None

    @property
    def size(self) -> int:
        """Roughly how much memory is freed when the change is forgotten."""
        return len(self.before.api_object) if self.before else 0


class PodIndex:
    """A cache of the runtime's pods, which gives them resource versions.

    A worker owns it, and runs `keep_current`. `get` and `all` answer from the cache; call
    `refresh` first for an answer that must be up to date.

    A version is a time in microseconds: that at which the runtime was asked. So a client can list
    at one worker and watch at another. It may then be told of a change twice, but misses none.
    """

    def __init__(self, runtime: Runtime) -> None:
        self.version = self._oldest_version = _clock()  # no change after the oldest is forgotten
        self._pods: dict[tuple[str, str], Change] = {}  # the last change of each present pod
        self.changed = Notifier()
        self._runtime = runtime
        self._history: deque[Change] = deque()
        self._history_size = 0
        self._asked_at = self._cached_at = -float("inf")

    def get(self, namespace: str, name: str) -> Pod | None:
        change = self._pods.get((namespace, name))
        return change.after if change else None

    def version_of(self, pod: Pod) -> int:
        return self._pods[pod.namespace, pod.name].version

    def all(self) -> list[Pod]:
        return [change.after for _, change in sorted(self._pods.items()) if change.after]

    async def find(
        self, namespace: str, name: str, is_usable: Callable[[Pod], object]
    ) -> Pod | None:
        """The cached pod if that is recent and `is_usable`, or else the pod after a refresh."""
        pod = self.get(namespace, name)
        if not (pod and is_usable(pod) and trio.current_time() - self._cached_at < _MAX_CACHE_AGE):
            await self.refresh()
        return self.get(namespace, name)

    async def refresh(self) -> None:
        asked_at, version = trio.current_time(), _clock()
        try:
            pods = await self._runtime.pods()
        except StreamError:
            self._cached_at = -float("inf")
            raise
        if asked_at >= self._asked_at:  # a slow answer must not undo a newer one
            self._asked_at = self._cached_at = asked_at
            self.version = max(self.version, version)
            self._apply(pods)

    def changes_since(self, version: int) -> list[Change]:
        if not self._oldest_version <= version <= max(self.version, _clock()) + _MAX_LEAD:
            raise Refused(410, f"too old resource version: {version} ({self.version})")
        newest_first = takewhile(lambda change: change.version > version, reversed(self._history))
        return list(newest_first)[::-1]

    async def keep_current(self) -> None:
        """Refresh when the runtime reports a change, and each second, as not all runtimes can."""
        last_error = None
        while True:
            try:
                await self.refresh()
                if last_error:
                    logger.info("the runtime answers again")
                last_error = None
            except Exception as error:
                if last_error != str(error):
                    is_bug = not isinstance(error, StreamError | OSError)
                    logger.error("cannot list pods: %s", error, exc_info=is_bug)
                last_error = str(error)
            with trio.move_on_after(_POLL_INTERVAL):
                await self._runtime.wait_for_change()

    def _apply(self, pods: Iterable[Pod]) -> None:
        present = {(pod.namespace, pod.name): pod for pod in pods}
        for key in self._pods.keys() - present.keys():
            self._record(key, None)
        for key, pod in present.items():
            known = self.get(*key)
            if known and uid_of(pod) != known.uid:
                self._record(key, None)
                known = None
            if not (pod.uid and pod.created):
                # Clients need a UID and a creation time, which a runtime may leave out.
                created = pod.created or (known.created if known else datetime.now(UTC))
                pod = replace(pod, uid=uid_of(pod), created=created)
            if pod != known:
                self._record(key, pod)

    def _record(self, key: tuple[str, str], pod: Pod | None) -> None:
        self.version += 1
        change = Change(self.version, self.get(*key), pod)
        self._history.append(change)
        self._history_size += change.size
        while len(self._history) > limits.WATCH_HISTORY or self._history_size > _MAX_HISTORY_SIZE:
            oldest = self._history.popleft()
            self._history_size -= oldest.size
            self._oldest_version = oldest.version
        if pod:
            self._pods[key] = change
        else:
            del self._pods[key]
        self.changed.notify()


def _clock() -> int:
    return time.time_ns() // 1000
