"""The client of the Kubernetes API that node mode and delegated access use.

Each call opens its own connection, so there is no pool to go stale when the API server restarts
or the client certificate is rotated.
"""

import json
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import trio

from streamsrv import __version__
from streamsrv.common.errors import Refused, StreamError, Unavailable, describe
from streamsrv.wire.kubeconfig.context import Section
from streamsrv.wire.kubeconfig.loading import load_kubeconfig
from streamsrv.wire.remote.http import Endpoint, HttpError, Response, refusal, send_request
from streamsrv.wire.remote.kubeapi import (
    MAX_OBJECT,
    NotAnObject,
    WatchEvents,
    read_object,
    with_query,
)

logger = logging.getLogger(__name__)

Json = dict[str, Any]

TIMEOUT = 10
_CREDENTIALS_LIFETIME = 60  # token files are rotated, and plugins' credentials expire
# TCP keep-alive is how a quiet watch notices that the API server has vanished.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 30, socket.TCP_KEEPINTVL: 5, socket.TCP_KEEPCNT: 3}


class ApiClient:
    """Makes calls to an API server. It keeps nothing open, and any number of tasks may share it.

    A call raises `Refused` if the API server answers with an error, and `Unavailable` if no usable
    answer arrives. `credentials` is called again, in a thread, each minute and after a 401.
    """

    def __init__(self, credentials: Callable[[], Endpoint]) -> None:
        self._credentials = credentials
        self._endpoint = credentials()
        self._read_at = trio.current_time()

    @classmethod
    def from_kubeconfig(cls, path: Path) -> "ApiClient":
        return cls(lambda: load_kubeconfig(path).endpoint())

    @classmethod
    def as_node(cls, kubeconfig: Path, certificate: Path) -> "ApiClient":
        """For the kubeconfig's cluster, but with the certificate and key in one other file."""
        path = certificate.absolute()
        user = Section({"client-certificate": str(path), "client-key": str(path)}, path)
        return cls(replace(load_kubeconfig(kubeconfig), user=user).endpoint)

    def reload_credentials(self) -> None:
        """Make the next call read the credentials again."""
        self._read_at = -float("inf")

    async def get(self, path: str, query: Mapping[str, str] | None = None) -> Json:
        return await self._call("GET", with_query(path, query or {}))

    async def create(self, path: str, body: Json) -> Json:
        return await self._call("POST", path, body)

    async def patch(self, path: str, body: Json) -> Json:
        return await self._call("PATCH", path, body)

    async def delete(self, path: str, options: Json) -> None:
        await self._call("DELETE", path, options)

    async def watch(
        self, path: str, query: Mapping[str, str], seconds: int, handle: Callable[[str, Json], None]
    ) -> None:
        """Pass each event's type and object to `handle`, until the server ends the watch."""
        query = {**query, "watch": "true", "timeoutSeconds": str(seconds)}
        target = with_query(path, query)
        async with self._request("GET", target, None, seconds + TIMEOUT) as response:
            events = WatchEvents(response)
            while event := await events.next():
                handle(event.type, event.object)

    async def _call(self, method: str, path: str, body: Json | None = None) -> Json:
        async with self._request(method, path, body, TIMEOUT) as response:
            return await read_object(response)

    @asynccontextmanager
    async def _request(
        self, method: str, path: str, body: Json | None, seconds: int
    ) -> AsyncIterator[Response]:
        """A successful response. `seconds` limits the whole call, the caller's block included."""
        endpoint = await self._current_endpoint()
        kind = "strategic-merge-patch+json" if method == "PATCH" else "json"
        headers = [("Content-Type", f"application/{kind}")]
        content = json.dumps(body).encode() if body else b""
        try:
            with endpoint.waiting(seconds):
                async with await endpoint.connect(timeout=TIMEOUT) as link:
                    for option, value in _KEEPALIVE.items():
                        link.socket.setsockopt(socket.IPPROTO_TCP, option, value)
                    response = await send_request(link, endpoint, method, path, headers, content)
                    if (status := response.status) == 401:
                        self.reload_credentials()
                    if not 200 <= status < 300:
                        error_body = await response.read(MAX_OBJECT)
                        raise refusal(status, error_body, f"{status} {response.reason}")
                    yield response
        except (HttpError, NotAnObject) as error:
            raise Unavailable(f"cannot talk to {endpoint.authority}: {describe(error)}") from None

    async def _current_endpoint(self) -> Endpoint:
        if trio.current_time() - self._read_at > _CREDENTIALS_LIFETIME:
            self._read_at = trio.current_time()
            try:
                self._endpoint = await trio.to_thread.run_sync(
                    self._credentials, abandon_on_cancel=True
                )
            except StreamError as error:
                logger.error("keeping the old credentials for the cluster: %s", error)
        return replace(self._endpoint, user_agent=f"streamsrv/{__version__}", proxy=None)


async def unless(status: int, call: Awaitable[Json]) -> Json | None:
    """The result of `call`, or None if the API server refused it with the HTTP code `status`."""
    try:
        return await call
    except Refused as error:
        if error.status != status:
            raise
        return None
