"""Finding out what a pod's spec says, which CRI does not tell.

To CRI, init containers, sidecars, debug containers and ordinary ones are all alike.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from streamsrv.common.pods import Container, Port
from streamsrv.server.runtime.storage import ephemeral_storage_limit

_PORTS = "io.kubernetes.container.ports"


@dataclass(frozen=True)
class Outline:
    """What is known of a pod's spec. The containers, in the spec's order, have no state yet."""

    containers: Sequence[Container]
    restart_policy: str = ""  # empty if it is not known
    ephemeral_storage_limit: int | None = None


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


class _SpecJson(msgspec.Struct, rename="camel"):
    """The fields that an outline takes from a pod's spec."""

    containers: list[_ContainerJson]
    init_containers: list[_ContainerJson] = []
    ephemeral_containers: list[_ContainerJson] = []
    restart_policy: str = "Always"


def declared_ports(annotations: Mapping[str, str]) -> tuple[Port, ...]:
    """From the annotations that the kubelet gives a container."""
    try:
        ports = msgspec.json.decode(annotations.get(_PORTS, "[]"), type=list[_PortJson])
    except (msgspec.DecodeError, RecursionError):
        return ()
    return tuple(Port(port.container_port, port.name, port.protocol) for port in ports)


def outline_of_spec(spec: Mapping[str, Any]) -> Outline:
    """From an API server's JSON."""
    parsed = msgspec.convert(spec, _SpecJson)
    containers = [
        Container(c.name, image=c.image, init=True, sidecar=c.restart_policy == "Always")
        for c in parsed.init_containers
    ]
    containers += [Container(c.name, image=c.image) for c in parsed.containers]
    containers += [
        Container(c.name, image=c.image, ephemeral=True) for c in parsed.ephemeral_containers
    ]
    return Outline(containers, parsed.restart_policy, ephemeral_storage_limit(spec))


def outline_of_runs(runs: Sequence[Container], last_created: float) -> Outline:
    """For want of a spec. `runs` are in their order of creation, which ended at `last_created`.

    A container that had succeeded by then is taken for an init container, and so are all before
    it. Otherwise it would be the one that `kubectl exec` chooses, although it has exited.
    """
    init_count = 0
    for count, run in enumerate(runs, 1):
        if run.exit_code == 0 and run.finished and run.finished.timestamp() < last_created:
            init_count = count
    init = [Container(c.name, init=True, sidecar=c.exit_code != 0) for c in runs[:init_count]]
    return Outline(init + [Container(c.name) for c in runs[init_count:]])
