"""How a worker reaches the server's one-time tokens."""

from typing import Protocol

from streamsrv.server.request import AdmittedExec, StreamingCall


class Issuer(Protocol):
    """Keeps the tokens of streaming URLs and of tickets. The methods raise `StreamError`."""

    async def redeem_url(self, segments: list[str]) -> StreamingCall:
        """Takes the segments of a URL's path. Its token is spent even if the rest is wrong."""

    async def issue_ticket(self, admitted: AdmittedExec, node_ip: str) -> str:
        """The encoded ticket. It has `node_ip` if the server listens on every address."""

    async def redeem_ticket(self, token: str) -> AdmittedExec: ...
