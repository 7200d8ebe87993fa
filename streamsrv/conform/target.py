"""The pod under test: its URL paths, and its Pod object as the server returns it.

A dialect is a way to reach a stream: by the API server's routes, by the kubelet's, or by the
one-time URLs that a runtime hands out over CRI.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, NamedTuple
from urllib.parse import quote, urlencode

import msgspec

from streamsrv.common.errors import NotFound, Refused, StreamError
from streamsrv.common.limits import MiB
from streamsrv.protocols.remotecommand import Stdio
from streamsrv.wire.remote.http import Endpoint, request

Dialect = Literal["apiserver", "kubelet", "cri"]
Query = Sequence[tuple[str, str]]

SCRATCH_LABEL = "streamsrv-conform"  # with the value `scratch`, it allows flooding the log
_MAX_POD_LIST = 64 * MiB
_STREAM_FLAGS = {
    "apiserver": ("stdin", "stdout", "stderr", "tty"),
    "kubelet": ("input", "output", "error", "tty"),
}
_KUBELET_ROUTES = {"portforward": "portForward", "log": "containerLogs"}


@dataclass(frozen=True)
class Target:
    """Names the container under test. In the `cri` dialect, `pod` and `container` are ids."""

    dialect: Dialect
    namespace: str
    pod: str
    container: str = ""
    uid: str = ""  # only the kubelet's routes take a uid

    @property
    def pod_path(self) -> str:
        return _path("api", "v1", "namespaces", self.namespace, "pods", self.pod)

    def path(self, verb: str, query: Query = ()) -> str:
        container = "" if verb == "portforward" else self.container
        if self.dialect == "kubelet":
            route = _KUBELET_ROUTES.get(verb, verb)
            path = _path(route, self.namespace, self.pod, self.uid, container)
        else:
            path = f"{self.pod_path}/{verb}"
            query = [("container", container), *query] if container else query
        return f"{path}?{urlencode(query)}" if query else path

    def command(self, argv: Sequence[str] | None, stdio: Stdio) -> "Operation":
        """An exec or, if `argv` is None, an attach."""
        return Operation(self, "attach" if argv is None else "exec", argv or (), stdio)

    def forward(self, *ports: int | str) -> "Operation":
        return Operation(self, "portforward", ports=ports)


@dataclass(frozen=True)
class Operation:
    """An exec, attach or port-forward to ask for. It can be asked for any number of times."""

    target: Target
    verb: Literal["exec", "attach", "portforward"]
    argv: Sequence[str] = ()
    stdio: Stdio = Stdio()  # noqa: RUF009
    ports: Sequence[int | str] = ()

    @property
    def path(self) -> str:
        """Its path at an API server or a kubelet."""
        dialect, stdio = self.target.dialect, self.stdio
        if self.verb == "portforward":
            name = "port" if dialect == "kubelet" else "ports"
            return self.target.path(self.verb, [(name, str(port)) for port in self.ports])
        wanted = (stdio.stdin, stdio.stdout, stdio.stderr, stdio.tty)
        on = "1" if dialect == "kubelet" else "true"
        flags = zip(_STREAM_FLAGS[dialect], wanted, strict=True)
        query = [(flag, on) for flag, is_wanted in flags if is_wanted]
        return self.target.path(self.verb, query + [("command", word) for word in self.argv])


class Location(NamedTuple):
    """A URL, with the credentials for its server."""

    endpoint: Endpoint
    path: str


def _path(*segments: str) -> str:
    return "".join(f"/{quote(segment, safe='')}" for segment in segments if segment)


class TargetContainer(msgspec.Struct, rename="camel"):
    """The fields of a v1.Container that the checks read."""

    name: str
    stdin: bool = False
    stdin_once: bool = False
    tty: bool = False


class _TargetRunning(msgspec.Struct, rename="camel"):
    """Part of a v1.ContainerStateRunning."""

    started_at: datetime | None = None


class _TargetState(msgspec.Struct):
    """Part of a v1.ContainerState."""

    running: _TargetRunning = msgspec.field(default_factory=_TargetRunning)


class TargetContainerStatus(msgspec.Struct, rename="camel"):
    """The fields of a v1.ContainerStatus that the checks read."""

    name: str
    restart_count: int = 0
    state: _TargetState = msgspec.field(default_factory=_TargetState)


class _TargetMetadata(msgspec.Struct):
    """Part of a pod's ObjectMeta."""

    name: str
    namespace: str = "default"
    uid: str = ""
    labels: dict[str, str] = {}


class _TargetSpec(msgspec.Struct):
    """Part of a v1.PodSpec."""

    containers: list[TargetContainer]


class _TargetStatus(msgspec.Struct, rename="camel"):
    """Part of a v1.PodStatus."""

    container_statuses: list[TargetContainerStatus] = []


class TargetPod(msgspec.Struct):
    """The fields of a v1.Pod that the checks read."""

    metadata: _TargetMetadata
    spec: _TargetSpec
    status: _TargetStatus = msgspec.field(default_factory=_TargetStatus)

    def container(self, name: str) -> tuple[TargetContainer, TargetContainerStatus]:
        """The spec and status of the named container, or of the first if `name` is empty."""
        spec = next((c for c in self.spec.containers if name in ("", c.name)), None)
        if not spec:
            names = ", ".join(c.name for c in self.spec.containers)
            raise NotFound(f"pod {self.metadata.name} has no container {name!r}; it has: {names}")
        statuses = (s for s in self.status.container_statuses if s.name == spec.name)
        return spec, next(statuses, TargetContainerStatus(spec.name))


def scratch_pod(name: str, container: TargetContainer) -> TargetPod:
    """Describe a pod that the suite has made for itself."""
    metadata = _TargetMetadata(name, labels={SCRATCH_LABEL: "scratch"})
    return TargetPod(metadata, _TargetSpec([container]))


class _KubeletPodList(msgspec.Struct):
    """The response of a kubelet's /pods."""

    items: list[TargetPod] | None = None


async def fetch_pod(endpoint: Endpoint, target: Target) -> TargetPod:
    """Get the pod. A kubelet has no route for one pod, so its whole list is searched."""
    path = "/pods" if target.dialect == "kubelet" else target.pod_path
    hint = f"; is --dialect {target.dialect} right?"
    async with request(endpoint, "GET", path) as response:
        if response.status != 200:
            refusal = await response.refusal()
            no_route = refusal.status == 404 and target.pod not in str(refusal)
            raise Refused(refusal.status, f"GET {path}: {refusal}{hint if no_route else ''}")
        with endpoint.waiting():
            body = await response.read(_MAX_POD_LIST)
    try:
        if target.dialect == "apiserver":
            return msgspec.json.decode(body, type=TargetPod)
        pods = msgspec.json.decode(body, type=_KubeletPodList).items or []
    except msgspec.DecodeError as error:
        raise StreamError(f"GET {path} gave no pod: {error}{hint}") from None
    for pod in pods:
        if (pod.metadata.namespace, pod.metadata.name) == (target.namespace, target.pod):
            return pod
    raise NotFound(f"the node has no pod {target.pod} in the namespace {target.namespace}")
