"""A runtime's sandboxes and containers, put together as pods."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any, Literal

import msgspec
import trio

from ...errors import NotFound, StreamError
from ...pods import Container, Pod
from ...protocols import grpc
from ..oci.container import Spec
from . import api_pb2 as api
from .rpc import RpcError, call

_STATES: dict[int, Literal["running", "terminated"]] = {
    api.CONTAINER_RUNNING: "running",
    api.CONTAINER_EXITED: "terminated",
}


class _Config(msgspec.Struct, frozen=True):
    stdin: bool = False
    stdin_once: bool = False
    tty: bool = False


class Info(msgspec.Struct, rename="camel"):
    """What containerd and CRI-O add to a verbose status. CRI itself promises none of it."""

    pid: int = 0
    runtime_type: str = ""
    runtime_options: dict[str, Any] | None = None
    runtime_spec: Spec | None = None
    config: _Config | None = None


@dataclass(frozen=True)
class Run:
    """One run of a container."""

    status: api.ContainerStatus
    info: Info


@dataclass(frozen=True)
class Sandbox:
    state: int
    ip: str
    info: Info


class Inventory:
    """Lists are asked for each time; a status only when the list shows a change."""

    def __init__(self, path: str) -> None:
        self.runs: dict[str, Run] = {}
        self.sandboxes: dict[str, Sandbox] = {}
        self.pods: dict[str, Pod] = {}  # by uid, oldest first
        self._histories: dict[str, dict[str, list[Run]]] = {}  # by uid and name, oldest first
        self._path = path
        self._refreshing = trio.Lock()
        self._refreshed_at = -float("inf")
        self._failure: StreamError | None = None

    async def refresh(self) -> None:
        """Callers that come while one refresh runs share the next, or its failure."""
        asked_at = trio.current_time()
        async with self._refreshing:
            if self._refreshed_at < asked_at:
                self._refreshed_at, self._failure = trio.current_time(), None
                try:
                    await self._refresh()
                except StreamError as error:
                    self._refreshed_at, self._failure = trio.current_time(), error
                except trio.Cancelled:
                    self._refreshed_at = -float("inf")
                    raise
            if self._failure:
                raise self._failure.with_traceback(None)

    def history(self, pod: Pod, name: str) -> Sequence[Run]:
        return self._histories.get(pod.uid, {}).get(name, [])

    def run(self, container: Container) -> Run:
        if container.id not in self.runs:
            raise NotFound(f"container {container.name} no longer exists")
        return self.runs[container.id]

    async def container_status(self, container_id: str) -> api.ContainerStatusResponse:
        request = api.StatusRequest(id=container_id, verbose=True)
        return await call(self._path, "ContainerStatus", request, api.ContainerStatusResponse)

    async def sandbox_status(self, sandbox_id: str) -> api.PodSandboxStatusResponse:
        request = api.StatusRequest(id=sandbox_id, verbose=True)
        return await call(self._path, "PodSandboxStatus", request, api.PodSandboxStatusResponse)

    async def _refresh(self) -> None:
        empty = api.Empty()
        listed = await call(self._path, "ListContainers", empty, api.ListContainersResponse)
        boxes = await call(self._path, "ListPodSandbox", empty, api.ListPodSandboxResponse)
        sandboxes, runs = {}, {}
        for box in boxes.items:
            with _unless_just_removed():
                sandboxes[box.id] = await self._sandbox(box)
        for item in listed.containers:
            with _unless_just_removed():
                runs[item.id] = await self._run(item)
        self.sandboxes, self.runs = sandboxes, runs
        self._assemble(
            [box for box in boxes.items if box.id in sandboxes],
            [item for item in listed.containers if item.id in runs],
        )

    async def _sandbox(self, box: api.Sandbox) -> Sandbox:
        if (known := self.sandboxes.get(box.id)) and known.state == box.state:
            return known
        answer = await self.sandbox_status(box.id)
        return Sandbox(box.state, answer.status.network.ip, _info(answer.info.get("info")))

    async def _run(self, item: api.Container) -> Run:
        if (known := self.runs.get(item.id)) and known.status.state == item.state:
            return known
        answer = await self.container_status(item.id)
        return Run(answer.status, _info(answer.info.get("info")))

    def _assemble(self, boxes: Sequence[api.Sandbox], items: Iterable[api.Container]) -> None:
        uids = {box.id: box.metadata.uid for box in boxes}
        histories: dict[str, dict[str, list[Run]]] = defaultdict(dict)
        for uid, earlier in self._histories.items():
            # The first container is kubectl's default, so a restart must not change the order.
            histories[uid] = {name: [] for name in earlier}
        for item in sorted(items, key=lambda item: item.created_at):
            if item.pod_sandbox_id in uids:
                run = self.runs[item.id]
                by_name = histories[uids[item.pod_sandbox_id]]
                by_name.setdefault(run.status.metadata.name, []).append(run)
        self._histories = {uid: histories[uid] for uid in uids.values()}
        self.pods = {}
        for box in sorted(boxes, key=lambda box: (box.state == api.SANDBOX_READY, box.created_at)):
            uid = box.metadata.uid
            newest = [runs[-1] for runs in histories[uid].values() if runs]
            self.pods.pop(uid, None)
            self.pods[uid] = _pod(box, self.sandboxes[box.id].ip, newest)


@contextmanager
def _unless_just_removed() -> Iterator[None]:
    try:
        yield
    except RpcError as error:
        if error.code != grpc.Code.NOT_FOUND:
            raise


def _info(text: str | None) -> Info:
    try:
        return msgspec.json.decode(text or "{}", type=Info)
    except msgspec.DecodeError:
        return Info()  # a runtime that we do not know; it still has its streaming URLs


def _pod(box: api.Sandbox, ip: str, runs: Sequence[Run]) -> Pod:
    containers = [_container(run) for run in runs]
    # CRI does not say which are init containers: they are done before another is first made.
    last_made = max((r.status.created_at for r in runs if not r.status.metadata.attempt), default=0)
    containers = [
        replace(container, init=container.exit_code == 0 and run.status.finished_at < last_made)
        for container, run in zip(containers, runs, strict=True)
    ]
    phase: Literal["Pending", "Running", "Succeeded", "Failed"]
    if box.state == api.SANDBOX_READY:
        phase = "Running" if any(c.started and not c.init for c in containers) else "Pending"
    else:
        phase = "Succeeded" if {c.exit_code for c in containers} == {0} else "Failed"
    return Pod(
        box.metadata.name,
        tuple(containers),
        namespace=box.metadata.namespace,
        uid=box.metadata.uid,
        id=box.id,
        labels={k: v for k, v in box.labels.items() if not k.startswith("io.kubernetes.")},
        annotations=dict(box.annotations),
        created=_moment(box.created_at),
        phase=phase,
        ip=ip,
    )


def _container(run: Run) -> Container:
    status, state = run.status, _STATES.get(run.status.state)
    config = run.info.config or _crio_config(run.info.runtime_spec or Spec())
    return Container(
        status.metadata.name,
        id=status.id,
        image=status.image.image,
        state=state or "waiting",
        reason=status.reason or ("" if state else "ContainerCreating"),
        message=status.message,
        exit_code=status.exit_code if state == "terminated" else None,
        restart_count=status.metadata.attempt,
        started=_moment(status.started_at),
        finished=_moment(status.finished_at),
        stdin=config.stdin,
        stdin_once=config.stdin_once,
        tty=config.tty,
    )


def _crio_config(spec: Spec) -> _Config:
    names = ("Stdin", "StdinOnce", "TTY")
    return _Config(*(spec.annotations.get(f"io.kubernetes.cri-o.{n}") == "true" for n in names))


def _moment(nanoseconds: int) -> datetime | None:
    return datetime.fromtimestamp(nanoseconds / 1e9, UTC) if nanoseconds > 0 else None
