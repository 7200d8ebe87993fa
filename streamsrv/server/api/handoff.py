"""Handoff: answering an admitted exec with a ticket, and letting in whoever brings it."""

from dataclasses import dataclass, replace

from streamsrv.common.errors import NotFound, Refused
from streamsrv.common.options import HANDOFF
from streamsrv.common.pods import Container, Pod
from streamsrv.protocols import ticket
from streamsrv.server.request import AdmittedExec, Request
from streamsrv.server.session.outcomes import HandedOff
from streamsrv.server.session.sessions import Session
from streamsrv.server.settings import Settings
from .exchange import Exchange
from .grants import Grant, Reviewer
from .index import PodIndex
from .issuer import Issuer
from .route import is_running

_OF_THE_CONNECTION = "id", "peer", "transport", "protocol", "is_from_go", "is_translated"


@dataclass(frozen=True)
class Handoffs:
    """A worker's part in tickets, which any worker may issue and any redeem. The worker owns it.

    A ticket carries all that the first request has proved, so the second one proves nothing more.
    """

    settings: Settings
    issuer: Issuer
    index: PodIndex
    reviewer: Reviewer | None

    async def issue(
        self, session: Session, request: Request, grant: Grant, pod: Pod, container: Container
    ) -> None:
        """End `session` with a ticket for `request`, or with the reason why there is none."""
        if not self.settings.handoff:
            return session.fail(f"{HANDOFF} needs streamsrv serve --handoff on this node")
        admitted = AdmittedExec(
            request,
            container.id,
            container.restart_count,
            grant.users,
            grant.needs,
            is_reviewed=grant.reviewer is not None,
            is_server_owner=grant.is_server_owner,
        )
        # A kubelet's call has only the runtime's view of the pod, and the index has the cluster's.
        node_ip = (self.index.get(pod.namespace, pod.name) or pod).node_ip
        with session.failing_on_error("cannot issue a ticket"):
            session.end(HandedOff(await self.issuer.issue_ticket(admitted, node_ip)))

    async def redeem(self, exchange: Exchange) -> tuple[Pod, Container]:
        """Spend the exchange's ticket, and give the exchange its request and its grant."""
        if not (token := exchange.header(ticket.HEADER)):
            raise Refused(401, "Unauthorized")
        admitted, seen = await self.issuer.redeem_ticket(token), exchange.request
        exchange.peer.on_authorized()
        own = {name: getattr(seen, name) for name in _OF_THE_CONNECTION}
        exchange.request = request = replace(admitted.request, **own, is_handed_off=True)
        reviewer = self.reviewer if admitted.is_reviewed else None
        exchange.grant = Grant(
            admitted.users, reviewer, [*admitted.needs], admitted.is_server_owner
        )

        def container_in(pod: Pod) -> Container | None:
            found = pod.container(request.container) if pod.uid == request.pod_uid else None
            run = found and (found.id, found.restart_count)
            is_same = run == (admitted.container_id, admitted.restart_count)
            return found if is_same and is_running(found) else None

        pod = await self.index.find(request.namespace, request.pod, container_in)
        if not (pod and (container := container_in(pod))):
            raise NotFound("the ticket's container has ended")
        return pod, container
