"""One pod, from its assignment to this node until the cluster has let go of it."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime

import trio

from ..errors import ConfigError, Refused, StreamError
from ..pods import Pod
from ..runtime.local.runtime import ProcessRuntime
from ..tasks import Notifier, background
from .admission import admit
from .api import ApiClient, Json
from .backoff import Backoff
from .containers import Containers
from .events import Event, Events
from .status import FINAL_PHASES, abandoned_status, is_deleted, live_status, runs_so_far

logger = logging.getLogger(__name__)

_LEAST_GRACE = 1


@dataclass(frozen=True)
class Node:
    """What the pods of a node share."""

    cluster: ApiClient
    runtime: ProcessRuntime
    events: Events


class PodWorker:
    """Running and reporting are separate tasks, so neither waits for the other."""

    def __init__(self, node: Node, pod: Json) -> None:
        self.key: tuple[str, str] = pod["metadata"]["namespace"], pod["metadata"]["name"]
        self.uid: str = pod["metadata"]["uid"]
        self._node = node
        self._pod = pod
        self._earlier_runs = runs_so_far(pod["status"])
        self._containers: Containers | None = None
        self._now: Pod | None = None
        self._failure: Json = {}
        self._is_over = self._is_gone = False
        self._changes = 0
        self._changed = Notifier()

    def update(self, pod: Json) -> None:
        self._pod = pod
        self._note_change()

    def remove(self) -> None:
        self._is_gone = True
        self._note_change()

    async def run(self) -> None:
        async with background() as nursery:
            nursery.start_soon(self._keep_reported)
            if self._start():
                runtime, events = self._node.runtime, self._node.events
                self._containers = Containers(
                    runtime, events, self._pod, nursery, self._note_change
                )
                nursery.start_soon(self._keep_observing)
                await self._wait_for_reason_to_stop()
                self._containers.announce_stop()
                await self._stop()
            self._is_over = True
            self._note_change()
            await self._until(lambda: self._is_gone)
        self._node.runtime.remove_pod(*self.key)

    def _start(self) -> bool:
        if self._is_gone or self._pod["status"].get("phase") in FINAL_PHASES:
            return False
        if is_deleted(self._pod):
            self._failure = {"reason": "Deleted", "message": "deleted before it could start"}
        elif self._would_repeat_work():
            self._fail("NodeRestarted", "streamsrv restarted, and this pod must not run twice")
        else:
            try:
                self._node.runtime.start_pod(admit(self._pod))
            except ConfigError as error:
                self._fail("Unsupported", str(error))
        return not self._failure

    def _would_repeat_work(self) -> bool:
        policy = self._pod["spec"]["restartPolicy"]
        if policy == "Never":  # the logs tell of a run that we had no time to report
            return bool(self._earlier_runs) or self._node.runtime.has_logs(self.uid)
        states = (c["state"] for c in self._pod["status"].get("containerStatuses", []))
        codes = (state["terminated"]["exitCode"] for state in states if "terminated" in state)
        return policy == "OnFailure" and 0 in codes

    def _fail(self, reason: str, message: str) -> None:
        logger.warning("pod %s failed: %s", "/".join(self.key), message)
        self._failure = {"reason": reason, "message": message}
        self._node.events.record(Event.about(self._pod, reason, message, warning=True))

    async def _keep_observing(self) -> None:
        while True:
            self._observe()
            await self._node.runtime.wait_for_change()

    def _observe(self) -> None:
        if self._containers and (now := self._node.runtime.pod(*self.key)) != self._now:
            self._now = now
            self._containers.observe(now)
            self._note_change()

    async def _wait_for_reason_to_stop(self) -> None:
        while not (self._is_gone or is_deleted(self._pod) or self._has_ended()):
            if (seconds := self._active_seconds_left()) <= 0:
                return self._fail("DeadlineExceeded", "the pod ran past activeDeadlineSeconds")
            with trio.move_on_after(seconds):
                await self._changed.wait()

    def _has_ended(self) -> bool:
        """The control plane, too, can declare a pod finished."""
        phases = self._pod["status"].get("phase"), self._now and self._now.phase
        return any(phase in FINAL_PHASES for phase in phases)

    def _active_seconds_left(self) -> float:
        if not (since := self._pod["status"].get("startTime")):
            return math.inf
        active = (datetime.now(UTC) - datetime.fromisoformat(since)).total_seconds()
        return float(self._pod["spec"].get("activeDeadlineSeconds", math.inf) - active)

    async def _stop(self) -> None:
        async def follow_grace(graceful: trio.CancelScope) -> None:
            while True:  # a second deletion may shorten the grace period
                usual = self._pod["spec"]["terminationGracePeriodSeconds"]
                grace = self._pod["metadata"].get("deletionGracePeriodSeconds", usual)
                deadline = trio.current_time() + max(0 if self._is_gone else grace, _LEAST_GRACE)
                graceful.deadline = min(graceful.deadline, deadline)
                await self._changed.wait()

        async with background() as nursery:
            nursery.start_soon(follow_grace, nursery.cancel_scope)
            await self._node.runtime.stop_pod(*self.key, math.inf)
        await self._node.runtime.stop_pod(*self.key, 0)
        self._observe()

    async def _keep_reported(self) -> None:
        """A patch that changes nothing causes no event, so this settles."""
        backoff = Backoff(f"report pod {'/'.join(self.key)}", longest=5)
        reported = 0
        while True:
            await self._until(lambda: self._changes != reported)  # noqa: B023
            changes = self._changes
            try:
                await self._report()
                reported = changes
            except StreamError as error:
                if isinstance(error, Refused) and error.status == 404:
                    return self.remove()
                await backoff.wait(error)

    async def _report(self) -> None:
        path = "/api/v1/namespaces/{}/pods/{}".format(*self.key)
        may_delete = self._is_over and is_deleted(self._pod)
        # The uid keeps both calls off a newer pod of the same name.
        if status := self._status():
            patch = {"metadata": {"uid": self.uid}, "status": status}
            try:
                await self._node.cluster.patch(f"{path}/status", patch)
            except Refused as error:
                if error.status != 422:
                    raise
                # Sending it again would not help, and must not hold up the pod's deletion.
                logger.warning("the cluster turned down a status: %s", error)
        if may_delete and self._pod["metadata"].get("deletionGracePeriodSeconds"):
            options = {"gracePeriodSeconds": 0, "preconditions": {"uid": self.uid}}
            await self._node.cluster.delete(path, options)

    def _status(self) -> Json | None:
        if self._is_gone or self._pod["status"].get("phase") in FINAL_PHASES:
            return None
        if not (self._now and self._containers):
            return abandoned_status(self._pod) | self._failure if self._failure else None
        status = live_status(self._pod, self._now, self._containers.probers, self._earlier_runs)
        if self._failure and self._now.phase in FINAL_PHASES:
            status |= {"phase": "Failed", **self._failure}
        return status

    def _note_change(self) -> None:
        self._changes += 1
        self._changed.notify()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changed.wait()
