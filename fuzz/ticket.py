"""A status message, which may be a ticket."""

from urllib.parse import urlsplit

from streamsrv.common.values import join_address
from streamsrv.protocols import ticket

SEEDS = [
    b"streamsrv-ticket-1 192.0.2.1 10350 " + b"a-_9" * 8 + b" MIIBCg==",
    b"Internal error occurred: streamsrv-ticket-1 2001:db8::1 1 " + b"A" * 32 + b" MIIB",
]


def check(data: bytes) -> None:
    message = data.decode(errors="replace")
    assert ticket.decode(f"error executing command in container: {message}") is None
    if found := ticket.decode(message):
        assert ticket.decode(ticket.encode(found)) == found
        url = urlsplit(f"https://{join_address(found.host, found.port)}")
        assert (url.hostname, url.port) == (found.host.lower(), found.port)
        assert found.token.isascii() and found.token.isprintable()
