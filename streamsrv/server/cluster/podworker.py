"""One pod's life on this node, from its assignment until its object leaves the API server."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime

import trio

from streamsrv.common.errors import ConfigError, Refused, StreamError
from streamsrv.common.pods import Pod
from streamsrv.common.tasks import Notifier, background
from streamsrv.server.runtime.local.runtime import ProcessRuntime
from streamsrv.wire.apiclient import ApiClient
from streamsrv.wire.remote.kubeapi import Json
from .admission import admit, unenforced_limits
from .backoff import Backoff
from .containers import ContainerMonitor
from .events import EventRecorder, PodEvent
from .ownership import kill_daemons
from .status import (
    FINAL_PHASES,
    UNSUPPORTED,
    abandoned_status,
    is_deleted,
    live_status,
    runs_so_far,
    waiting_status,
)

logger = logging.getLogger(__name__)

_MIN_GRACE = 1
_NEVER_STARTED = {"reason": "Deleted", "message": "deleted before it could start"}


@dataclass(frozen=True)
class NodeServices:
    """What all pod workers of a node use. The node owns these, and they outlive every pod."""

    api: ApiClient
    runtime: ProcessRuntime
    events: EventRecorder


class PodWorker:
    """Runs one pod, and reports its status to the API server.

    `PodWorkers` owns it and calls `run` once; it may call `update` and `remove` at any time.
    `run` takes the pod through its life in order: start it, wait for a reason to stop, stop it,
    wait for its object to be removed. The object can also be removed earlier, by a forced deletion.
    A pod that is not admitted waits in the same way, but with nothing started.
    Reporting is a task of its own, so a slow API server never delays the pod.
    """

    def __init__(self, node: NodeServices, pod: Json) -> None:
        self.key: tuple[str, str] = pod["metadata"]["namespace"], pod["metadata"]["name"]
        self.uid: str = pod["metadata"]["uid"]
        self._node = node
        self._pod = pod
        self._earlier_runs = runs_so_far(pod["status"])
        self._monitor: ContainerMonitor | None = None
        self._snapshot: Pod | None = None  # the runtime's latest view; `_pod` is the API server's
        self._failure: Json = {}  # the reason and message, if this node fails the pod
        self._obstacle = ""  # why the pod is not admitted, if it is not
        self._has_stopped = self._is_removed = False
        self._needs_report = False
        self._changed = Notifier()

    def update(self, pod: Json) -> None:
        self._pod = pod
        self._note_change()

    def remove(self) -> None:
        """Note that the pod's object has left the API server."""
        self._is_removed = True
        self._note_change()

    async def run(self) -> None:
        async with background() as nursery:
            nursery.start_soon(self._keep_reported)
            if self._start():
                self._monitor = ContainerMonitor(
                    self._node.runtime, self._node.events, self._pod, nursery, self._note_change
                )
                nursery.start_soon(self._keep_observing)
                await self._wait_for_reason_to_stop()
                self._monitor.begin_stop()
                await self._stop()
            elif self._obstacle:
                self._note_change()
                await self._wait_for_reason_to_stop()
                self._failure = self._failure or _NEVER_STARTED
            self._has_stopped = True
            self._note_change()
            await self._until(lambda: self._is_removed)
        self._node.runtime.remove_pod(*self.key)

    def _start(self) -> bool:
        """Start the pod unless it must not run here. Returns whether it was started."""
        if self._is_removed or self._pod["status"].get("phase") in FINAL_PHASES:
            return False
        if is_deleted(self._pod):
            self._failure = _NEVER_STARTED
        elif self._would_repeat_work():
            self._fail("NodeRestarted", "streamsrv restarted, and this pod must not run twice")
        else:
            try:
                self._node.runtime.start_pod(admit(self._pod))
            except ConfigError as error:
                self._obstacle = str(error)
                self._warn(UNSUPPORTED, f"the pod waits: {error}")
            else:
                if limits := unenforced_limits(self._pod):
                    self._warn("LimitsNotEnforced", limits)
        return not (self._failure or self._obstacle)

    def _would_repeat_work(self) -> bool:
        """Whether it ran before this server started, and `restartPolicy` forbids another run."""
        policy = self._pod["spec"]["restartPolicy"]
        if policy == "Never":  # logs reveal a run that ended before its status was reported
            return bool(self._earlier_runs) or self._node.runtime.has_logs(self.uid)
        states = (c["state"] for c in self._pod["status"].get("containerStatuses", []))
        codes = (state["terminated"]["exitCode"] for state in states if "terminated" in state)
        return policy == "OnFailure" and 0 in codes

    def _fail(self, reason: str, message: str) -> None:
        self._failure = {"reason": reason, "message": message}
        self._warn(reason, message)

    def _warn(self, reason: str, message: str) -> None:
        logger.warning("pod %s: %s", "/".join(self.key), message)
        self._node.events.record(PodEvent.about(self._pod, reason, message))

    async def _keep_observing(self) -> None:
        while True:
            self._observe()
            await self._node.runtime.wait_for_change()

    def _observe(self) -> None:
        if self._monitor and (now := self._node.runtime.pod(*self.key)) != self._snapshot:
            self._snapshot = now
            self._monitor.observe(now)
            self._note_change()

    async def _wait_for_reason_to_stop(self) -> None:
        while not (self._is_removed or is_deleted(self._pod) or self._has_ended()):
            if (seconds := self._active_seconds_left()) <= 0:
                self._fail("DeadlineExceeded", "the pod ran past activeDeadlineSeconds")
                return
            with trio.move_on_after(seconds):
                await self._changed.wait()

    def _has_ended(self) -> bool:
        """Whether the pod is in a final phase, according to the runtime or the control plane."""
        phases = self._pod["status"].get("phase"), self._snapshot and self._snapshot.phase
        return any(phase in FINAL_PHASES for phase in phases)

    def _active_seconds_left(self) -> float:
        if not (since := self._pod["status"].get("startTime")):
            return math.inf
        active = (datetime.now(UTC) - datetime.fromisoformat(since)).total_seconds()
        return float(self._pod["spec"].get("activeDeadlineSeconds", math.inf) - active)

    async def _stop(self) -> None:
        """Send SIGTERM, and SIGKILL when the grace period ends."""

        async def follow_grace(graceful: trio.CancelScope) -> None:
            while True:  # a second deletion may shorten the grace period
                usual = self._pod["spec"]["terminationGracePeriodSeconds"]
                grace = self._pod["metadata"].get("deletionGracePeriodSeconds", usual)
                deadline = trio.current_time() + max(0 if self._is_removed else grace, _MIN_GRACE)
                graceful.deadline = min(graceful.deadline, deadline)
                await self._changed.wait()

        async with background() as nursery:
            nursery.start_soon(follow_grace, nursery.cancel_scope)
            await self._node.runtime.stop_pod(*self.key, math.inf)
        await self._node.runtime.stop_pod(*self.key, 0)
        self._observe()
        try:
            await kill_daemons(self.uid)
        except (StreamError, OSError) as error:  # no thread or no descriptor is free
            logger.warning("cannot look for daemons of pod %s: %s", "/".join(self.key), error)

    async def _keep_reported(self) -> None:
        """Report after every change.

        Each report comes back through the watch as a change. That does not loop, because the API
        server sends no watch event for a patch that changes nothing.
        """
        backoff = Backoff(f"report pod {'/'.join(self.key)}", longest=5)
        while True:
            await self._until(lambda: self._needs_report)
            self._needs_report = False
            try:
                await self._report()
            except StreamError as error:
                if isinstance(error, Refused) and error.status == 404:
                    self.remove()
                    return
                self._needs_report = True
                await backoff.wait(error)

    async def _report(self) -> None:
        """Patch the pod's status. If a deleted pod has stopped, also remove its object."""
        path = "/api/v1/namespaces/{}/pods/{}".format(*self.key)
        may_delete = self._has_stopped and is_deleted(self._pod)
        # Both calls carry the UID, so that they cannot affect a newer pod of the same name.
        if status := self._status():
            patch = {"metadata": {"uid": self.uid}, "status": status}
            try:
                await self._node.api.patch(f"{path}/status", patch)
            except Refused as error:
                if error.status != 422:
                    raise
                # An invalid status stays invalid; retrying would only block the pod's deletion.
                logger.warning("the cluster turned down a status: %s", error)
        if may_delete and self._pod["metadata"].get("deletionGracePeriodSeconds"):
            options = {"gracePeriodSeconds": 0, "preconditions": {"uid": self.uid}}
            await self._node.api.delete(path, options)

    def _status(self) -> Json | None:
        if self._is_removed or self._pod["status"].get("phase") in FINAL_PHASES:
            return None
        if not (self._snapshot and self._monitor):
            if self._failure:
                return abandoned_status(self._pod, self._failure["message"]) | self._failure
            return waiting_status(self._pod, self._obstacle) if self._obstacle else None
        status = live_status(self._pod, self._snapshot, self._monitor.probers, self._earlier_runs)
        if self._failure and self._snapshot.phase in FINAL_PHASES:
            status |= {"phase": "Failed", **self._failure}
        return status

    def _note_change(self) -> None:
        self._needs_report = True
        self._changed.notify()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changed.wait()
