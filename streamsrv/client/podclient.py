"""Requests for the pods of one namespace, sent to an API server or a server with its routes."""

import copy
import os
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    asynccontextmanager,
    contextmanager,
)
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self, TypeVar
from urllib.parse import quote

from streamsrv.common.errors import ConfigError, NoExitCode, NotFound, Refused, StreamError
from streamsrv.protocols.remotecommand import Stdio
from streamsrv.wire.apiclient import ApiClient
from streamsrv.wire.kubeconfig.context import Kubeconfig
from streamsrv.wire.remote.command import Explain, RemoteProcess, open_command
from streamsrv.wire.remote.http import Endpoint, Headers, HttpRefusal, NoAnswer, Response
from streamsrv.wire.remote.kubeapi import Json, Query, with_query
from streamsrv.wire.remote.upgrade import Transport
from .offers import Offer, OfferPolicy

T = TypeVar("T")
Upgrade = Callable[[Endpoint, str, Transport, Sequence[str]], AbstractAsyncContextManager[T]]

SPDY_PATIENCE = 5  # seconds that SPDY may go unanswered, if there is another transport to try
MAX_REMEMBERED = 10_000
# After one of these from a gateway, the command may or may not have started on its backend.
_GATEWAY_ERRORS = (502, 503, 504)


@dataclass
class KnownPod:
    """What earlier requests have shown of a pod. It may have been replaced since."""

    uid: str = ""
    node: str = ""
    has_one_container: bool = False
    has_builtins: bool | None = None


@dataclass
class _Learnt:
    """What a `PodClient` shares with its copies for other namespaces."""

    transport: Transport | None = None  # the one that has worked last
    pods: dict[tuple[str, str], KnownPod] = field(default_factory=dict)


class PodClient:
    """Sends requests and upgrades for one kubeconfig context and namespace.

    It holds no connection, so there is nothing to close. Any tasks and threads may share it.
    """

    def __init__(
        self,
        config: Kubeconfig,
        namespace: str | None,
        offers: OfferPolicy,
        *,
        api: ApiClient | None = None,
        pod_running_timeout: float = 0,
    ) -> None:
        self.namespace = namespace or config.namespace
        self.config = config
        self.offers = offers
        self.api = api or ApiClient(config.endpoint)
        self.pod_running_timeout = pod_running_timeout
        self._learnt = _Learnt()

    def in_namespace(self, namespace: str) -> Self:
        """A client for another namespace, which shares this one's credentials."""
        other = copy.copy(self)
        other.namespace = namespace
        return other

    def object_path(self, kind: str, name: str | None = None, api: str = "api/v1") -> str:
        path = f"/{api}/namespaces/{_segment(self.namespace)}/{kind}"
        return path if name is None else f"{path}/{_segment(name)}"

    def path(self, pod: str, verb: str, query: Query | None = None) -> str:
        return with_query(f"{self.object_path('pods', pod)}/{verb}", query or {})

    def known(self, pod: str) -> KnownPod:
        if len(self._learnt.pods) > MAX_REMEMBERED:
            self._learnt.pods.clear()
        return self._learnt.pods.setdefault((self.namespace, pod), KnownPod())

    async def pod(self, name: str) -> Json | None:
        """Get a pod, or None if that is forbidden: RBAC can allow `pods/exec` without `pods`."""
        try:
            pod = await self.get_json(self.object_path("pods", name))
        except Refused as error:
            if error.status == 403:
                return None
            raise
        known, uid = self.known(name), pod.get("metadata", {}).get("uid", "")
        if known.uid != uid:
            known.uid, known.has_builtins = uid, None
        known.node = pod.get("spec", {}).get("nodeName", "")
        known.has_one_container = len(containers(pod)) == 1
        return pod

    async def get_json(self, path: str, headers: Headers = ()) -> Json:
        with self._naming_namespace():
            return await self.api.get(path, headers=headers)

    @asynccontextmanager
    async def get(self, path: str) -> AsyncIterator[Response]:
        async with AsyncExitStack() as stack:
            with self._naming_namespace():
                response = await stack.enter_async_context(self.api.stream(path))
            yield response

    def command(
        self,
        pod: str,
        container: str | None,
        argv: Sequence[str] | None,
        stdio: Stdio,
        explain: Explain = NoExitCode,
    ) -> AbstractAsyncContextManager[RemoteProcess]:
        """Exec `argv` in the container, or attach to its main process if `argv` is None."""
        query: Query = {
            "container": container,
            "command": argv,
            "stdin": stdio.stdin,
            "stdout": stdio.stdout,
            "stderr": stdio.stderr and not stdio.tty,
            "tty": stdio.tty,
        }
        return self.upgrade(
            lambda to, path, *offer: open_command(to, path, stdio, *offer, explain=explain),
            self.path(pod, "attach" if argv is None else "exec", query),
            self.offers.for_command(stdio),
            starts_command=argv is not None,
        )

    @asynccontextmanager
    async def upgrade(
        self,
        start: Upgrade[T],
        path: str,
        offers: Sequence[Offer],
        *,
        starts_command: bool = False,
    ) -> AsyncIterator[T]:
        """Enter `start` with each offer in turn, as long as the server has surely started nothing.

        An API server accepts a command's WebSocket before it asks the node, so that transport
        counts as having worked only once the block has ended well.
        """

        async def attempt(offer: Offer, endpoint: Endpoint, path: str) -> T:
            if offer.transport == "spdy" and offer is not offers[-1]:
                endpoint = replace(endpoint, answer_timeout=min(endpoint.timeout, SPDY_PATIENCE))
            return await stack.enter_async_context(start(endpoint, path, *offer))

        offers = sorted(offers, key=lambda offer: offer.transport != self._learnt.transport)
        errors: list[StreamError] = []
        async with AsyncExitStack() as stack:
            with self._naming_namespace():
                for offer in offers:
                    is_repeatable = offer.transport == "spdy" or not starts_command
                    try:
                        started = await self.api.send(
                            offer.transport,
                            path,
                            partial(attempt, offer),
                            is_repeatable=is_repeatable,
                        )
                        break
                    except (HttpRefusal, NoAnswer) as error:
                        _raise_if_final(error, is_repeatable=is_repeatable)
                        errors.append(error)
                else:
                    raise _most_telling(errors)
            if errors and not starts_command:
                self._learnt.transport = offer.transport
            yield started
        if errors:
            self._learnt.transport = offer.transport

    @contextmanager
    def _naming_namespace(self) -> Iterator[None]:
        try:
            yield
        except Refused as error:
            if error.status == 404:
                raise NotFound(f"{error} in the namespace {self.namespace}") from None
            raise


def _raise_if_final(error: HttpRefusal | NoAnswer, *, is_repeatable: bool) -> None:
    """Return if another transport may be tried, and might fare better."""
    if isinstance(error, HttpRefusal):
        is_about_request = error.is_status and (error.status == 404 or error.status >= 500)
        if is_about_request or error.status in (401, 429):
            raise error
        if error.status not in _GATEWAY_ERRORS:
            return
    if not is_repeatable:
        raise NoExitCode(f"the command may have started, but its upgrade failed: {error}") from None


def _most_telling(errors: Sequence[StreamError]) -> StreamError:
    """The last, unless Kubernetes has refused the first for want of a right."""
    first = errors[0]
    is_forbidden = isinstance(first, HttpRefusal) and first.is_status and first.status == 403
    return first if is_forbidden else errors[-1]


def containers(pod: Json | None) -> list[Json]:
    """The specs of a pod's regular, init and ephemeral containers, in that order."""
    spec = (pod or {}).get("spec", {})
    kinds = ("containers", "initContainers", "ephemeralContainers")
    return [container for kind in kinds for container in spec.get(kind) or []]


def container_status(pod: Json | None, name: object) -> Json:
    """The status of one of a pod's containers. It is empty if there is none yet."""
    status = (pod or {}).get("status", {})
    kinds = ("containerStatuses", "initContainerStatuses", "ephemeralContainerStatuses")
    return next((s for kind in kinds for s in status.get(kind) or [] if s["name"] == name), {})


def default_container(pod: Json | None) -> str | None:
    names = [container["name"] for container in containers(pod)]
    annotations = (pod or {}).get("metadata", {}).get("annotations") or {}
    marked = annotations.get("kubectl.kubernetes.io/default-container")
    return marked if marked in names else next(iter(names), None)


def _segment(name: str) -> str:
    if name in ("", ".", "..") or "/" in name:
        raise ConfigError(f"{name!r} cannot be the name of anything in a cluster")
    return quote(os.fsencode(name), safe="")
