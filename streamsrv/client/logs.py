"""Reading a container's log."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, suppress

from ..errors import StreamError
from ..protocols import websocket
from ..protocols.errors import ProtocolError
from ..tasks import STREAM_GONE
from ..transport.link import Link
from .cluster import PodClient, Query
from .conversation import Sink
from .http import Endpoint
from .upgrade import Transport, Upgraded, upgrade


async def read_log(cluster: PodClient, pod: str, query: Query, sink: Sink) -> None:
    """Raises `StreamError` if the log is cut short."""
    path = cluster.path(pod, "log", query)

    def start(
        endpoint: Endpoint, transport: Transport, protocols: Sequence[str]
    ) -> AbstractAsyncContextManager[Upgraded]:
        return upgrade(endpoint, path, transport, protocols)

    if offers := cluster.wire.for_logs():
        async with cluster.upgrade(offers, start) as (link, _):
            await _read_messages(link, sink)
    else:
        async with cluster.get(path) as response:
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
