"""The client of the Kubernetes API, for the command line, the library and the server's own calls.

Each request opens its own connection, so there is no pool to go stale when the API server restarts
or the client certificate is rotated.
"""

import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self, TypeVar
from urllib.parse import urljoin, urlsplit

import trio

from streamsrv.common.errors import Refused, StreamError
from streamsrv.common.pauses import Pauses
from .kubeconfig.credentials import Credentials, versions_of
from .kubeconfig.loading import load_kubeconfig
from .kubeconfig.section import Section
from .remote.http import TIMEOUT, Dropped, Endpoint, Headers, HttpRefusal, Response, request
from .remote.kubeapi import Json, Query, WatchEvents, read_object, with_query

T = TypeVar("T")
Attempt = Callable[[Endpoint, str], Awaitable[T]]  # sends one request for a path

NODE_TIMEOUT = 10
_RETRIES = _REDIRECTS = 10  # as in client-go
_LONGEST_RETRY_AFTER = 60
_SUCCESS = range(200, 300)
_REDIRECTING = 301, 302, 303, 307, 308


class ApiClient:
    """Makes calls to an API server. It keeps nothing open; any tasks and threads may share it.

    A call raises `Refused` if the server answers with an error, and `Unavailable` if no usable
    answer arrives. `trace` is given a line for each request.
    """

    def __init__(
        self,
        load: Callable[[], Endpoint],
        *,
        timeout: float = TIMEOUT,
        retries: int = _RETRIES,
        trace: Callable[[str], None] | None = None,
    ) -> None:
        self.timeout = timeout
        self._credentials = Credentials(load)
        self._retries = retries
        self._trace = trace

    @classmethod
    def for_node(cls, kubeconfig: Path | None, certificate: Path | None = None) -> Self:
        """A client for a service, whose loops have their own back-off. This blocks.

        With `certificate`, that file and the key in it replace the kubeconfig's user.
        """
        api = cls(partial(_load_for_node, kubeconfig, certificate), timeout=NODE_TIMEOUT, retries=0)
        api._credentials.refresh()
        return api

    async def endpoint(self) -> Endpoint:
        return replace(await self._credentials.endpoint(), timeout=self.timeout)

    async def get(self, path: str, query: Query | None = None, headers: Headers = ()) -> Json:
        attempt = partial(_call, "GET", headers, b"")
        return await self.send("GET", with_query(path, query or {}), attempt)

    async def create(self, path: str, body: Json) -> Json:
        return await self._write("POST", path, "json", body)

    async def patch(self, path: str, body: Json) -> Json:
        return await self._write("PATCH", path, "strategic-merge-patch+json", body)

    async def delete(self, path: str, options: Json) -> Json:
        return await self._write("DELETE", path, "json", options)

    async def _write(self, method: str, path: str, kind: str, body: Json) -> Json:
        headers = [("Content-Type", f"application/{kind}")]
        attempt = partial(_call, method, headers, json.dumps(body).encode())
        return await self.send(method, path, attempt)

    @asynccontextmanager
    async def stream(self, path: str) -> AsyncIterator[Response]:
        """A response whose body may take any time."""
        async with AsyncExitStack() as stack:

            async def attempt(endpoint: Endpoint, path: str) -> Response:
                opening = request(endpoint, "GET", path, expect=_SUCCESS)
                return await stack.enter_async_context(opening)

            response = await self.send("GET", path, attempt)
            response.link.probe_when_quiet()
            yield response

    async def watch(
        self, path: str, query: Query, seconds: int, handle: Callable[[str, Json], None]
    ) -> None:
        """Pass each event's type and object to `handle`, until the server ends the watch."""
        target = with_query(path, {**query, "watch": True, "timeoutSeconds": seconds})
        with (await self.endpoint()).waiting(seconds + self.timeout):
            async with self.stream(target) as response:
                events = WatchEvents(response)
                while event := await events.next():
                    handle(event.type, event.object)

    async def send(
        self, kind: str, path: str, attempt: Attempt[T], *, is_repeatable: bool = True
    ) -> T:
        """Await `attempt`, and again where client-go would. `kind` is a method, or a transport.

        Unless the request `is_repeatable`, that is only after an answer which shows that it has
        done nothing.
        """
        pauses, retries_left = Pauses(0.05, 1), self._retries
        may_be_stale = self._credentials.loaded is not None
        while True:
            endpoint = await self._credentials.endpoint()
            try:
                return await self._follow(
                    kind, replace(endpoint, timeout=self.timeout), path, attempt
                )
            except Dropped:
                if not (kind == "GET" and retries_left):
                    raise
                pause = pauses.take()
            except HttpRefusal as error:
                if error.status == 401:
                    self._credentials.reject(endpoint)
                    if may_be_stale and self._retries:
                        may_be_stale = False
                        continue
                is_busy = error.status == 429 or (error.status >= 500 and is_repeatable)
                if not (is_busy and retries_left) or error.retry_after is None:
                    raise
                pause = min(error.retry_after, _LONGEST_RETRY_AFTER)
            retries_left -= 1
            await trio.sleep(pause)

    async def _follow(self, kind: str, endpoint: Endpoint, path: str, attempt: Attempt[T]) -> T:
        for _ in range(_REDIRECTS):
            try:
                with self._tracing(kind, endpoint, path):
                    return await attempt(endpoint, path)
            except HttpRefusal as error:
                if not (kind == "GET" and error.status in _REDIRECTING and error.location):
                    raise
                endpoint, path = _redirected(endpoint, path, error)
        raise StreamError(f"{endpoint.authority} has redirected {_REDIRECTS} times")

    @contextmanager
    def _tracing(self, kind: str, endpoint: Endpoint, path: str) -> Iterator[None]:
        began, outcome = time.monotonic(), "cancelled"
        try:
            yield
            outcome = "accepted"
        except StreamError as error:
            outcome = f"{error.status} {error}" if isinstance(error, Refused) else str(error)
            raise
        finally:
            if self._trace:
                took = f"{(time.monotonic() - began) * 1000:.0f} ms"
                self._trace(f"{kind} {endpoint.url.rstrip('/')}{path} in {took}: {outcome}")


async def _call(method: str, headers: Headers, body: bytes, endpoint: Endpoint, path: str) -> Json:
    with endpoint.waiting():
        async with request(endpoint, method, path, headers, body, expect=_SUCCESS) as response:
            return await read_object(response)


def _redirected(endpoint: Endpoint, path: str, refusal: HttpRefusal) -> tuple[Endpoint, str]:
    """Unlike in client-go, another server is not sent the token."""
    old = urlsplit(endpoint.url)
    try:
        new = urlsplit(urljoin(old._replace(path=endpoint.target(path)).geturl(), refusal.location))
        is_same_server = (new.hostname, new.port) == (old.hostname, old.port)
    except ValueError:
        raise refusal from None
    if new.scheme != old.scheme:
        raise refusal
    if not is_same_server:
        endpoint = replace(endpoint, headers=(), server_name=None)
    target = new._replace(scheme="", netloc="", fragment="").geturl()
    return replace(endpoint, url=f"{new.scheme}://{new.netloc}"), target or "/"


def _load_for_node(kubeconfig: Path | None, certificate: Path | None) -> Endpoint:
    """Neither a proxy nor a kuberc in the environment is meant for the node's own calls."""
    files = versions_of([kubeconfig] if kubeconfig else [])
    config = replace(load_kubeconfig(kubeconfig), kuberc=None)
    if certificate:
        path = certificate.absolute()
        user = Section({"client-certificate": str(path), "client-key": str(path)}, path)
        config = replace(config, user=user)
    endpoint = config.endpoint()
    return replace(endpoint, proxy=None, files={**endpoint.files, **files})


async def unless(status: int, call: Awaitable[Json]) -> Json | None:
    """The result of `call`, or None if the API server refused it with the HTTP code `status`."""
    try:
        return await call
    except Refused as error:
        if error.status != status:
            raise
        return None
