"""Monitoring the containers of a running pod: recording events, and running their probes."""

from collections.abc import Callable
from functools import partial

import trio

from streamsrv.common.pods import Container, Pod
from streamsrv.server.runtime.local.runtime import ProcessRuntime
from streamsrv.wire.remote.kubeapi import Json
from .events import EventRecorder, PodEvent
from .ownership import PodSockets
from .probes import Prober


class ContainerMonitor:
    """Turns changes in one pod's containers into events, and starts and stops their probes.

    The pod worker owns it. It calls `observe` with each new snapshot of the pod, and `begin_stop`
    once before it stops the pod. Probes run in `nursery`, and call `on_change` when a container's
    `started` or `ready` changes.
    """

    def __init__(
        self,
        runtime: ProcessRuntime,
        events: EventRecorder,
        pod: Json,
        nursery: trio.Nursery,
        on_change: Callable[[], None],
    ) -> None:
        self.probers: dict[str, Prober] = {}  # by name, for the running containers
        self._runtime = runtime
        self._events = events
        self._pod = pod
        self._nursery = nursery
        self._on_change = on_change
        spec = pod["spec"]
        self._specs = {c["name"]: c for c in spec.get("initContainers", []) + spec["containers"]}
        self._seen: dict[str, Container] = {}
        self._probe_scopes: dict[str, trio.CancelScope] = {}
        self._key = pod["metadata"]["namespace"], pod["metadata"]["name"]
        self._sockets = PodSockets(pod["metadata"]["uid"], self._session_ids)
        self._stopping = False

    def observe(self, pod: Pod) -> None:
        """Compare with the last snapshot. A short run may have both begun and ended since then."""
        for now in pod.containers:
            name = now.name
            before = self._seen.get(name) or Container(name)
            self._seen[name] = now
            has_exited = now.finished and now.finished != before.finished
            if has_exited:
                self._end_probes(name)
            if now.id != before.id:
                self._record(now, "Started", f"Started container {name}")
                self._end_probes(name)
                if now.state == "running" and not self._stopping:
                    self._start_probes(pod, now)
            if has_exited and not self._stopping:
                self._record_exit(now)

    def begin_stop(self) -> None:
        """Stop probing, and record a Killing event for each running container."""
        self._stopping = True
        for scope in self._probe_scopes.values():
            scope.cancel()
        for container in self._seen.values():
            if container.state == "running":
                self._record(container, "Killing", f"Stopping container {container.name}")

    def _session_ids(self) -> set[int]:
        return self._runtime.unix_sessions(self._runtime.pod(*self._key))

    def _record_exit(self, container: Container) -> None:
        name, code = container.name, container.exit_code
        if container.message:
            self._record(container, "Failed", f"Error: {container.message}")
        elif code:
            self._record(container, "Failed", f"Container {name} exited with code {code}")
        else:
            self._record(container, "Completed", f"Container {name} exited with code 0")
        if container.state == "waiting":
            self._record(container, "BackOff", f"Back-off restarting container {name}")

    def _start_probes(self, pod: Pod, container: Container) -> None:
        spec = self._specs[container.name]
        if container.init and "restartPolicy" not in spec:
            return
        on_failure = partial(self._record, container, "Unhealthy")
        prober = Prober(
            self._runtime, pod, container, spec, self._sockets, on_failure, self._on_change
        )
        self.probers[container.name] = prober
        self._probe_scopes[container.name] = scope = trio.CancelScope()

        async def probe() -> None:
            with scope:
                kind = await prober.until_unhealthy()
                self._record(container, "Killing", f"Container {spec['name']} failed {kind} probe")
                period = "terminationGracePeriodSeconds"
                grace = spec[f"{kind}Probe"].get(period, self._pod["spec"][period])
                await self._runtime.end_run(pod, container, grace)

        self._nursery.start_soon(probe)

    def _end_probes(self, name: str) -> None:
        if self.probers.pop(name, None):
            self._probe_scopes.pop(name).cancel()

    def _record(self, container: Container, reason: str, message: str) -> None:
        path = f"spec.{'initContainers' if container.init else 'containers'}{{{container.name}}}"
        self._events.record(PodEvent.about(self._pod, reason, message, path))
