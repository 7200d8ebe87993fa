"""Finding out what a pod's spec says, which CRI does not tell.

To CRI, init containers, sidecars, debug containers and ordinary ones are all alike.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from streamsrv.common.pods import Container, Port

_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
_PORTS = "io.kubernetes.container.ports"
_MALFORMED = (msgspec.DecodeError, RecursionError)


@dataclass(frozen=True)
class Outline:
    """What is known of a pod's spec. The containers, in the spec's order, have no state yet."""

    containers: Sequence[Container]
    restart_policy: str = ""  # empty if it is not known


@dataclass(frozen=True)
class Sighting:
    """A container that the runtime has, and when it was first created in its sandbox."""

    container: Container
    sandbox_id: str
    first_created: float


class _PortJson(msgspec.Struct, rename="camel"):
    """An entry of a container's `ports`."""

    container_port: int
    name: str = ""
    protocol: str = "TCP"


class _ContainerJson(msgspec.Struct, rename="camel"):
    """The fields that an outline takes from one of a spec's containers."""

    name: str
    image: str = ""
    restart_policy: str | None = None
    readiness_probe: object = None
    startup_probe: object = None


class _SpecJson(msgspec.Struct, rename="camel"):
    """The fields that an outline takes from a pod's spec."""

    containers: list[_ContainerJson]
    init_containers: list[_ContainerJson] | None = None
    ephemeral_containers: list[_ContainerJson] | None = None
    restart_policy: str | None = None


class _AppliedPod(msgspec.Struct):
    """The manifest that `kubectl apply` keeps in an annotation."""

    metadata: dict[str, Any]
    spec: _SpecJson


def declared_ports(annotations: Mapping[str, str]) -> tuple[Port, ...]:
    """From the annotations that the kubelet gives a container."""
    try:
        ports = msgspec.json.decode(annotations.get(_PORTS, "[]"), type=list[_PortJson])
    except _MALFORMED:
        return ()
    return tuple(Port(port.container_port, port.name, port.protocol) for port in ports)


def outline_of_spec(spec: Mapping[str, Any]) -> Outline:
    """From an API server's JSON."""
    return _outline(msgspec.convert(spec, _SpecJson))


def applied_outline(pod_name: str, annotations: Mapping[str, str]) -> Outline | None:
    """From the manifest of a pod that `kubectl apply` made. Webhooks may have added to it since."""
    try:
        applied = msgspec.json.decode(annotations.get(_LAST_APPLIED, ""), type=_AppliedPod)
    except _MALFORMED:
        return None
    # A copy of a pod can have the annotations of its original.
    return _outline(applied.spec) if applied.metadata.get("name") == pod_name else None


def _outline(spec: _SpecJson) -> Outline:
    def planned(entry: _ContainerJson, **kind: Any) -> Container:
        is_probed = entry.readiness_probe or entry.startup_probe
        return Container(entry.name, image=entry.image, ready=None if is_probed else True, **kind)

    init = spec.init_containers or []
    containers = [planned(c, init=True, sidecar=c.restart_policy == "Always") for c in init]
    containers += [planned(c) for c in spec.containers]
    containers += [planned(c, ephemeral=True) for c in spec.ephemeral_containers or []]
    return Outline(containers, spec.restart_policy or "Always")


def deduce_outline(
    sightings: Mapping[str, Sighting],
    applied: Outline | None,
    lasting: Sequence[str],
    mapped_ports: Collection[int] | None,
) -> Outline:
    """Piece an outline together, for a pod that a kubelet runs. Each source may be missing.

    `sightings` are by name, oldest first. `lasting` is the kubelet's list of the sidecars and then
    the ordinary containers. `mapped_ports` are the sandbox's, which are the ordinary containers'.
    """
    if applied and not _agrees(applied, sightings, lasting):
        applied = None
    stated = {container.name: container for container in applied.containers} if applied else {}
    lasting = lasting or [c.name for c in stated.values() if c.sidecar or not c.init]
    order = _start_order(sightings, stated, lasting)
    planned = [
        stated.get(name) or _deduce(name, sightings, lasting, mapped_ports) for name in order
    ]
    # Whatever starts before an init container is one too.
    last_init = max((index for index, c in enumerate(planned) if c.init), default=0)
    for index, container in enumerate(planned[:last_init]):
        if container.name in lasting and container.name not in stated:
            planned[index] = replace(container, init=True, sidecar=True)
    planned.sort(key=lambda container: (container.ephemeral, not container.init))
    return Outline(planned, applied.restart_policy if applied else "")


def _agrees(applied: Outline, sightings: Mapping[str, Sighting], lasting: Sequence[str]) -> bool:
    """Whoever wrote the pod could also write the annotation, or leave an outdated one."""
    names = [c.name for c in applied.containers if c.sidecar or not (c.init or c.ephemeral)]
    if lasting:
        return bool(names) and names == [name for name in lasting if name in names]
    return bool(names) and any(container.name in sightings for container in applied.containers)


def _start_order(
    sightings: Mapping[str, Sighting], stated: Collection[str], lasting: Sequence[str]
) -> list[str]:
    """Every name. The lists outrank the order of creation, which restarts can change."""
    order = [*dict.fromkeys([*sightings, *stated, *lasting])]
    for known in stated, lasting:
        remaining = iter(dict.fromkeys(known))
        order = [next(remaining) if name in known else name for name in order]
    return order


def _deduce(
    name: str,
    sightings: Mapping[str, Sighting],
    lasting: Sequence[str],
    mapped_ports: Collection[int] | None,
) -> Container:
    planned = Container(name, ready=None)
    if not (seen := sightings.get(name)):
        return planned
    beside = {n: other for n, other in sightings.items() if other.sandbox_id == seen.sandbox_id}
    if lasting and name not in lasting:
        # It is an init container or a debug container. The last listed one is always ordinary.
        ordinary = beside.get(lasting[-1])
        is_init = not ordinary or _succeeded_before(seen.container, ordinary.first_created)
        return replace(planned, init=is_init, ephemeral=not is_init)
    if not lasting:
        if _succeeded_before(seen.container, max(s.first_created for s in beside.values())):
            return replace(planned, init=True)
    is_last = name == (lasting or list(sightings))[-1]
    if mapped_ports is not None and not is_last:
        if any(port.number not in mapped_ports for port in seen.container.ports):
            return replace(planned, init=True, sidecar=True)
    return planned


def _succeeded_before(container: Container, moment: float) -> bool:
    finished = container.finished
    return container.exit_code == 0 and finished is not None and finished.timestamp() < moment
