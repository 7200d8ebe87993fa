"""The runtime's pods, with the versions and the recent history that a watch needs."""

import logging
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from datetime import UTC, datetime

import trio

from .. import limits
from ..errors import Refused, StreamError
from ..pods import Pod
from ..runtime.base import Runtime
from ..tasks import Notifier

logger = logging.getLogger(__name__)

_POLL_INTERVAL = 1
_TRUSTED_FOR = 3  # if the runtime has not answered for this long, ask it before every session


@dataclass(frozen=True, slots=True)
class Change:
    version: int
    before: Pod | None
    after: Pod | None


class PodIndex:
    def __init__(self, runtime: Runtime) -> None:
        # Starting from the clock, a version from before a restart reads as too old.
        self.version = time.time_ns() // 1000
        self._pods: dict[tuple[str, str], Change] = {}  # the last change of each present pod
        self.changed = Notifier()
        self._runtime = runtime
        self._history: deque[Change] = deque(maxlen=limits.WATCH_HISTORY)
        self._asked_at = self._trusted_from = -float("inf")

    def get(self, namespace: str, name: str) -> Pod | None:
        change = self._pods.get((namespace, name))
        return change.after if change else None

    def version_of(self, pod: Pod) -> int:
        return self._pods[pod.namespace, pod.name].version

    def all(self) -> list[Pod]:
        return [change.after for _, change in sorted(self._pods.items()) if change.after]

    async def find(self, namespace: str, name: str, will_do: Callable[[Pod], object]) -> Pod | None:
        """The pod, without asking the runtime if what we knew a moment ago `will_do`."""
        pod = self.get(namespace, name)
        if not (pod and will_do(pod) and trio.current_time() - self._trusted_from < _TRUSTED_FOR):
            await self.refresh()
        return self.get(namespace, name)

    async def refresh(self) -> None:
        asked_at = trio.current_time()
        try:
            pods = await self._runtime.pods()
        except StreamError:
            self._trusted_from = -float("inf")
            raise
        if asked_at >= self._asked_at:  # a slow answer must not undo a newer one
            self._asked_at = self._trusted_from = asked_at
            self._apply(pods)

    def changes_since(self, version: int) -> list[Change]:
        missed = self.version - version
        if not 0 <= missed <= len(self._history):
            raise Refused(410, f"too old resource version: {version} ({self.version})")
        return [self._history[index] for index in range(-missed, 0)]

    async def keep_current(self) -> None:
        complaint = None
        while True:
            try:
                await self.refresh()
                if complaint:
                    logger.info("the runtime answers again")
                complaint = None
            except Exception as error:
                if complaint != str(error):
                    is_bug = not isinstance(error, StreamError | OSError)
                    logger.error("cannot list pods: %s", error, exc_info=is_bug)
                complaint = str(error)
            with trio.move_on_after(_POLL_INTERVAL):
                await self._runtime.wait_for_change()

    def _apply(self, pods: Iterable[Pod]) -> None:
        present = {(pod.namespace, pod.name): pod for pod in pods}
        for key in self._pods.keys() - present.keys():
            self._record(key, None)
        for key, pod in present.items():
            known = self.get(*key)
            if known and pod.uid not in ("", known.uid):
                self._record(key, None)
                known = None
            if not (pod.uid and pod.created):
                # Clients need both, but a runtime should not have to invent them.
                uid, created = (known.uid, known.created) if known else _new_identity()
                pod = replace(pod, uid=pod.uid or uid, created=pod.created or created)
            if pod != known:
                self._record(key, pod)

    def _record(self, key: tuple[str, str], pod: Pod | None) -> None:
        self.version += 1
        self._history.append(change := Change(self.version, self.get(*key), pod))
        if pod:
            self._pods[key] = change
        else:
            del self._pods[key]
        self.changed.notify()


def _new_identity() -> tuple[str, datetime]:
    return str(uuid.uuid4()), datetime.now(UTC)
