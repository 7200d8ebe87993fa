"""Pods and containers as a runtime reports them."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from datetime import datetime
from typing import Literal


@dataclass(frozen=True, slots=True)
class Port:
    """A port that a container declares. `kubectl port-forward` takes its name for its number."""

    number: int
    name: str = ""
    protocol: str = "TCP"


@dataclass(frozen=True, slots=True)
class Container:
    """A snapshot of a container: its current run, or its last one if it is not running."""

    name: str
    _: KW_ONLY
    id: str = ""
    image: str = ""
    state: Literal["waiting", "running", "terminated"] = "running"
    reason: str = ""  # why it is waiting or has terminated, in one word
    message: str = ""
    exit_code: int | None = None  # for a waiting container, that of its previous run
    restart_count: int = 0
    started: datetime | None = None
    finished: datetime | None = None
    init: bool = False
    stdin: bool = False
    stdin_once: bool = False
    tty: bool = False
    sidecar: bool = False  # an init container that runs beside the others; set `init` too
    ephemeral: bool = False  # added to the running pod, as by `kubectl debug`
    ports: Sequence[Port] = ()
    ready: bool = True  # whether its probes pass while it runs
    # The terminated run that `logs --previous` means: while waiting to restart, the one that has
    # just ended, and otherwise the one before this. It has no `last_run` of its own.
    last_run: "Container | None" = None


@dataclass(frozen=True, slots=True)
class Pod:
    """A snapshot of a pod and its containers."""

    name: str
    containers: Sequence[Container]
    _: KW_ONLY
    namespace: str = "default"
    uid: str = ""
    id: str = ""  # the runtime's id for it, such as a CRI sandbox id
    labels: Mapping[str, str] = field(default_factory=dict)
    annotations: Mapping[str, str] = field(default_factory=dict)
    created: datetime | None = None
    phase: Literal["Pending", "Running", "Succeeded", "Failed"] = "Running"
    restart_policy: str = "Always"  # empty if it is not known
    node: str = ""  # the cluster's name for its node, if that is known
    node_ip: str = ""  # likewise its address
    ip: str = ""
    host_network: bool = False
    runtime_name: str = ""  # such as `containerd`, which clients then see in `containerd://ID`
    deleted: datetime | None = None  # its deletionTimestamp, while it is terminating
    # The pod in an API server's JSON. Clients are shown the `metadata`, `spec` and `status` that
    # it has, in place of those that the other fields would give.
    api_object: str = ""
    ephemeral_storage_limit: int | None = None  # in bytes; None if it has none, or none is known

    def container(self, name: str) -> Container | None:
        return next((container for container in self.containers if container.name == name), None)


def uid_of(pod: Pod) -> str:
    """The pod's UID, or for a runtime that gives none, one that every process and server agree on.

    A pod's jobs are found by it, so with another one they would be run again.
    """
    created = pod.created and pod.created.timestamp()
    text = f"{pod.namespace}/{pod.name}/{pod.id}/{created}"
    return pod.uid or str(uuid.uuid5(uuid.NAMESPACE_URL, text))
