"""The pod under test: how each dialect addresses it, and what the server says of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal
from urllib.parse import quote, urlencode

import msgspec

from ..client.http import Endpoint, request
from ..errors import NotFound, Refused, StreamError
from ..limits import MiB
from ..protocols.remotecommand import Stdio

Dialect = Literal["apiserver", "kubelet"]
Query = Sequence[tuple[str, str]]

_MAX_POD_LIST = 64 * MiB
_STREAM_FLAGS = {
    "apiserver": ("stdin", "stdout", "stderr", "tty"),
    "kubelet": ("input", "output", "error", "tty"),
}
_KUBELET_ROUTES = {"portforward": "portForward", "log": "containerLogs"}


@dataclass(frozen=True)
class Target:
    dialect: Dialect
    namespace: str
    pod: str
    container: str = ""
    uid: str = ""  # only a kubelet takes one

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

    def command_path(self, argv: Sequence[str] | None, stdio: Stdio) -> str:
        """That of an exec or, without `argv`, of an attach."""
        wanted = (stdio.stdin, stdio.stdout, stdio.stderr, stdio.tty)
        on = "1" if self.dialect == "kubelet" else "true"
        flags = zip(_STREAM_FLAGS[self.dialect], wanted, strict=True)
        query = [(flag, on) for flag, is_wanted in flags if is_wanted]
        query += [("command", word) for word in argv or ()]
        return self.path("attach" if argv is None else "exec", query)

    def forward_path(self, *ports: object) -> str:
        name = "port" if self.dialect == "kubelet" else "ports"
        return self.path("portforward", [(name, str(port)) for port in ports])


def _path(*segments: str) -> str:
    return "".join(f"/{quote(segment, safe='')}" for segment in segments if segment)


class ContainerSpec(msgspec.Struct, rename="camel"):
    name: str
    stdin: bool = False
    stdin_once: bool = False
    tty: bool = False


class _Running(msgspec.Struct, rename="camel"):
    started_at: datetime | None = None


class _State(msgspec.Struct):
    running: _Running = msgspec.field(default_factory=_Running)


class ContainerStatus(msgspec.Struct, rename="camel"):
    name: str
    restart_count: int = 0
    state: _State = msgspec.field(default_factory=_State)


class _Metadata(msgspec.Struct):
    name: str
    namespace: str = "default"
    uid: str = ""
    labels: dict[str, str] = {}


class _Spec(msgspec.Struct):
    containers: list[ContainerSpec]


class _Status(msgspec.Struct, rename="camel"):
    container_statuses: list[ContainerStatus] = []


class PodObject(msgspec.Struct):
    metadata: _Metadata
    spec: _Spec
    status: _Status = msgspec.field(default_factory=_Status)

    def container(self, name: str) -> tuple[ContainerSpec, ContainerStatus]:
        """The container of that name or, without one, the first."""
        spec = next((c for c in self.spec.containers if name in ("", c.name)), None)
        if not spec:
            names = ", ".join(c.name for c in self.spec.containers)
            raise NotFound(f"pod {self.metadata.name} has no container {name!r}; it has: {names}")
        statuses = (s for s in self.status.container_statuses if s.name == spec.name)
        return spec, next(statuses, ContainerStatus(spec.name))


class _PodList(msgspec.Struct):
    items: list[PodObject] | None = None


async def fetch_pod(endpoint: Endpoint, target: Target) -> PodObject:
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
            return msgspec.json.decode(body, type=PodObject)
        pods = msgspec.json.decode(body, type=_PodList).items or []
    except msgspec.DecodeError as error:
        raise StreamError(f"GET {path} gave no pod: {error}{hint}") from None
    for pod in pods:
        if (pod.metadata.namespace, pod.metadata.name) == (target.namespace, target.pod):
            return pod
    raise NotFound(f"the node has no pod {target.pod} in the namespace {target.namespace}")
