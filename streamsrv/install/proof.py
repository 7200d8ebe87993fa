"""Asking the running server, and proving that the kubelet uses it."""

import time
from collections.abc import Callable
from datetime import datetime
from typing import Any, TypeVar

import trio

from streamsrv.common.errors import StreamError
from streamsrv.server.control import messages
from streamsrv.server.control.admin import beside_relay, open_admin
from streamsrv.server.control.messages import ServerStatus
from .node import why_not_ready
from .paths import INSTALLED_RELAY
from .switch import find_kubelet_service

T = TypeVar("T")

_RELOAD_TIMEOUT = 150  # longer than the supervisor gives workers to start, twice over
_POLL_INTERVAL = 1
_STEADY_TIME = 3  # so that a server which crashes just after its start does not pass


def server_status(relay: str) -> ServerStatus:
    status: ServerStatus = trio.run(_call, relay, messages.GetStatus(), ServerStatus, 10)
    return status


def server_metrics(relay: str) -> bytes:
    metrics: bytes = trio.run(_call, relay, messages.GetMetrics(), bytes, 10)
    return metrics


def reload_server(relay: str) -> None:
    trio.run(_call, relay, messages.Reload(), None, _RELOAD_TIMEOUT)


async def _call(relay: str, call: messages.Message, reply: Any, timeout: float) -> Any:
    async with open_admin(beside_relay(relay)) as admin:
        return await admin.call(call, reply, timeout)


def wait_for_server(deadline: float) -> None:
    keep_trying(_status_if_whole, deadline)


def _status_if_whole() -> ServerStatus:
    """A taken port is no reason to fail, since the kubelet's sessions do not need it."""
    status = server_status(INSTALLED_RELAY)
    for part, why in status.faults.items():
        if part != "port":
            raise StreamError(f"the part '{part}' is down: {why}")
    return status


def prove(deadline: float, kubelet_restarted: datetime | None) -> ServerStatus:
    """Return once the server is whole, the kubelet's calls go through it, and the node is Ready."""

    def check() -> ServerStatus:
        before = _status_if_whole()
        kubelet = find_kubelet_service().kubelet
        if kubelet.pid not in before.kubelet_pids:
            raise StreamError("the kubelet does not use streamsrv's socket")
        if why := trio.run(why_not_ready, kubelet, kubelet_restarted):
            raise StreamError(why)
        time.sleep(_STEADY_TIME)
        after = _status_if_whole()
        if after.pid != before.pid or kubelet.pid not in after.kubelet_pids:
            raise StreamError("streamsrv or the kubelet keeps restarting")
        return after

    return keep_trying(check, deadline)


def keep_trying(check: Callable[[], T], deadline: float) -> T:
    """Past `deadline`, which is on the monotonic clock, the last `StreamError` is raised."""
    while True:
        try:
            return check()
        except StreamError:
            if time.monotonic() > deadline:
                raise
        time.sleep(_POLL_INTERVAL)
