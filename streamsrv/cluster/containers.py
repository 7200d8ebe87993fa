"""The containers of a running pod: an event for what befalls each, and its probes."""

from collections.abc import Callable
from functools import partial

import trio

from ..pods import Container, Pod
from ..runtime.local.runtime import ProcessRuntime
from .api import Json
from .events import Event, Events
from .probes import Prober


class Containers:
    def __init__(
        self,
        runtime: ProcessRuntime,
        events: Events,
        pod: Json,
        nursery: trio.Nursery,
        on_change: Callable[[], None],
    ) -> None:
        self.probers: dict[str, Prober] = {}  # of those that run
        self._runtime = runtime
        self._events = events
        self._pod = pod
        self._nursery = nursery
        self._on_change = on_change
        spec = pod["spec"]
        self._specs = {c["name"]: c for c in spec.get("initContainers", []) + spec["containers"]}
        self._seen: dict[str, Container] = {}
        self._probing: dict[str, trio.CancelScope] = {}
        self._stopping = False

    def observe(self, pod: Pod) -> None:
        """A short run may have both begun and ended since the last look."""
        for now in pod.containers:
            name = now.name
            before = self._seen.get(name) or Container(name)
            self._seen[name] = now
            if now.finished and now.finished != before.finished:
                self._end_probes(name)
            if now.id != before.id:
                self._record(now, "Started", f"Started container {name}")
                self._end_probes(name)
                if now.state == "running" and not self._stopping:
                    self._start_probes(pod, now)
            if now.finished and now.finished != before.finished and not self._stopping:
                self._record_exit(now)

    def announce_stop(self) -> None:
        self._stopping = True
        for scope in self._probing.values():
            scope.cancel()
        for container in self._seen.values():
            if container.state == "running":
                self._record(container, "Killing", f"Stopping container {container.name}")

    def _record_exit(self, container: Container) -> None:
        name, code = container.name, container.exit_code
        if container.message:
            self._warn(container, "Failed", f"Error: {container.message}")
        elif code:
            self._warn(container, "Failed", f"Container {name} exited with code {code}")
        else:
            self._record(container, "Completed", f"Container {name} exited with code 0")
        if container.state == "waiting":
            self._warn(container, "BackOff", f"Back-off restarting container {name}")

    def _start_probes(self, pod: Pod, container: Container) -> None:
        spec = self._specs[container.name]
        if container.init and "restartPolicy" not in spec:
            return
        complain = partial(self._warn, container, "Unhealthy")
        prober = Prober(self._runtime, pod, container, spec, complain, self._on_change)
        self.probers[container.name] = prober
        self._probing[container.name] = scope = trio.CancelScope()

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
            self._probing.pop(name).cancel()

    def _warn(self, container: Container, reason: str, message: str) -> None:
        self._record(container, reason, message, warning=True)

    def _record(
        self, container: Container, reason: str, message: str, *, warning: bool = False
    ) -> None:
        path = f"spec.{'initContainers' if container.init else 'containers'}{{{container.name}}}"
        self._events.record(Event.about(self._pod, reason, message, path, warning=warning))
