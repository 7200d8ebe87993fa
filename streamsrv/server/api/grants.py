"""Whose a session is, and which of their permissions it rests on."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from streamsrv.common.errors import Refused, Unavailable
from streamsrv.server.jobs.calls import JobStatus
from streamsrv.server.request import Action, Request, User

RECENT = 30  # seconds for which one review does for all of a user's sessions


class Reviewer(Protocol):
    """A cluster that answers TokenReviews and SubjectAccessReviews.

    The methods raise `StreamError` if the cluster gives no answer.
    """

    async def authenticate(self, token: str) -> User | None: ...

    async def authorize(self, user: User, action: Action) -> bool: ...

    async def reconsider(self, user: User, action: Action, max_age: float) -> bool:
        """Like `authorize`, but it also raises if one of the cluster's authorizers has failed."""


@dataclass
class Grant:
    """What has let one request in. Its exchange owns it.

    One of `users` has asked; there are none if nobody knows who. For each list in `needs`, that
    user must go on being allowed one of its actions.
    """

    users: Sequence[User] = ()
    reviewer: Reviewer | None = None
    needs: list[Sequence[Action]] = field(default_factory=list)
    is_server_owner: bool = (
        False  # the generated kubeconfig's user, who could read the state folder
    )

    async def find_lost(self, max_age: float) -> Action | None:
        """A permission that every one of `users` has lost. Raises `StreamError`."""
        for place, actions in enumerate(self.needs):
            if not (held := await self._first_held(actions, max_age)):
                return actions[0]
            if len(self.users) == 1:  # so a lesser permission cannot stand in for it later
                self.needs[place] = [held]
        return None

    async def check_job(self, request: Request, job: JobStatus) -> None:
        """Raises `StreamError` unless whoever has asked may read, type into or end the job."""
        strangers = [user for user in self.users if user.name not in job.starters]
        if not job.starters or self.is_server_owner or (self.users and not strangers):
            return
        whose = f"job {job.name} belongs to {' or '.join(job.starters)}"
        if not self.users:
            raise Unavailable(f"{whose}, and this node cannot tell now who you are")
        action = Action("create", "pods", ("jobs",), request.namespace, request.pod)
        for user in strangers:
            if not (self.reviewer and await self.reviewer.reconsider(user, action, RECENT)):
                raise Refused(403, f"{whose}; {user.name} would need {describe_action(action)}")
        if len(strangers) == len(self.users):
            self.needs.append([action])

    async def _first_held(self, actions: Sequence[Action], max_age: float) -> Action | None:
        assert self.reviewer
        for action in actions:
            for user in self.users:
                if await self.reviewer.reconsider(user, action, max_age):
                    return action
        return None


def describe_action(action: Action) -> str:
    where = f" in the namespace {action.namespace}" if action.namespace else ""
    return f"the permission to {action.verb} {action.resource}/{action.subresources[-1]}{where}"
