"""The supervisor's one-time tokens, as a worker reaches them. `WorkerHost` is the other end."""

from streamsrv.server.request import AdmittedExec, StreamingCall
from . import messages
from .socket import ControlSocket


class RemoteIssuer:
    """A worker's way to the `Issuer`. The worker process owns it."""

    def __init__(self, control: ControlSocket) -> None:
        self._call = control.call

    async def redeem_url(self, segments: list[str]) -> StreamingCall:
        call: StreamingCall = await self._call(messages.RedeemToken(segments), StreamingCall)
        return call

    async def issue_ticket(self, admitted: AdmittedExec, node_ip: str) -> str:
        ticket: str = await self._call(messages.IssueTicket(admitted, node_ip), str)
        return ticket

    async def redeem_ticket(self, token: str) -> AdmittedExec:
        admitted: AdmittedExec = await self._call(messages.RedeemTicket(token), AdmittedExec)
        return admitted
