"""Requests for the pods of one namespace, sent to an API server or a server with its routes."""

import copy
import os
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Self, TypeVar
from urllib.parse import quote

from streamsrv.common.errors import ConfigError, NoExitCode, NotFound, Refused
from streamsrv.protocols.remotecommand import Stdio
from streamsrv.wire.kubeconfig.context import Kubeconfig
from streamsrv.wire.kubeconfig.credentials import Credentials
from streamsrv.wire.remote.command import RemoteProcess, open_command
from streamsrv.wire.remote.http import TIMEOUT, Endpoint, Headers, Response, request
from streamsrv.wire.remote.kubeapi import Json, Query, read_object, with_query
from streamsrv.wire.remote.upgrade import Transport
from .offers import Offer, OfferPolicy

T = TypeVar("T")

# After one of these from a gateway, the command may or may not have started on its backend.
_GATEWAY_ERRORS = (502, 504)


class PodClient:
    """Sends authenticated requests and upgrades for one kubeconfig context and namespace.

    It caches credentials but holds no connection: each request opens its own, so there is nothing
    to close. Any tasks and threads may use it concurrently.
    """

    def __init__(
        self,
        config: Kubeconfig,
        namespace: str | None,
        offers: OfferPolicy,
        *,
        request_timeout: float = TIMEOUT,
        pod_running_timeout: float = 0,
    ) -> None:
        self.namespace = namespace or config.namespace
        self.offers = offers
        self.pod_running_timeout = pod_running_timeout
        self._credentials = Credentials(config, request_timeout)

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

    async def pod(self, name: str) -> Json | None:
        """Get a pod, or None if that is forbidden: RBAC can allow `pods/exec` without `pods`."""
        try:
            return await self.get_json(self.object_path("pods", name))
        except Refused as error:
            if error.status == 403:
                return None
            raise

    async def get_json(self, path: str, headers: Headers = ()) -> Json:
        async with self.get(path, headers) as response:
            with (await self._credentials.endpoint()).waiting():
                return await read_object(response)

    def get(self, path: str, headers: Headers = ()) -> AbstractAsyncContextManager[Response]:
        return self._authenticated(partial(request, expect=200), "GET", path, headers)

    def command(
        self, pod: str, container: str | None, argv: Sequence[str] | None, stdio: Stdio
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
            lambda endpoint, path, *offer: open_command(endpoint, path, stdio, *offer),
            self.path(pod, "attach" if argv is None else "exec", query),
            self.offers.for_command(stdio),
            repeatable=argv is None,
        )

    @asynccontextmanager
    async def upgrade(
        self,
        start: Callable[[Endpoint, str, Transport, Sequence[str]], AbstractAsyncContextManager[T]],
        path: str,
        offers: Sequence[Offer],
        *,
        repeatable: bool = True,
    ) -> AsyncIterator[T]:
        """Enter `start` with each offer in turn, until the server accepts one.

        Only an HTTP error leads to the next offer, because then the server has started nothing.
        A gateway's 502 or 504 does not prove that, so it is final unless `repeatable` is set.
        """
        async with AsyncExitStack() as stack:
            for offer in offers:
                try:
                    attempt = self._authenticated(start, path, *offer)
                    started = await stack.enter_async_context(attempt)
                    break
                except (Refused, NotFound) as error:
                    if offer is offers[-1]:
                        raise
                    is_from_gateway = isinstance(error, Refused) and error.status in _GATEWAY_ERRORS
                    if is_from_gateway and not repeatable:
                        raise NoExitCode(
                            f"a gateway failed, and the command may have started: {error}; "
                            "if it cannot carry WebSocket, use the transport spdy"
                        ) from None
            yield started

    @asynccontextmanager
    async def _authenticated(
        self, start: Callable[..., AbstractAsyncContextManager[T]], *args: object
    ) -> AsyncIterator[T]:
        """Enter `start(endpoint, *args)`.

        Tokens expire, so if cached credentials get a 401, load them again and retry once.
        """
        async with AsyncExitStack() as stack:
            may_retry = self._credentials.are_cached
            while True:
                try:
                    attempt = start(await self._credentials.endpoint(), *args)
                    started = await stack.enter_async_context(attempt)
                    break
                except Refused as error:
                    if error.status == 404:
                        raise NotFound(f"{error} in the namespace {self.namespace}") from None
                    if error.status == 401:
                        self._credentials.forget()
                    if error.status != 401 or not may_retry:
                        raise
                    may_retry = False
            yield started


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
