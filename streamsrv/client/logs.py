"""Reading a container's log."""

from contextlib import suppress

import trio

from ..errors import NotFound, StreamError
from ..protocols import websocket
from ..protocols.errors import ProtocolError
from ..tasks import STREAM_GONE
from ..transport.link import Link
from .conversation import Sink
from .podclient import PodClient, Query
from .upgrade import upgrade

_STATUS_LAG = 10  # how long a pod's status may take to show that a container has exited
_POLL_INTERVAL = 0.25


async def read_log(client: PodClient, pod: str, query: Query, sink: Sink) -> None:
    """Pass the log to `sink`. Raises `StreamError` if the log is truncated.

    An API server that loses the node ends the log normally. So a followed log counts as whole
    only once its container has stopped.
    """
    length = 0

    async def count(data: bytes | bytearray) -> None:
        nonlocal length
        length += len(data)
        await sink(data)

    is_live = query.get("follow") and not query.get("previous")
    run = await _current_run(client, pod, query.get("container")) if is_live else None
    await _read(client, client.path(pod, "log", query), count)
    if run and length != query.get("limitBytes"):
        try:
            with trio.fail_after(_STATUS_LAG):
                while await _current_run(client, pod, query.get("container")) == run:
                    await trio.sleep(_POLL_INTERVAL)
        except trio.TooSlowError:
            raise StreamError("the log was cut short: its container is still running") from None
        except StreamError as error:
            raise StreamError(f"the log may have been cut short: {error}") from None


async def _current_run(client: PodClient, name: str, container: object) -> object:
    """What tells this run of the container from others. None unless it is known to be running."""
    try:
        pod = await client.pod(name) or {}
    except NotFound:
        return None
    # The kubelet updates the status of a pod that is being deleted only when all of it has stopped.
    if (metadata := pod.get("metadata", {})).get("deletionTimestamp"):
        return None
    for kind in ("containerStatuses", "initContainerStatuses", "ephemeralContainerStatuses"):
        for status in pod.get("status", {}).get(kind) or []:
            if status["name"] == container and "running" in status.get("state", {}):
                return metadata.get("uid"), status.get("containerID"), status.get("restartCount")
    return None


async def _read(client: PodClient, path: str, sink: Sink) -> None:
    if offers := client.offers.for_logs():
        async with client.upgrade(upgrade, path, offers) as (link, _):
            await _read_messages(link, sink)
    else:
        async with client.get(path) as response:
            while data := await response.receive_some():
                await sink(data)


async def _read_messages(link: Link, sink: Sink) -> None:
    codec = websocket.Codec(client=True)
    with suppress(ProtocolError, *STREAM_GONE):
        while data := await link.receive_some():
            for event in codec.receive(data):
                match event:
                    case websocket.Fragment():
                        await sink(event.data)
                    case websocket.Ping():
                        await link.send_all(codec.control(websocket.Pong(event.payload)))
                    case websocket.Close(websocket.NORMAL_CLOSURE):
                        return
                    case websocket.Close(code, reason):
                        raise StreamError(f"the log was cut short: {reason or code}")
    raise StreamError("the connection was lost before the end of the log")
