"""Delegated access: TokenReview and SubjectAccessReview."""

import hashlib
import json
from collections.abc import Callable

import trio

from ..api.access import Action, User
from ..errors import Unavailable
from .api import TIMEOUT, ApiClient, Json
from .recent import Recent

_TOKEN_LIFETIME = 120
_ALLOWED_LIFETIME = 300
_DENIED_LIFETIME = 30
_AT_ONCE = 8


class _Reviews:
    """One kind of review. Each has its own queue, so strangers' tokens hold up no known user."""

    def __init__(
        self, cluster: ApiClient, group: str, kind: str, lifetime: Callable[[Json], float]
    ) -> None:
        self._cluster = cluster
        self._path = f"/apis/{group}/v1/{kind.lower()}s"
        self._head = {"apiVersion": f"{group}/v1", "kind": kind}
        self._lifetime = lifetime
        self._answers: Recent[Json] = Recent()
        self._turns = trio.Semaphore(_AT_ONCE)

    async def status(self, spec: Json) -> Json:
        # A digest, so that the cache holds no token and nothing of a stranger's chosen size.
        key = hashlib.sha256(json.dumps(spec).encode()).digest()
        if (status := self._answers.get(key)) is not None:
            return status
        with trio.move_on_after(TIMEOUT):
            async with self._turns:
                if (status := self._answers.get(key)) is None:
                    review = await self._cluster.create(self._path, {**self._head, "spec": spec})
                    status = review.get("status") or {}
                    self._answers.put(key, status, self._lifetime(status))
                return status
        raise Unavailable(f"the cluster did not answer within {TIMEOUT} s")


class ClusterReviewer:
    """Both reviews answer 201 for "no", and may leave out the key that says so."""

    def __init__(self, cluster: ApiClient) -> None:
        self._tokens = _Reviews(
            cluster, "authentication.k8s.io", "TokenReview", lambda _: _TOKEN_LIFETIME
        )
        self._access = _Reviews(
            cluster,
            "authorization.k8s.io",
            "SubjectAccessReview",
            lambda status: _ALLOWED_LIFETIME if status.get("allowed") else _DENIED_LIFETIME,
        )

    async def authenticate(self, token: str) -> User | None:
        match await self._tokens.status({"token": token}):
            case {"authenticated": True, "user": {"username": str(name)} as user}:
                groups = tuple(user.get("groups") or ())
                return User(name, groups, user.get("uid", ""), user.get("extra") or {})
        return None

    async def authorize(self, user: User, action: Action) -> bool:
        groups = list(dict.fromkeys([*user.groups, "system:authenticated"]))
        who = {"user": user.name, "groups": groups, "uid": user.uid, "extra": user.extra}
        for subresource in action.subresources:
            status = await self._access.status(who | _attributes(action, subresource))
            if status.get("allowed") is True:
                return True
        return False


def _attributes(action: Action, subresource: str) -> Json:
    if not action.resource:
        return {"nonResourceAttributes": {"verb": action.verb, "path": action.path}}
    what = {"version": "v1", "resource": action.resource, "subresource": subresource}
    where = {"namespace": action.namespace, "name": action.name}
    return {"resourceAttributes": {"verb": action.verb, **what, **where}}
