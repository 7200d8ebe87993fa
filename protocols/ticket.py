"""The ticket with which a node answers `streamsrv:handoff`.

It is the message of a failure status. A command can write to its outputs and choose its exit code,
but only a server words the status, and each runtime puts words of its own first. So a message is a
ticket only if the whole of it is:

    streamsrv-ticket-1 IP PORT TOKEN CERTIFICATE

The certificate is DER, in base64. The client trusts no other, asks for `SERVER_NAME` by SNI, and
upgrades a request for `PATH` that has the token in `HEADER`.
"""

import base64
import ipaddress
import re
from dataclasses import dataclass, field

MARK = "streamsrv-ticket"  # a message that has it may hold a token, and must not be logged
PATH = "/handoff"
HEADER = "Streamsrv-Ticket"
SERVER_NAME = "streamsrv.internal"
LIFETIME = 10  # seconds

# An API server that translates WebSocket repeats the node's prefix.
_MESSAGE = re.compile(
    rf"(?:Internal error occurred: ){{0,2}}{MARK}-1 "
    r"([0-9A-Fa-f.:]{2,45}) ([0-9]{1,5}) ([A-Za-z0-9_-]{32}) ([A-Za-z0-9+/=]{4,16384})"
)


@dataclass(frozen=True, slots=True)
class Ticket:
    """Where one admitted command may be run once, and how to recognize that node."""

    host: str
    port: int
    token: str = field(repr=False)
    certificate: bytes = field(repr=False)


def encode(ticket: Ticket) -> str:
    certificate = base64.b64encode(ticket.certificate).decode()
    return f"{MARK}-1 {ticket.host} {ticket.port} {ticket.token} {certificate}"


def decode(message: str) -> Ticket | None:
    """None if it is any other message."""
    if not (found := _MESSAGE.fullmatch(message)):
        return None
    host, port, token, certificate = found.groups()
    try:
        ipaddress.ip_address(host)
        der = base64.b64decode(certificate, validate=True)
    except ValueError:
        return None
    return Ticket(host, int(port), token, der) if der and 0 < int(port) <= 0xFFFF else None
