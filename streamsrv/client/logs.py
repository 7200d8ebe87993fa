"""Reading a container's log."""

from contextlib import suppress

from ..errors import StreamError
from ..protocols import websocket
from ..protocols.errors import ProtocolError
from ..tasks import STREAM_GONE
from ..transport.link import Link
from .conversation import Sink
from .podclient import PodClient, Query
from .upgrade import upgrade


async def read_log(client: PodClient, pod: str, query: Query, sink: Sink) -> None:
    """Pass the log to `sink`. Raises `StreamError` if the log is truncated."""
    path = client.path(pod, "log", query)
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
