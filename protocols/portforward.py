"""Port-forward: pairs of SPDY streams, or pairs of WebSocket channels."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from .channels import Framing
from .errors import LimitExceeded, ProtocolError
from .remotecommand import V4, V4_BASE64

SPDY_VERSION = "portforward.k8s.io"
TUNNEL = "SPDY/3.1+portforward.k8s.io"
CHANNEL_VERSIONS = {V4: Framing(), V4_BASE64: Framing(base64=True), "": Framing()}
MAX_CHANNEL_PORTS = 128  # a port takes two channels, and a channel number is one byte
_HANDLES_CUTS = "streamsrv-handles-cuts"


@dataclass(frozen=True, slots=True)
class StreamRole:
    """A SPDY stream's purpose, from its headers. A connection's two streams share an id.

    `handles_cuts` is a header of our own, which other servers ignore. Unlike kubectl, a client that
    sends it outlives an error on one connection, and aborts a connection only by resetting it.
    """

    kind: str  # "data" or "error"
    port: int
    request_id: str
    handles_cuts: bool = False

    def headers(self) -> dict[str, str]:
        usual = {"streamtype": self.kind, "port": str(self.port), "requestid": self.request_id}
        return usual | {_HANDLES_CUTS: "true"} if self.handles_cuts else usual


def parse_role(stream_id: int, headers: Mapping[str, str]) -> StreamRole:
    kind = headers.get("streamtype")
    if kind not in ("data", "error"):
        raise ProtocolError(f"invalid stream type {kind!r}")
    # Old clients send no request id, and open the data stream right after the error stream.
    implied_id = stream_id if kind == "error" else stream_id - 2
    request_id = headers.get("requestid") or str(implied_id)
    port = parse_port(headers.get("port", ""))
    return StreamRole(kind, port, request_id[:64], headers.get(_HANDLES_CUTS) == "true")


def parse_port(text: str) -> int:
    if not (text.isascii() and text.isdigit()):
        raise ProtocolError(f'unable to parse "{text}" as a port: invalid syntax')
    if len(text) > 5 or int(text) > 0xFFFF:
        raise ProtocolError(f'unable to parse "{text}" as a port: value out of range')
    if int(text) == 0:
        raise ProtocolError(f'port "{text}" must be > 0')
    return int(text)


def parse_ports(parameter: str, values: Iterable[str]) -> list[int]:
    """The ports of a WebSocket port-forward, from a repeated or comma-separated parameter."""
    ports: list[int] = []
    for value in values:
        if not value:
            raise ProtocolError(f'query parameter "{parameter}" cannot be empty')
        ports += map(parse_port, value.split(","))
    if not ports:
        raise ProtocolError(f'query parameter "{parameter}" is required')
    if len(ports) > MAX_CHANNEL_PORTS:
        raise LimitExceeded(f"at most {MAX_CHANNEL_PORTS} ports fit in one WebSocket")
    return ports


def port_prefix(port: int) -> bytes:
    """The server's first message on each of a port's two channels."""
    return port.to_bytes(2, "little")
