"""Building pods from the sandboxes and containers that a CRI runtime lists."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from typing import Any, Literal

import msgspec
import trio

from ...errors import NotFound, StreamError
from ...pods import Container, Pod
from ..oci.container import Spec
from . import api_pb2 as api
from .rpc import call
from .statuses import StatusCall, StatusFetcher

_NO_STATUS = "its status has not been asked for"
_STATES: dict[int, Literal["running", "terminated"]] = {
    api.CONTAINER_RUNNING: "running",
    api.CONTAINER_EXITED: "terminated",
}


class _StdioConfig(msgspec.Struct, frozen=True):
    """A container's `stdin`, `stdinOnce` and `tty` settings."""

    stdin: bool = False
    stdin_once: bool = False
    tty: bool = False


class VerboseInfo(msgspec.Struct, rename="camel"):
    """The JSON that containerd and CRI-O add to a verbose status. CRI guarantees none of it."""

    pid: int = 0
    runtime_type: str = ""
    runtime_options: dict[str, Any] | None = None
    runtime_spec: Spec | None = None
    config: _StdioConfig | None = None


@dataclass(frozen=True)
class ContainerRun:
    """One CRI container. The kubelet creates a new one for each restart of a pod's container."""

    status: api.ContainerStatus
    info: VerboseInfo
    sandbox_id: str
    error: str = ""  # why `info`, and perhaps a part of `status`, is missing


@dataclass(frozen=True)
class Sandbox:
    """One CRI pod sandbox."""

    state: int
    ip: str
    info: VerboseInfo
    handler: str | None  # the RuntimeClass's handler, which is empty for the default
    error: str = ""  # why `info`, and perhaps `ip` and `handler`, are missing


class Inventory:
    """A cache of the runtime's sandboxes and containers, and of the pods that they make up.

    `CriRuntime` owns it, and the relay reads it too. Any task may call `refresh`; the attributes
    hold the result of the last one that succeeded. A refresh always fetches both lists, but fetches
    the status of an item only if it is new or its state has changed. An item whose status
    cannot be had is still listed, with an `error`, and later refreshes ask for it again.
    """

    def __init__(self, path: str) -> None:
        self.runs: dict[str, ContainerRun] = {}  # by container id
        self.sandboxes: dict[str, Sandbox] = {}  # by sandbox id
        self.pods: dict[str, Pod] = {}  # by uid, oldest first
        self._histories: dict[str, dict[str, list[ContainerRun]]] = {}  # by pod uid and name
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
        """The runs of the pod's container `name`, oldest first."""
        return self._histories.get(pod.uid, {}).get(name, [])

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

    async def complete_sandbox(self, sandbox_id: str) -> Sandbox:
        """As `complete`, for a sandbox that is in `sandboxes`."""
        if (sandbox := self.sandboxes[sandbox_id]).error:
            with suppress(StreamError):
                return await self._fetch_sandbox(sandbox_id, sandbox.state, sandbox.handler, True)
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
                new = await self._fetch_sandbox(item_id, old.state, old.handler, verbose)
                sandboxes[item_id] = new
            else:
                runs[item_id] = await self._fetch_run(item_id, runs[item_id].sandbox_id, verbose)

        items: dict[str, Sandbox | ContainerRun] = {**sandboxes, **runs}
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
        self.sandboxes, self.runs = sandboxes, runs
        self._assemble([s for s in pod_list.items if s.id in sandboxes], listed.containers)

    def _known_sandbox(self, item: api.Sandbox) -> Sandbox:
        if (known := self.sandboxes.get(item.id)) and known.state == item.state:
            return known
        return Sandbox(item.state, "", VerboseInfo(), item.runtime_handler or None, _NO_STATUS)

    def _known_run(self, item: api.Container) -> ContainerRun:
        """The cached run if its state is the same, or else as much as the list tells."""
        known = self.runs.get(item.id)
        if known and known.status.state == item.state:
            return known
        status = api.ContainerStatus(id=item.id, metadata=item.metadata, image=item.image)
        status.created_at, status.state = item.created_at, item.state
        if item.state == api.CONTAINER_RUNNING:
            status.started_at = item.created_at
        elif item.state == api.CONTAINER_EXITED:  # its exit code is not known
            status.state, status.reason = api.CONTAINER_UNKNOWN, "ContainerStatusUnknown"
        return ContainerRun(status, VerboseInfo(), item.pod_sandbox_id, _NO_STATUS)

    async def _fetch_sandbox(
        self, sandbox_id: str, state: int, handler: str | None, verbose: bool
    ) -> Sandbox:
        answer = await self.sandbox_status(sandbox_id, verbose)
        handler = answer.status.runtime_handler or handler or ""
        return Sandbox(state, answer.status.network.ip, _info(answer.info.get("info")), handler)

    async def _fetch_run(self, container_id: str, sandbox_id: str, verbose: bool) -> ContainerRun:
        answer = await self.container_status(container_id, verbose)
        return ContainerRun(answer.status, _info(answer.info.get("info")), sandbox_id)

    def _assemble(self, listed: Sequence[api.Sandbox], items: Iterable[api.Container]) -> None:
        uids = {sandbox.id: sandbox.metadata.uid for sandbox in listed}
        histories: dict[str, dict[str, list[ContainerRun]]] = defaultdict(dict)
        for uid, earlier in self._histories.items():
            # The first container is kubectl's default, so a restart must not change the order.
            histories[uid] = {name: [] for name in earlier}
        for item in sorted(items, key=lambda item: item.created_at):
            if item.pod_sandbox_id in uids and (run := self.runs.get(item.id)):
                by_name = histories[uids[item.pod_sandbox_id]]
                by_name.setdefault(run.status.metadata.name, []).append(run)
        self._histories = {uid: histories[uid] for uid in uids.values()}
        self.pods = {}
        for sandbox in sorted(listed, key=lambda s: (s.state == api.SANDBOX_READY, s.created_at)):
            uid = sandbox.metadata.uid
            newest = [runs[-1] for runs in histories[uid].values() if runs]
            self.pods.pop(uid, None)
            self.pods[uid] = _pod(sandbox, self.sandboxes[sandbox.id].ip, newest)


def _info(text: str | None) -> VerboseInfo:
    try:
        return msgspec.json.decode(text or "{}", type=VerboseInfo)
    except msgspec.DecodeError:
        return VerboseInfo()  # an unknown format; exec still works through the streaming URL


def _pod(sandbox: api.Sandbox, ip: str, runs: Sequence[ContainerRun]) -> Pod:
    first_runs = [run.status.created_at for run in runs if not run.status.metadata.attempt]
    containers = [_container(run, max(first_runs, default=0)) for run in runs]
    phase: Literal["Pending", "Running", "Succeeded", "Failed"]
    if sandbox.state == api.SANDBOX_READY:
        phase = "Running" if any(c.started and not c.init for c in containers) else "Pending"
    else:
        phase = "Succeeded" if {c.exit_code for c in containers} == {0} else "Failed"
    return Pod(
        sandbox.metadata.name,
        tuple(containers),
        namespace=sandbox.metadata.namespace,
        uid=sandbox.metadata.uid,
        id=sandbox.id,
        labels={k: v for k, v in sandbox.labels.items() if not k.startswith("io.kubernetes.")},
        annotations=dict(sandbox.annotations),
        created=_datetime(sandbox.created_at),
        phase=phase,
        ip=ip,
    )


def _container(run: ContainerRun, last_created: int) -> Container:
    """Convert a run. `last_created` is when the last of the pod's containers was first created.

    CRI does not mark init containers, so one that succeeded before that time is taken for one.
    """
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
        started=_datetime(status.started_at),
        finished=_datetime(status.finished_at),
        init=state == "terminated" and status.exit_code == 0 and status.finished_at < last_created,
        stdin=config.stdin,
        stdin_once=config.stdin_once,
        tty=config.tty,
    )


def _crio_config(spec: Spec) -> _StdioConfig:
    keys = (f"io.kubernetes.cri-o.{name}" for name in ("Stdin", "StdinOnce", "TTY"))
    return _StdioConfig(*(spec.annotations.get(key) == "true" for key in keys))


def _datetime(nanoseconds: int) -> datetime | None:
    return datetime.fromtimestamp(nanoseconds / 1e9, UTC) if nanoseconds > 0 else None
