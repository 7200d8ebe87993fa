"""Building pods from the sandboxes and containers that a CRI runtime lists."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property, partial
from typing import Any, Literal

import msgspec
import trio

from streamsrv.common.errors import NotFound, StreamError
from streamsrv.common.pods import Container, Pod
from streamsrv.server.runtime.oci.container import Spec
from . import api_pb2 as api
from .podspecs import Outline, declared_ports, outline_of_runs
from .podstates import container_states, pod_phase
from .rpc import RpcError, call
from .statuses import StatusCall, StatusFetcher

PodKey = tuple[str, str, str]  # a pod's namespace and name, and the uid that the runtime has for it

_NO_STATUS = "its status has not been asked for"
_SOURCE = "kubernetes.io/config.source"  # the kubelet gives every sandbox this annotation
_ADDED_ANNOTATIONS = (_SOURCE, "kubernetes.io/config.seen")
_ADDED_LABELS = ("io.kubernetes.pod.name", "io.kubernetes.pod.namespace", "io.kubernetes.pod.uid")
_STATES: dict[int, Literal["running", "terminated"]] = {
    api.CONTAINER_RUNNING: "running",
    api.CONTAINER_EXITED: "terminated",
}


class _SecurityContext(msgspec.Struct, frozen=True):
    """The kubelet puts a pod's `fsGroup` among these groups too."""

    supplemental_groups: tuple[int, ...] = ()


class _LinuxConfig(msgspec.Struct, frozen=True):
    """The `linux` section of a `_CreationConfig`."""

    security_context: _SecurityContext = _SecurityContext()


class _CreationConfig(msgspec.Struct, frozen=True):
    """What a container was created with."""

    stdin: bool = False
    stdin_once: bool = False
    tty: bool = False
    linux: _LinuxConfig = _LinuxConfig()


class VerboseInfo(msgspec.Struct, rename="camel"):
    """The JSON that containerd and CRI-O add to a verbose status. CRI guarantees none of it."""

    pid: int = 0
    runtime_type: str = ""
    runtime_options: dict[str, Any] | None = None
    runtime_spec: Spec | None = None
    config: _CreationConfig | None = None


@dataclass(frozen=True)
class ContainerRun:
    """One CRI container. The kubelet creates a new one for each restart of a pod's container."""

    status: api.ContainerStatus
    info: VerboseInfo
    sandbox_id: str
    error: str = ""  # why `info`, and perhaps a part of `status`, is missing

    @cached_property
    def container(self) -> Container:
        return _container(self)


@dataclass(frozen=True)
class PodSandbox:
    """One CRI pod sandbox."""

    state: int
    ips: Sequence[str]  # the primary one first
    info: VerboseInfo
    error: str = ""  # why `info`, and perhaps `ips`, are missing
    host_network: bool = False


class Inventory:
    """A cache of the runtime's sandboxes and containers, and of the pods that they make up.

    `CriRuntime` owns it, and the relay reads it too. Any task may call `refresh`; the attributes
    hold the result of the last one that succeeded. A refresh always fetches both lists, but fetches
    the status of an item only if it is new or its state has changed. An item whose status
    cannot be had is still listed, with an `error`, and later refreshes ask for it again.
    """

    def __init__(self, path: str) -> None:
        self.runs: dict[str, ContainerRun] = {}  # by container id
        self.sandboxes: dict[str, PodSandbox] = {}  # by sandbox id
        self.pods: dict[str, Pod] = {}  # by uid, oldest first
        self.outlines: dict[PodKey, Outline] = {}  # of the pods whose spec the owner has
        # By sandbox id and container name, oldest first. The kubelet removes old runs.
        self._first_created: dict[str, dict[str, float]] = {}
        self._runtime_name: str | None = None
        self._path = path
        self._statuses = StatusFetcher()
        self._refreshing = trio.Lock()
        self._refreshed_at = -float("inf")
        self._failure: StreamError | None = None

    async def refresh(self) -> None:
        """Update the cache. Callers that arrive during a refresh share the next, or its error."""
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

    def history(self, pod: Pod, name: str) -> Sequence[ContainerRun]:
        """The run that `logs --previous` means, if the runtime has it, and then the latest."""
        if not (container := pod.container(name)) or container.id not in self.runs:
            return []
        ids = [container.last_run.id if container.last_run else "", container.id]
        return [self.runs[run_id] for run_id in ids if run_id in self.runs]

    def run(self, container: Container) -> ContainerRun:
        if container.id not in self.runs:
            raise NotFound(f"container {container.name} no longer exists")
        return self.runs[container.id]

    async def complete(self, run: ContainerRun) -> ContainerRun:
        """Ask again for a status that is missing, and wait for it longer than a refresh does."""
        if run.error:
            with suppress(StreamError):
                return await self._fetch_run(run.status.id, run.sandbox_id, True)
        return run

    async def complete_sandbox(self, sandbox_id: str) -> PodSandbox:
        """As `complete`, for a sandbox that is in `sandboxes`."""
        if (sandbox := self.sandboxes[sandbox_id]).error:
            with suppress(StreamError):
                return await self._fetch_sandbox(sandbox_id, sandbox.state, True)
        return sandbox

    async def container_status(
        self, container_id: str, verbose: bool = False
    ) -> api.ContainerStatusResponse:
        request = api.StatusRequest(id=container_id, verbose=verbose)
        return await call(self._path, "ContainerStatus", request, api.ContainerStatusResponse)

    async def sandbox_status(
        self, sandbox_id: str, verbose: bool = False
    ) -> api.PodSandboxStatusResponse:
        request = api.StatusRequest(id=sandbox_id, verbose=verbose)
        return await call(self._path, "PodSandboxStatus", request, api.PodSandboxStatusResponse)

    async def _refresh(self) -> None:
        empty, began = api.Empty(), trio.current_time()
        listed = await call(self._path, "ListContainers", empty, api.ListContainersResponse)
        pod_list = await call(self._path, "ListPodSandbox", empty, api.ListPodSandboxResponse)
        sandboxes = {item.id: self._known_sandbox(item) for item in pod_list.items}
        runs = {item.id: self._known_run(item) for item in listed.containers}

        async def update(item_id: str, verbose: bool) -> None:
            if old := sandboxes.get(item_id):
                sandboxes[item_id] = await self._fetch_sandbox(item_id, old.state, verbose)
            else:
                runs[item_id] = await self._fetch_run(item_id, runs[item_id].sandbox_id, verbose)

        items: dict[str, PodSandbox | ContainerRun] = {**sandboxes, **runs}
        calls: dict[str, StatusCall] = {
            item_id: partial(update, item_id) for item_id, item in items.items() if item.error
        }
        errors = await self._statuses.fetch(calls, trio.current_time() - began)
        for item_id, error in errors.items():
            if error is None:  # it was removed after it was listed
                sandboxes.pop(item_id, None)
                runs.pop(item_id, None)
            elif item_id in sandboxes:
                sandboxes[item_id] = replace(sandboxes[item_id], error=error)
            else:
                runs[item_id] = replace(runs[item_id], error=error)
        # Of a pod's sandboxes, the one that is ready counts, or else the newest.
        ranked = sorted(pod_list.items, key=lambda s: (s.state == api.SANDBOX_READY, s.created_at))
        ranked = [sandbox for sandbox in ranked if sandbox.id in sandboxes]
        await self._learn_runtime_name(ranked)
        self.sandboxes, self.runs = sandboxes, runs
        self._assemble(ranked, listed.containers)

    async def _learn_runtime_name(self, sandboxes: Sequence[api.Sandbox]) -> None:
        if self._runtime_name is None and any(_SOURCE in s.annotations for s in sandboxes):
            with suppress(RpcError):
                version = await call(self._path, "Version", api.Empty(), api.VersionResponse)
                self._runtime_name = version.runtime_name

    def _known_sandbox(self, item: api.Sandbox) -> PodSandbox:
        if (known := self.sandboxes.get(item.id)) and known.state == item.state:
            return known
        return PodSandbox(item.state, (), VerboseInfo(), _NO_STATUS)

    def _known_run(self, item: api.Container) -> ContainerRun:
        """The cached run if its state is the same, or else as much as the list tells."""
        known = self.runs.get(item.id)
        if known and known.status.state == item.state:
            return known
        status = api.ContainerStatus(id=item.id, metadata=item.metadata, image=item.image)
        status.created_at, status.state = item.created_at, item.state
        status.annotations.update(item.annotations)
        if item.state == api.CONTAINER_RUNNING:
            status.started_at = item.created_at
        elif item.state == api.CONTAINER_EXITED:  # its exit code is not known
            status.state, status.reason = api.CONTAINER_UNKNOWN, "ContainerStatusUnknown"
        return ContainerRun(status, VerboseInfo(), item.pod_sandbox_id, _NO_STATUS)

    async def _fetch_sandbox(self, sandbox_id: str, state: int, verbose: bool) -> PodSandbox:
        answer = await self.sandbox_status(sandbox_id, verbose)
        info, network = _info(answer.info.get("info")), answer.status.network
        ips = [network.ip, *(other.ip for other in network.additional_ips)] if network.ip else []
        on_host = answer.status.linux.namespaces.options.network == api.NODE
        return PodSandbox(state, ips, info, host_network=on_host)

    async def _fetch_run(self, container_id: str, sandbox_id: str, verbose: bool) -> ContainerRun:
        answer = await self.container_status(container_id, verbose)
        return ContainerRun(answer.status, _info(answer.info.get("info")), sandbox_id)

    def _assemble(self, ranked: Sequence[api.Sandbox], items: Iterable[api.Container]) -> None:
        uids = {sandbox.id: sandbox.metadata.uid for sandbox in ranked}
        self._first_created = {id: self._first_created.get(id, {}) for id in uids}
        latest: dict[str, dict[str, Container]] = defaultdict(dict)  # by uid, and then by name
        for item in sorted(items, key=lambda item: item.created_at):
            if item.pod_sandbox_id in uids and (run := self.runs.get(item.id)):
                container, by_name = run.container, latest[uids[item.pod_sandbox_id]]
                before = by_name.get(container.name)
                if before and before.state == "terminated":
                    container = replace(container, last_run=replace(before, last_run=None))
                by_name[container.name] = container
                first_created = self._first_created[item.pod_sandbox_id]
                first_created.setdefault(container.name, item.created_at / 1e9)
        current = {sandbox.metadata.uid: sandbox for sandbox in ranked}
        self.pods = {
            uid: self._pod(sandbox, latest[uid])
            for sandbox in ranked
            if current[uid := sandbox.metadata.uid] is sandbox
            # An empty, stopped sandbox is what a deleted pod leaves until garbage collection.
            and (sandbox.state == api.SANDBOX_READY or latest[uid])
        }

    def _pod(self, item: api.Sandbox, latest: Mapping[str, Container]) -> Pod:
        sandbox, is_up = self.sandboxes[item.id], item.state == api.SANDBOX_READY
        key = item.metadata.namespace, item.metadata.name, item.metadata.uid
        outline = self.outlines.get(key) or self._outline_without_spec(item, latest)
        containers = container_states(outline, latest, is_up=is_up)
        added = _ADDED_ANNOTATIONS if item.annotations.get(_SOURCE) == "api" else ()
        return Pod(
            item.metadata.name,
            containers,
            namespace=item.metadata.namespace,
            uid=item.metadata.uid,
            id=item.id,
            labels={k: v for k, v in item.labels.items() if k not in _ADDED_LABELS},
            annotations={k: v for k, v in item.annotations.items() if k not in added},
            created=_datetime(item.created_at),
            phase=pod_phase(containers, is_up=is_up),
            restart_policy=outline.restart_policy,
            ip=sandbox.ips[0] if sandbox.ips else "",
            host_network=sandbox.host_network,
            runtime_name=self._runtime_name or "",
            ephemeral_storage_limit=outline.ephemeral_storage_limit,
        )

    def _outline_without_spec(self, item: api.Sandbox, latest: Mapping[str, Container]) -> Outline:
        first_created = self._first_created[item.id]
        names = [name for name in dict.fromkeys([*first_created, *latest]) if name in latest]
        if _SOURCE not in item.annotations:  # no kubelet made it, so its containers are all alike
            return Outline([Container(name) for name in names], "Never")
        runs = [latest[name] for name in names]
        return outline_of_runs(runs, max(first_created.values(), default=0))


def _info(text: str | None) -> VerboseInfo:
    try:
        return msgspec.json.decode(text or "{}", type=VerboseInfo)
    except msgspec.DecodeError:
        return VerboseInfo()  # an unknown format; exec still works through the streaming URL


def _container(run: ContainerRun) -> Container:
    status, state = run.status, _STATES.get(run.status.state)
    config = run.info.config or _crio_config(run.info.runtime_spec or Spec())
    return Container(
        status.metadata.name,
        id=status.id,
        image=status.image.user_specified_image or status.image.image,
        state=state or "waiting",
        reason=status.reason or ("" if state else "ContainerCreating"),
        message=status.message,
        exit_code=status.exit_code if state == "terminated" else None,
        restart_count=status.metadata.attempt,
        started=_datetime(status.started_at),
        finished=_datetime(status.finished_at),
        stdin=config.stdin,
        stdin_once=config.stdin_once,
        tty=config.tty,
        ports=declared_ports(status.annotations),
    )


def _crio_config(spec: Spec) -> _CreationConfig:
    keys = (f"io.kubernetes.cri-o.{name}" for name in ("Stdin", "StdinOnce", "TTY"))
    stdin, stdin_once, tty = (spec.annotations.get(key) == "true" for key in keys)
    return _CreationConfig(stdin, stdin_once, tty)


def _datetime(nanoseconds: int) -> datetime | None:
    return datetime.fromtimestamp(nanoseconds / 1e9, UTC) if nanoseconds > 0 else None
