"""Checking an upgrade request, and choosing among the protocols that it offers."""

from collections.abc import Collection

from streamsrv.common.errors import Refused
from streamsrv.protocols import remotecommand, spdy
from .exchange import Exchange, UpgradeExchange
from .refusals import DetailedRefusal


def as_upgrade(exchange: Exchange) -> UpgradeExchange:
    if isinstance(exchange, UpgradeExchange):
        return exchange
    if exchange.header(spdy.VERSION_HEADER) is not None:
        raise Refused(400, "unable to upgrade: missing upgrade headers in request")
    raise Refused(400, "Upgrade request required")


def negotiate_spdy(exchange: Exchange, supported: Collection[str], default: str) -> str:
    """The protocol to name in the response. Empty if the client offered none: it gets `default`."""
    exchange.describe(protocol=default)
    if exchange.header(spdy.VERSION_HEADER) is None:
        return ""
    if not (offered := exchange.header_list(spdy.VERSION_HEADER)):
        raise Refused(400, f"unable to upgrade: header {spdy.VERSION_HEADER} is empty")
    if (name := remotecommand.negotiate(offered, supported)) is None:
        exchange.describe(protocol="")
        message = (
            "unable to upgrade: unable to negotiate protocol: "
            f"client supports [{' '.join(offered)}], server accepts [{' '.join(supported)}]"
        )
        accepted = [(spdy.ACCEPTED_VERSIONS_HEADER, version) for version in supported]
        raise DetailedRefusal(403, message, headers=accepted, body=message)
    exchange.describe(protocol=name)
    return name


def negotiate_websocket(exchange: Exchange, supported: Collection[str]) -> str:
    if exchange.header("sec-websocket-version") != "13":
        version = [("Sec-WebSocket-Version", "13")]
        raise DetailedRefusal(400, "only WebSocket version 13 is supported", headers=version)
    if exchange.upgrade == "websocket":
        if exchange.method != "GET" or not exchange.header("sec-websocket-key"):
            raise Refused(400, "a WebSocket upgrade must be a GET with a Sec-WebSocket-Key")
    offered = exchange.header_list("sec-websocket-protocol") or [""]
    if (name := remotecommand.negotiate(offered, supported)) is None:
        # An offered subprotocol may hold a bearer token, so the message does not list them.
        raise DetailedRefusal(403, "no WebSocket subprotocol in common", body="")
    exchange.describe(protocol=name)
    return name
