"""Each container's own copy of the toolbox."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from streamsrv.common.errors import StreamError
from streamsrv.server.runtime.toolbox import Toolbox
from streamsrv.server.unix.blocking import run_blocking
from .container import OciContainer


class ToolboxMounts:
    """Makes a mount on a container's first use of it, and holds it until that container stops.

    A `Launcher` owns it, calls `release_stopped` now and then, and `close` at its end.
    """

    def __init__(self) -> None:
        self._mounts: dict[OciContainer, int] = {}
        self._mounting = trio.Lock()

    @asynccontextmanager
    async def lend(
        self, container: OciContainer, toolbox: Toolbox | None
    ) -> AsyncIterator[int | None]:
        """A descriptor of the mount, valid within the block. Without `toolbox`, None."""
        if not toolbox:
            yield None
            return
        async with self._mounting:
            if container not in self._mounts:
                try:
                    self._mounts[container] = await run_blocking(toolbox.mount)
                except OSError as error:
                    raise StreamError(f"cannot make the toolbox: {error.strerror}") from None
            descriptor = os.dup(self._mounts[container])
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    async def release_stopped(self) -> None:
        if containers := list(self._mounts):
            stopped = await run_blocking(lambda: [c for c in containers if not c.is_running()])
            for container in stopped:
                os.close(self._mounts.pop(container))

    def close(self) -> None:
        while self._mounts:
            os.close(self._mounts.popitem()[1])
