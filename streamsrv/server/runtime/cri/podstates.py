"""The states that the kubelet gives a pod and its containers, as far as CRI lets one tell them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

from streamsrv.common.pods import Container
from .podspecs import Outline


def container_states(
    outline: Outline, latest: Mapping[str, Container], *, is_up: bool
) -> tuple[Container, ...]:
    """The outline's containers, each with its `latest` run. `is_up` is the sandbox's state."""
    has_init = any(planned.init for planned in outline.containers)
    containers = []
    for planned in outline.containers:
        if not (run := latest.get(planned.name)):
            reason = "PodInitializing" if has_init else "ContainerCreating"
            containers.append(replace(planned, state="waiting", reason=reason))
            continue
        container = replace(
            run, init=planned.init, sidecar=planned.sidecar, ephemeral=planned.ephemeral
        )
        if is_up and _is_backing_off(container, outline.restart_policy):
            ended = replace(run, last_run=None)
            container = replace(container, state="waiting", reason="CrashLoopBackOff", message="")
            container = replace(container, last_run=ended)
        containers.append(container)
    # The outline may be out of date, and only debug containers can be added to a pod.
    names = {planned.name for planned in outline.containers}
    containers += [replace(run, ephemeral=True) for run in latest.values() if run.name not in names]
    return tuple(containers)


def _is_backing_off(container: Container, policy: str) -> bool:
    """The first restart has no back-off, and one that has happened shows that there are others."""
    if container.state != "terminated" or not container.restart_count or policy == "Never":
        return False
    if container.exit_code or container.sidecar:
        return True
    if policy:
        return policy == "Always" and not container.init
    # Without a spec, a success is taken to be followed by a restart if the one before was.
    return not container.init and bool(container.last_run and container.last_run.exit_code == 0)


def pod_phase(
    containers: Sequence[Container], *, is_up: bool
) -> Literal["Pending", "Running", "Succeeded", "Failed"]:
    ordinary = [c for c in containers if not (c.init or c.ephemeral)]
    if not is_up:
        return "Succeeded" if {c.exit_code for c in ordinary} == {0} else "Failed"
    have_run = all(c.started or c.restart_count or c.state != "waiting" for c in ordinary)
    return "Running" if ordinary and have_run else "Pending"
