"""Following the logs of the pods that a label selector matches, as they come and restart."""

from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace

import trio

from streamsrv.client.cuts import LONGEST_PAUSE, Notice, Patience
from streamsrv.client.podclient import PodClient
from streamsrv.client.podlist import list_pods, watch_pods
from streamsrv.common.errors import NotFound, Refused, StreamError
from streamsrv.common.tasks import background, first_error
from streamsrv.wire.remote.kubeapi import Json
from .reading import LogRequest, Run, run_of
from .resuming import ResumingLog

_WATCH_TIME = 60  # a watch that has gone silent cannot be told from a quiet one


@dataclass
class _Followed:
    """One container of one pod. At most one task reads it at a time."""

    request: LogRequest
    log: ResumingLog
    latest: Run
    next_number: int  # the number of the first run that has not been read
    is_read_now: bool = False


@dataclass
class SelectionFollower:
    """Passes whole lines to `sink`, which several tasks call at once. Call `run` once."""

    client: PodClient
    selector: str
    choose: Callable[[Json], list[str]]  # which of a pod's containers to follow
    request: LogRequest  # applies to the runs there at the start; later ones are read whole
    sink: Callable[[LogRequest, bytes], Awaitable[None]]
    reconnect: float
    most: int  # logs that may be open at once
    notice: Notice
    on_gap: Notice

    def __post_init__(self) -> None:
        self._followed: dict[str, dict[str, _Followed]] = {}  # by pod UID, then by container
        self._open = 0
        self._has_listed = False

    async def run(self) -> None:
        """Never returns. Raises `StreamError` at a cut that `reconnect` does not cover."""
        patience = Patience(self.reconnect, self.notice)
        with first_error():
            async with background() as self._readers:
                while True:
                    try:
                        await self._list_and_watch(patience)
                        await trio.sleep(LONGEST_PAUSE)
                    except StreamError as error:
                        await patience.pause_after(error)

    async def _list_and_watch(self, patience: Patience) -> None:
        listed = await list_pods(self.client, self.selector)
        uids = {pod["metadata"]["uid"] for pod in listed["items"]}
        self._followed = {uid: self._followed[uid] for uid in uids & self._followed.keys()}
        for pod in listed["items"]:
            self._see(pod)
        if not (uids or self._has_listed):
            self.notice(f"no pod in the namespace {self.client.namespace} matches yet; waiting")
        self._has_listed = True
        async with watch_pods(self.client, self.selector, listed) as events:
            patience.reset()
            # A watch that ends with an error, such as an expired version, needs only a new list.
            with trio.move_on_after(_WATCH_TIME), suppress(Refused):
                while event := await events.next():
                    if event.type == "DELETED":
                        self._followed.pop(event.object["metadata"]["uid"], None)
                    else:
                        self._see(event.object)

    def _see(self, pod: Json) -> None:
        known = self._followed.setdefault(pod["metadata"]["uid"], {})
        for name in self.choose(pod):
            if not (run := run_of(pod, name)):
                continue
            if not (followed := known.get(name)):
                followed = known[name] = self._meet(pod["metadata"]["name"], name, run)
            followed.latest = run
            if not followed.is_read_now and run.number >= followed.next_number:
                if self._open == self.most:
                    raise StreamError(f"over {self.most} logs to follow; see --max-log-requests")
                followed.is_read_now = True
                self._open += 1
                self._readers.start_soon(self._read, followed)

    def _meet(self, pod: str, container: str, run: Run) -> _Followed:
        request = replace(self.request, pod=pod, container=container)
        if self._has_listed:
            request = replace(request, tail=None, since=None)
        log = ResumingLog(self.client, request, self.reconnect, self.notice, self.on_gap)
        first = max(0, run.number - 1) if self._has_listed else run.number
        return _Followed(request, log, run, first)

    async def _read(self, followed: _Followed) -> None:
        try:
            while followed.latest.number >= followed.next_number:
                run = followed.latest._replace(number=followed.next_number)
                async with aclosing(followed.log.read_run(run)) as lines:
                    async for block in lines:
                        await self.sink(followed.request, block)
                followed.next_number += 1
        except StreamError:
            if not await self._is_gone(followed):
                raise
            self.on_gap(f"{followed.request.pod} is gone; its last lines may be missing")
            return  # it stays marked as being read, so that no event starts it again
        finally:
            self._open -= 1
        followed.is_read_now = False

    async def _is_gone(self, followed: _Followed) -> bool:
        try:
            metadata = (await self.client.pod(followed.request.pod) or {}).get("metadata", {})
        except StreamError as error:
            return isinstance(error, NotFound)
        return "deletionTimestamp" in metadata or metadata.get("uid") != followed.latest.uid
