"""Authentication and authorization: who is asking, and whether they may."""

import base64
import logging
from collections.abc import Sequence
from functools import partial
from urllib.parse import urlsplit

from streamsrv.certs.contexts import Identity
from streamsrv.common.errors import Refused, StreamError
from streamsrv.protocols.websocket import TOKEN_PREFIX
from streamsrv.server.request import Action, User
from streamsrv.server.settings import Settings
from .exchange import Exchange
from .grants import Grant, Reviewer
from .refusals import DetailedRefusal

logger = logging.getLogger(__name__)


class Access:
    """The access check for every request on the TLS port. A worker owns it.

    It allows `owner`, who is the generated kubeconfig's user, and those whom `--allow-user` or
    `--allow-group` names. For anyone else it asks `reviewer`, if there is one.
    """

    def __init__(
        self, settings: Settings, owner: Identity | None, reviewer: Reviewer | None
    ) -> None:
        self._settings = settings
        self._owner = owner
        self._reviewer = reviewer

    async def check(self, exchange: Exchange, action: Action) -> None:
        """Raises `Refused` unless the request may go ahead."""
        user = await self._authenticate(exchange)
        identity = exchange.peer.identity
        how = "certificate" if identity else "token"
        exchange.describe(user=user.name, groups=user.groups, identity=how)
        exchange.may = partial(self._allows, identity, user)
        if not await exchange.may(action):
            raise _forbidden(user, action)
        needs: list[Sequence[Action]] = [] if self._is_allowed_here(identity) else [[action]]
        is_owner = identity is not None and identity == self._owner
        exchange.grant = Grant([user], self._reviewer, needs, is_owner)
        exchange.peer.on_authorized()
        self._check_origin(exchange)

    async def _authenticate(self, exchange: Exchange) -> User:
        if identity := exchange.peer.identity:
            return User(identity.user, identity.groups)
        try:
            if self._reviewer and (token := _bearer_token(exchange)):
                if user := await self._reviewer.authenticate(token):
                    return user
        except StreamError as error:
            logger.error("cannot review a token: %s", error)
        raise Refused(401, "Unauthorized")

    async def _allows(self, identity: Identity | None, user: User, action: Action) -> bool:
        return self._is_allowed_here(identity) or await self._review(user, action)

    def _is_allowed_here(self, identity: Identity | None) -> bool:
        return identity is not None and (
            identity == self._owner  # compares the issuer too, as any CA can sign this name
            or identity.user in self._settings.allow_user
            or any(group in self._settings.allow_group for group in identity.groups)
        )

    async def _review(self, user: User, action: Action) -> bool:
        try:
            return self._reviewer is not None and await self._reviewer.authorize(user, action)
        except StreamError as error:
            logger.error("cannot review access: %s", error)
            raise Refused(
                500,
                f"Authorization error (user={user.name}, verb={action.verb}, "
                f"resource={action.resource}, subresource={action.subresources[-1]})",
            ) from None

    def _check_origin(self, exchange: Exchange) -> None:
        """Refuse cross-site requests from browsers.

        A browser sends its client certificate with a WebSocket or a posted form from any site.
        """
        origin = exchange.header("origin")
        only_reads = exchange.upgrade is None and exchange.method == "GET"
        if origin is None or exchange.upgrade == "spdy" or only_reads:
            return
        allowed = {entry.rstrip("/").lower() for entry in self._settings.allow_origin}
        if "*" in allowed or origin.lower() in allowed:
            return
        if _site(origin) is None or _site(origin) != _site(f"//{exchange.header('host')}"):
            # An API server is not a browser, though it passes on its own clients' Origin.
            if not (exchange.peer.identity and exchange.header("x-forwarded-for")):
                raise Refused(403, f"origin {origin[:256]!r} is not allowed; see --allow-origin")


def _site(url: str) -> tuple[str, int] | None:
    try:
        parts = urlsplit(url)
        usual_port = 80 if parts.scheme == "http" else 443
        return (parts.hostname, parts.port or usual_port) if parts.hostname else None
    except ValueError:
        return None


def _bearer_token(exchange: Exchange) -> str | None:
    """From the Authorization header, or from a WebSocket subprotocol, as browsers must send it."""
    offers = exchange.header_list("sec-websocket-protocol") if exchange.upgrade else []
    encoded = [name.removeprefix(TOKEN_PREFIX) for name in offers if name.startswith(TOKEN_PREFIX)]
    if not encoded:
        scheme, _, token = (exchange.header("authorization") or "").partition(" ")
        return token.strip() if scheme.lower() == "bearer" else None
    if len(encoded) > 1 or len(offers) == 1:
        return None
    try:
        padded = encoded[0] + "=" * (-len(encoded[0]) % 4)
        return base64.b64decode(padded, altchars="-_", validate=True).decode()
    except ValueError:
        return None


def _forbidden(user: User, action: Action) -> Refused:
    if action.resource == "nodes":
        message = (
            f"Forbidden (user={user.name}, verb={action.verb}, resource=nodes, "
            f"subresource(s)=[{' '.join(action.subresources)}])"
        )
        return DetailedRefusal(403, message, body=message + "\n")
    cannot = f'User "{user.name}" cannot {action.verb}'
    if not action.resource:
        return Refused(403, f'forbidden: {cannot} path "{action.path}"')
    subject = f'{action.resource} "{action.name}"' if action.name else action.resource
    resource = "/".join(filter(None, [action.resource, action.subresources[0]]))
    scope = f'in the namespace "{action.namespace}"' if action.namespace else "at the cluster scope"
    what = f'resource "{resource}" in API group "{action.group}"'
    details = {"name": action.name, "kind": action.resource}
    return DetailedRefusal(403, f"{subject} is forbidden: {cannot} {what} {scope}", details=details)
