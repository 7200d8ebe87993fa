"""The pods of one namespace, through an API server or anything that has its routes."""

import json
import os
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

import trio

from .. import limits
from ..errors import ConfigError, NotFound, Refused, StreamError
from ..protocols.remotecommand import Stdio
from .command import RemoteProcess, open_command
from .config import Kubeconfig
from .http import Endpoint, Response, request
from .upgrade import Transport
from .wire import Offer, Wire

T = TypeVar("T")
Json = dict[str, Any]
Query = Mapping[str, str | int | Sequence[str] | None]

_MAX_OBJECT = 64 * limits.MiB
# A gateway that gave up on its backend cannot say whether the command has started there.
_OUTCOME_UNKNOWN = (502, 504)


class PodClient:
    def __init__(self, config: Kubeconfig, namespace: str | None, wire: Wire) -> None:
        self.namespace = namespace or config.namespace
        self.wire = wire
        self._config = config
        self._endpoint: Endpoint | None = None
        self._signing_in = trio.Lock()

    def object_path(self, kind: str, name: str | None = None, api: str = "api/v1") -> str:
        path = f"/{api}/namespaces/{_segment(self.namespace)}/{kind}"
        return path if name is None else f"{path}/{_segment(name)}"

    def path(self, pod: str, verb: str, query: Query | None = None) -> str:
        path = f"{self.object_path('pods', pod)}/{verb}"
        # False is left out, because some servers take any value for true.
        fields = {
            name: "true" if value is True else value
            for name, value in (query or {}).items()
            if value is not None and value is not False
        }
        return f"{path}?{urlencode(fields, True, errors='surrogateescape')}" if fields else path

    async def pod(self, name: str) -> Json | None:
        """None for a user who may not look: exec and the like are separate rights."""
        try:
            return await self.get_json(self.object_path("pods", name))
        except Refused as error:
            if error.status == 403:
                return None
            raise

    async def get_json(self, path: str) -> Json:
        async with self.get(path) as response:
            with (await self._sign_in()).waiting():
                body = await response.read(_MAX_OBJECT)
        try:
            return dict(json.loads(body))
        except (ValueError, TypeError):
            raise StreamError("the answer is not JSON; is this a Kubernetes API server?") from None

    def get(self, path: str) -> AbstractAsyncContextManager[Response]:
        return self._signed_in(partial(_get, path=path))

    def command(
        self,
        pod: str,
        container: str | None,
        argv: Sequence[str] | None,
        stdio: Stdio,
    ) -> AbstractAsyncContextManager[RemoteProcess]:
        """Run `argv`; without one, attach."""
        query: Query = {
            "container": container,
            "command": argv,
            "stdin": stdio.stdin,
            "stdout": stdio.stdout,
            "stderr": stdio.stderr and not stdio.tty,
            "tty": stdio.tty,
        }
        path = self.path(pod, "attach" if argv is None else "exec", query)
        return self.upgrade(
            self.wire.for_command(stdio),
            lambda endpoint, *offer: open_command(endpoint, path, stdio, *offer),
            repeatable=argv is None,
        )

    @asynccontextmanager
    async def upgrade(
        self,
        offers: Sequence[Offer],
        start: Callable[[Endpoint, Transport, Sequence[str]], AbstractAsyncContextManager[T]],
        *,
        repeatable: bool = True,
    ) -> AsyncIterator[T]:
        """Make each offer in turn. Only a refusal leads to the next: nothing has started then."""
        async with AsyncExitStack() as stack:
            for offer in offers:
                try:
                    started = await stack.enter_async_context(
                        self._signed_in(lambda endpoint: start(endpoint, *offer))  # noqa: B023
                    )
                    break
                except (Refused, NotFound) as error:
                    if offer is offers[-1]:
                        raise
                    if not repeatable and getattr(error, "status", 0) in _OUTCOME_UNKNOWN:
                        raise StreamError(
                            f"a gateway failed, and the command may have started: {error}; "
                            "if it cannot carry WebSocket, use the transport spdy"
                        ) from None
            yield started

    @asynccontextmanager
    async def _signed_in(
        self, start: Callable[[Endpoint], AbstractAsyncContextManager[T]]
    ) -> AsyncIterator[T]:
        """Credentials are kept until the server turns them down, since tokens expire."""
        async with AsyncExitStack() as stack:
            for is_last_try in (self._endpoint is None, True):
                try:
                    started = await stack.enter_async_context(start(await self._sign_in()))
                    break
                except Refused as error:
                    if error.status == 404:
                        raise NotFound(f"{error} in the namespace {self.namespace}") from None
                    if error.status == 401:
                        self._endpoint = None
                    if error.status != 401 or is_last_try:
                        raise
            yield started

    async def _sign_in(self) -> Endpoint:
        async with self._signing_in:
            self._endpoint = self._endpoint or await trio.to_thread.run_sync(
                self._config.endpoint, abandon_on_cancel=True
            )
            return self._endpoint


def containers(pod: Json | None) -> list[Json]:
    """The main ones first."""
    spec = (pod or {}).get("spec", {})
    kinds = ("containers", "initContainers", "ephemeralContainers")
    return [container for kind in kinds for container in spec.get(kind) or []]


def default_container(pod: Json | None) -> str | None:
    names = [container["name"] for container in containers(pod)]
    annotations = (pod or {}).get("metadata", {}).get("annotations") or {}
    marked = annotations.get("kubectl.kubernetes.io/default-container")
    return marked if marked in names else next(iter(names), None)


def _segment(name: str) -> str:
    if name in ("", ".", "..") or "/" in name:
        raise ConfigError(f"{name!r} cannot be the name of anything in a cluster")
    return quote(os.fsencode(name), safe="")


@asynccontextmanager
async def _get(endpoint: Endpoint, path: str) -> AsyncIterator[Response]:
    async with request(endpoint, "GET", path) as response:
        if response.status != 200:
            raise await response.refusal()
        yield response
