"""Calls to the API server, each on a connection of its own.

So there is no pool to go stale when the API server restarts or a certificate is rotated.
"""

import json
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import httpx
import trio

from .. import __version__, limits
from ..client.config import load_kubeconfig
from ..client.http import Endpoint
from ..errors import Refused, StreamError, Unavailable

logger = logging.getLogger(__name__)

Json = dict[str, Any]

TIMEOUT = 10
_CREDENTIALS_LIFETIME = 60  # token files and plugins' answers change under us
_MAX_ANSWER = 64 * limits.MiB
_KEEPALIVE = [  # a quiet watch must notice that its server has vanished
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5),
    (socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 3),
]


class ApiClient:
    """Calls raise `Refused` for the API server's own errors, and `Unavailable` without one."""

    def __init__(self, credentials: Callable[[], Endpoint]) -> None:
        self._credentials = credentials
        self._endpoint = credentials()
        self._read_at = trio.current_time()

    @classmethod
    def from_kubeconfig(cls, path: Path) -> "ApiClient":
        return cls(lambda: load_kubeconfig(path).endpoint())

    def reload_credentials(self) -> None:
        self._read_at = -float("inf")

    async def get(self, path: str, query: Mapping[str, str] | None = None) -> Json:
        return await self._call("GET", path, query=query)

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
        async with self._request("GET", path, None, query, seconds + TIMEOUT) as response:
            rest = b""
            async for chunk in response.aiter_bytes():
                *lines, rest = _bounded(rest + chunk).split(b"\n")
                for line in lines:
                    match _parse(line):
                        case {"type": "ERROR", "object": {"code": int(code)} as status}:
                            raise Refused(code, str(status.get("message")))
                        case {"type": str(kind), "object": {"metadata": dict()} as changed}:
                            handle(kind, changed)

    async def _call(
        self,
        method: str,
        path: str,
        body: Json | None = None,
        query: Mapping[str, str] | None = None,
    ) -> Json:
        async with self._request(method, path, body, query, TIMEOUT) as response:
            return _parse(await _read(response))

    @asynccontextmanager
    async def _request(
        self,
        method: str,
        path: str,
        body: Json | None,
        query: Mapping[str, str] | None,
        seconds: float,
    ) -> AsyncIterator[httpx.Response]:
        endpoint = await self._current_endpoint()
        kind = "strategic-merge-patch+json" if method == "PATCH" else "json"
        headers = {"Content-Type": f"application/{kind}", "User-Agent": f"streamsrv/{__version__}"}
        transport = httpx.AsyncHTTPTransport(verify=endpoint.tls or True, socket_options=_KEEPALIVE)
        try:
            with trio.fail_after(seconds):
                async with (
                    httpx.AsyncClient(transport=transport, trust_env=False) as client,
                    client.stream(
                        method,
                        endpoint.url.rstrip("/") + path,
                        params=query,
                        headers={**headers, **endpoint.headers},
                        content=json.dumps(body) if body else None,
                        timeout=httpx.Timeout(TIMEOUT, read=None),
                        extensions={"sni_hostname": endpoint.server_name},
                    ) as response,
                ):
                    if response.status_code == 401:
                        self.reload_credentials()
                    if not response.is_success:
                        raise _refusal(response, await _read(response))
                    yield response
        except trio.TooSlowError:
            raise Unavailable(f"{endpoint.authority} did not answer in time") from None
        except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
            raise Unavailable(f"cannot talk to {endpoint.authority}: {_cause(error)}") from None

    async def _current_endpoint(self) -> Endpoint:
        if trio.current_time() - self._read_at > _CREDENTIALS_LIFETIME:
            self._read_at = trio.current_time()
            try:
                self._endpoint = await trio.to_thread.run_sync(
                    self._credentials, abandon_on_cancel=True
                )
            except StreamError as error:
                logger.error("keeping the old credentials for the cluster: %s", error)
        return self._endpoint


async def _read(response: httpx.Response) -> bytes:
    data = b""
    async for chunk in response.aiter_bytes():
        data = _bounded(data + chunk)
    return data


def _bounded(data: bytes) -> bytes:
    if len(data) > _MAX_ANSWER:
        raise Unavailable(f"the API server sent an object of more than {_MAX_ANSWER} bytes")
    return data


def _parse(data: bytes) -> Json:
    try:
        if isinstance(parsed := json.loads(data), dict):
            return parsed
    except ValueError:
        pass
    raise Unavailable("the answer is not from a Kubernetes API server")


def _refusal(response: httpx.Response, body: bytes) -> Refused:
    try:
        message = str(_parse(body)["message"])
    except (Unavailable, KeyError):
        message = f"{response.status_code} {response.reason_phrase}"
    return Refused(response.status_code, message)


def _cause(error: BaseException) -> str:
    """httpx's own message is often empty."""
    if isinstance(error, BaseExceptionGroup):
        return _cause(error.exceptions[0])
    inner = error.__cause__ or error.__context__
    return (inner and _cause(inner)) or str(error) or type(error).__name__


async def unless(status: int, call: Awaitable[Json]) -> Json | None:
    """The answer, or None if the call was refused with `status`."""
    try:
        return await call
    except Refused as error:
        if error.status != status:
            raise
        return None
