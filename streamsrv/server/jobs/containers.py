"""Noticing that a job's container has stopped, or that its pod is gone."""

import trio

from streamsrv.common.pods import Container, Pod, uid_of
from streamsrv.server.runtime.base import Runtime
from .calls import Scope

# A runtime may leave a pod out of a list or two, and a job must not be lost to that.
_CONFIRMED_AFTER = 3
# Just after a start, a node may not have its pods yet. So empty lists count only after this many.
_START_UP_LISTS = 150

Run = tuple[str, int]  # one run of a container: its id and its restart count


def run_of(container: Container) -> Run:
    return container.id, container.restart_count


class ContainerWatch:
    """When each pod and running container was last listed. The job table owns it.

    Time is counted in lists, so that an outage of the runtime counts for nothing.
    """

    INTERVAL = 2  # how often the owner is to call `refresh`

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._lists = 0
        self._trusted_after = _START_UP_LISTS
        self._last_listed: dict[object, int] = {}
        self._assumed: dict[object, int] = {}
        self._listing = trio.Lock()

    async def make_known(self, pod: Pod, container: Container) -> None:
        """A runtime runs commands only in containers that it has listed, in this very process."""
        key = Scope.of(pod, container), run_of(container)
        if key not in self._last_listed:
            async with self._listing:
                if key not in self._last_listed:
                    await self._list()

    def assume_listed(self, pod: Pod, container: Container) -> None:
        """A worker has just seen it, and the next list here may be a while away."""
        self._assumed[Scope.of(pod, container).pod_key] = self._lists
        self._assumed[Scope.of(pod, container), run_of(container)] = self._lists

    async def refresh(self) -> None:
        async with self._listing:
            await self._list()
        self._lists += 1
        oldest = self._lists - _CONFIRMED_AFTER
        for seen in self._last_listed, self._assumed:
            for key in [key for key, at in seen.items() if at < oldest]:
                del seen[key]

    def is_pod_gone(self, scope: Scope) -> bool:
        return self._is_missing(scope.pod_key)

    def is_pod_listed(self, scope: Scope) -> bool:
        return scope.pod_key in self._last_listed

    def has_stopped(self, scope: Scope, run: Run | None) -> bool:
        return self._is_missing((scope, run))

    def _is_missing(self, key: object) -> bool:
        if self._lists <= self._trusted_after:
            return False
        return key not in self._last_listed and key not in self._assumed

    async def _list(self) -> None:
        for pod in await self._runtime.pods():
            self._trusted_after = min(self._trusted_after, self._lists + _CONFIRMED_AFTER)
            self._last_listed[pod.namespace, pod.name, uid_of(pod)] = self._lists
            for container in pod.containers:
                if container.state == "running":
                    self._last_listed[Scope.of(pod, container), run_of(container)] = self._lists
