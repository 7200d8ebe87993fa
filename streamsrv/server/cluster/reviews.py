"""Delegated authentication and authorization, by TokenReview and SubjectAccessReview."""

import hashlib
import json
import math
from collections.abc import Callable

import trio

from streamsrv.common.cache import LruCache
from streamsrv.common.errors import Refused, Unavailable
from streamsrv.server.request import Action, User
from streamsrv.wire.apiclient import NODE_TIMEOUT, ApiClient
from streamsrv.wire.remote.kubeapi import Json

_TOKEN_LIFETIME = 120
_ALLOWED_LIFETIME = 300
_DENIED_LIFETIME = 30
_MAX_CONCURRENT = 8
_RETRY_DELAYS = (0.1, 0.5)
_UNKNOWN_TOKEN = "invalid bearer token"  # the whole error if no authenticator failed or knew it


class _ReviewCache:
    """Creates reviews of one kind, a few at a time, and caches their answers.

    A `ClusterReviewer` owns one for each kind. They have separate concurrency limits, so a flood of
    tokens from unauthenticated clients cannot delay the authorization of authenticated users.
    """

    def __init__(self, api: Callable[[], ApiClient], group: str, kind: str) -> None:
        self._api = api
        self._path = f"/apis/{group}/v1/{kind.lower()}s"
        self._type_meta = {"apiVersion": f"{group}/v1", "kind": kind}
        self._answers: LruCache[tuple[Json, float]] = LruCache()  # each with its time
        self._slots = trio.Semaphore(_MAX_CONCURRENT)

    async def status(self, spec: Json, max_age: float = math.inf) -> Json:
        """The `status` of the review with this `spec`. A failure is retried, and never cached."""
        # The key is a digest, so the cache holds no token and a client cannot choose its size.
        key = hashlib.sha256(json.dumps(spec).encode()).digest()
        oldest = trio.current_time() - max_age
        if (status := self._cached(key, oldest)) is not None:
            return status
        with trio.move_on_after(NODE_TIMEOUT):
            for delay in _RETRY_DELAYS:
                try:
                    status = await self._review(key, spec, oldest)
                    if _failure(status) in ("", _UNKNOWN_TOKEN):
                        return status
                except Unavailable:
                    pass
                except Refused as error:
                    # After a 401 the client reads its own credentials again.
                    if error.status < 500 and error.status not in (401, 429):
                        raise
                await trio.sleep(delay)
            return await self._review(key, spec, oldest)
        raise Unavailable(f"the cluster did not answer within {NODE_TIMEOUT} s")

    def _cached(self, key: bytes, oldest: float) -> Json | None:
        answer = self._answers.get(key)
        return answer[0] if answer and answer[1] > oldest else None

    async def _review(self, key: bytes, spec: Json, oldest: float) -> Json:
        async with self._slots:
            if (status := self._cached(key, oldest)) is None:
                review = await self._api().create(self._path, {**self._type_meta, "spec": spec})
                status = review.get("status") or {}
                if not _failure(status):
                    self._answers.put(key, (status, trio.current_time()), self._lifetime(status))
            return status

    def _lifetime(self, status: Json) -> float:
        if self._type_meta["kind"] == "TokenReview":
            return _TOKEN_LIFETIME
        return _ALLOWED_LIFETIME if status.get("allowed") else _DENIED_LIFETIME


class ClusterReviewer:
    """The `Reviewer` that asks the API server. Any number of tasks may share it.

    Its methods raise `Refused` or `Unavailable` if a review cannot be made. A negative answer is
    not an HTTP error: it is a 201 whose status may simply omit `authenticated` or `allowed`.
    """

    def __init__(self, api: Callable[[], ApiClient]) -> None:
        self._tokens = _ReviewCache(api, "authentication.k8s.io", "TokenReview")
        self._access = _ReviewCache(api, "authorization.k8s.io", "SubjectAccessReview")

    async def authenticate(self, token: str) -> User | None:
        match await self._tokens.status({"token": token}):
            case {"authenticated": True, "user": {"username": str(name)} as user}:
                groups = tuple(user.get("groups") or ())
                return User(name, groups, user.get("uid", ""), user.get("extra") or {})
        return None

    async def authorize(self, user: User, action: Action) -> bool:
        return (await self._access_status(user, action, math.inf)).get("allowed") is True

    async def reconsider(self, user: User, action: Action, max_age: float) -> bool:
        status = await self._access_status(user, action, max_age)
        if why := _failure(status):
            raise Unavailable(f"the cluster's authorizer has failed: {why}")
        return status.get("allowed") is True

    async def _access_status(self, user: User, action: Action, max_age: float) -> Json:
        """That of the first subresource which is allowed. Failing that, a failure is preferred."""
        groups = list(dict.fromkeys([*user.groups, "system:authenticated"]))
        who = {"user": user.name, "groups": groups, "uid": user.uid, "extra": user.extra}
        denials = []
        for subresource in action.subresources:
            status = await self._access.status(who | _attributes(action, subresource), max_age)
            if status.get("allowed") is True:
                return status
            denials.append(status)
        return max(denials, key=_failure)


def _failure(status: Json) -> str:
    """Why the answer is no, if that is because an authenticator or authorizer has failed."""
    if status.get("authenticated") or status.get("allowed"):
        return ""
    return str(status.get("error") or status.get("evaluationError") or "")


def _attributes(action: Action, subresource: str) -> Json:
    if not action.resource:
        return {"nonResourceAttributes": {"verb": action.verb, "path": action.path}}
    what = {"version": "v1", "resource": action.resource, "subresource": subresource}
    where = {"namespace": action.namespace, "name": action.name}
    return {"resourceAttributes": {"verb": action.verb, "group": action.group, **what, **where}}
