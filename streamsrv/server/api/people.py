"""Naming the person behind a relayed request, and ending a session whose user loses the right."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import trio

from streamsrv.common.errors import Refused, StreamError
from streamsrv.common.tasks import Notifier
from streamsrv.server.identity.sighting import Identify, Sighting
from streamsrv.server.request import Action
from streamsrv.server.session.sessions import Session
from streamsrv.server.settings import Settings
from .exchange import Exchange
from .grants import RECENT, Grant, Reviewer, describe_action

logger = logging.getLogger(__name__)

# In seconds. With `RECENT` and the reviews' own timeouts, these come to under two minutes.
ROUND = 5
REVIEW_INTERVAL = 40
_ADMITTED_VERBS = "exec", "attach", "portforward"
_CONCURRENT_REVIEWS = 4  # fewer than a reviewer takes, so that new requests do not wait for these


@dataclass
class _Reviewed:
    """An open session's grant, and when the cluster is next to be asked about it."""

    grant: Grant
    due: float
    was_denied: bool = False


class People:
    """The users of one worker's sessions. The worker owns it, and runs `keep_reviewing`.

    `cluster` is asked about those whom the webhook names.
    """

    def __init__(self, settings: Settings, identify: Identify, cluster: Reviewer | None) -> None:
        self._settings = settings
        self._identify = identify
        self.cluster = cluster
        self._reviewed: dict[Session, _Reviewed] = {}
        self._added = Notifier()
        self._fault = ""

    async def identify(self, exchange: Exchange) -> None:
        """Put the person in place of the relay. Raises `Refused` under `--require-identity`."""
        request, settings = exchange.request, self._settings
        is_relayed = exchange.relayed_by and request.verb in _ADMITTED_VERBS
        if not (is_relayed and settings.identity_kubeconfig):
            return
        # A session that has come around admission must not be taken for one that has a note.
        is_admitted = exchange.relayed_by == "apiserver"
        users = await self._identify(Sighting.of(request)) if is_admitted else []
        names = sorted({user.name for user in users})
        if len(names) == 1:
            groups = [name for name in users[0].groups if all(name in u.groups for u in users)]
            exchange.describe(identity="admission", user=names[0], groups=groups)
        else:
            exchange.describe(identity="ambiguous" if names else "unknown", candidates=names)
        if not users and settings.require_identity:
            raise Refused(403, "this node cannot tell who you are, and has --require-identity")
        # Before Kubernetes 1.35, `get` is enough for a WebSocket.
        where = "pods", (request.verb,), request.namespace, request.pod
        needs = [Action("create", *where), Action("get", *where)]
        exchange.grant = Grant(users, self.cluster, [needs] if users else [])

    @contextmanager
    def reviewing(self, session: Session, grant: Grant) -> Iterator[None]:
        if grant.reviewer and grant.users:
            self._reviewed[session] = _Reviewed(grant, trio.current_time() + ROUND)
            self._added.notify()
        try:
            yield
        finally:
            self._reviewed.pop(session, None)

    async def keep_reviewing(self) -> None:
        async def review_some(due: Iterator[tuple[Session, _Reviewed]]) -> None:
            for session, reviewed in due:
                if not session.outcome:
                    await self._review(session, reviewed)

        while True:
            while not self._reviewed:
                await self._added.wait()
            await trio.sleep(ROUND)
            now = trio.current_time()
            due = iter([each for each in self._reviewed.items() if each[1].due <= now])
            async with trio.open_nursery() as nursery:
                for _ in range(_CONCURRENT_REVIEWS):
                    nursery.start_soon(review_some, due)

    async def _review(self, session: Session, reviewed: _Reviewed) -> None:
        """It takes two denials, since an API server that has just started may deny everything."""
        try:
            lost = await reviewed.grant.find_lost(0 if reviewed.was_denied else RECENT)
        except StreamError as error:
            if str(error) != self._fault:
                logger.warning("cannot review open sessions, so they go on: %s", error)
            self._fault, reviewed.was_denied = str(error), False
            reviewed.due = trio.current_time() + REVIEW_INTERVAL
            return
        if lost and reviewed.was_denied:
            who = " or ".join(session.request.askers)
            await session.dismiss(f"the session was ended: {who} has lost {describe_action(lost)}")
        self._fault, reviewed.was_denied = "", bool(lost)
        reviewed.due = trio.current_time() + (0 if lost else REVIEW_INTERVAL)
