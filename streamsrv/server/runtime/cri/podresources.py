"""Asking the kubelet which containers its pods have, on its pod resources socket."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence

import trio

from streamsrv.common.errors import StreamError

from . import api_pb2 as api
from .rpc import call

logger = logging.getLogger(__name__)

SOCKET = "/var/lib/kubelet/pod-resources/kubelet.sock"
_SERVICE = "/v1.PodResourcesLister/"
_TIMEOUT = 1
_RETRY_INTERVAL = 10


class PodResources:
    """The names of each pod's sidecars and ordinary containers. An `Inventory` owns it.

    They are in the spec's order, and cannot change, so the kubelet is asked once for each pod.
    The socket needs no credentials. Without it, less is known and nothing fails.
    """

    def __init__(self) -> None:
        self.names: dict[str, Sequence[str]] = {}  # by pod uid
        self._retry_at: dict[str, float] = {}  # by pod uid
        self._is_hung = False

    async def learn(self, running: Mapping[str, tuple[str, str]], kept: Sequence[str]) -> None:
        """Ask about the `running` pods, each a namespace and name by uid. Forget all but `kept`."""
        self.names = {uid: self.names[uid] for uid in kept if uid in self.names}
        missing, now = running.keys() - self.names.keys(), trio.current_time()
        # While the kubelet hangs, a new pod waits for the others' retry, and delays no listing.
        first_try = max(self._retry_at.values(), default=now) if self._is_hung else now
        self._retry_at = {uid: self._retry_at.get(uid, first_try) for uid in missing}
        if not any(moment <= now for moment in self._retry_at.values()):
            return
        listed = await self._list()
        self._retry_at = dict.fromkeys(missing, trio.current_time() + _RETRY_INTERVAL)
        # The list has no uids, so it cannot tell a pod from one that it replaces.
        by_name = {(pod.namespace, pod.name): pod for pod in listed}
        in_list = Counter((pod.namespace, pod.name) for pod in listed)
        in_runtime = Counter(running.values())
        for uid in missing:
            if in_list[name := running[uid]] == in_runtime[name] == 1:
                self.names[uid] = [container.name for container in by_name[name].containers]

    async def _list(self) -> Sequence[api.PodResources]:
        self._is_hung = False
        with trio.move_on_after(_TIMEOUT):
            try:
                answer = await call(SOCKET, "List", api.Empty(), api.PodResourcesList, _SERVICE)
                return answer.pod_resources
            except (StreamError, OSError) as error:
                logger.debug("cannot ask the kubelet about its pods: %s", error)
                return []
        self._is_hung = True
        return []
