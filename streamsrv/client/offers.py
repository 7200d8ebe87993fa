"""Which transports and protocols to offer, and in what order."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from streamsrv.common.errors import ConfigError
from streamsrv.protocols import portforward, remotecommand
from streamsrv.protocols.remotecommand import V4, V5, Stdio
from streamsrv.wire.remote.upgrade import Transport

TRANSPORTS = ("auto", *get_args(Transport))
LOG_PROTOCOL = "binary.k8s.io"

_SHORT_NAMES = {"v1": remotecommand.V1, "base64": remotecommand.V1_BASE64} | {
    short: f"{short}.channel.k8s.io" for short in ("v2", "v3", "v4", "v5", "v4.base64")
}


class Offer(NamedTuple):
    """One upgrade to attempt: a transport, and the subprotocols to offer on it, best first."""

    transport: Transport
    protocols: Sequence[str]


@dataclass(frozen=True)
class OfferPolicy:
    """The user's `--transport` and `--protocol`, from which each request's offers follow."""

    transport: Transport | Literal["auto"] = "auto"
    protocol: str | None = None

    def __post_init__(self) -> None:
        if self.transport not in TRANSPORTS:
            raise ConfigError(f"the transport must be one of {', '.join(TRANSPORTS)}")

    def for_command(self, stdio: Stdio) -> list[Offer]:
        # Before v5, the WebSocket protocols cannot signal the end of stdin.
        needs_eof = stdio.stdin and not stdio.tty
        default = [V5] if needs_eof or self.transport == "auto" else [V5, V4]
        return self._offers(default, remotecommand.WEBSOCKET_VERSIONS, remotecommand.SPDY_VERSIONS)

    def for_port_forward(self) -> list[Offer]:
        known = [portforward.TUNNEL, *portforward.CHANNEL_VERSIONS]
        return self._offers([portforward.TUNNEL], known, [portforward.SPDY_VERSION])

    def for_logs(self) -> list[Offer]:
        """An empty list means plain HTTP. Logs cannot be read over SPDY."""
        if self.transport in ("auto", "spdy") and not self.protocol:
            return []
        return self._offers([LOG_PROTOCOL], [LOG_PROTOCOL], [])

    def _offers(
        self, default: list[str], over_websocket: Iterable[str], over_spdy: Iterable[str]
    ) -> list[Offer]:
        """Without `--protocol`, offer `default` over WebSocket, and every version over SPDY.

        SPDY comes first. Over WebSocket an API server writes the status itself, and reports success
        for a session whose node it has lost.
        """
        transports: list[Transport] = (
            ["spdy", "websocket"] if self.transport == "auto" else [self.transport]
        )
        known = {t: list(over_spdy if t == "spdy" else over_websocket) for t in transports}
        if not self.protocol:
            return [Offer(t, known[t] if t == "spdy" else default) for t in transports]
        protocol = _SHORT_NAMES.get(self.protocol, self.protocol)
        if offers := [Offer(t, [protocol]) for t in transports if protocol in known[t]]:
            return offers
        choices = dict.fromkeys(name for names in known.values() for name in names if name)
        raise ConfigError(
            f"the protocol {self.protocol} does not exist over {' or '.join(transports)}; "
            f"there is {', '.join(choices) or 'none for this command'}"
        )
