"""The upgrade, and the choice of a protocol."""

from streamsrv.conform.assertions import Skip, expect, require, show
from streamsrv.conform.check import REQUIRED, ROBUST, SPDY, WEBSOCKET, Family
from streamsrv.conform.probe import Probe
from streamsrv.conform.upgrades import SAMPLE_ACCEPT, chosen, noop, request_upgrade
from streamsrv.protocols import spdy
from streamsrv.protocols.remotecommand import V1, V2, V3, V4

check = Family[Probe]("handshake")

_UNKNOWN = "v99.channel.k8s.io"


@check(REQUIRED, "httpstream.negotiateProtocol; wsstream.handshake")
async def client_order(probe: Probe) -> None:
    """The client's first choice wins, even when a later one is newer."""
    for first, second in ((V1, V4), (V4, V1)):
        response = await request_upgrade(probe, f"{first}, {second}", needs=[first, second])
        expect("the protocol", chosen(response), first)


@check(REQUIRED, "httpstream.negotiateProtocol; wsstream.handshake")
async def unknown_offer(probe: Probe) -> None:
    """An unknown protocol at the head of the list is ignored."""
    expect("the protocol", chosen(await request_upgrade(probe, f"{_UNKNOWN}, {V4}")), V4)


@check(REQUIRED, "RFC 9110 section 5.6.1")
async def tight_list(probe: Probe) -> None:
    """A list with no space after its commas, as the Python client sends, is understood."""
    expect("the protocol", chosen(await request_upgrade(probe, f"{_UNKNOWN},{V4},{V1}")), V4)


@check(REQUIRED, "RFC 9110 section 5.3; httpstream.Handshake", over=SPDY)
async def repeated_header(probe: Probe) -> None:
    """Offers on separate header lines, as kubectl sends them, make one list."""
    expect("the protocol", chosen(await request_upgrade(probe, _UNKNOWN, V4, V1)), V4)


@check(REQUIRED, "httpstream.Handshake; wsstream.handshake")
async def nothing_in_common(probe: Probe) -> None:
    """With no protocol in common the upgrade is refused."""
    (await request_upgrade(probe, _UNKNOWN)).expect_status(400, 403)


@check(ROBUST, over=SPDY)
async def accepted_versions(probe: Probe) -> None:
    """When no version is in common, the refusal lists those that the server accepts."""
    response = await request_upgrade(probe, _UNKNOWN)
    listed = response.head.header(spdy.ACCEPTED_VERSIONS_HEADER)
    # An API server forwards the body of the kubelet's refusal, but not its headers.
    reported = V4 in listed or V4.encode() in response.body
    require(reported, f"{V4} in {spdy.ACCEPTED_VERSIONS_HEADER} or the body", str(response))


@check(REQUIRED, "httpstream.Handshake", over=SPDY)
async def no_offer(probe: Probe) -> None:
    """A client that names no version is refused or given v1, never a later one."""
    response = await request_upgrade(probe)
    response.expect_status(101, 400)
    if response.status == 101:
        require(chosen(response) in ("", V1), f"no protocol, or {V1}", show(chosen(response)))


@check(ROBUST, over=WEBSOCKET)
async def spdy_only_versions(probe: Probe) -> None:
    """v3 and v2, which the JavaScript client offers, are never chosen for a WebSocket."""
    response = await request_upgrade(probe, f"{V3}, {V2}, {V1}", needs=[V1])
    expect("the protocol", chosen(response), V1)


@check(REQUIRED, "RFC 9110 section 7.6.1; RFC 6455 section 4.2.1")
async def connection_tokens(probe: Probe) -> None:
    """`Connection: keep-alive, upgrade`, as browsers and proxies send it, asks for an upgrade."""
    response = await request_upgrade(probe, V4, changes=[("Connection", "keep-alive, upgrade")])
    response.expect_status(101)


@check(REQUIRED, "RFC 6455 section 4.2.2; spdy.SpdyRoundTripper.NewConnection")
async def switching_headers(probe: Probe) -> None:
    """The 101 carries `Connection: Upgrade`, and names the transport in `Upgrade`."""
    response = await request_upgrade(probe, V4)
    response.expect_status(101)
    for name, word in (("Connection", "upgrade"), ("Upgrade", probe.transport)):
        value = response.head.header(name)
        require(word in value.lower(), f"{word} in the {name} header", show(value))


@check(REQUIRED, "rest.ExecREST.ConnectMethods", over=SPDY)
async def spdy_by_get(probe: Probe) -> None:
    """A SPDY upgrade may be a GET as well as a POST."""
    expect("the protocol", chosen(await request_upgrade(probe, V4, method="GET")), V4)


@check(REQUIRED, "RFC 6455 section 4.2.2", over=WEBSOCKET)
async def accept_key(probe: Probe) -> None:
    """Sec-WebSocket-Accept is derived from the client's key."""
    response = await request_upgrade(probe, V4, needs=())
    if response.status != 101:
        raise Skip(f"the server declines: {response}")
    expect("Sec-WebSocket-Accept", response.head.header("sec-websocket-accept"), SAMPLE_ACCEPT)


@check(REQUIRED, "RFC 6455 section 4.2.2", over=WEBSOCKET)
async def old_websocket(probe: Probe) -> None:
    """A WebSocket version other than 13 is refused."""
    response = await request_upgrade(probe, V4, changes=[("Sec-WebSocket-Version", "7")])
    response.expect_status(400, 426)


@check(REQUIRED, "RFC 6455 section 4.2.2", over=WEBSOCKET)
async def unknown_extension(probe: Probe) -> None:
    """An extension that the server does not know is neither agreed to nor a reason to refuse."""
    extension = ("Sec-WebSocket-Extensions", "x-unheard-of")
    response = await request_upgrade(probe, V4, changes=[extension])
    response.expect_status(101)
    expect("Sec-WebSocket-Extensions", response.head.header("sec-websocket-extensions"), "")


@check(REQUIRED, "wsstream.Conn.handshake", over=WEBSOCKET)
async def own_origin(probe: Probe) -> None:
    """An Origin that names the server itself, as the Python client sends, is accepted."""
    endpoint, _ = location = await probe.locate(noop(probe))
    origin = f"{'https' if endpoint.tls else 'http'}://{endpoint.authority}"
    response = await request_upgrade(probe, V4, where=location, changes=[("Origin", origin)])
    response.expect_status(101)


@check(ROBUST, over=SPDY)
async def no_upgrade(probe: Probe) -> None:
    """An exec that asks for no upgrade is refused as a client error."""
    (await probe.fetch("POST", noop(probe))).expect_status(400, 426)
