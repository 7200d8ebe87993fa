"""Keeping a kubeconfig's credentials for as long as they are good."""

import threading
from contextlib import suppress
from dataclasses import replace

from streamsrv.common.threads import in_thread
from streamsrv.wire.remote.http import Endpoint
from .context import Kubeconfig


class Credentials:
    """Loads them on first use, and again after `forget` or when the token's file changes.

    A `PodClient` owns it. Any task of any thread's loop may use it.
    """

    def __init__(self, config: Kubeconfig, timeout: float) -> None:
        self._config = config
        self._timeout = timeout
        self._loaded: tuple[object, Endpoint] | None = None  # the token file's version too
        self._loading = threading.Lock()  # so that a plugin asks its user only once

    @property
    def are_cached(self) -> bool:
        return self._loaded is not None

    def forget(self) -> None:
        self._loaded = None

    async def endpoint(self) -> Endpoint:
        return self._if_current() or await in_thread(self._load, abandon=True)

    def _if_current(self) -> Endpoint | None:
        loaded = self._loaded
        return loaded[1] if loaded and loaded[0] == self._token_version() else None

    def _load(self) -> Endpoint:
        with self._loading:
            if not (endpoint := self._if_current()):
                version = self._token_version()
                endpoint = replace(self._config.endpoint(), timeout=self._timeout)
                self._loaded = version, endpoint
            return endpoint

    def _token_version(self) -> object:
        with suppress(OSError):
            if path := self._config.user.path("tokenFile"):
                status = path.stat()
                return status.st_ino, status.st_mtime_ns, status.st_size
        return None
