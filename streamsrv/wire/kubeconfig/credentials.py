"""Keeping a kubeconfig's credentials for as long as they are good."""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from streamsrv.common.errors import ConfigError
from streamsrv.common.threads import in_thread
from streamsrv.wire.remote.http import Endpoint

logger = logging.getLogger(__name__)


class Credentials:
    """Loads them on first use, and again if they expire, are rejected, or their files change.

    An `ApiClient` owns it. Any task of any thread's loop may use it.
    """

    def __init__(self, load: Callable[[], Endpoint]) -> None:
        self.loaded: Endpoint | None = None
        self._load = load
        self._loading = threading.Lock()  # so that a plugin asks its user only once

    def __reduce__(self) -> tuple[Any, ...]:
        return Credentials, (self._load,)

    def reject(self, endpoint: Endpoint) -> None:
        if self.loaded is endpoint:
            self.loaded = None

    async def endpoint(self) -> Endpoint:
        if (loaded := self.loaded) and time.time() < loaded.expires and not loaded.files:
            return loaded
        return await in_thread(self.refresh, abandon=True)

    def refresh(self) -> Endpoint:
        """This blocks."""
        with self._loading:
            endpoint = self.loaded
            if not endpoint or time.time() >= endpoint.expires:
                endpoint = self._load()
            elif (files := versions_of(endpoint.files)) != endpoint.files:
                try:
                    endpoint = self._load()
                except ConfigError as error:  # a new certificate may be there before its key
                    logger.warning("keeping the old credentials for the cluster: %s", error)
                    endpoint = replace(endpoint, files=files)
            self.loaded = endpoint
            return endpoint


def versions_of(paths: Iterable[Path]) -> dict[Path, object]:
    """Take them before reading the files, so that no change goes unnoticed."""
    versions: dict[Path, object] = dict.fromkeys(paths)
    for path in versions:
        with suppress(OSError):
            status = path.stat()
            versions[path] = status.st_ino, status.st_mtime_ns, status.st_size
    return versions
