"""Upgrade requests built header by header, for checks that examine only the HTTP response."""

from collections.abc import Sequence

from streamsrv.protocols import spdy
from streamsrv.protocols.remotecommand import V4
from streamsrv.wire.remote.http import Headers
from .probe import OUTPUT, Destination, Probe, ProbeResponse
from .target import Operation

# The example in RFC 6455 section 1.3
SAMPLE_KEY = "dGhlIHNhbXBsZSBub25jZQ=="
SAMPLE_ACCEPT = "s3pPLMBiTxaQ9kYGzzhZRbK+xOo="


def noop(probe: Probe) -> Operation:
    """An exec that does nothing."""
    return probe.target.command(["true"], OUTPUT)


async def request_upgrade(
    probe: Probe,
    *offers: str,
    where: Destination | None = None,
    method: str = "",
    changes: Headers = (),
    needs: Sequence[str] = (V4,),
) -> ProbeResponse:
    """Request an upgrade. Each of `offers` is one header line; `changes` set other headers.

    First, skip the check unless the server accepts an ordinary exec with each protocol in `needs`.
    If it does not, its refusal of the unusual request would prove nothing.
    """
    for protocol in needs:
        (await probe.connect(noop(probe), [protocol])).drop()
    if probe.transport == "spdy":
        usual_method, offer_header = "POST", spdy.VERSION_HEADER
        headers = {"Upgrade": spdy.UPGRADE}
    else:
        usual_method, offer_header = "GET", "Sec-WebSocket-Protocol"
        headers = {"Upgrade": "websocket", "Sec-WebSocket-Version": "13"}
        headers["Sec-WebSocket-Key"] = SAMPLE_KEY
    headers |= {"Connection": "Upgrade", **dict(changes)}
    lines = [*headers.items(), *((offer_header, offer) for offer in offers)]
    return await probe.fetch(method or usual_method, where or noop(probe), lines)


def chosen(response: ProbeResponse) -> str:
    """The protocol that the server chose. The check fails unless the server upgraded."""
    response.expect_status(101)
    head = response.head
    return head.header(spdy.VERSION_HEADER) or head.header("sec-websocket-protocol")
