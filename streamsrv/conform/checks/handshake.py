"""The upgrade, and the choice of a protocol."""

from ...protocols import spdy
from ...protocols.remotecommand import V1, V2, V3, V4
from ..check import REQUIRED, ROBUST, SPDY, WEBSOCKET, Family, Skip, expect, require, show
from ..probe import Probe
from ..upgrades import (
    SAMPLE_ACCEPT,
    ask_upgrade,
    chosen,
    expect_status,
    harmless_path,
    need_versions,
)

check = Family("handshake")

_UNKNOWN = "v99.channel.k8s.io"


@check(REQUIRED)
async def client_order(probe: Probe) -> None:
    """The client's first choice wins, even when a later one is newer."""
    await need_versions(probe, V1, V4)
    for first, second in ((V1, V4), (V4, V1)):
        expect("the protocol", chosen(await ask_upgrade(probe, f"{first}, {second}")), first)


@check(REQUIRED)
async def unknown_offer(probe: Probe) -> None:
    """An unknown protocol at the head of the list is passed over."""
    await need_versions(probe)
    expect("the protocol", chosen(await ask_upgrade(probe, f"{_UNKNOWN}, {V4}")), V4)


@check(REQUIRED)
async def tight_list(probe: Probe) -> None:
    """A list with no space after its commas, as the Python client sends, is understood."""
    await need_versions(probe)
    expect("the protocol", chosen(await ask_upgrade(probe, f"{_UNKNOWN},{V4},{V1}")), V4)


@check(REQUIRED, over=SPDY)
async def repeated_header(probe: Probe) -> None:
    """Offers on separate header lines, as kubectl sends them, make one list."""
    await need_versions(probe)
    expect("the protocol", chosen(await ask_upgrade(probe, _UNKNOWN, V4, V1)), V4)


@check(REQUIRED)
async def nothing_in_common(probe: Probe) -> None:
    """With no protocol in common the upgrade is refused."""
    await need_versions(probe)
    expect_status(await ask_upgrade(probe, _UNKNOWN), 400, 403)


@check(REQUIRED, over=SPDY)
async def accepted_versions(probe: Probe) -> None:
    """A refusal for want of a common version lists those that the server takes."""
    await need_versions(probe)
    answer = await ask_upgrade(probe, _UNKNOWN)
    listed = answer.head.header(spdy.ACCEPTED_VERSIONS_HEADER)
    # An API server passes on the node's words, but not its headers.
    told = V4 in listed or V4.encode() in answer.body
    require(told, f"{V4} in {spdy.ACCEPTED_VERSIONS_HEADER} or the body", str(answer))


@check(REQUIRED, over=SPDY)
async def no_offer(probe: Probe) -> None:
    """A client that names no version is refused or given the first, never a later one."""
    await need_versions(probe)
    answer = await ask_upgrade(probe)
    expect_status(answer, 101, 400)
    if answer.status == 101:
        require(chosen(answer) in ("", V1), f"no protocol, or {V1}", show(chosen(answer)))


@check(REQUIRED, over=WEBSOCKET)
async def spdy_only_versions(probe: Probe) -> None:
    """v3 and v2, which the JavaScript client offers, are never chosen for a WebSocket."""
    await need_versions(probe, V1)
    expect("the protocol", chosen(await ask_upgrade(probe, f"{V3}, {V2}, {V1}")), V1)


@check(REQUIRED)
async def connection_tokens(probe: Probe) -> None:
    """`Connection: keep-alive, upgrade`, as browsers and proxies send it, asks for an upgrade."""
    await need_versions(probe)
    answer = await ask_upgrade(probe, V4, changes=[("Connection", "keep-alive, upgrade")])
    expect_status(answer, 101)


@check(REQUIRED)
async def switching_headers(probe: Probe) -> None:
    """The 101 carries `Connection: Upgrade`, and names the transport in `Upgrade`."""
    await need_versions(probe)
    answer = await ask_upgrade(probe, V4)
    expect_status(answer, 101)
    for name, word in (("Connection", "upgrade"), ("Upgrade", probe.transport)):
        value = answer.head.header(name)
        require(word in value.lower(), f"{word} in the {name} header", show(value))


@check(REQUIRED, over=SPDY)
async def spdy_by_get(probe: Probe) -> None:
    """A SPDY upgrade may be a GET as well as a POST."""
    await need_versions(probe)
    expect("the protocol", chosen(await ask_upgrade(probe, V4, method="GET")), V4)


@check(REQUIRED, over=WEBSOCKET)
async def accept_key(probe: Probe) -> None:
    """Sec-WebSocket-Accept is derived from the client's key."""
    answer = await ask_upgrade(probe, V4)
    if answer.status != 101:
        raise Skip(f"the server declines: {answer}")
    expect("Sec-WebSocket-Accept", answer.head.header("sec-websocket-accept"), SAMPLE_ACCEPT)


@check(REQUIRED, over=WEBSOCKET)
async def old_websocket(probe: Probe) -> None:
    """A WebSocket version other than 13 is refused."""
    await need_versions(probe)
    answer = await ask_upgrade(probe, V4, changes=[("Sec-WebSocket-Version", "7")])
    expect_status(answer, 400, 426)


@check(REQUIRED, over=WEBSOCKET)
async def unknown_extension(probe: Probe) -> None:
    """An extension that the server does not know is neither agreed to nor a reason to refuse."""
    await need_versions(probe)
    answer = await ask_upgrade(probe, V4, changes=[("Sec-WebSocket-Extensions", "x-unheard-of")])
    expect_status(answer, 101)
    expect("Sec-WebSocket-Extensions", answer.head.header("sec-websocket-extensions"), "")


@check(REQUIRED, over=WEBSOCKET)
async def own_origin(probe: Probe) -> None:
    """An Origin that names the server itself, as the Python client sends, is let in."""
    await need_versions(probe)
    endpoint = probe.subject.endpoint
    origin = f"{'https' if endpoint.tls else 'http'}://{endpoint.authority}"
    expect_status(await ask_upgrade(probe, V4, changes=[("Origin", origin)]), 101)


@check(ROBUST, over=SPDY)
async def no_upgrade(probe: Probe) -> None:
    """An exec that asks for no upgrade is refused as the client's mistake."""
    expect_status(await probe.ask("POST", harmless_path(probe)), 400, 426)
