"""Upgrade requests put together by hand, for checks that look at the answer alone."""

from ..client.http import Headers
from ..protocols import spdy
from ..protocols.remotecommand import V4
from .check import require
from .probe import OUTPUT, Answer, Probe

# The sample of RFC 6455 section 1.3
SAMPLE_KEY = "dGhlIHNhbXBsZSBub25jZQ=="
SAMPLE_ACCEPT = "s3pPLMBiTxaQ9kYGzzhZRbK+xOo="


def harmless_path(probe: Probe) -> str:
    return probe.target.command_path(["true"], OUTPUT)


async def ask_upgrade(
    probe: Probe, *offers: str, path: str = "", method: str = "", changes: Headers = ()
) -> Answer:
    """Each of `offers` is a header line. `changes` replace or add other headers."""
    if probe.transport == "spdy":
        usual_method, offer_header = "POST", spdy.VERSION_HEADER
        headers = {"Upgrade": spdy.UPGRADE}
    else:
        usual_method, offer_header = "GET", "Sec-WebSocket-Protocol"
        headers = {"Upgrade": "websocket", "Sec-WebSocket-Version": "13"}
        headers["Sec-WebSocket-Key"] = SAMPLE_KEY
    headers |= {"Connection": "Upgrade", **dict(changes)}
    lines = [*headers.items(), *((offer_header, offer) for offer in offers)]
    return await probe.ask(method or usual_method, path or harmless_path(probe), lines)


async def need_versions(probe: Probe, *protocols: str) -> None:
    """Skip unless each is taken when asked for plainly. Else a refusal would prove nothing."""
    for protocol in protocols or [V4]:
        (await probe.connect(harmless_path(probe), [protocol])).drop()


def chosen(answer: Answer) -> str:
    require(answer.status == 101, "HTTP 101", str(answer))
    return answer.head.header(spdy.VERSION_HEADER) or answer.head.header("sec-websocket-protocol")


def expect_status(answer: Answer, *statuses: int) -> None:
    require(answer.status in statuses, f"HTTP {' or '.join(map(str, statuses))}", str(answer))
