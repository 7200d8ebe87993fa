"""Reading a container's log over one connection."""

import math
import sys
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import trio

from streamsrv.client.podclient import PodClient, container_status
from streamsrv.common.errors import NotFound, StreamError
from streamsrv.common.tasks import STREAM_GONE
from streamsrv.protocols import websocket
from streamsrv.protocols.errors import ProtocolError
from streamsrv.wire.remote.http import HttpError
from streamsrv.wire.remote.kubeapi import Json, Query
from streamsrv.wire.remote.upgrade import upgrade
from streamsrv.wire.transport.link import Link
from .wholeness import WITNESS_LINES, WholeLog

Receive = Callable[[], Awaitable[bytes]]

STATUS_LAG = 10  # how long a pod's status may take to show that a container has exited
_POLL_INTERVAL = 0.25
_SINCE_MARGIN = 5
_MAX_WITNESS = 4 * 1024 * 1024


@dataclass(frozen=True)
class LogRequest:
    """Which log to read, and how much of it. The fields are the flags of `kubectl logs`."""

    pod: str
    container: str | None
    follow: bool = False
    previous: bool = False
    tail: int | None = None
    since: float | None = None
    since_time: str | None = None
    timestamps: bool = False
    limit_bytes: int | None = None
    insecure_skip_tls_verify_backend: bool = False

    def path(self, client: PodClient) -> str:
        query: Query = {
            "container": self.container,
            "follow": self.follow,
            "previous": self.previous,
            "tailLines": self.tail,
            "sinceSeconds": math.ceil(self.since) if self.since else None,
            "sinceTime": self.since_time,
            "timestamps": self.timestamps,
            "limitBytes": self.limit_bytes,
            "insecureSkipTLSVerifyBackend": self.insecure_skip_tls_verify_backend,
        }
        return client.path(self.pod, "log", query)


class Run(NamedTuple):
    """The run of a container whose log a request gets, as its pod's status has it."""

    uid: str  # the pod's UID
    number: int  # its restartCount
    is_running: bool
    # The kubelet updates the status of a pod that is being deleted only when all of it has stopped.
    is_deleted: bool


def run_of(pod: Json, container: str | None) -> Run | None:
    """None until the container has started for the first time."""
    status = container_status(pod, container)
    state, metadata = status.get("state") or {}, pod["metadata"]
    if not (state.keys() & {"running", "terminated"} or status.get("lastState")):
        return None
    number, is_deleted = status.get("restartCount", 0), "deletionTimestamp" in metadata
    return Run(metadata.get("uid", ""), number, "running" in state, is_deleted)


@asynccontextmanager
async def open_log(
    client: PodClient, request: LogRequest, *, plain: bool = False
) -> AsyncIterator[Receive]:
    """Yields a function that gives the next bytes, and raises `StreamError` at a truncated end.

    An API server that loses the node ends the log normally. So a running container's log that is
    followed counts as whole only once the container has stopped, and any other must pass
    `WholeLog`. With `plain`, the transport is HTTP, which needs no task.
    """
    run = await _live_run(client, request) if request.follow and not request.previous else None
    whole = None if run else await expect_whole(client, request)
    left = request.limit_bytes or sys.maxsize
    if whole:  # a server would count the timestamps against the limit
        request = replace(request, timestamps=True, limit_bytes=None)

    async def receive() -> bytes:
        nonlocal left
        while left:
            data = await source()
            if run and not data:
                await _check_stopped(client, request, run)
            shown = (whole.filter(data) if whole else data)[:left]
            left -= len(shown)
            if shown or not data:
                return shown
        return b""

    source: Receive
    if not plain and (offers := client.offers.for_logs()):
        async with client.upgrade(upgrade, request.path(client), offers) as (link, _):
            source = _LogMessages(link).receive_some
            yield receive
    else:
        async with client.get(request.path(client)) as response:
            source = response.receive_some
            yield receive


async def expect_whole(client: PodClient, request: LogRequest) -> WholeLog:
    """Call it just before making `request`, which must then ask for timestamps."""
    # A line could grow too old for `since` between the two requests.
    since = request.since - _SINCE_MARGIN if request.since else None
    if since is not None and since <= 0:
        return WholeLog(b"", keep_timestamps=request.timestamps)
    tail = WITNESS_LINES if request.tail is None else min(request.tail, WITNESS_LINES)
    last_lines = replace(
        request, follow=False, tail=tail, since=since, timestamps=True, limit_bytes=_MAX_WITNESS
    )
    async with client.get(last_lines.path(client)) as response:
        try:
            with trio.fail_after(client.api.timeout):
                witness = await response.read(_MAX_WITNESS)
        except trio.TooSlowError:
            raise HttpError("the log has gone silent") from None
    return WholeLog(witness, keep_timestamps=request.timestamps)


async def _check_stopped(client: PodClient, request: LogRequest, run: Run) -> None:
    try:
        with trio.fail_after(STATUS_LAG):
            while await _live_run(client, request) == run:
                await trio.sleep(_POLL_INTERVAL)
    except trio.TooSlowError:
        raise StreamError("the log was cut short: its container is still running") from None
    except StreamError as error:
        raise StreamError(f"the log may have been cut short: {error}") from None


async def _live_run(client: PodClient, request: LogRequest) -> Run | None:
    """None unless the container is known to be running."""
    with suppress(NotFound):
        if (pod := await client.pod(request.pod)) and (run := run_of(pod, request.container)):
            return run if run.is_running and not run.is_deleted else None
    return None


class _LogMessages:
    """A log that comes as WebSocket messages. It borrows `link`."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._codec = websocket.Codec(client=True)
        self._events: deque[object] = deque()

    async def receive_some(self) -> bytes:
        with suppress(ProtocolError, *STREAM_GONE):
            while self._events or (data := await self._link.receive_some()):
                if not self._events:
                    self._events += self._codec.receive(data)
                match self._events and self._events.popleft():
                    case websocket.Fragment(payload) if payload:
                        return bytes(payload)
                    case websocket.Ping(payload):
                        await self._link.send_all(self._codec.control(websocket.Pong(payload)))
                    case websocket.Close(websocket.NORMAL_CLOSURE):
                        return b""
                    case websocket.Close(code, reason):
                        raise StreamError(f"the log was cut short: {reason or code}")
        raise StreamError("the connection was lost before the end of the log")
